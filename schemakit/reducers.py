"""Reducers for `Annotated`. Any `(old, new)` callable works too."""

from schemakit.schema.reducers import add, append, merge, union, upsert

__all__ = ["add", "append", "merge", "union", "upsert"]
