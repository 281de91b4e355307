"""Counting the model calls that a tool, a hook, middleware or a pipeline makes by itself."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from schemakit.agent.protocol.plugin import ModelCall
from schemakit.agent.runtime.failures import ending_the_run
from schemakit.agent.runtime.meter import LimitReached
from schemakit.agent.runtime.outer_call import OuterCall, calling_models, latest, outer_call
from schemakit.agent.runtime.task import AgentTask
from schemakit.context import setting
from schemakit.engine.providers.binding import Request
from schemakit.engine.providers.chunks import reply_in
from schemakit.engine.providers.failures import reply_behind
from schemakit.engine.usage import Usage
from schemakit.modes import SYNC, Mode, drive

_ONE_CALL = Usage(model_calls=1)


class _Started(NamedTuple):
    call: OuterCall
    model: SimpleNamespace | None
    """A stand-in for the client, unless the call is the engine's."""
    prompt: list[BaseMessage]


class SideCalls(BaseCallbackHandler):
    """A callback that charges a task's own model calls to it, and holds them to the run's limits.

    A model call counts as it starts, since no callback is told if it is cancelled. Its tokens follow when it ends.
    `engines` is an engine's call that is under way, which counts its own reply.
    """

    run_inline = raise_error = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True
    ignore_llm = False  # LangChain asks this for each token, and the base class has a property.

    def __init__(self, task: AgentTask, engines: tuple[OuterCall, Request] | None = None) -> None:
        self._task, self._engines = task, engines
        self._started: dict[UUID, _Started] = {}

    def on_chat_model_start(
        self,
        serialized: Mapping[str, object],
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        metadata: Mapping[str, object] | None = None,
        batch_size: int = 1,
        **kwargs: object,
    ) -> None:
        task, client, outer = self._task, next(calling_models(), None), outer_call()
        if self._is_engines(client, outer):
            call, model = OuterCall(outer, lambda: None, client), None
        else:
            if outer and not (batch_size > 1 and outer.client is client):  # The prompts of one batch start in turn.
                outer.give_way()
            task.run.meter.release(task)  # A hook's call goes before the agent's own, which must then ask again.
            if task.is_limited:
                drive(task.run.meter.demand(SYNC, run_id))
                task.in_flight.add(run_id)
            self._count(run_id, _ONE_CALL)
            call = OuterCall(outer, partial(self._count, run_id, Usage() - _ONE_CALL), client)
            about = dict(metadata or {})
            name = about.get("ls_model_name") or serialized.get("name")  # `bind` may have named another model.
            model = SimpleNamespace(**getattr(client, "__dict__", {}) | {"model_name": name, "metadata": about})
        self._started[run_id] = _Started(call, model, messages[0])
        latest.set(call)

    def on_llm_new_token(self, token: object, *, run_id: UUID, **kwargs: object) -> None:
        if started := self._started.get(run_id):
            started.call.has_streamed = True

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: object) -> None:
        """A call that fails before any answer is not counted. One that is cancelled, or whose stream is left, is."""
        if started := self._end(run_id):
            call = started.call
            if isinstance(error, Exception) and not call.has_given_way:
                if reply := reply_behind(error, has_streamed=call.has_streamed):
                    self._charge(run_id, started, reply)
                else:
                    self._count(run_id, Usage() - _ONE_CALL)
        if isinstance(error, LimitReached):  # `agenerate` would take what is no `Exception` for a result.
            raise error

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: object) -> None:
        if (started := self._end(run_id)) and (reply := reply_in(response)):
            self._charge(run_id, started, reply)

    def _end(self, run_id: UUID) -> _Started | None:
        """Note that a call has ended, and give it if it is to be counted here."""
        self._task.in_flight.remove(run_id)
        if started := self._started.pop(run_id, None):
            started.call.has_ended = True
        return started if started and started.model else None

    def _charge(self, run_id: UUID, started: _Started, reply: AIMessage) -> None:
        call, model, prompt = started
        if call.covers(reported := Usage.of(reply)):
            call.expect(reported.total_tokens)
            return
        try:
            usage = drive(self._task.run.meter.price(SYNC, ModelCall(model, prompt, reply, reported)))
        except Exception as error:  # A limit that cannot count a call would not hold.
            ending_the_run(error)
            raise
        self._count(run_id, usage if call.has_given_way else usage - _ONE_CALL)
        if call.above:
            call.above.add(reported)

    def _is_engines(self, client: object, outer: OuterCall | None) -> bool:
        """Whether this is the chat model that the engine has asked, in the call that is reserved for it."""
        if self._engines is None:
            return False
        call, request = self._engines
        return outer is call and not call.has_given_way and type(client) is type(request.client)

    def _count(self, ticket: UUID, usage: Usage) -> None:
        run = self._task.run
        run.meter.settle(ticket, usage)
        run.put_on_tab(self._task, usage)
        run.pass_up(usage)


_listener: ContextVar[SideCalls | None] = ContextVar("schemakit_side_calls", default=None)
# Unlike a callback in the config, this does not make a run an observed one, which is slower.
register_configure_hook(_listener, inheritable=False)


@asynccontextmanager
async def charging(mode: Mode, task: AgentTask) -> AsyncIterator[None]:
    """Charge the model calls that are made in the block to a task. At a limit, wait for those still in flight."""
    with counted_by(SideCalls(task)):
        yield
    if task.in_flight and await task.run.over_limit(mode):
        await task.in_flight.wait(mode)


def counted_by(calls: SideCalls | None) -> AbstractContextManager[None]:
    """With None, the block counts its own model calls."""
    return setting(_listener, calls)
