"""The store for a connection string."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

import psycopg
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.postgres import PostgresSaver

from schemakit.modes import SYNC, Mode, drive
from schemakit.storage.backends.bridge import Bridge
from schemakit.storage.backends.catalog import Catalog
from schemakit.storage.backends.hold import Hold
from schemakit.storage.backends.postgres.catalog import PostgresCatalog
from schemakit.storage.backends.postgres.conninfo import checked
from schemakit.storage.backends.postgres.locks import ThreadLock, Work, connections_to
from schemakit.storage.backends.postgres.tables import fill, gap_rows, inlined, plain_connection, prepared_schema
from schemakit.storage.backends.recent import Gap
from schemakit.storage.backends.store import SAVES, Lock, Store, storable_id

MAX_CONNECTIONS = 8

_READS = ("get_tuple", "list", "get_delta_channel_history", "get_transcript")


class PostgresStore(Store):
    """Threads in PostgreSQL. A run saves on the connection that holds its lock, so the lock needs no check."""

    blocks = True

    def __init__(self, conninfo: str) -> None:
        super().__init__(None)
        self.connections = connections_to(checked(conninfo), MAX_CONNECTIONS)
        self._unconnected = PostgresSaver(None)  # type: ignore[arg-type]
        self._schema: str | None = None
        self._locks: dict[str, ThreadLock] = {}

    def schema(self) -> str:
        """Where the tables are. The first call sees to it that they exist."""
        if (schema := self._schema) is None:
            with self.connections.preparing:
                schema = self._schema = self._schema or prepared_schema(self.connections)
        return schema

    async def catalog(self, mode: Mode) -> Catalog:
        if self._schema is None:
            await mode.call(self.schema)
        return PostgresCatalog(self, self.connections.run, self.connections.conninfo, self._locks)

    def close(self) -> None:
        self._schema = None
        self.connections.close_unused()

    def after_fork(self) -> None:
        super().after_fork()
        self._locks = {}

    def _connect(self) -> BaseCheckpointSaver[Any]:
        return _Routed(self._unconnected, self, None)

    async def _fill(self, mode: Mode, gap: Gap) -> list[CheckpointTuple] | None:
        route = self._saver_for(gap.thread).route
        return await mode.call(route, "get_tuple", partial(fill, gap))  # type: ignore[no-any-return]

    def _saver_for(self, thread: str) -> _Routed:
        lock = self._locks.get(thread)
        return _Routed(self._unconnected, self, None if lock and lock.is_released else lock)

    def unlock_after(self, thread: str, checkpoint_id: str) -> None:
        if lock := self._locks.get(storable_id(thread)):
            lock.last_checkpoint = checkpoint_id

    async def _locker(self, mode: Mode, *, opens: bool) -> Lock:
        return self._lock_and_read if opens else self._lock

    def _lock(self, thread: str, hold: Hold, read: Work[object] = lambda connection: None) -> None:
        lock = self.connections.lock(self.schema(), thread, hold, read)
        hold.on_release(partial(self._locks.pop, thread, None))
        self._locks[thread] = lock

    def _lock_and_read(self, thread: str, hold: Hold) -> None:
        def read(connection: psycopg.Connection[Any]) -> None:
            _on(connection, self._unconnected).get_tuple({"configurable": {"thread_id": thread}})
            if link := self.recent.link_of(thread):
                gap_rows(Gap.since(link, thread, ""), connection)

        with suppress(psycopg.DataError, psycopg.ProgrammingError, ValueError):  # The run's own read names the fault.
            return self._lock(thread, hold, read)
        return self._lock(thread, hold)


class _Routed(Bridge):
    """A saver that runs each of `PostgresSaver`'s operations on the connection that suits it."""

    def __init__(self, inner: PostgresSaver, store: PostgresStore, lock: ThreadLock | None) -> None:
        super().__init__(inner)
        self._store, self._lock = store, lock

    async def forward(self, mode: Mode, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "put":
            args = (args[0], inlined(args[1]), *args[2:])
        work: Work[Any] = partial(self._call, name, args, kwargs)
        if name == "put" and self._lock and self._lock.last_checkpoint == args[1]["id"]:
            work = partial(self._lock.save_last, work)
        return await mode.call(self.route, name, work)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        drive(self.forward(SYNC, "copy_thread", source_thread_id, target_thread_id))

    def prune(self, thread_ids: Sequence[str], **options: Any) -> None:
        drive(self.forward(SYNC, "prune", thread_ids, **options))

    def route(self, name: str, work: Any) -> Any:
        lock, connections = self._lock, self._store.connections
        if lock and name in SAVES:
            lock.fetched = []
            return lock.run(work)
        if lock and name in _READS:
            with suppress(psycopg.OperationalError):  # A read needs no lock, so it may try another connection.
                return lock.run(work)
        self._store.schema()
        if name in (*SAVES, *_READS):
            return connections.run(work)
        with plain_connection(connections.conninfo) as connection:
            return work(connection)

    def _call(self, name: str, args: Any, kwargs: Any, connection: psycopg.Connection[Any]) -> Any:
        return drive(Bridge(_on(connection, self.inner)).forward(SYNC, name, *args, **kwargs))


def _on(connection: psycopg.Connection[Any], unconnected: Any) -> BaseCheckpointSaver[Any]:
    saver: PostgresSaver = copy(unconnected)
    saver.conn, saver.lock = connection, threading.Lock()
    saver.supports_pipeline = True  # A `LockingConnection`'s needs nothing of libpq.
    return saver
