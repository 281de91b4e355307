"""Finding and compacting threads in SQLite."""

from __future__ import annotations

import json
import re
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from langgraph.checkpoint.base import BaseCheckpointSaver

from schemakit.errors import StoredStateError
from schemakit.modes import Mode
from schemakit.storage.backends.catalog import ADDED, Label, Search, Survivor
from schemakit.storage.backends.sql_catalog import Row, SqlCatalog

T = TypeVar("T")

MAX_LABEL_INDEXES = 8
"""Each costs every save a little, and a caller may take its keys from a request."""

_LABEL_INDEX = "schemakit_label_"
_fits_a_path = re.compile(r"[\w .:/@-]+", re.ASCII).fullmatch
_INSERT = """INSERT INTO checkpoints
(thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, type, checkpoint, metadata) VALUES (?, ?, ?, ?, ?, ?, ?)
"""
_ADD = """INSERT INTO writes (thread_id, checkpoint_ns, checkpoint_id, task_id, idx, channel, type, value)
VALUES (?, ?, ?, ?, ?, ?, ?, ?)"""
_ORPHANS = """DELETE FROM writes WHERE thread_id = ?1
AND (checkpoint_ns, checkpoint_id) NOT IN (SELECT checkpoint_ns, checkpoint_id FROM checkpoints WHERE thread_id = ?1)"""
_WRITES = """SELECT rowid, channel, type, value FROM writes
WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"""


class SqliteCatalog(SqlCatalog):
    """The threads of a SQLite database, given a way to borrow a connection to it."""

    writes = "writes"
    metadata = "CAST(metadata AS BLOB)"

    def __init__(
        self, saver: BaseCheckpointSaver[Any], borrow: Callable[[], AbstractContextManager[sqlite3.Connection]]
    ) -> None:
        super().__init__(saver)
        self._borrow = borrow

    async def rows(self, mode: Mode, query: str, values: Sequence[object] = ()) -> list[Row]:
        return await self._run(mode, lambda connection: connection.execute(query, values).fetchall())

    def has_label(self, key: str, value: Label) -> tuple[str, str] | None:
        return (f"{_value_of(key)} = json_extract(?, '$')", json.dumps(value)) if _fits_a_path(key) else None

    async def index(self, mode: Mode, search: Search) -> None:
        made = {name for (name,) in await self.rows(mode, "SELECT name FROM sqlite_master WHERE type = 'index'")}
        room = max(0, MAX_LABEL_INDEXES - sum(name.startswith(_LABEL_INDEX) for name in made))
        keys = {_LABEL_INDEX + key.encode().hex(): key for key in search.labels if _fits_a_path(key)}
        wanted = self.indexes(search) | {
            name: f"checkpoints ({_value_of(keys[name])}, thread_id) WHERE checkpoint_ns = ''"
            for name in sorted(keys.keys() - made)[:room]
        }
        for name in wanted.keys() - made:
            try:
                await self.rows(mode, f"CREATE INDEX IF NOT EXISTS {name} ON {wanted[name]}")
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith(("SQLITE_READONLY", "SQLITE_BUSY")):
                    raise

    async def replace(self, mode: Mode, thread: str, survivors: Sequence[Survivor]) -> None:
        serde = self.saver.serde

        def replace(connection: sqlite3.Connection) -> None:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                connection.execute("DELETE FROM checkpoints WHERE thread_id = ?", (thread,))
                for each in survivors:
                    where = (thread, each.namespace, each.checkpoint["id"])
                    metadata = json.dumps(each.metadata, ensure_ascii=False).encode(errors="ignore")
                    connection.execute(_INSERT, (*where, each.parent, *serde.dumps_typed(each.checkpoint), metadata))
                    for row, channel, kind, value in connection.execute(_WRITES, where).fetchall():
                        if (new := each.rewritten(serde, channel, (kind, value))) is None:
                            connection.execute("DELETE FROM writes WHERE rowid = ?", (row,))
                        elif new != (kind, value):
                            connection.execute("UPDATE writes SET type = ?, value = ? WHERE rowid = ?", (*new, row))
                    for at, (channel, value) in enumerate(each.added):
                        connection.execute(_ADD, (*where, ADDED, at, channel, *serde.dumps_typed(value)))
                connection.execute(_ORPHANS, (thread,))

        await self._run(mode, replace)

    async def scrub(self, mode: Mode) -> None:
        """`secure_delete` would miss the copies that a row left behind when it was moved or replaced."""
        await self.rows(mode, "VACUUM")
        if (await self.rows(mode, "PRAGMA wal_checkpoint(TRUNCATE)"))[0][0]:
            raise StoredStateError(
                "the rows are gone, but their text is still in the database's files, since another connection is in "
                "the middle of a transaction. Compact again once that has ended."
            )

    async def _run(self, mode: Mode, work: Callable[[sqlite3.Connection], T]) -> T:
        def run() -> T:
            with self._borrow() as connection:
                return work(connection)

        result: T = await mode.call(run)
        return result


def _value_of(key: str) -> str:
    """An index on this must not fail the save of a row whose metadata is no JSON to SQLite, as with a NaN in it."""
    text = "CAST(metadata AS TEXT)"
    return f"""(CASE WHEN json_valid({text}) THEN json_extract({text}, '$."{key}"') END)"""
