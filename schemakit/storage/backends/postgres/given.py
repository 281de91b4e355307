"""The store for one of LangGraph's PostgreSQL savers, sync or async, that the user has connected."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import psycopg
from langgraph.checkpoint.base import BaseCheckpointSaver
from psycopg.conninfo import make_conninfo
from psycopg.rows import tuple_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolTimeout

from schemakit.modes import SYNC, Mode, drive
from schemakit.storage.backends.bridge import Bridge
from schemakit.storage.backends.catalog import Catalog
from schemakit.storage.backends.hold import Hold
from schemakit.storage.backends.postgres.catalog import PostgresCatalog
from schemakit.storage.backends.postgres.locks import ThreadLock, connections_to
from schemakit.storage.backends.postgres.tables import SCHEMA, inlined, plain_connection, use_schema
from schemakit.storage.backends.sql_catalog import Row
from schemakit.storage.backends.store import SAVES, Lock, Store

# A lone connection cannot be replaced, so it must outlast a long step. Behind a pooler it is not the server's to end.
_SURVEY = f"""SELECT {SCHEMA}, pg_backend_pid() = %(pid)s, CASE
WHEN %(lone)s AND pg_backend_pid() = %(pid)s AND current_setting('idle_session_timeout', true) != '0'
THEN set_config('idle_session_timeout', '0', false) END"""
_NOT_LIBPQS = ("autocommit", "context", "cursor_factory", "prepare_threshold", "row_factory")
_POOLS = (ConnectionPool, AsyncConnectionPool)


class GivenPostgresStore(Store):
    """Threads on the user's saver, with their locks on one further connection that is open only while runs last."""

    blocks = True

    def __init__(self, given: BaseCheckpointSaver[Any]) -> None:
        super().__init__(given)
        self._locks: dict[str, ThreadLock] = {}

    def after_fork(self) -> None:
        super().after_fork()
        self._locks = {}

    def _saver_for(self, thread: str) -> BaseCheckpointSaver[Any]:
        return _Guarded(self.inner, self._locks.get(thread))

    async def catalog(self, mode: Mode) -> Catalog:
        schema, conninfo = await self._schema(mode), await mode.call(_conninfo_of, self.inner.conn)

        def read(work: Callable[[psycopg.Connection[Any]], list[Row]]) -> list[Row]:
            with plain_connection(conninfo) as connection, connection.transaction():
                use_schema(connection, schema)
                return work(connection)

        return PostgresCatalog(self, read, conninfo, self._locks)

    async def _locker(self, mode: Mode, *, opens: bool) -> Lock:
        return partial(self._lock_in, await self._schema(mode))

    async def _schema(self, mode: Mode) -> str | None:
        """Only the saver's own connection knows its schema, which a `SET search_path` may change at any time."""
        saver = self.inner
        is_async = isinstance(saver.conn, psycopg.AsyncConnection | AsyncConnectionPool)
        survey = partial(_survey_on_loop, saver, mode) if is_async else partial(mode.call, _survey, saver)
        schema: str | None = await _on_a_live_connection(saver, survey)
        return schema

    def _lock_in(self, schema: str | None, thread: str, hold: Hold) -> None:
        connections = connections_to(_conninfo_of(self.inner.conn), 1)
        hold.on_release(connections.close_unused)  # Whoever passes a saver in does not expect to close the agent.
        lock = connections.lock(schema, thread, hold)
        hold.on_release(partial(self._locks.pop, thread, None))
        self._locks[thread] = lock


class _Guarded(Bridge):
    """A saver that stops saving once the thread's lock is lost, since another worker may have taken it."""

    def __init__(self, inner: BaseCheckpointSaver[Any], lock: ThreadLock | None) -> None:
        super().__init__(inner)
        self._lock = lock

    async def forward(self, mode: Mode, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if mode.is_async and self._sync_only:  # One trip to a thread serves the check and the save.
            return await mode.call(lambda: drive(self.forward(SYNC, name, *args, **kwargs)))
        if name == "put":
            args = (args[0], inlined(args[1]), *args[2:])

        async def attempt() -> Any:
            if self._lock and name in SAVES:
                await mode.call(self._lock.run, lambda connection: connection.commit_with())
            return await Bridge.forward(self, mode, name, *args, **kwargs)

        return await _on_a_live_connection(self.inner, attempt)


async def _on_a_live_connection(saver: Any, attempt: Callable[[], Awaitable[Any]]) -> Any:
    """The server may have dropped any of a pool's idle connections. The pool replaces each that fails."""
    for _ in range(saver.conn.max_size if isinstance(saver.conn, _POOLS) else 0):
        try:
            return await attempt()
        except psycopg.OperationalError as error:
            if isinstance(error, PoolTimeout) or not (error.sqlstate or "57P").startswith("57P"):
                raise
    return await attempt()


def _survey(saver: Any) -> str | None:
    lone = not isinstance(saver.conn, _POOLS)
    with (
        saver.lock if lone else nullcontext(),
        nullcontext(saver.conn) if lone else saver.conn.connection() as connection,
        connection.cursor(row_factory=tuple_row) as cursor,
    ):
        cursor.execute(_SURVEY, {"pid": connection.info.backend_pid, "lone": lone}, prepare=False)
        return _schema_in(cursor.fetchone(), connection)


async def _asurvey(saver: Any) -> str | None:
    lone = not isinstance(saver.conn, _POOLS)
    async with (
        saver.lock if lone else nullcontext(),
        nullcontext(saver.conn) if lone else saver.conn.connection() as connection,
        connection.cursor(row_factory=tuple_row) as cursor,
    ):
        await cursor.execute(_SURVEY, {"pid": connection.info.backend_pid, "lone": lone}, prepare=False)
        return _schema_in(await cursor.fetchone(), connection)


async def _survey_on_loop(saver: Any, mode: Mode) -> str | None:
    """Survey an async saver, for either kind of caller."""
    if mode.is_async:
        return await _asurvey(saver)
    with suppress(RuntimeError):
        if asyncio.get_running_loop() is saver.loop:
            raise asyncio.InvalidStateError("a sync call would block the async saver's own loop. Use its async twin.")
    return asyncio.run_coroutine_threadsafe(_asurvey(saver), saver.loop).result()


def _schema_in(survey: tuple[str | None, bool, object], connection: psycopg.BaseConnection[Any]) -> str | None:
    schema, is_direct, _ = survey
    if not is_direct:  # The lock may take the very server connection on which the saver has prepared its statements.
        connection.prepare_threshold = None
    return schema


def _conninfo_of(source: Any) -> str:
    if not isinstance(source, _POOLS):
        return make_conninfo(source.info.dsn, password=source.info.password or None)
    given: list[Any] = [source.conninfo, source.kwargs]
    url, options = (drive(SYNC.call(each)) if callable(each) else each for each in given)
    return make_conninfo(url, **{name: value for name, value in (options or {}).items() if name not in _NOT_LIBPQS})
