"""Counting the model calls that a tool, a hook or middleware makes by itself."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import SimpleNamespace
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from schemakit.agent.protocol.plugin import ModelCall
from schemakit.agent.runtime.failures import ending_the_run
from schemakit.agent.runtime.task import AgentTask
from schemakit.context import setting
from schemakit.engine.usage import Usage
from schemakit.modes import SYNC, drive

_ONE_CALL = Usage(model_calls=1)


class SideCalls(BaseCallbackHandler):
    """A callback that charges a task's own model calls to it, and holds them to the run's limits.

    A model call counts as it starts, since no callback is told if it is cancelled. Its tokens follow when it ends.
    """

    run_inline = raise_error = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, task: AgentTask) -> None:
        self._task = task
        self._started: dict[UUID, tuple[SimpleNamespace, list[BaseMessage]]] = {}
        self._tokens: list[int] = []
        """What each reply so far has reported."""

    def covers(self, usage: Usage) -> bool:
        """Whether a pipeline's reply reports nothing but what its models have been charged for."""
        return bool(self._tokens) and usage.total_tokens in (0, *self._tokens, sum(self._tokens))

    def on_chat_model_start(
        self,
        serialized: Mapping[str, object],
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        metadata: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> None:
        """A callback is not given the client, only what tracers are told of it."""
        task, meter = self._task, self._task.run.meter
        meter.release(task)  # A hook's call goes before the agent's own, which must then ask again.
        if task.is_limited:
            drive(meter.demand(SYNC, run_id))
        self._count(run_id, _ONE_CALL)
        name = (metadata or {}).get("ls_model_name") or serialized.get("name")
        self._started[run_id] = SimpleNamespace(model_name=name, metadata=dict(metadata or {})), messages[0]

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: object) -> None:
        """A call that fails is not counted. One that is cancelled, or whose stream is left, has been made."""
        if self._started.pop(run_id, None) and isinstance(error, Exception):
            self._count(run_id, Usage() - _ONE_CALL)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: object) -> None:
        started, task = self._started.pop(run_id, None), self._task
        reply = next((getattr(each, "message", None) for choices in response.generations for each in choices), None)
        if started is None or not isinstance(reply, AIMessage):
            return
        reported = Usage.of(reply)
        try:
            usage = drive(task.run.meter.price(SYNC, ModelCall(*started, reply, reported)))
        except Exception as error:  # A limit that cannot count a call would not hold.
            ending_the_run(error)
            raise
        self._count(run_id, usage - _ONE_CALL)
        self._tokens.append(reported.total_tokens)

    def _count(self, ticket: UUID, usage: Usage) -> None:
        run = self._task.run
        run.meter.settle(ticket, usage)
        run.put_on_tab(self._task, usage)
        run.pass_up(usage)


_listener: ContextVar[SideCalls | None] = ContextVar("schemakit_side_calls", default=None)
# Unlike a callback in the config, this does not make a run an observed one, which is slower.
register_configure_hook(_listener, inheritable=False)


def charging(task: AgentTask) -> AbstractContextManager[None]:
    """Charge the model calls that are made in the block to a task."""
    return counted_by(SideCalls(task))


def counted_by(calls: SideCalls | None) -> AbstractContextManager[None]:
    """With None, the block counts its own model calls."""
    return setting(_listener, calls)
