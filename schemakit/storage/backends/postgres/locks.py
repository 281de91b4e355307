"""Threads' locks, on the few connections that all of a process's agents share."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar
from weakref import WeakValueDictionary, finalize

import psycopg
from psycopg.pq import TransactionStatus

from schemakit.storage.backends.hold import Hold
from schemakit.storage.backends.postgres.connection import LockingConnection
from schemakit.storage.backends.postgres.cursor import Statement
from schemakit.storage.backends.store import busy, digest

T = TypeVar("T")
Work = Callable[[LockingConnection], T]

_shared: WeakValueDictionary[object, SharedConnections] = WeakValueDictionary()
_sharing = threading.Lock()


@dataclass(eq=False)
class ThreadLock:
    """An advisory lock on one thread. It lasts no longer than its connection."""

    schema: str | None
    thread: str
    key: int
    connection: LockingConnection
    fetched: list[Statement] = field(default_factory=list)
    """The reads that came with the lock, for as long as nothing has been saved."""
    last_checkpoint: str | None = None
    """The id of the checkpoint that ends the run, once that is known."""
    is_released: bool = False
    """Whether nothing more may be saved under the lock."""

    def run(self, work: Work[T]) -> T:
        """Work on the lock's own connection, where nothing can be saved once another worker has the thread."""
        lost = f"the lock on thread {self.thread!r} was lost with its connection. Resume the thread."
        if self.connection.closed:
            raise psycopg.OperationalError(lost)

        def under_lock(connection: LockingConnection) -> T:
            if self.is_released:  # The run has ended or was cancelled while this waited.
                raise psycopg.OperationalError(f"the run that held thread {self.thread!r} has ended.")
            connection.fetched = self.fetched
            return work(connection)

        try:
            return self.connection.in_turn(under_lock)
        except psycopg.Error as error:
            if self.connection.closed:
                raise psycopg.OperationalError(lost) from error
            raise

    def save_last(self, save: Work[T], connection: LockingConnection) -> T:
        """Work that frees the lock in the round trip of a save."""
        with connection.collecting() as statements:
            result = save(connection)
        try:
            connection.commit_and_unlock(statements, self.key)
        except KeyboardInterrupt:  # Unless the server was stopped in time, the thread may be another's by now.
            self.is_released |= connection.info.transaction_status != TransactionStatus.INERROR
            raise
        self.is_released = True
        return result

    def release(self) -> None:
        self.is_released = True
        try:
            self._unlock()
        finally:
            self.connection.users.discard(self)

    def _is_held(self) -> bool:
        return self.connection.owners.get(self.key) is self and not self.connection.closed

    def _unlock(self) -> None:
        if not self._is_held():
            return
        try:  # The turn before this one may be the last save, after which the key may be another run's.
            self.connection.in_turn(lambda connection: connection.unlock(self.key) if self._is_held() else None)
        except BaseException as error:  # Ctrl-C has ended the wait, or the garbage collector is inside a turn.
            threading.Thread(target=self._unlock, daemon=True).start()
            if not isinstance(error, psycopg.Error):
                raise


class SharedConnections:
    """A process's connections to one database. Unlike a pool's, each serves many runs at once, so none waits for one.

    Behind a pooler there is only one, since each that holds a lock takes a server's connection from everybody else.
    """

    def __init__(self, conninfo: str, size: int) -> None:
        self.conninfo = conninfo
        self._size = self._allowed = size
        self._open: list[LockingConnection] = []
        self.choosing = threading.RLock()
        self.preparing = threading.Lock()
        """Held while the tables are made. A second maker might wait for a pooler's connection that a run has taken."""
        finalize(self, _close_unused, self._open)

    def run(self, work: Work[T]) -> T:
        """Work that needs no lock and may be repeated, as it is if the server has dropped an idle connection."""
        retries = self._size
        while True:
            connection = self._least_used(user := object())
            try:
                return connection.in_turn(work)
            except psycopg.Error:
                if not connection.closed or not retries:
                    raise
                retries -= 1
            finally:
                connection.users.discard(user)

    def lock(
        self, schema: str | None, thread: str, hold: Hold, read: Work[object] = lambda connection: None
    ) -> ThreadLock:
        """Take the thread, or raise `ThreadBusy`. What `read` asks for is fetched in the same round trip."""
        # Locks belong to the whole database. In `public`, version 0.1 has the same keys.
        key = int((digest(thread) if schema in (None, "public") else digest(schema, thread))[:15], 16)

        def attempt(connection: LockingConnection) -> ThreadLock | None:
            with connection.collecting() as reads:
                read(connection)
            hold.on_release((lock := ThreadLock(schema, thread, key, connection)).release)
            if (fetched := connection.try_lock(key, lock, reads)) is None:
                return None
            lock.fetched = fetched
            connection.users.add(lock)
            return lock

        # The server frees a killed process's locks a moment after its death.
        for pause in (0.01, 0.02, 0.04, 0):
            if lock := self.run(attempt):
                return lock
            time.sleep(pause)
        raise busy(thread)

    def close_unused(self) -> None:
        with self.choosing:
            _close_unused(self._open)

    def _least_used(self, user: object) -> LockingConnection:
        with self.choosing:
            self._open[:] = [connection for connection in self._open if not connection.closed]
            if not self._open:
                self._allowed = self._size
                self._open.append(LockingConnection.to(self.conninfo))
            elif len(self._open) < self._allowed and all(each.users and each.is_direct for each in self._open):
                try:
                    self._open.append(LockingConnection.to(self.conninfo))
                except psycopg.OperationalError:  # The server has no more to give.
                    self._allowed = len(self._open)
            connection = min(self._open, key=lambda each: len(each.users))
            connection.users.add(user)
            return connection


def connections_to(conninfo: str, size: int) -> SharedConnections:
    """They last for as long as something refers to them."""
    defaults = frozenset((name, os.environ[name]) for name in os.environ if name.startswith("PG"))  # libpq reads these.
    with _sharing:
        if (connections := _shared.get(key := (conninfo, size, defaults))) is None:
            connections = _shared[key] = SharedConnections(conninfo, size)
        return connections


def _close_unused(connections: list[LockingConnection]) -> None:
    for connection in connections:
        if not connection.users:
            connection.close()


def _after_fork() -> None:
    global _sharing
    _sharing = threading.Lock()
    for connections in _shared.values():
        connections.choosing, connections.preparing = threading.RLock(), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
