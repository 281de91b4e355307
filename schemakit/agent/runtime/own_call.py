"""Counting the call that an agent makes of its own model, and holding each attempt to the run's limits."""

from asyncio import CancelledError
from functools import partial
from types import TracebackType
from typing import Self

from langchain_core.messages import AIMessage, BaseMessage

from schemakit.agent.protocol.plugin import ModelCall
from schemakit.agent.runtime.meter import LimitReached
from schemakit.agent.runtime.outer_call import OuterCall, outer_call
from schemakit.agent.runtime.task import AgentTask
from schemakit.engine.providers.chunks import Chunks
from schemakit.engine.providers.failures import reply_behind
from schemakit.engine.providers.pipelines import may_call_models
from schemakit.engine.usage import Usage
from schemakit.errors import RunStopped
from schemakit.modes import Mode


class OwnCall:
    """A context in which one call has a place in the count. Middleware may have several under way at once."""

    def __init__(self, task: AgentTask, model: object, prompt: list[BaseMessage], chunks: Chunks | None) -> None:
        self._task, self._prompt, self._chunks = task, prompt, chunks
        self._meter, self._ticket, self._above = task.run.meter, object(), outer_call()
        self.as_outer = None
        """The call as the calls inside it see it, if the model may make any."""
        if may_call_models(model):
            self.as_outer = OuterCall(self._above, partial(self._meter.release, self._ticket))

    def __enter__(self) -> Self:
        if self._task.run.metered:
            self._meter.hand_over(self._task, self._ticket)  # The loop reserves a turn's first call ahead of its hooks.
            self._task.in_flight.add(self._ticket)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self.as_outer:
            self.as_outer.has_ended = True
        if self._task.run.metered:
            self._meter.release(self._ticket)
            self._task.in_flight.remove(self._ticket)

    async def before_attempt(self, mode: Mode) -> None:
        if self._task.is_limited and not self._has_given_way:
            await self._meter.demand(mode, self._ticket)

    async def after_error(self, mode: Mode, client: object, error: BaseException) -> None:
        if self._has_given_way:
            await self._raise_if_stopped(mode, error)
        elif isinstance(error, CancelledError):
            self._count(Usage(model_calls=1))
        elif reply := reply_behind(error, has_streamed=bool(self._chunks and self._chunks.has_streamed)):
            await self.charge(mode, client, reply)

    async def charge(self, mode: Mode, client: object, reply: AIMessage) -> None:
        """Count a reply, but for what the calls inside have been charged."""
        usage, call = Usage.of(reply), self.as_outer
        if call and call.covers(usage):  # It may still have read tool calls out of a model's text.
            call.expect(usage.total_tokens)
            usage = Usage(tool_calls=max(0, usage.tool_calls - call.inner.tool_calls))
        else:
            if self._above:
                self._above.add(usage)
            if self._task.run.metered:
                usage = await self._meter.price(mode, ModelCall(client, self._prompt, reply, usage))
        self._count(usage)

    async def _raise_if_stopped(self, mode: Mode, error: BaseException) -> None:
        """An agent inside the model may have no answer because of this run's limits."""
        if isinstance(error, RunStopped) and self._task.is_limited and (stop := await self._task.run.over_limit(mode)):
            raise LimitReached(stop) from None

    @property
    def _has_given_way(self) -> bool:
        return bool(self.as_outer and self.as_outer.has_given_way)

    def _count(self, usage: Usage) -> None:
        run = self._task.run
        if run.metered:
            self._meter.settle(self._ticket, usage)
        self._task.record_own_call(usage)
        run.pass_up(usage)
