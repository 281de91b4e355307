"""The model calls that run on in the background when a limit stops the code that awaits them."""

import asyncio
from typing import Any

from schemakit.modes import Mode


class InFlight:
    """A task's model calls that are under way on an event loop, by their tickets.

    `gather` raises when one call is refused, and leaves the others running. The run would end without their tokens.
    """

    def __init__(self) -> None:
        self._calls: dict[object, tuple[asyncio.Task[Any], asyncio.Future[None]]] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, ticket: object) -> None:
        try:
            caller = asyncio.current_task()
        except RuntimeError:  # With no loop, a call ends before its caller goes on.
            return
        if caller:
            self._calls[ticket] = caller, caller.get_loop().create_future()

    def remove(self, ticket: object) -> None:
        if call := self._calls.pop(ticket, None):
            call[1].set_result(None)

    async def wait(self, mode: Mode) -> None:
        if self._calls:
            await mode.resolve(self._wait())

    async def _wait(self) -> None:
        """A stream that has been left never ends, so each call is awaited only while its caller runs."""
        for caller, ended in list(self._calls.values()):
            if caller.get_loop() is asyncio.get_running_loop() and caller is not asyncio.current_task():
                await asyncio.wait([caller, ended], return_when=asyncio.FIRST_COMPLETED)
