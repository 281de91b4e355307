"""Threads in a SQLite file, for the processes of one machine."""

from __future__ import annotations

import asyncio
import json
import os
import sqlite3
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from filelock import FileLock, Timeout
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.sqlite import SqliteSaver

from schemakit.errors import StoredStateError
from schemakit.modes import SYNC, Mode, drive, one_at_a_time
from schemakit.storage.backends.catalog import Catalog
from schemakit.storage.backends.commits import Commits, Save
from schemakit.storage.backends.hold import Hold
from schemakit.storage.backends.recent import Gap
from schemakit.storage.backends.sqlite_catalog import SqliteCatalog
from schemakit.storage.backends.store import Store, busy, digest
from schemakit.storage.format.records import STATE

_FILE = "SELECT file FROM pragma_database_list WHERE name = 'main'"
_OWN = "FROM checkpoints WHERE thread_id = :thread AND checkpoint_ns = :namespace"
_GAP = f"""SELECT checkpoint_id, type, checkpoint {_OWN} AND json_valid(CAST(metadata AS TEXT)) AND checkpoint_id IN (
SELECT value FROM json_each(:records) UNION ALL
SELECT checkpoint_id FROM (SELECT checkpoint_id, row_number() OVER (ORDER BY checkpoint_id DESC) AS n FROM (
SELECT checkpoint_id {_OWN} AND checkpoint_id > :after AND checkpoint_id <= :before
ORDER BY checkpoint_id DESC LIMIT :reach OFFSET 1)) WHERE n % :every = 0)"""

# A saver lets one caller in at a time, so each has one of these threads. There are no more, however many agents.
_LANES = [one_at_a_time() for _ in range(8)]
_savers: WeakValueDictionary[tuple[int, str, int], _SharedSaver] = WeakValueDictionary()


class _SharedSaver(SqliteSaver):
    """A process's one connection to a file, and the stores that use it."""

    def __init__(self, path: str, lane: Mode) -> None:
        super().__init__(sqlite3.connect(path, timeout=60, check_same_thread=False))
        # The garbage collector may end an abandoned run, which saves, in the middle of another's save.
        self.lock = threading.RLock()  # type: ignore[assignment]
        self.stores: WeakSet[Store] = WeakSet()
        self.is_open, self._lane = True, lane
        # A checkpoint is 1 to 2 kB, so a third of each page of the default size would stay empty.
        self.conn.execute("PRAGMA page_size = 1024")
        self.setup()
        self.commits = Commits(self.conn, self.lock)

    @contextmanager
    def cursor(self, transaction: bool = True) -> Generator[Any, None, None]:
        if transaction:
            yield (save := Save())
            drive(self.commits.make(SYNC, save))
        else:
            with super().cursor(transaction=False) as cursor:
                yield cursor

    async def aput(self, *parts: Any, **named: Any) -> Any:
        return await self._save(SqliteSaver.put, *parts, **named)

    async def aput_writes(self, *parts: Any, **named: Any) -> None:
        await self._save(SqliteSaver.put_writes, *parts, **named)

    async def _save(self, operation: Callable[..., object], *parts: object, **named: object) -> object:
        """The statements are made on the event loop, so that all which wait for the lane can share its next commit."""
        noting = copy(self)
        noting.cursor = partial(nullcontext, save := Save())  # type: ignore[method-assign, assignment]
        result = operation(noting, *parts, **named)
        await self.commits.make(self._lane, save)
        return result

    def admit(self, store: Store) -> bool:
        with self.lock:
            self.stores.add(store)
            return self.is_open

    def dismiss(self, store: Store) -> None:
        with self.lock:
            self.stores.discard(store)
            if not self.stores:
                self.is_open = False
                self.conn.close()


