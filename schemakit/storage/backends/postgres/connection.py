"""One connection that holds advisory locks and saves in one round trip, directly or through a pooler."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar
from weakref import WeakSet

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row

from schemakit.storage.backends.postgres.cursor import BatchingCursor, Row, Statement

T = TypeVar("T")

HEARTBEAT = 0.5
"""Seconds between the commits that keep a pooler and its server from taking a transaction for abandoned."""

# By default the server would keep the locks of a machine that has vanished for two hours.
_GREETING = """SELECT set_config(name, value, false)
FROM (VALUES ('tcp_keepalives_idle', '30'), ('tcp_keepalives_interval', '10'), ('tcp_keepalives_count', '3'))
AS wanted (name, value) WHERE pg_backend_pid() = %s"""
_FRESH_READS = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
"""At a stricter level, the reads that follow a lock would see the database as it was just before that."""
_LOCK = "SELECT 1 WHERE pg_try_advisory_lock({})"
_UNLOCK = "SELECT pg_advisory_unlock({})"
_PATIENCE = "SET LOCAL idle_in_transaction_session_timeout = '60s'"
_RENEWAL = ("COMMIT AND CHAIN", _PATIENCE)

_open: WeakSet[LockingConnection] = WeakSet()
_forks = 0


class LockingConnection(psycopg.Connection[Any]):
    """A connection that holds the locks of any number of threads, and that callers use in turns.

    A pooler lends a server's connection for one transaction, and closes it if the client dies inside one. So behind a
    pooler this is in a transaction for as long as it holds a lock, and each commit starts the next.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_direct = False
        self.users: set[object] = set()
        self.batch: list[Statement] | None = None
        self.fetched: list[Statement] = []
        self.owners: dict[int, object] = {}
        """By key, who has each lock, from before it is asked for until it has been given up."""
        self._turns = threading.RLock()
        self._is_in_turn = False
        self._unlocked = threading.Event()

    @classmethod
    def to(cls, conninfo: str) -> Self:
        for retries in (2, 1, 0):
            forks = _forks
            connection = cls.connect(conninfo, autocommit=True, row_factory=dict_row, cursor_factory=BatchingCursor)
            _open.add(connection)
            if forks == _forks or not retries:
                break
            connection.close()  # A process that was forked meanwhile has the socket, and does not know it.
        # A pooler cannot tell a client which process will serve it, and makes an id up.
        connection.is_direct = bool(connection.execute(_GREETING, (connection.info.backend_pid,)).fetchall())
        if not connection.is_direct:
            connection.prepare_threshold = None
        return connection

    def in_turn(self, work: Callable[[Self], T]) -> T:
        """Work with sole use of the connection. Its failure leaves the locks of the others as they are.

        As a context manager it could keep the turn for good, if Ctrl-C came just as the block began or ended.
        """
        with self._turns:
            if self._is_in_turn:
                raise psycopg.OperationalError("an abandoned run was collected as garbage while another was saving.")
            try:
                self._is_in_turn = True
                result = work(self)
                self._is_in_turn, self.fetched = False, []
            except BaseException:
                try:
                    self.batch = None
                    self._recover()
                finally:
                    self._is_in_turn, self.fetched = False, []
                raise
        return result

    def try_lock(self, key: int, owner: object, reads: Sequence[Statement] = ()) -> list[Statement] | None:
        """None if another has the lock. Otherwise the `reads` with their rows, which came in the same round trip."""
        if key in self.owners:  # The server would grant it again.
            return None
        start = [] if self.owners else self._while_locked()[0]
        texts = [read.text(self) for read in reads]
        try:
            self.owners[key] = owner
            is_granted, *found = self._send(*start, _FRESH_READS, _LOCK.format(key), *texts)
            if not is_granted:
                self._forget(key)
                return None
            if len(self.owners) == 1 and not self.is_direct:
                self._unlocked = threading.Event()
                threading.Thread(target=self._beat, args=(self._unlocked,), name="schemakit-locks", daemon=True).start()
            return [read._replace(rows=rows) for read, rows in zip(reads, found, strict=True)]
        except BaseException:  # It may have been granted all the same.
            self._recover()
            self.unlock(key)
            raise

    def unlock(self, key: int) -> None:
        try:
            self._forget(key, _UNLOCK.format(key))
        except BaseException as error:  # Nothing else is sure to free it.
            self.close()
            if not isinstance(error, psycopg.Error):
                raise

    @contextmanager
    def collecting(self) -> Iterator[list[Statement]]:
        """Gives the statements of the block, which are not sent."""
        outer, self.batch = self.batch, (own := list[Statement]())
        try:
            yield own
        finally:
            if self.batch is own:  # After Ctrl-C, it may be the garbage collector that gets here, in another's turn.
                self.batch = outer

    @contextmanager
    def pipeline(self) -> Iterator[None]:  # type: ignore[override]
        """Send the block's statements as one message and commit them. A real pipeline sends each on its own."""
        with self.collecting() as statements:
            yield
        if self.batch is None:
            self.commit_with(statements)
        else:
            self.batch += statements

    def commit_with(self, statements: Sequence[Statement] = ()) -> None:
        self._send(*(each.text(self) for each in statements), *(_RENEWAL if self._is_pinned else ()))

    def commit_and_unlock(self, statements: Sequence[Statement], key: int) -> None:
        """If the statements fail, the lock stays."""
        texts = [each.text(self) for each in statements]
        # Left to itself, a message commits at its end, by when the next worker might have read the thread.
        committed = [*texts, *_RENEWAL] if self._is_pinned else ["BEGIN", *texts, "COMMIT"]
        self._forget(key, *committed, _UNLOCK.format(key))

    @property
    def _is_pinned(self) -> bool:
        return bool(self.owners) and not self.is_direct

    def _while_locked(self) -> tuple[list[str], list[str]]:
        """The statements that go before the first lock, and those that go after the last."""
        if not self.is_direct:
            return ["BEGIN ISOLATION LEVEL READ COMMITTED", _PATIENCE], ["COMMIT"]
        if self.info.server_version < 140000:
            return [], []
        return ["SET idle_session_timeout = 0"], ["RESET idle_session_timeout"]

    def _forget(self, key: int, *statements: str) -> None:
        if is_last := self.owners.keys() <= {key}:
            statements += tuple(self._while_locked()[1])
        if statements:
            self._send(*statements)
        if is_last:
            self._unlocked.set()
        self.owners.pop(key, None)

    def _beat(self, unlocked: threading.Event) -> None:
        while not unlocked.wait(HEARTBEAT) and not self.closed:
            with suppress(psycopg.Error):
                self.in_turn(LockingConnection.commit_with)

    def _recover(self) -> None:
        if self.info.transaction_status == TransactionStatus.INERROR:
            with suppress(psycopg.Error):
                self._send(*(("ROLLBACK AND CHAIN", _PATIENCE) if self._is_pinned else ("ROLLBACK",)))
        expected = TransactionStatus.INTRANS if self._is_pinned else TransactionStatus.IDLE
        if self.info.transaction_status != expected:
            self.close()

    def _send(self, *statements: str) -> list[list[Row]]:
        """Gives the rows of each statement that is a query."""
        cursor = self.execute(";".join(statements), prepare=False)
        found = []
        while True:
            if cursor.rownumber is not None:
                found.append(cursor.fetchall())
            if not cursor.nextset():
                return found


def _count_fork() -> None:
    global _forks
    _forks += 1


def _drop_sockets() -> None:
    """A forked process's copy of a socket would keep its parent's locks after the parent's death."""
    for connection in _open:
        if not connection.closed:
            with open(os.devnull, "wb") as nowhere:  # Closing says goodbye, which must not reach the server.
                os.dup2(nowhere.fileno(), connection.fileno())
            connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork, after_in_child=_drop_sockets)
