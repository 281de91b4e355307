"""The methods with which a user runs any kind of agent, and reads or edits its threads."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import cached_property
from typing import Any, Generic

from langchain_core.runnables import RunnableConfig

from schemakit.agent.build.assembly import Assembly
from schemakit.agent.result import OutputT, Result, Snapshot, StateT
from schemakit.agent.threads import RESUME, edit, events_in, history_of, pending_of, started, state_of
from schemakit.events import Event, Pause
from schemakit.graph import UNREAD, CompiledGraph, Threads
from schemakit.modes import ASYNC, SYNC, Closing, Mode, drive
from schemakit.schema.layout import Values
from schemakit.storage.backends.store import Store, thread_key

_EVENTS: Values = {"stream_mode": "custom", "subgraphs": True}
Point = str | Snapshot[Any] | None
Names = str | Sequence[str] | None


class Runner(Closing, Generic[StateT, OutputT]):
    """Runs an assembled agent on the threads of a store."""

    _store: Store

    @property
    def graph(self) -> CompiledGraph:
        """A compiled LangGraph graph. It has a saver only if `checkpointer=` was given."""
        return self._root.graph

    @property
    def threads(self) -> Threads:
        """The threads of the agent's checkpointer, or those in its memory."""
        return Threads(self._store)

    def run(
        self,
        input: object,
        *,
        thread: str | None = None,
        context: object = None,
        checkpoint: str | None = None,
        config: RunnableConfig | None = None,
    ) -> Result[StateT, OutputT]:
        """Run the agent until it answers, pauses or is stopped.

        Args:
            input: The user's text, one or more messages, or fields as a dict or a model. With `checkpoint` it may be
                None.
            thread: The id of the thread to start or continue. By default, a new one.
            context: The values of `Live` fields.
            checkpoint: A point in the thread's `history` to fork from.
            config: A LangChain config, for callbacks, tags, metadata and `max_concurrency`.

        Returns:
            The output, the state, and why the run ended.

        Raises:
            UpdateError: If the input is invalid. Nothing of it is stored.
            ThreadBusy: If another run has the thread.
            StoredStateError: If the stored thread does not fit the schema.
        """
        return drive(self._result(SYNC, input, thread, context, config, checkpoint=checkpoint))

    async def arun(
        self,
        input: object,
        *,
        thread: str | None = None,
        context: object = None,
        checkpoint: str | None = None,
        config: RunnableConfig | None = None,
    ) -> Result[StateT, OutputT]:
        """The async form of `run`."""
        return await self._result(ASYNC, input, thread, context, config, checkpoint=checkpoint)

    def resume(
        self,
        thread: str,
        answers: Mapping[str, object] | None = None,
        *,
        context: object = None,
        config: RunnableConfig | None = None,
    ) -> Result[StateT, OutputT]:
        """Continue a run after a pause, an error or a crash. If it has ended, return its result again.

        Args:
            thread: The thread's id.
            answers: Answers by the ids of their pauses. A pause with none goes on waiting.
            context: The values of `Live` fields, which no thread stores.
            config: A LangChain config.

        Returns:
            The result, as from `run`.

        Raises:
            UpdateError: If an answer is invalid, or is for no pause that waits.
            ThreadBusy: If another run has the thread.
            StoredStateError: If there is no such thread, or it does not fit the schema.
        """
        return drive(self._result(SYNC, RESUME, thread, context, config, answers=answers))

    async def aresume(
        self,
        thread: str,
        answers: Mapping[str, object] | None = None,
        *,
        context: object = None,
        config: RunnableConfig | None = None,
    ) -> Result[StateT, OutputT]:
        """The async form of `resume`."""
        return await self._result(ASYNC, RESUME, thread, context, config, answers=answers)

    def stream(
        self,
        input: object = None,
        *,
        thread: str | None = None,
        answers: Mapping[str, object] | None = None,
        context: object = None,
        checkpoint: str | None = None,
        config: RunnableConfig | None = None,
    ) -> Iterator[Event | Result[StateT, OutputT]]:
        """Run or resume the agent, and yield events as they happen. It raises what `run` and `resume` do.

        Args:
            input: As for `run`. With none, the thread is resumed.
            thread: The id of the thread to start or continue. By default, a new one.
            answers: For a resume, answers by the ids of their pauses.
            context: The values of `Live` fields.
            checkpoint: A point in the thread's `history` to fork from.
            config: A LangChain config.

        Yields:
            The events of `schemakit.events`, and last the `Result`.
        """
        how: Values = {"streams": True, "checkpoint": checkpoint, "answers": answers}
        with (
            started(self._root, self._store, input, thread, config, **how) as (run, name, call),
            closing(self.graph.stream(**call, context=context, **_EVENTS)) as chunks,  # type: ignore[type-var]
        ):
            for chunk in chunks:
                yield from events_in(chunk, run)
        result = run.result(name)
        yield from result.pending
        yield result

    async def astream(
        self,
        input: object = None,
        *,
        thread: str | None = None,
        answers: Mapping[str, object] | None = None,
        context: object = None,
        checkpoint: str | None = None,
        config: RunnableConfig | None = None,
    ) -> AsyncIterator[Event | Result[StateT, OutputT]]:
        """The async form of `stream`."""
        how: Values = {"streams": True, "checkpoint": checkpoint, "answers": answers}
        with started(self._root, self._store, input, thread, config, **how) as (run, name, call):
            async with aclosing(self.graph.astream(**call, context=context, **_EVENTS)) as chunks:  # type: ignore[type-var]
                async for chunk in chunks:
                    for event in events_in(chunk, run):
                        yield event
        result = run.result(name)
        for pause in result.pending:
            yield pause
        yield result

    def pending(self, thread: str) -> list[Pause]:
        """List a thread's pauses, without running anything.

        Args:
            thread: The thread's id.

        Returns:
            The pauses that wait for an answer.

        Raises:
            StoredStateError: If there is no such thread.
        """
        return drive(pending_of(SYNC, self._root, self._store, thread))

    async def apending(self, thread: str) -> list[Pause]:
        """The async form of `pending`."""
        return await pending_of(ASYNC, self._root, self._store, thread)

    def update_state(self, thread: str, values: Mapping[str, object]) -> None:
        """Write fields of a thread, validated and through their reducers. Its pauses and finished calls stay.

        Args:
            thread: The thread's id.
            values: The writes, by field.

        Raises:
            UpdateError: If a write is invalid, or clashes with the step that is under way.
            ThreadBusy: If the thread is running.
            StoredStateError: If there is no such thread.
        """
        drive(edit(SYNC, self._root, self._store, thread, values))

    async def aupdate_state(self, thread: str, values: Mapping[str, object]) -> None:
        """The async form of `update_state`."""
        await edit(ASYNC, self._root, self._store, thread, values)

    def get_state(self, thread: str, *, child: Names = None, key: Names = None) -> StateT:
        """Read a thread's current state, or a keyed child's memory.

        Args:
            thread: The thread's id.
            child: The name of a child whose memory to read. For a child of a child, a sequence of names.
            key: The key of that memory, or a sequence with one for each child.

        Returns:
            An instance of `schema`, or of the child's.

        Raises:
            StoredStateError: If there is no such thread or memory, or it does not fit the schema.
            UpdateError: If `key` comes without `child`, or a child with keyed memories without `key`.
        """
        return drive(state_of(SYNC, self._root, self._store, thread, child, key))  # type: ignore[no-any-return]

    async def aget_state(self, thread: str, *, child: Names = None, key: Names = None) -> StateT:
        """The async form of `get_state`."""
        return await state_of(ASYNC, self._root, self._store, thread, child, key)  # type: ignore[no-any-return]

    def history(self, thread: str, *, limit: int | None = None, before: Point = None) -> list[Snapshot[StateT]]:
        """List a thread's state after each step.

        Args:
            thread: The thread's id.
            limit: The most snapshots to return. By default, all.
            before: A snapshot or its checkpoint, to list only older ones. For the next page, the last of this one.

        Returns:
            Snapshots, newest first. The list is empty if there is no such thread.

        Raises:
            UpdateError: If `limit` or `before` is invalid.
        """
        return drive(history_of(SYNC, self._root, self._store, thread, limit, before))

    async def ahistory(self, thread: str, *, limit: int | None = None, before: Point = None) -> list[Snapshot[StateT]]:
        """The async form of `history`."""
        return await history_of(ASYNC, self._root, self._store, thread, limit, before)

    def delete_thread(self, thread: str) -> None:
        """Delete a thread, with its children's memories.

        Args:
            thread: The thread's id.

        Raises:
            ThreadBusy: If the thread is running.
        """
        drive(self._store.remove(SYNC, thread_key(thread)))

    async def adelete_thread(self, thread: str) -> None:
        """The async form of `delete_thread`."""
        await self._store.remove(ASYNC, thread_key(thread))

    def close(self) -> None:
        """Release the connections that the agent opened, as leaving `with` does. A given saver stays open."""
        self._store.close()

    async def _result(
        self, mode: Mode, input: object, thread: str | None, context: object, config: RunnableConfig | None, **how: Any
    ) -> Result[StateT, OutputT]:
        with started(self._root, self._store, input, thread, config, **how) as (run, name, call):
            await mode.method(self.graph, "invoke", **call, context=context, **UNREAD)
        return run.result(name)

    @cached_property
    def _root(self) -> Assembly:
        """The agent as it runs with no parent."""
        raise NotImplementedError
