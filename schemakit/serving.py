"""Runs for a web service: each outlives the request that started it, and those of one thread take turns."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Generic, Self, cast

from langchain_core.runnables import RunnableConfig

from schemakit.agent.base import BaseAgent
from schemakit.agent.result import OutputT, Result, StateT
from schemakit.errors import RunStopped, ThreadBusy, UpdateError
from schemakit.events import Event
from schemakit.storage.backends.store import thread_key

__all__ = ["Run", "Runs"]

_RETRY_SECONDS = 0.2
"""How often a run asks for a thread that another process has."""

log = logging.getLogger("schemakit")


class Run(Generic[StateT, OutputT]):
    """A run in the background, as `Runs.start` gives it.

    Iterating yields what `astream` would, from the first event, and raises what the run raised. Any number of readers
    may come and go, and none of them holds the run up or stops it.
    """

    def __init__(self, thread: str, stream: Callable[[], Any], after: Sequence["Run[StateT, OutputT]"]) -> None:
        self.thread = thread
        self._events: list[Event | Result[StateT, OutputT]] = []
        self._readers: set[asyncio.Event] = set()
        """One for each reader that is waiting."""
        self._task: asyncio.Task[None] = asyncio.create_task(self._take_turn(stream, [run._task for run in after]))
        self._task.add_done_callback(self._ended)

    async def __aiter__(self) -> AsyncIterator[Event | Result[StateT, OutputT]]:
        read = 0
        while read < len(self._events) or not self._task.done():
            if read == len(self._events):
                await self._next_change()
            else:
                yield self._events[read]
                read += 1
        await self.result()

    async def result(self) -> Result[StateT, OutputT]:
        """Wait for the run to end. Cancelling the wait leaves the run going.

        Returns:
            What `arun` or `aresume` would have returned.

        Raises:
            RunStopped: If the run was cancelled. Any error of the run itself is raised as it is.
        """
        while not self._task.done():
            await self._next_change()
        if self._task.cancelled():
            raise RunStopped(f"the run on thread {self.thread!r} was cancelled.")
        self._task.result()
        return cast(Result[StateT, OutputT], self._events[-1])

    def cancel(self) -> None:
        """Stop the run, as cancelling `arun` does. One that still waits for its turn stores nothing."""
        self._task.cancel()

    async def _take_turn(self, stream: Callable[[], AsyncGenerator[Any]], earlier: list[asyncio.Task[None]]) -> None:
        if earlier:
            await asyncio.wait(earlier)
        while True:
            try:
                async with aclosing(stream()) as events:
                    async for event in events:
                        self._events.append(event)
                        self._wake_readers()
                return
            except ThreadBusy as error:
                if error.thread != thread_key(self.thread):  # The run began, and met another thread.
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self._readers:
            log.error("the run on thread %r failed", self.thread, exc_info=error)
        self._wake_readers()

    async def _next_change(self) -> None:
        self._readers.add(changed := asyncio.Event())
        try:
            await changed.wait()
        finally:
            self._readers.remove(changed)

    def _wake_readers(self) -> None:
        for changed in self._readers:
            changed.set()


class Runs(Generic[StateT, OutputT]):
    """An agent's runs in the background of one event loop. Leaving `async with` waits for them.

    Args:
        agent: The agent or team to run.
    """

    def __init__(self, agent: BaseAgent[StateT, OutputT]) -> None:
        self.agent = agent
        self._runs: dict[str, list[Run[StateT, OutputT]]] = {}

    def start(
        self,
        input: object = None,
        *,
        thread: str,
        answers: Mapping[str, object] | None = None,
        context: object = None,
        checkpoint: str | None = None,
        config: RunnableConfig | None = None,
    ) -> Run[StateT, OutputT]:
        """Start a run once the thread is free, after those that were started on it before.

        Args:
            input: As for `astream`. With none, the thread is resumed.
            thread: The thread's id.
            answers: For a resume, the answers by the ids of their pauses.
            context: The values of `Live` fields.
            checkpoint: A point in the thread's history to fork from.
            config: A LangChain config.

        Returns:
            The run, at once.

        Raises:
            UpdateError: If there is no thread id.
        """
        if thread is None:
            raise UpdateError("start() needs the id of a thread, by which its run can be found again.")
        options: dict[str, Any] = {"answers": answers, "context": context, "checkpoint": checkpoint, "config": config}
        run = Run(thread := str(thread), partial(self.agent.astream, input, thread=thread, **options), self.on(thread))
        self._runs.setdefault(thread, []).append(run)
        run._task.add_done_callback(lambda _: self._forget(run))
        return run

    def on(self, thread: str) -> list[Run[StateT, OutputT]]:
        """Find a thread's runs, as for a client that reconnects.

        Args:
            thread: The thread's id.

        Returns:
            Those that were started here and have not ended, oldest first.
        """
        return list(self._runs.get(str(thread), ()))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._runs:
            await asyncio.wait([run._task for runs in self._runs.values() for run in runs])

    def _forget(self, run: Run[StateT, OutputT]) -> None:
        self._runs[run.thread].remove(run)
        if not self._runs[run.thread]:
            del self._runs[run.thread]
