"""Saves that wait for one SQLite connection at the same time share a commit, which is most of what a save costs."""

import sqlite3
import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from schemakit.modes import Mode

_PATIENCE = 0.25
"""Seconds that a save waits for another's commit, before it queues for the connection itself.

The garbage collector may end an abandoned run, which saves, on the very thread that has the connection.
"""


class Save:
    """The statements of one save. It takes the place of a cursor, and notes what that would have run."""

    def __init__(self) -> None:
        self.statements: list[tuple[str, list[Sequence[object]]]] = []

    def execute(self, query: str, values: Sequence[object]) -> None:
        self.executemany(query, [values])

    def executemany(self, query: str, rows: Iterable[Sequence[object]]) -> None:
        self.statements.append((query, list(rows)))


class Commits:
    """Whoever gets the connection next commits all the saves that are waiting for it."""

    def __init__(self, connection: sqlite3.Connection, lock: AbstractContextManager[object]) -> None:
        self._connection, self._lock = connection, lock
        self.waiting: dict[Save, None] = {}
        self._committing: set[Save] = set()
        self._ended = threading.Condition()

    async def make(self, mode: Mode, save: Save) -> None:
        """Return once the save is committed. It fails only by its own fault, or the database's."""
        try:
            self.waiting[save] = None
            await mode.call(self._finish, save)
        except BaseException:  # Once its caller has left, its thread may be another run's.
            with nullcontext() if mode.is_async else self._lock:
                self.waiting.pop(save, None)
            raise

    def _finish(self, save: Save) -> None:
        """Commit the save, unless the commit that is under way turns out to include it."""
        try:
            with self._ended:
                self._ended.wait_for(lambda: not self._committing or save not in self.waiting, _PATIENCE)
                if save not in self.waiting:
                    return
                self._committing.add(save)
            with self._lock:
                if save in self.waiting:
                    self._commit_with_others(save)
        finally:
            if save in self._committing:
                with self._ended:
                    self._committing.remove(save)
                    self._ended.notify_all()

    def _commit_with_others(self, save: Save) -> None:
        try:
            return self._commit(self.waiting)
        except Exception as error:  # It may be the fault of another save, unless the database is locked.
            if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                raise
        return self._commit([save])

    def _commit(self, saves: Iterable[Save]) -> None:
        with self._connection:
            if not self._connection.in_transaction:  # This may wait long, and callers may leave meanwhile.
                self._connection.execute("BEGIN IMMEDIATE")
            wanted = [save for save in list(saves) if save in self.waiting]
            for save in wanted:
                for query, rows in save.statements:
                    self._connection.executemany(query, rows)
        for save in wanted:
            self.waiting.pop(save, None)
