"""`Threads`: a database of threads, apart from any agent or graph."""

from __future__ import annotations

import builtins
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime

from langgraph.checkpoint.base import BaseCheckpointSaver

from schemakit.errors import StoredStateError, ThreadBusy, UpdateError
from schemakit.graph.threads.listing import Filters, ThreadInfo, matching, page
from schemakit.graph.threads.retention import compact_thread, expire_thread
from schemakit.modes import ASYNC, SYNC, Closing, Mode, drive
from schemakit.storage.backends.catalog import Label
from schemakit.storage.backends.store import Database, Target, listed_id, storable_id, thread_key
from schemakit.storage.backends.targets import open_store


class Threads(Database, Closing):
    """The threads in a database, to list, compact and delete. It needs none of the code that wrote them.

    As `checkpointer=`, it promises that only schemakit deletes checkpoints there, so that each can hold just a change.

    Args:
        db: A SQLite path, a PostgreSQL URL or a LangGraph saver.

    Raises:
        SchemaError: If `db` is none of these.
    """

    _stored_id = staticmethod(thread_key)

    def __init__(self, db: Target) -> None:
        self.store = open_store(db, exclusive=True)

    def list(
        self,
        *,
        status: str | None = None,
        metadata: Mapping[str, Label] | None = None,
        before: datetime | None = None,
        limit: int | None = 100,
    ) -> builtins.list[ThreadInfo]:
        """List threads, newest first.

        Args:
            status: A stop reason, or "paused", "failed", "unfinished" or "unreadable".
            metadata: Values that a thread's runs had in `config["metadata"]`.
            before: Only threads last written before this. For the next page, the last thread's `updated_at`.
            limit: At most so many, or None for all.

        Returns:
            Each thread with its status, time and metadata.

        Raises:
            UpdateError: A filter is invalid.
        """
        return drive(self._list(SYNC, Filters(status, metadata, before, limit)))

    async def alist(
        self,
        *,
        status: str | None = None,
        metadata: Mapping[str, Label] | None = None,
        before: datetime | None = None,
        limit: int | None = 100,
    ) -> builtins.list[ThreadInfo]:
        """The async form of `list`."""
        return await self._list(ASYNC, Filters(status, metadata, before, limit))

    def compact(self, thread: str | ThreadInfo) -> None:
        """Drop a thread's history and the copies of its removed messages. Keep its state, pauses and memories.

        Args:
            thread: Its id, or the thread as `list` gives it.

        Raises:
            ThreadBusy: The thread is running.
            StoredStateError: There is no such thread, or it cannot be read.
        """
        drive(self._compact(SYNC, thread))

    async def acompact(self, thread: str | ThreadInfo) -> None:
        """The async form of `compact`."""
        await self._compact(ASYNC, thread)

    def expire(self, *, before: datetime) -> builtins.list[str]:
        """Delete the threads that have been idle since some time. Those that are running stay.

        Args:
            before: The time. One without a zone is local.

        Returns:
            The ids of the deleted threads, oldest first.

        Raises:
            UpdateError: `before` is not a datetime.
        """
        return drive(self._expire(SYNC, before))

    async def aexpire(self, *, before: datetime) -> builtins.list[str]:
        """The async form of `expire`."""
        return await self._expire(ASYNC, before)

    def delete(self, thread: str | ThreadInfo) -> None:
        """Remove a thread, with its children's memories.

        Args:
            thread: Its id, or the thread as `list` gives it.

        Raises:
            ThreadBusy: The thread is running.
        """
        drive(self.store.remove(SYNC, self._stored_id(_named(thread))))

    async def adelete(self, thread: str | ThreadInfo) -> None:
        """The async form of `delete`."""
        await self.store.remove(ASYNC, self._stored_id(_named(thread)))

    def close(self) -> None:
        """Release the connections to a path or URL. A saver that was passed in stays open."""
        self.store.close()

    async def _list(self, mode: Mode, filters: Filters) -> builtins.list[ThreadInfo]:
        catalog = await self.store.catalog(mode)
        await catalog.index(mode, filters.search)
        return await page(mode, catalog, filters)

    async def _compact(self, mode: Mode, thread: str | ThreadInfo) -> None:
        if not await compact_thread(mode, self.store, self._stored_id(_named(thread))):
            raise StoredStateError(f"there is no thread {thread!r} to compact.")
        await (await self.store.catalog(mode)).scrub(mode)

    async def _expire(self, mode: Mode, before: datetime) -> builtins.list[str]:
        if not isinstance(before, datetime):
            raise UpdateError(f"before= takes a datetime, such as datetime.now(UTC) - timedelta(30), not {before!r}.")
        catalog, search, expired = await self.store.catalog(mode), Filters(before=before).search, []
        await catalog.index(mode, search)
        for thread in reversed(await matching(mode, catalog, search)):
            with suppress(ThreadBusy):
                if await expire_thread(mode, self.store, thread, before):
                    expired.append(listed_id(thread))
        return expired


class _GraphThreads(Threads):
    """A graph, unlike an agent, stores a thread whose id looks like a digest under that id."""

    _stored_id = staticmethod(storable_id)  # type: ignore[assignment]


def threads_of(saver: object) -> Threads:
    """Those of a graph's checkpointer. A bare saver stays one from which anyone may delete."""
    if not isinstance(saver, BaseCheckpointSaver):
        raise StoredStateError("the graph has no checkpointer, and so no threads. Pass one to compile().")
    return _GraphThreads(open_store(saver))


def _named(thread: object) -> str:
    """Any object has a `str`, and deleting a thread of that name would do nothing and say nothing."""
    if thread is None or (isinstance(thread, Collection) and not isinstance(thread, str | tuple)):
        raise UpdateError(f"this takes one thread, by its id or as list() gives it, not {thread!r}.")
    return str(thread.thread if isinstance(thread, ThreadInfo) else thread)
