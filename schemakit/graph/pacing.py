"""Keeping a step of thousands of tasks linear.

Each time that a task ends, LangGraph goes through all those that have not. A rest between two looks lets more end.
"""

import asyncio
import threading
from contextlib import suppress
from time import monotonic
from typing import Any

from schemakit.graph.execution.superstep import Superstep
from schemakit.graph.streams import owned
from schemakit.modes import Mode
from schemakit.schema.layout import Values

UNREAD: Values = {"stream_mode": "updates", "lend": owned}
"""The options of an `invoke` whose caller reads the run, and not the output. Without chunks it could not rest."""

WIDE = 200
"""With fewer tasks than this left, a look costs less than a task."""
_REST = 40e-6
"""Seconds for each task that is left. Ending them takes longer than that, so the step as a whole loses no time."""
_LOOK = 300e-6
"""A chunk that comes sooner than this after it was asked for was waiting already."""


async def paced(mode: Mode, step: Superstep, asked: float, given: float) -> float:
    """Rest in a `WIDE` step, after a chunk that was `asked` for and `given` at these times. Gives the time after."""
    if step.has_progressed and given - asked >= _LOOK:
        await _rest(mode, step, given + step.sends_left * _REST - monotonic())
    return monotonic()


async def _rest(mode: Mode, step: Superstep, seconds: float) -> None:
    """Wait so long, or until a task fails, since LangGraph goes on starting others until it has seen that."""
    failed: Any = asyncio.Event() if mode.is_async else threading.Event()
    step.on_failure, step.has_progressed = failed.set, False
    if seconds <= 0 or step.sends_left < WIDE:
        return
    if not mode.is_async:
        failed.wait(seconds)
        return
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await failed.wait()
