"""Where threads live: a SQLite path, a PostgreSQL URL, any LangGraph saver, or memory. One writer a thread."""

from __future__ import annotations

import asyncio
import os
import re
import sqlite3
import threading
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver

from schemakit.errors import SchemaError, StoredStateError, ThreadBusy
from schemakit.graph.storage.bridge import Bridge
from schemakit.modes import Mode

_storable_id = re.compile(r"(?!\$id:)[^\x00\ud800-\udfff]{1,512}").fullmatch

Release = Callable[[], None]
Target = str | os.PathLike[str] | BaseCheckpointSaver[Any]

# Two agents on one saver must see each other's runs.
_busy_on: WeakKeyDictionary[Any, dict[str, object]] = WeakKeyDictionary()


class Store(Bridge):
    """A saver that can also reserve a thread. This base class does so within the process."""

    blocks = False
    """Whether reserving a thread waits for a disk or a network."""

    def __init__(self, inner: BaseCheckpointSaver[Any]) -> None:
        super().__init__(inner)
        self._busy = _busy_on.setdefault(inner, {})

    def for_thread(self, thread: str) -> BaseCheckpointSaver[Any]:
        """The saver that one run uses."""
        return self.inner

    def reserve(self, thread: str) -> Release:
        """Take the thread, or raise `ThreadBusy`. It never waits."""
        token = object()
        if self._busy.setdefault(thread, token) is not token:
            raise busy(thread)
        try:
            unlock = self._lock(thread)
        except BaseException:
            del self._busy[thread]
            raise

        def release() -> None:
            try:
                unlock()
            finally:
                del self._busy[thread]

        return release

    async def take(self, mode: Mode, thread: str) -> Release:
        """`reserve`, off the event loop if that would block it."""
        if not (mode.is_async and self.blocks):
            return self.reserve(thread)
        reserving = asyncio.ensure_future(mode.call(self.reserve, thread))
        try:
            release: Release = await asyncio.shield(reserving)
        except asyncio.CancelledError:  # The worker goes on, and nobody would release what it takes.
            reserving.add_done_callback(lambda done: done.cancelled() or done.exception() or done.result()())
            raise
        return release

    async def remove(self, mode: Mode, thread: str) -> None:
        release = await self.take(mode, thread)
        try:
            await mode.method(self, "delete_thread", thread)
        finally:
            release()

    def close(self) -> None:
        """Release the connections that this store opened. A later use opens new ones."""

    def _lock(self, thread: str) -> Release:
        """Keep other processes off the thread."""
        connection = getattr(self.inner, "conn", None)
        if isinstance(connection, sqlite3.Connection):
            with self.inner.lock:  # type: ignore[attr-defined]
                path = connection.execute("PRAGMA database_list").fetchone()[2]
            if path:
                return _lock_file(Path(path), thread)
        return lambda: None


class Connected(Store):
    """A store that connects on first use."""

    blocks = True

    def __init__(self) -> None:
        self._busy = {}
        self._sync_only = True
        self._saver: Any = None
        self._opening = threading.Lock()

    @property
    def inner(self) -> Any:  # type: ignore[override]
        if self._saver is None:
            with self._opening:
                self._saver = self._saver or self._connect()
        return self._saver

    def with_allowlist(self, extra_allowlist: Any) -> Any:
        return self

    def close(self) -> None:
        saver, self._saver = self._saver, None
        if saver is not None:
            saver.conn.close()

    def _connect(self) -> BaseCheckpointSaver[Any]:
        raise NotImplementedError


class SqliteStore(Connected):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = Path(path).expanduser().resolve()

    def _connect(self) -> BaseCheckpointSaver[Any]:
        from filelock import FileLock
        from langgraph.checkpoint.sqlite import SqliteSaver

        # Two processes that both switch a new database to WAL fail at once, whatever their timeout.
        with FileLock(_locks_of(self.path) / "setup"):
            try:
                saver = SqliteSaver(sqlite3.connect(self.path, timeout=60, check_same_thread=False))
                saver.setup()
            except sqlite3.DatabaseError as error:
                raise StoredStateError(f"{self.path} cannot be opened as a SQLite database: {error}.") from error
        return saver

    def _lock(self, thread: str) -> Release:
        return _lock_file(self.path, thread)


class MemoryStore(Store):
    """Threads that last as long as the process. Each has a saver of its own, so that dropping one costs nothing."""

    def __init__(self) -> None:
        super().__init__(InMemorySaver())
        self._threads: dict[str, BaseCheckpointSaver[Any]] = {}

    def for_thread(self, thread: str) -> BaseCheckpointSaver[Any]:
        return self._threads.get(thread) or self.inner

    def delete_thread(self, thread_id: str) -> None:
        self._threads.pop(thread_id, None)

    async def adelete_thread(self, thread_id: str) -> None:
        self.delete_thread(thread_id)

    def _lock(self, thread: str) -> Release:
        saver = self._threads.get(thread) or self._threads.setdefault(thread, InMemorySaver())

        def drop_if_empty() -> None:
            if not any(saved for spaces in saver.storage.values() for saved in spaces.values()):  # type: ignore[attr-defined]
                self.delete_thread(thread)

        return drop_if_empty


def open_store(target: Target) -> Store:
    if isinstance(target, Store):
        return target
    if isinstance(target, BaseCheckpointSaver):
        return Store(target)
    if not isinstance(target, str | os.PathLike):
        raise SchemaError(
            f"checkpointer= takes a SQLite path, a PostgreSQL URL or a saver, not {type(target).__name__}."
        )
    scheme, is_url, _ = os.fspath(target).partition("://")
    if not is_url:
        return MemoryStore() if target == ":memory:" else SqliteStore(target)
    if scheme not in ("postgresql", "postgres"):
        raise SchemaError(f"checkpointer= takes a SQLite path or a postgresql:// URL, not a {scheme}:// URL.")
    try:
        from schemakit.graph.storage.postgres import PostgresStore
    except ImportError as error:
        raise SchemaError("a PostgreSQL URL needs schemakit's 'postgres' extra.") from error
    return PostgresStore(os.fspath(target))


def thread_key(thread: object) -> str:
    """The id under which a thread is stored: its own, unless some database could not hold that."""
    text = str(thread)
    return text if _storable_id(text) else "$id:" + digest(text)


def digest(*parts: object) -> str:
    return blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


def busy(thread: str) -> ThreadBusy:
    return ThreadBusy(f"thread {thread!r} is in use by another run. Try again when that run has ended.")


def _locks_of(database: Path) -> Path:
    return database.with_name(database.name + ".locks")


def _lock_file(database: Path, thread: str) -> Release:
    from filelock import FileLock, Timeout

    lock = FileLock(_locks_of(database) / digest(thread), blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise busy(thread) from None
    return lock.release
