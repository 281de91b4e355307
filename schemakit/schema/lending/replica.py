"""A working copy of one field, which follows the field from step to step at the cost of what changed."""

from collections.abc import Container, Sequence
from contextlib import suppress
from operator import methodcaller
from typing import Any

from pydantic import ValidationError

from schemakit.errors import problems
from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.containers import changed_places
from schemakit.schema.lending.copies import ATOMS, clone
from schemakit.schema.lending.parts import Opaque, are_identical, changed_items, is_same, parts_of, restore, revalidate
from schemakit.schema.readonly import kind_of

_STALE = object()
_shallow = methodcaller("copy")


def items_of(value: Any) -> list[Any]:
    """A list's items, a dict's values, or any other value alone."""
    kind = kind_of(value)
    return list(value.values()) if kind is dict else value.copy() if kind is list else [value]


class Replica:
    """A copy of a field's value that user code may hold. It knows which original each of its items stands for."""

    __slots__ = (
        "_objects",
        "_outline",
        "_parts",
        "_snapshots",
        "dirty",
        "items",
        "name",
        "original",
        "originals",
        "reshaped",
        "value",
    )

    def __init__(self, name: str, *, objects: bool) -> None:
        self.name, self._objects = name, objects
        self.original: object = _STALE
        self.value: Any = None
        self.originals: list[Any] = []
        self.items: list[Any] = []
        self.dirty: list[int] = []
        """The places of the items that the last `check` found changed."""
        self.reshaped = False
        """Whether it found the list or dict itself changed."""
        self._outline: Any = None
        self._parts: list[Any] = []
        self._snapshots: list[Any] = []

    def follow(self, original: Any) -> Any:
        """Become a copy of this value. Items that it shares with the last one are not copied again."""
        if original is not self.original:
            self._become(original)
            self.value = self._outline.copy() if kind_of(original) in (list, dict) else self.items[0]
        return self.value

    def adopt(self, original: Any) -> None:
        """Stand for the value that the changes to this copy have made, and keep the objects that others may hold."""
        changed, value = items_of(self.value), self.value
        self.abandon()
        if kind_of(original) is type(value) or kind_of(original) not in (list, dict):
            self._become(original, changed)
            if kind_of(original) in (list, dict):
                restore(value, self._outline)
            else:
                self.value = self.items[0]

    def check(self, exact: Container[int] = ()) -> bool:
        """Whether the copy has been changed. If its id is in `exact`, also to something equal, such as 0 to False."""
        is_exact = id(self.value) in exact
        self.reshaped = kind_of(self.original) in (list, dict) and not (
            is_same(self.value, self._outline)
            and (not is_exact or are_identical([self.value, [*self.value]], [self._outline, [*self._outline]]))
        )
        self.dirty = changed_items(self._parts, self._snapshots, exact=is_exact)
        return self.reshaped or bool(self.dirty)

    def undo(self) -> None:
        """Take back the changes that `check` found."""
        if self.reshaped:
            restore(self.value, self._outline)
        for at in self.dirty:
            for part, snapshot in zip(self._parts[at], self._snapshots[at], strict=True):
                if not is_same(part, snapshot):
                    restore(part, snapshot)
        self.reshaped = False
        if self.dirty:
            self.dirty = [at for at in self.dirty if Opaque in map(type, self._parts[at])]
            self.abandon()

    def abandon(self) -> None:
        """Leave what `check` found changed to whoever holds it. The next `follow` copies those items afresh."""
        if self.dirty or self.reshaped:
            self.original = _STALE
        for at in self.dirty:
            self.originals[at] = _STALE
        self.dirty, self.reshaped = [], False

    def appended(self) -> list[Any] | None:
        """The items that were added to the end of a list, if it has kept the others in place."""
        if type(self.value) is not list:
            return None
        return None if changed_places(self.items, self.value)[0] else self.value[len(self.items) :]

    def with_originals(self, value: Any) -> tuple[list[Any], list[int]]:
        """The items of a list or dict, with the original in place of each unchanged copy, and the others' places."""
        items, dirty = items_of(value), set(self.dirty)
        left, filled = changed_places(self.items, items)
        if type(value) is dict:  # An original counts only under its own key.
            filled, left = sorted({*filled, *changed_places(list(self._outline), list(value))[1]}), []
        moved = {id(self.items[at]): self.originals[at] for at in left if at not in dirty}
        merged, fresh = self.originals[: len(items)] + items[len(self.originals) :], []
        for at in sorted({*filled, *(at for at in dirty if at < len(items))}):
            if (known := moved.get(id(items[at]), _STALE)) is _STALE:
                fresh.append(at)
            merged[at] = items[at] if known is _STALE else known
        return merged, fresh

    def revalidate(self) -> None:
        """Raise `Misfit` if a model that was changed in place now breaks its own rules."""
        for at in self.dirty:
            pairs = zip(self._parts[at], self._snapshots[at], strict=True)
            earlier = {id(getattr(part, "owner", part)): old for part, old in pairs if not is_same(part, old)}
            try:
                with suppress(RecursionError):
                    revalidate(self.items[at], earlier)
            except ValidationError as error:
                steps = [list(self._outline)[at]] if type(self._outline) is dict else [at] * (type(self.value) is list)
                raise Misfit(problems(error, self.name, *steps)) from None

    def _become(self, original: Any, offered: Sequence[object] = ()) -> None:
        """An item that is `offered` at its place serves as the copy, if it is equal."""
        originals, objects = items_of(original), self._objects
        left, filled = changed_places(self.originals, originals)
        parts, snapshots = self._parts, self._snapshots
        spare = {id(self.originals[at]): (self.items[at], parts[at], snapshots[at]) for at in left} if left else None
        added = originals[len(self.items) :]
        self.items = items = self.items[: len(originals)] + added
        parts[len(items) :] = snapshots[len(items) :] = [()] * len(added)
        for at in filled if left or not ATOMS.issuperset(map(type, added)) else ():
            item = originals[at]
            if spare and (known := spare.pop(id(item), None)):
                items[at], parts[at], snapshots[at] = known
            elif type(item) in ATOMS:
                items[at], parts[at], snapshots[at] = item, (), ()
            else:
                is_offered = at < len(offered) and is_same(offered[at], item)
                items[at] = twin = offered[at] if is_offered else clone(item, objects=objects)
                parts[at] = found = parts_of(twin, objects=objects)
                snapshots[at] = list(map(_shallow, found))
        self.original, self.originals = original, originals
        self._outline = dict(zip(original, items, strict=True)) if kind_of(original) is dict else items
