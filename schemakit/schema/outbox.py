"""A child's writes for its parent: the names of the fields that it collects, and then an entry for each write.

An entry is a `Change`, or the packed form of one that was read from storage.
"""

from typing import Any

from schemakit.schema.changes import DEFERRED, NOT_PLAIN, Change, dump_change
from schemakit.schema.codec.anything import ANY
from schemakit.schema.codec.base import Shape
from schemakit.schema.codec.containers import Items, pack
from schemakit.schema.codec.unions import Nullable


class _Entry(Shape):
    """A write is packed only when it is stored."""

    def dump(self, value: Any) -> Any:
        return pack(dump_change(value)) if type(value) is Change else ANY.dump(value)

    def load(self, plain: Any) -> Any:
        return ANY.load(plain)


OUTBOX_SHAPE = Nullable(Items(list, _Entry()))


def with_entry(outbox: list[Any], change: Change) -> list[Any]:
    """In a field with no reducer, a write takes the place of those before it."""
    if change.plain is NOT_PLAIN and change.outcome is not None:  # It must be what a reload gives.
        change = Change(change.spec, "set", change.outcome, DEFERRED)
    if change.spec.reducer is None:
        outbox = [entry for entry in outbox if type(entry) is not Change or entry.spec is not change.spec]
    return [*outbox, change]
