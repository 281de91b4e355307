"""LangGraph's tables: where they are, making them if they are missing, and how a record is best kept in them."""

from __future__ import annotations

import time
from base64 import b64encode
from contextlib import suppress
from hashlib import sha256
from typing import Any

import psycopg
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.postgres import PostgresSaver
from psycopg.errors import InsufficientPrivilege, ReadOnlySqlTransaction, UndefinedTable
from psycopg.rows import dict_row

from schemakit.storage.backends.postgres.locks import SharedConnections
from schemakit.storage.backends.recent import Gap
from schemakit.storage.format.records import APART, STATE

SCHEMA = """(SELECT nspname FROM pg_namespace JOIN pg_class ON relnamespace = pg_namespace.oid
WHERE pg_class.oid = to_regclass('checkpoints'))"""
"""The schema in which a connection finds its threads, or NULL."""

_UP_TO_DATE = f"SELECT current_schema() FROM checkpoint_migrations WHERE v = %s AND current_schema() = {SCHEMA}"
_TRY_SETUP = f"SELECT 1 WHERE pg_try_advisory_xact_lock({0x736368656D61})"
_INLINE = 8192
_BLOB = f"""(SELECT blob FROM checkpoint_blobs b WHERE b.thread_id = c.thread_id AND b.checkpoint_ns = c.checkpoint_ns
AND channel = '{STATE}' AND version = checkpoint->'channel_versions'->>'{STATE}' AND b.type = 'bytes')"""
_RECORD = f"coalesce(convert_to(checkpoint->'channel_values'->>'{STATE}', 'UTF8'), {_BLOB})"
_OWN = "FROM checkpoints c WHERE thread_id = %(thread)s AND checkpoint_ns = %(namespace)s"
_WANTED = f"""SELECT checkpoint_id FROM (SELECT checkpoint_id, row_number() OVER (ORDER BY checkpoint_id DESC) AS n
FROM (SELECT checkpoint_id {_OWN} AND checkpoint_id > %(after)s AND checkpoint_id <= %(before)s
ORDER BY checkpoint_id DESC LIMIT %(reach)s OFFSET 1) latest) numbered WHERE mod(n, %(every)s) = 0"""
_DIGESTS = f"""SELECT string_agg((SELECT sha256({_RECORD}) {_OWN} AND checkpoint_id = id), '' ORDER BY place)
FROM unnest(string_to_array(%(records)s, ',')) WITH ORDINALITY AS records (id, place)"""
# A checkpoint with fields in other channels is left to the saver, which joins them.
_GAP = f"""SELECT NULL AS id, NULL AS checkpoint, ({_DIGESTS}) AS blob UNION ALL
SELECT checkpoint_id, checkpoint, {_BLOB} {_OWN} AND checkpoint_id = ANY(ARRAY({_WANTED}))
AND jsonb_typeof(checkpoint->'channel_values') = 'object' AND strpos(checkpoint->>'channel_versions', '"{APART}') = 0"""


def prepared_schema(connections: SharedConnections) -> str:
    """The schema of the tables. They are made or upgraded only if need be, which takes more rights than using them."""
    latest = (len(PostgresSaver.MIGRATIONS) - 1,)
    with suppress(UndefinedTable, InsufficientPrivilege):
        if row := connections.run(lambda connection: connection.execute(_UP_TO_DATE, latest).fetchone()):
            return str(row["current_schema"])
    with plain_connection(connections.conninfo) as connection:
        try:
            _set_up(connection)
        except (InsufficientPrivilege, ReadOnlySqlTransaction):
            if _schema_of(connection) is None:
                raise
        return str(_schema_of(connection))


def plain_connection(conninfo: str) -> psycopg.Connection[Any]:
    """A connection for work that needs a transaction of its own."""
    return psycopg.connect(conninfo, autocommit=True, row_factory=dict_row, prepare_threshold=None)


def use_schema(connection: psycopg.Connection[Any], schema: str | None) -> None:
    """Find the tables in this schema until the transaction ends."""
    if schema is not None:
        connection.execute("SELECT set_config('search_path', quote_ident(%s), true)", (schema,))


def inlined(checkpoint: Any) -> Any:
    """The savers keep text in a checkpoint's own row. Bytes go to another table, and cost a join for each read."""
    if not isinstance(record := checkpoint["channel_values"].get(STATE), bytes) or len(record) > _INLINE:
        return checkpoint
    return _with_record(checkpoint, b64encode(record).decode())


def gap_rows(gap: Gap, connection: psycopg.Connection[Any]) -> list[dict[str, Any]]:
    """The gap's checkpoints, and a row with no id that has the digests of its records."""
    return connection.execute(_GAP, gap._asdict() | {"records": ",".join(at for at, _ in gap.records)}).fetchall()


def fill(gap: Gap, connection: psycopg.Connection[Any]) -> list[CheckpointTuple] | None:
    """The gap's checkpoints, if its records are still stored."""
    rows = {row["id"]: row for row in gap_rows(gap, connection)}
    expected = b"".join(sha256(data if len(data) > _INLINE else b64encode(data)).digest() for _, data in gap.records)
    if (rows.pop(None)["blob"] or b"") != expected:
        return None
    return [
        gap.saved(at, _with_record(row["checkpoint"], row["blob"]) if row["blob"] else row["checkpoint"])
        for at, row in rows.items()
        if row["checkpoint"]
    ]


def _with_record(checkpoint: Any, record: bytes | str) -> Any:
    return checkpoint | {"channel_values": checkpoint["channel_values"] | {STATE: record}}


def _set_up(connection: psycopg.Connection[Any]) -> None:
    """In one transaction, since behind a pooler nothing longer can hold the lock."""
    saver = PostgresSaver(connection)
    saver.MIGRATIONS = [statement.replace(" CONCURRENTLY", "") for statement in saver.MIGRATIONS]
    connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    while True:
        with connection.transaction():
            if connection.execute(_TRY_SETUP).fetchone():
                return saver.setup()
        time.sleep(0.05)  # Waiting inside a statement would block a holder that builds an index concurrently.


def _schema_of(connection: psycopg.Connection[Any]) -> Any:
    return connection.execute(f"SELECT {SCHEMA} AS name").fetchall()[0]["name"]
