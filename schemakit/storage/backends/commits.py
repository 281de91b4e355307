"""Saves that wait for one SQLite connection at the same time share a commit, which is most of what a save costs."""

import sqlite3
import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from schemakit.modes import Mode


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
        self._committer: int | None = None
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
        """Those whose saves another commits all go on at once, and none waits for the commit after that."""
        me = threading.get_ident()
        try:
            with self._ended:
                while self._committer not in (None, me) and save in self.waiting:
                    self._ended.wait()
                if save not in self.waiting:
                    return
                self._committer = me
            with self._lock:
                if save in self.waiting and len(self.waiting) > 1:
                    with suppress(Exception):  # Each is still waiting, and will be tried alone.
                        self._commit(list(self.waiting))
                if save in self.waiting:
                    self._commit([save])
        finally:
            with self._ended:
                if self._committer == me:
                    self._committer = None
                    self._ended.notify_all()

    def _commit(self, saves: list[Save]) -> None:
        with self._connection:
            for save in saves:
                for query, rows in save.statements:
                    self._connection.executemany(query, rows)
        for save in saves:
            self.waiting.pop(save, None)
