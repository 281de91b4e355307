"""Threads in a SQLite file, for the processes of one machine."""

from __future__ import annotations

import asyncio
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.sqlite import SqliteSaver

from schemakit.errors import StoredStateError
from schemakit.modes import one_at_a_time
from schemakit.storage.backends.store import Release, Store, Target, busy, digest

_FILE = "SELECT file FROM pragma_database_list WHERE name = 'main'"


class SqliteStore(Store):
    """Threads in a SQLite file. A running thread has a lock file, in a folder beside the database."""

    blocks = True
    _path: str | None = None

    def __init__(self, target: Target) -> None:
        if isinstance(target, BaseCheckpointSaver):
            super().__init__(target)
        else:
            super().__init__(None)
            self._path = str(Path(target).expanduser().resolve())
        self.lane = one_at_a_time()

    def _connect(self) -> BaseCheckpointSaver[Any]:
        try:
            # Two processes that both switch a new database to WAL fail at once, whatever their timeout.
            with FileLock(f"{self._path}.locks/setup"):
                saver = SqliteSaver(sqlite3.connect(str(self._path), timeout=60, check_same_thread=False))
                # A checkpoint is 1 to 2 kB, so a third of each page of the default size would stay empty.
                saver.conn.execute("PRAGMA page_size = 1024")
                saver.setup()
        except (sqlite3.DatabaseError, OSError) as error:
            raise StoredStateError(f"{self._path} cannot be opened as a SQLite database: {error}.") from error
        return saver

    def _lock(self, thread: str) -> Release:
        saver = self.inner
        if self._path is None:
            self._path = _file_of(saver)
        if not self._path:  # The database is in memory.
            return super()._lock(thread)
        file = Path(f"{self._path}.locks", digest(thread))
        lock = FileLock(file, blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise busy(thread) from None

        def release() -> None:
            with suppress(OSError):  # While it is held: `filelock` sees that a file it has just locked is deleted.
                file.unlink()
            lock.release()

        return release


def _file_of(saver: Any) -> str:
    if isinstance(saver, SqliteSaver):
        with saver.lock:
            return str(saver.conn.execute(_FILE).fetchone()[0])
    saver.get_tuple({"configurable": {"thread_id": ""}})  # This connects, and refuses to block the saver's own loop.
    return str(asyncio.run_coroutine_threadsafe(_query(saver.conn), saver.loop).result())


async def _query(connection: Any) -> Any:
    return (await connection.execute_fetchall(_FILE))[0][0]
