"""Threads in PostgreSQL, for workers on many machines."""

from __future__ import annotations

import threading
import time
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psycopg
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.postgres import PostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from schemakit.modes import SYNC, Mode, drive
from schemakit.storage.backends.bridge import Bridge
from schemakit.storage.backends.store import Release, Store, Target, busy, digest
from schemakit.storage.format.records import STATE

POOL_SIZE = 8
_INLINE = 8192
_SETUP = 0x736368656D61
_OPTIONS: dict[str, Any] = {"autocommit": True, "row_factory": dict_row}
# By default the server would keep the locks of a machine that has vanished for two hours.
_KEEPALIVE = "SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3"

Connection = psycopg.Connection[Any]


class PostgresStore(Store):
    """Threads in PostgreSQL. All of a store's advisory locks are on one connection, however many runs it has."""

    blocks = True

    def __init__(self, target: Target) -> None:
        super().__init__(target if isinstance(target, BaseCheckpointSaver) else None)
        self._url = str(target)
        self._locking: Connection | None = None
        self._locked_on: dict[str, Connection] = {}
        self._changing = threading.Lock()

    def close(self) -> None:
        super().close()
        if self._locking is not None:
            self._locking.close()

    def after_fork(self) -> None:
        super().after_fork()
        self._inherited.append(self._locking)
        self._locking, self._locked_on, self._changing = None, {}, threading.Lock()

    def _connect(self) -> BaseCheckpointSaver[Any]:
        with self._new_connection() as connection:
            # Waiting inside a statement would block the `CREATE INDEX CONCURRENTLY` of whoever holds the lock.
            while not _try_lock(connection, _SETUP):
                time.sleep(0.05)
            PostgresSaver(connection).setup()
        # A pool that kept retrying through an outage would back off for minutes after it.
        pool: Any = ConnectionPool(
            self._url, min_size=1, max_size=POOL_SIZE, kwargs=_OPTIONS, reconnect_timeout=2, open=True
        )
        return PostgresSaver(pool)

    def _saver_for(self, thread: str) -> BaseCheckpointSaver[Any]:
        if self.given is not None:
            return _Guarded(self.given, self._locked_on.get(thread), None)
        pool = self.inner.conn  # A `PostgresSaver` lets one caller in at a time, so each run has its own.
        return _Guarded(PostgresSaver(pool), self._locked_on.get(thread), partial(self._revive, pool))

    def _revive(self, pool: ConnectionPool[Any]) -> None:
        self._new_connection().close()  # If the server is down, this says so at once.
        pool.check()

    def _lock(self, thread: str) -> Release:
        _ = self.inner  # Connect now, while this is off the event loop.
        key = int(digest(thread)[:15], 16)
        # The server frees a killed process's locks a moment after its death.
        for pause in (0, 0.01, 0.02, 0.04):
            time.sleep(pause)
            if self._take(thread, key):
                return partial(self._release, thread, key)
        raise busy(thread)

    def _take(self, thread: str, key: int) -> bool:
        with self._changing:
            try:
                taken = _try_lock(connection := self._lock_connection(), key)
            except psycopg.OperationalError:  # The server restarted while this process was idle.
                taken = _try_lock(connection := self._lock_connection(), key)
            if taken:
                self._locked_on[thread] = connection
            self._hang_up_if_idle()
            return taken

    def _release(self, thread: str, key: int) -> None:
        with self._changing:
            with suppress(psycopg.OperationalError):  # A lost connection has released it already.
                self._locked_on.pop(thread).execute("SELECT pg_advisory_unlock(%s)", (key,))
            self._hang_up_if_idle()

    def _hang_up_if_idle(self) -> None:
        """Whoever passes a saver in does not expect to have to close the agent."""
        if self.given is not None and self._locking is not None and not self._locked_on:
            self._locking.close()

    def _lock_connection(self) -> Connection:
        if self._locking is None or self._locking.closed:
            self._locking = self._new_connection()
            self._locking.execute(_KEEPALIVE)
        return self._locking

    def _new_connection(self) -> Connection:
        if self.given is None:
            return psycopg.connect(self._url, **_OPTIONS)
        source = self.inner.conn
        if isinstance(source, psycopg.BaseConnection):
            return psycopg.connect(source.info.dsn, password=source.info.password or None, **_OPTIONS)
        url, options = (drive(SYNC.call(each)) if callable(each) else each for each in (source.conninfo, source.kwargs))
        return psycopg.connect(url, **(options or {}) | _OPTIONS)


class _Guarded(Bridge):
    """Stops saving once the thread's lock is lost, since another worker may have taken it."""

    def __init__(self, inner: Any, locking: Connection | None, revive: Callable[[], None] | None) -> None:
        super().__init__(inner)
        self._locking, self._revive = locking, revive

    async def forward(self, mode: Mode, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if mode.is_async and self._sync_only:  # One trip to a thread serves the check and the save.
            return await mode.call(lambda: drive(self.forward(SYNC, name, *args, **kwargs)))
        saves = name in ("put", "put_writes")
        if name == "put":
            args = (args[0], _inlined(args[1]), *args[2:])
        if saves and self._locking is not None:
            await mode.call(_check_lock, self._locking, args[0]["configurable"]["thread_id"])
        try:
            return await super().forward(mode, name, *args, **kwargs)
        except psycopg.OperationalError:  # The pool's idle connections may be from before a restart.
            if saves or self._revive is None:
                raise
        await mode.call(self._revive)
        return await super().forward(mode, name, *args, **kwargs)


def _inlined(checkpoint: Any) -> Any:
    """The savers keep text in a checkpoint's own row. Bytes go to another table, and cost a join for each read."""
    channels = checkpoint["channel_values"]
    if not isinstance(record := channels.get(STATE), bytes) or len(record) > _INLINE:
        return checkpoint
    return checkpoint | {"channel_values": channels | {STATE: b64encode(record).decode()}}


def _check_lock(connection: Connection, thread: str) -> None:
    try:
        connection.execute("")
    except psycopg.OperationalError as error:
        message = f"the lock on thread {thread!r} was lost with its connection. Resume the thread."
        raise psycopg.OperationalError(message) from error


def _try_lock(connection: Connection, key: int) -> bool:
    row = connection.execute("SELECT pg_try_advisory_lock(%s) AS taken", (key,)).fetchone()
    return bool(row and row["taken"])
