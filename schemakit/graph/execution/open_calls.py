"""The children that a task awaits together. `asyncio.gather` raises the first pause, and leaves the rest running."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from langgraph.errors import GraphInterrupt

from schemakit.modes import Mode

_ABANDONED_AFTER = 0.5
"""The seconds after which a stream that nobody reads counts as left open."""


class OpenCall(Protocol):
    """A call of a child that has not ended."""

    unread_since: float | None


class OpenCalls:
    """A task's calls that have not ended, on whichever threads and loops they run."""

    def __init__(self) -> None:
        self._calls: list[OpenCall] = []
        self._has_paused = False

    @contextmanager
    def holding(self, call: OpenCall) -> Iterator[None]:
        self._calls.append(call)
        try:
            yield
        except GraphInterrupt:
            self._has_paused = True
            raise
        finally:
            self._calls.remove(call)

    async def finish(self, mode: Mode) -> None:
        """If one has paused, let the others end or pause, or a resume would repeat what they are still doing."""
        while self._has_paused and any(map(_is_running, list(self._calls))):
            await (asyncio.sleep(0.005) if mode.is_async else mode.call(time.sleep, 0.005))


def _is_running(call: OpenCall) -> bool:
    return (since := call.unread_since) is None or time.monotonic() < since + _ABANDONED_AFTER
