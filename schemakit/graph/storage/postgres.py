"""Threads in PostgreSQL, for workers on many machines."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any

import psycopg
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.postgres import PostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from schemakit.errors import ThreadBusy
from schemakit.graph.storage.stores import Connected, Release, busy, digest

POOL_SIZE = 8
_SETUP = 0x736368656D61


class PostgresStore(Connected):
    """All of a process's advisory locks are on one connection, so that a thousand runs need no more than ten do."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url
        self._locking: psycopg.Connection[Any] | None = None
        self._locked_on: dict[str, psycopg.Connection[Any]] = {}
        self._reconnecting = threading.Lock()

    def for_thread(self, thread: str) -> BaseCheckpointSaver[Any]:
        # A `PostgresSaver` lets one caller in at a time, so each run has its own on the shared pool.
        return _WhileLocked(self.inner.conn, self._locked_on.get(thread))

    def close(self) -> None:
        super().close()
        if self._locking is not None:
            self._locking.close()

    def _connect(self) -> BaseCheckpointSaver[Any]:
        with psycopg.connect(self._url, autocommit=True, row_factory=dict_row) as connection:
            # Waiting inside a statement would block the `CREATE INDEX CONCURRENTLY` of whoever holds the lock.
            while not _try_lock(connection, _SETUP):
                time.sleep(0.05)
            PostgresSaver(connection).setup()
        options = {"autocommit": True, "row_factory": dict_row}
        pool: Any = ConnectionPool(self._url, min_size=1, max_size=POOL_SIZE, kwargs=options, open=True)
        return PostgresSaver(pool)

    def _lock(self, thread: str) -> Release:
        key = int(digest(thread)[:15], 16)
        try:
            taken = _try_lock(connection := self._lock_connection(), key)
        except psycopg.OperationalError:  # The server restarted while this process was idle.
            self.inner.conn.check()
            taken = _try_lock(connection := self._lock_connection(), key)
        if not taken:
            raise busy(thread)
        self._locked_on[thread] = connection

        def release() -> None:
            del self._locked_on[thread]
            with suppress(psycopg.OperationalError):  # A lost connection has released it already.
                connection.execute("SELECT pg_advisory_unlock(%s)", (key,))

        return release

    def _lock_connection(self) -> psycopg.Connection[Any]:
        with self._reconnecting:
            if self._locking is None or self._locking.closed:
                self._locking = psycopg.connect(self._url, autocommit=True, row_factory=dict_row)
            return self._locking


class _WhileLocked(PostgresSaver):
    """Stops saving once the connection that holds the thread's lock is lost, since another worker may have taken it."""

    def __init__(self, pool: Any, locking: psycopg.Connection[Any] | None) -> None:
        super().__init__(pool)
        self._locking = locking

    def put(self, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        try:
            if self._locking is not None:
                self._locking.execute("")
        except psycopg.OperationalError as error:
            thread = config["configurable"]["thread_id"]
            raise ThreadBusy(
                f"the lock on thread {thread!r} was lost with its connection. Resume the thread."
            ) from error
        return super().put(config, checkpoint, metadata, new_versions)


def _try_lock(connection: psycopg.Connection[Any], key: int) -> bool:
    row = connection.execute("SELECT pg_try_advisory_lock(%s) AS taken", (key,)).fetchone()
    return bool(row and row["taken"])
