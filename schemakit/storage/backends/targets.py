"""From what `checkpointer=` was given to a store."""

from __future__ import annotations

import os
import re
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver

from schemakit.errors import SchemaError
from schemakit.storage.backends.journal import JournalStore
from schemakit.storage.backends.memory import MemoryStore
from schemakit.storage.backends.store import Database, Store, Target

# Looser than libpq's grammar, so that a string with a slip in it is refused, and does not name a file.
_has_keywords = re.compile(
    r"\s*(\w+\s*=.*[\s;])?(host|hostaddr|port|dbname|user|password|passfile|service|options|ssl\w+)\s*=", re.I | re.S
).match


def open_store(target: Target, *, exclusive: bool = False) -> Store:
    """Anyone may delete a saver's checkpoints, unless it is said to be `exclusive` to schemakit."""
    if isinstance(target, Database | Store):
        return target.store if isinstance(target, Database) else target
    store = _new_store(target)
    store.exclusive = exclusive or not isinstance(target, BaseCheckpointSaver)
    return store


def _new_store(target: str | os.PathLike[str] | BaseCheckpointSaver[Any]) -> Store:
    if target == ":memory:":
        return MemoryStore()
    if (database := _database_of(target)) == "sqlite":
        from schemakit.storage.backends.sqlite import SqliteStore

        return SqliteStore(target)
    if database == "postgres":
        try:
            from schemakit.storage.backends.postgres.given import GivenPostgresStore
            from schemakit.storage.backends.postgres.store import PostgresStore
        except ImportError as error:
            raise SchemaError("a PostgreSQL URL needs schemakit's 'postgres' extra.") from error
        if isinstance(target, BaseCheckpointSaver):
            return GivenPostgresStore(target)
        return PostgresStore(os.fspath(target))
    assert isinstance(target, BaseCheckpointSaver)
    return Store(target) if isinstance(target, InMemorySaver) else JournalStore(target)


def _database_of(target: object) -> str | None:
    if isinstance(target, BaseCheckpointSaver):  # By name, so that no driver is imported for it.
        modules = " ".join(cls.__module__ for cls in type(target).__mro__)
        return next((name for name in ("sqlite", "postgres") if f"langgraph.checkpoint.{name}" in modules), None)
    if not isinstance(target, str | os.PathLike) or target == "":
        found = type(target).__name__ if target != "" else "an empty string"
        raise SchemaError(f"checkpointer= takes a SQLite path, a PostgreSQL URL or a saver, not {found}.")
    if is_keyword_string(target):
        return "postgres"
    scheme, is_url, _ = os.fspath(target).partition("://")
    if is_url and scheme not in ("postgresql", "postgres"):
        raise SchemaError(f"checkpointer= takes a SQLite path or a postgresql:// URL, not a {scheme}:// URL.")
    return "postgres" if is_url else "sqlite"


def is_keyword_string(target: object) -> bool:
    """Whether this is libpq's other kind of connection string, as in "host=db dbname=shop"."""
    return isinstance(target, str) and bool(_has_keywords(target))
