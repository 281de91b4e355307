"""Finding and compacting threads in PostgreSQL."""

from __future__ import annotations

import json
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psycopg
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.postgres import PostgresSaver
from psycopg.rows import tuple_row

from schemakit.modes import Mode
from schemakit.storage.backends.catalog import ADDED, Label, Search, Survivor
from schemakit.storage.backends.postgres.locks import ThreadLock
from schemakit.storage.backends.postgres.tables import SCHEMA, inlined, plain_connection, use_schema
from schemakit.storage.backends.sql_catalog import Row, SqlCatalog

log = logging.getLogger("schemakit")

Connection = psycopg.Connection[Any]
Read = Callable[[Callable[[Connection], list[Row]]], list[Row]]
"""Does work that may be repeated, on a connection that finds the tables."""

PATIENCE = 5
"""For how many seconds a search waits for its indexes. They are then finished in the background."""

_MAY_INDEX = f"""SELECT quote_ident({SCHEMA}) FROM pg_class c WHERE oid = 'checkpoints'::regclass
AND pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relnamespace, 'CREATE')
AND current_setting('transaction_read_only') = 'off' AND NOT EXISTS (SELECT FROM pg_stat_progress_create_index
WHERE datname = current_database() AND (relid IS NULL OR relid IN (c.oid, 'checkpoint_writes'::regclass)))"""
_INDEXES = """SELECT relname, indisvalid FROM pg_index JOIN pg_class ON oid = indexrelid
WHERE indrelid IN ('checkpoints'::regclass, 'checkpoint_writes'::regclass)"""
_ORPHANS = """DELETE FROM checkpoint_writes WHERE thread_id = %s
AND (checkpoint_ns, checkpoint_id) NOT IN (SELECT * FROM unnest(%s::text[], %s::text[]))"""
_AT = "thread_id = %s AND checkpoint_ns = %s AND checkpoint_id = %s"
_WRITE = f"{_AT} AND task_id = %s AND idx = %s"

_building: dict[tuple[int, str], threading.Thread] = {}
"""The thread that last made indexes, for each process and database."""


class PostgresReader(SqlCatalog):
    """The threads of a PostgreSQL database, for searches alone."""

    writes = "checkpoint_writes"
    metadata = "metadata::text"

    def __init__(self, saver: BaseCheckpointSaver[Any], read: Read) -> None:
        super().__init__(saver)
        self._read = read

    async def rows(self, mode: Mode, query: str, values: Sequence[object] = ()) -> list[Row]:
        def work(connection: Connection) -> list[Row]:
            with connection.cursor(row_factory=tuple_row) as cursor:  # The best plan depends on the values.
                return cursor.execute(query.replace("?", "%s"), values, prepare=False).fetchall()

        rows: list[Row] = await mode.call(self._read, work)
        return rows

    def has_label(self, key: str, value: Label) -> tuple[str, str]:
        return "metadata @> ?::jsonb", json.dumps({key: value})


class PostgresCatalog(PostgresReader):
    """The threads of a store on PostgreSQL."""

    def __init__(
        self, saver: BaseCheckpointSaver[Any], read: Read, conninfo: str, locks: Mapping[str, ThreadLock]
    ) -> None:
        super().__init__(saver, read)
        self._conninfo, self._locks = conninfo, locks

    def indexes(self, search: Search) -> dict[str, str]:
        labels = "checkpoints USING gin (metadata jsonb_path_ops) WHERE checkpoint_ns = ''"
        return super().indexes(search) | ({"schemakit_labels": labels} if search.labels else {})

    async def index(self, mode: Mode, search: Search) -> None:
        is_valid: dict[str, bool] = dict(await self.rows(mode, _INDEXES))
        missing = {name: on for name, on in self.indexes(search).items() if not is_valid.get(name)}
        if missing and (allowed := await self.rows(mode, _MAY_INDEX)):
            if (earlier := _building.get(key := (os.getpid(), self._conninfo))) and earlier.is_alive():
                return
            work = (allowed[0][0], missing, is_valid.keys() & missing)
            builder = _building[key] = threading.Thread(
                target=self._build, args=work, name="schemakit-indexes", daemon=True
            )
            builder.start()
            await mode.call(builder.join, PATIENCE)

    def _build(self, schema: str, missing: dict[str, str], abandoned: set[str]) -> None:
        """Concurrently, so that no save waits. That in turn waits for every older transaction, however long."""
        try:
            with plain_connection(self._conninfo) as connection:
                for name, on in missing.items():
                    if name in abandoned:
                        connection.execute(f"DROP INDEX CONCURRENTLY IF EXISTS {schema}.{name}")
                    connection.execute(f"CREATE INDEX CONCURRENTLY IF NOT EXISTS {name} ON {schema}.{on}")
        except psycopg.Error as error:
            log.warning("an index for listing threads could not be made, and the next list tries again: %s", error)

    async def replace(self, mode: Mode, thread: str, survivors: Sequence[Survivor]) -> None:
        await mode.call(self._replace, thread, survivors, self._locks[thread])

    def _replace(self, thread: str, survivors: Sequence[Survivor], lock: ThreadLock) -> None:
        with plain_connection(self._conninfo) as connection, connection.transaction():
            use_schema(connection, lock.schema)
            saver = PostgresSaver(connection, serde=self.saver.serde)
            for table in ("checkpoints", "checkpoint_blobs"):
                connection.execute(f"DELETE FROM {table} WHERE thread_id = %s", (thread,))
            kept = [each.namespace for each in survivors], [each.checkpoint["id"] for each in survivors]
            connection.execute(_ORPHANS, (thread, *kept))
            for each in survivors:
                versions = each.checkpoint["channel_versions"]
                saver.put(each.config(thread), inlined(each.checkpoint), each.metadata, versions)
                self._revise(connection, thread, each)
                saver.put_writes(each.own_config(thread), each.added, ADDED)
            lock.run(lambda holder: holder.commit_with())  # Had the lock been lost, a run might have added a step.

    def _revise(self, connection: Connection, thread: str, survivor: Survivor) -> None:
        at = (thread, survivor.namespace, survivor.checkpoint["id"])
        for row in connection.execute(f"SELECT * FROM checkpoint_writes WHERE {_AT}", at).fetchall():
            old, write = (row["type"], row["blob"]), (*at, row["task_id"], row["idx"])
            if (new := survivor.rewritten(self.saver.serde, row["channel"], old)) is None:
                connection.execute(f"DELETE FROM checkpoint_writes WHERE {_WRITE}", write)
            elif new != old:
                connection.execute(f"UPDATE checkpoint_writes SET type = %s, blob = %s WHERE {_WRITE}", (*new, *write))
