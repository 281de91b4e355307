"""The children that a task awaits together. `asyncio.gather` raises the first pause, and leaves the rest running."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from langgraph.errors import GraphInterrupt

from schemakit.modes import Mode

_ABANDONED_AFTER = 0.5
"""The seconds after which a stream that nobody reads counts as left open."""
_START_WITHIN = 0.1
"""The seconds that calls on other threads are given to begin, since nothing announces them."""


class OpenCall(Protocol):
    """A call of a child that has not ended."""

    unread_since: float | None


class OpenCalls:
    """A task's calls that have not ended, on whichever threads and loops they run."""

    def __init__(self) -> None:
        self._calls: list[OpenCall] = []
        self._paused_on: int | None = None
        """The thread of a call that has paused."""

    @contextmanager
    def holding(self, call: OpenCall) -> Iterator[None]:
        self._calls.append(call)
        try:
            yield
        except GraphInterrupt:
            self._paused_on = threading.get_ident()
            raise
        finally:
            self._calls.remove(call)

    async def finish(self, mode: Mode) -> None:
        """If one has paused, let the others end or pause, or a resume would repeat what they are still doing."""
        if self._paused_on is None:
            return
        until = time.monotonic() + (0 if self._paused_on == threading.get_ident() else _START_WITHIN)
        while time.monotonic() < until or any(map(_is_running, list(self._calls))):
            await (asyncio.sleep(0.005) if mode.is_async else mode.call(time.sleep, 0.005))


def _is_running(call: OpenCall) -> bool:
    return (since := call.unread_since) is None or time.monotonic() < since + _ABANDONED_AFTER
