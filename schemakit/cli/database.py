"""A database of threads, opened so that nothing can be written to it."""

import re
import shlex
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from schemakit.cli.targets import BadInput
from schemakit.errors import SchemaError
from schemakit.storage.backends.catalog import Catalog
from schemakit.storage.backends.sqlite_catalog import SqliteCatalog
from schemakit.storage.backends.targets import is_keyword_string

_PROBE = "SELECT thread_id FROM checkpoints LIMIT 1"
_PASSWORD_IN_URL = re.compile(r"(://[^:/]*:)(.*)(?=@)|(password=)([^&]*)")
_PASSWORD_IN_KEYWORDS = re.compile(r"(password\s*=\s*)('(?:\\.|[^'\\])*'|(?:\\.|\S)*)", re.I | re.S)


@contextmanager
def read_only(target: str, serde: SerializerProtocol | None = None) -> Iterator[Catalog]:
    scheme, is_url, _ = ("postgresql://" if is_keyword_string(target) else target).partition("://")
    if is_url and scheme not in ("postgresql", "postgres"):
        raise BadInput(f"a database is a SQLite path or a postgresql:// URL, not a {scheme}:// URL.")
    # By default LangGraph imports and calls whatever class a stored value names.
    serde = serde or JsonPlusSerializer(allowed_msgpack_modules=None)
    with (_postgres if is_url else _sqlite)(target, serde) as catalog:
        yield catalog


def without_password(text: str, url: str | None) -> str:
    """The text without the connection string's password, whether it is alone or in the string, quoted or not."""
    if not url:
        return text
    pattern = _PASSWORD_IN_KEYWORDS if is_keyword_string(url) else _PASSWORD_IN_URL
    shown = pattern.sub(lambda found: f"{found[1] or found[3]}***", url)
    text = text.replace(shlex.quote(url), shlex.quote(shown) if shlex.quote(url) != url else shown).replace(url, shown)
    for password in filter(None, (found[2] or found.groups()[-1] for found in pattern.finditer(url))):
        text = re.sub(rf"(?<=[:=\"']){re.escape(password)}", "***", text)
    return text


@contextmanager
def _sqlite(target: str, serde: SerializerProtocol) -> Iterator[Catalog]:
    from langgraph.checkpoint.sqlite import SqliteSaver

    if not (path := Path(target).expanduser().resolve()).is_file():
        raise BadInput(f"there is no database at {target}.")
    # With no write-ahead log nobody has the database open, and a mere reader would create one and leave it behind.
    idle = not path.with_name(path.name + "-wal").exists()
    try:
        uri = f"{path.as_uri()}?mode=ro&immutable={int(idle)}"
        with closing(sqlite3.connect(uri, uri=True, timeout=60, check_same_thread=False)) as connection:
            connection.execute(_PROBE).fetchall()
            yield SqliteCatalog(SqliteSaver(connection, serde=serde), lambda: nullcontext(connection))
    except sqlite3.DatabaseError as error:
        raise BadInput(f"{target} is not a database of threads: {error}.") from None


@contextmanager
def _postgres(url: str, serde: SerializerProtocol) -> Iterator[Catalog]:
    try:
        import psycopg
        from langgraph.checkpoint.postgres import PostgresSaver
        from psycopg.rows import dict_row

        from schemakit.storage.backends.postgres.catalog import PostgresReader
        from schemakit.storage.backends.postgres.conninfo import checked
    except ImportError:
        raise BadInput("a PostgreSQL URL needs schemakit's 'postgres' extra.") from None
    try:
        # Behind a pooler, a setting or a prepared statement that outlived the transaction would reach other clients.
        with psycopg.connect(checked(url), row_factory=dict_row, prepare_threshold=None) as connection:
            connection.read_only = True
            connection.execute(_PROBE)
            yield PostgresReader(PostgresSaver(connection, serde=serde), lambda work: work(connection))
    except SchemaError as error:
        raise BadInput(str(error)) from None
    except psycopg.Error as error:
        reason = "it holds no threads" if isinstance(error, psycopg.errors.UndefinedTable) else error
        raise BadInput(without_password(f"{url} cannot be read: {reason}", url)) from None
