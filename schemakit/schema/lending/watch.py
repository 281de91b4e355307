"""Noticing which of a value's items have changed, at any depth.

Each item's mutable parts are kept beside shallow copies of them. While nothing has changed, the two hold the very same
objects, so comparing them runs in C.
"""

from collections.abc import Iterable
from itertools import chain, compress, count
from operator import methodcaller, not_
from typing import Any

from schemakit.schema.lending.parts import are_identical, is_same

Entry = tuple[Any, Any]
"""An item's parts and their snapshots. Each is a tuple, or else a lone part, which is quicker to compare."""

UNWATCHED: Entry = (), ()
_shallow = methodcaller("copy")


def entry_for(parts: list[Any]) -> Entry:
    return (parts[0], parts[0].copy()) if len(parts) == 1 else (tuple(parts), tuple(map(_shallow, parts)))


class Watch:
    """An entry for each item of a value."""

    __slots__ = ("_parts", "_snapshots")

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._snapshots: list[Any] = []

    def __getitem__(self, at: int) -> Entry:
        return self._parts[at], self._snapshots[at]

    def __setitem__(self, at: int, entry: Entry) -> None:
        self._parts[at], self._snapshots[at] = entry

    def resize(self, length: int) -> None:
        """The places that are added are `UNWATCHED`."""
        self._parts[length:] = self._snapshots[length:] = [()] * (length - len(self._parts))

    def pairs(self, at: int) -> Iterable[tuple[Any, Any]]:
        """Each part of an item, with its snapshot."""
        parts, snapshots = entry = self[at]
        return zip(parts, snapshots, strict=True) if type(parts) is tuple else (entry,)

    def changed(self, *, exact: bool) -> list[int]:
        """The places of the items that differ from their snapshots. If `exact`, 0 also differs from False."""
        parts, snapshots = self._parts, self._snapshots
        differ = () if is_same(parts, snapshots) else map(not_, map(is_same, parts, snapshots))
        changed = list(compress(count(), differ))
        if not exact:
            return changed
        others = [True] * len(parts)
        for at in changed:
            others[at] = False
        if _are_identical(list(compress(parts, others)), list(compress(snapshots, others))):
            return changed
        return [at for at, equal in enumerate(others) if not (equal and _are_identical([parts[at]], [snapshots[at]]))]


def _are_identical(parts: list[Any], snapshots: list[Any]) -> bool:
    several = list(map(tuple.__instancecheck__, parts))
    if not any(several):
        return are_identical(parts, snapshots)
    lone = list(map(not_, several))
    return are_identical(*([*compress(each, lone), *chain(*compress(each, several))] for each in (parts, snapshots)))
