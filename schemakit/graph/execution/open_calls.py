"""The children that a task awaits together, and how they come to rest when one of them pauses.

`asyncio.gather` would raise the first pause and leave the rest running, and a `TaskGroup` would cancel them. Either way
a resume would repeat what they were doing. So a pause is held back until no call is running, and then none may begin.
"""

import asyncio
import threading
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from langgraph.errors import GraphBubbleUp, GraphInterrupt, is_invalid_resume
from langgraph.types import Interrupt

from schemakit.modes import Mode

_ABANDONED_AFTER = 0.5
"""The seconds after which a stream that nobody reads counts as left open."""


@dataclass(eq=False)
class OpenCall:
    """One call of a child."""

    thread: int = field(default_factory=threading.get_ident)
    unread_since: float | None = None
    """Since when the child's stream has waited for its reader."""
    has_ended: bool = False
    has_paused: bool = False

    @property
    def is_running(self) -> bool:
        return (since := self.unread_since) is None or time.monotonic() < since + _ABANDONED_AFTER


_own: ContextVar[tuple[OpenCall, ...]] = ContextVar("schemakit_own_calls", default=())
"""The calls that the running code lies within, is reading, or has seen pause. It cannot wait for those."""


class OpenCalls:
    """A task's calls that have not ended, on whichever threads and loops they run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[OpenCall] = set()
        self._paused: set[OpenCall] = set()
        self.closed_by: Sequence[Interrupt] | None = None
        """The pause that is on its way up. A call that begins now raises it too, and runs after the resume."""

    def begin(self, call: OpenCall) -> None:
        own = _own.get()
        with self._lock:
            if self.closed_by is not None and self._paused.isdisjoint(own):
                raise GraphInterrupt(self.closed_by)
            self.closed_by = None  # If there was a pause, the code has caught it.
            self._running.add(call)
        _own.set((*(each for each in own if not each.has_ended or each.has_paused), call))

    async def end(self, mode: Mode, call: OpenCall, error: BaseException | None) -> None:
        with self._lock:
            self._running.discard(call)
            call.has_ended, call.has_paused = True, isinstance(error, GraphInterrupt)
            if call.has_paused:
                self._paused.add(call)
        if error is not None and _awaits_answer(error):
            await self._rest(mode, error)

    async def finish(self, mode: Mode, error: Exception) -> None:
        """The task's own code has raised. If it will be resumed, its calls come to rest first."""
        if self._paused or _awaits_answer(error):
            await self._rest(mode, error)

    async def _rest(self, mode: Mode, error: BaseException) -> None:
        own, blocked = _own.get(), None if mode.is_async else threading.get_ident()
        while True:
            with self._lock:
                if not any(call.is_running and call.thread != blocked and call not in own for call in self._running):
                    if isinstance(error, GraphInterrupt):
                        self.closed_by = error.args[0]
                    return
            await (asyncio.sleep(0.005) if mode.is_async else mode.call(time.sleep, 0.005))


def _awaits_answer(error: BaseException) -> bool:
    return isinstance(error, GraphInterrupt) or is_invalid_resume(error)


class ungrouped:
    """A context that takes a pause, or any other signal to the runtime, out of a `TaskGroup`'s errors."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, group: BaseException | None, traceback: object) -> None:
        if not isinstance(group, BaseExceptionGroup):
            return
        errors = list(_leaves(group))
        if urgent := [error for error in errors if is_invalid_resume(error) or not isinstance(error, Exception)]:
            raise urgent[0] from None
        signals, rest = group.split(GraphBubbleUp)
        if signals is not None:  # A real error goes before a signal.
            raise rest or errors[0] from None


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error