class SqliteStore(Store):
    """Threads in a SQLite file. A running thread has a lock file, in a folder beside the database."""

    blocks = True
    shares_values = False
    _path: str | None = None

    def __init__(self, target: str | os.PathLike[str] | BaseCheckpointSaver[Any]) -> None:
        if isinstance(target, BaseCheckpointSaver):
            super().__init__(target)
        else:
            super().__init__(None)
            self._path = str(Path(target).expanduser().resolve())
        self.lane = _LANES[hash(self._path or target) % len(_LANES)]

    async def catalog(self, mode: Mode) -> Catalog:
        if isinstance(saver := await mode.call(lambda: self.inner), SqliteSaver):
            return SqliteCatalog(self, partial(_borrowed, saver))
        path = await mode.call(_file_of, saver)  # An async saver does not lend its connection to another thread.
        return SqliteCatalog(self, lambda: closing(sqlite3.connect(path, timeout=60))) if path else Catalog(self)

    def _connect(self) -> BaseCheckpointSaver[Any]:
        path = str(self._path)
        try:
            # Two processes that both switch a new database to WAL fail at once, whatever their timeout.
            with FileLock(f"{path}.locks/setup"):
                saver = _savers.get(_identity(path)) if os.path.exists(path) else None
                if saver is None or not saver.admit(self):
                    (saver := _SharedSaver(path, self.lane)).admit(self)
                    _savers[_identity(path)] = saver
        except (sqlite3.DatabaseError, OSError) as error:
            raise StoredStateError(f"{self._path} cannot be opened as a SQLite database: {error}.") from error
        return saver

    def _disconnect(self, saver: Any) -> None:
        saver.dismiss(self)

    async def _fill(self, mode: Mode, gap: Gap) -> list[CheckpointTuple] | None:
        if not isinstance(saver := self.inner, SqliteSaver):
            return None
        return await (self.lane if mode.is_async else mode).call(_fill, saver, gap)  # type: ignore[no-any-return]

    def _lock(self, thread: str, hold: Hold) -> None:
        saver = self.inner
        if self._path is None:
            self._path = _file_of(saver)
        if not self._path:  # The database is in memory.
            return
        file, owner = Path(f"{self._path}.locks", digest(thread)), os.getpid()
        lock, may_delete = FileLock(file, blocking=False, thread_local=False, fallback_to_soft=False), True

        def release() -> None:
            nonlocal may_delete
            if os.getpid() != owner:  # A forked process is unwinding its parent's run.
                return
            if may_delete and lock.is_locked:  # `filelock` sees that a file it has just locked is deleted.
                may_delete = False  # A second time it could be the next run's file.
                with suppress(OSError):
                    file.unlink()
            lock.release(force=True)

        hold.on_release(release)
        try:
            lock.acquire()
        except Timeout:
            raise busy(thread) from None


@contextmanager
def _borrowed(saver: SqliteSaver) -> Iterator[sqlite3.Connection]:
    with saver.cursor(transaction=False) as cursor:
        yield cursor.connection


def _fill(saver: SqliteSaver, gap: Gap) -> list[CheckpointTuple] | None:
    records = dict(gap.records)
    values = gap._asdict() | {"records": json.dumps(list(records))}
    with suppress(Exception):  # The read that follows names the fault.
        with saver.lock:
            rows = saver.conn.execute(_GAP, values).fetchall()
        found = {at: saver.serde.loads_typed((kind, row)) for at, kind, row in rows}
        if records == {at: found.pop(at)["channel_values"][STATE] for at in records}:
            return [gap.saved(at, checkpoint) for at, checkpoint in found.items()]
    return None


def _identity(path: str) -> tuple[int, str, int]:
    """A connection serves neither a forked process nor a file that has replaced its own."""
    return os.getpid(), path, os.stat(path).st_ino


def _file_of(saver: Any) -> str:
    if isinstance(saver, SqliteSaver):
        with saver.lock:
            return str(saver.conn.execute(_FILE).fetchone()[0])
    saver.get_tuple({"configurable": {"thread_id": ""}})  # This connects, and refuses to block the saver's own loop.
    return str(asyncio.run_coroutine_threadsafe(_query(saver.conn), saver.loop).result())


async def _query(connection: Any) -> Any:
    return (await connection.execute_fetchall(_FILE))[0][0]
