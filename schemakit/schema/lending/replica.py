"""A working copy of one field, which follows the field from step to step at the cost of what changed."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from schemakit.errors import problems
from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.containers import changed_places
from schemakit.schema.lending.copies import ATOMS, contents_of, tree_copy, with_contents
from schemakit.schema.lending.parts import Opaque, is_intact, is_same, parts_of, restore, revalidate
from schemakit.schema.lending.watch import UNWATCHED, Watch, entry_for
from schemakit.schema.readonly import kind_of, read_only, writable

LARGE = 64
"""An item with more parts than this has a replica of its own."""

_DEEPEST = 8
_STALE = object()


def items_of(value: Any) -> list[Any]:
    """A list's items, a dict's values, or any other value alone."""
    kind = kind_of(value)
    return list(value.values()) if kind is dict else value.copy() if kind is list else [value]


def _are_mostly_new_atoms(items: list[Any], changed: list[int]) -> bool:
    """Then it is quicker to take them all anew than to look each up among the old ones."""
    return len(changed) > max(LARGE, len(items) // 2) and ATOMS.issuperset(map(type, items))


def _resized(old: list[Any], new: list[Any]) -> list[Any]:
    """A copy of the old list that is as long as the new one, from which it has any further items."""
    return old[: len(new)] if len(new) <= len(old) else old + new[len(old) :]


class Replica:
    """A copy of a field's value that user code may hold. It knows which original each of its items stands for."""

    __slots__ = (
        "_depth",
        "_objects",
        "_outline",
        "_successor",
        "_watch",
        "branches",
        "dirty",
        "is_original",
        "items",
        "name",
        "original",
        "originals",
        "reshaped",
        "value",
    )

    def __init__(self, name: str, *, objects: bool, depth: int = 0) -> None:
        self.name, self._objects, self._depth = name, objects, depth
        self._forget()

    def _forget(self) -> None:
        self.original: Any = _STALE
        self.value: Any = None
        self.is_original = False
        """Whether the value contains itself. It then has no copy, and is lent as it is."""
        self.originals: list[Any] = []
        self.items: list[Any] = []
        self.branches: dict[int, Replica] = {}
        """By place, a replica of the contents of each large item, so that a change deep inside it costs little."""
        self.dirty: list[int] = []
        """The places of the items that the last `check` found changed."""
        self.reshaped = False
        """Whether it found the list or dict itself changed."""
        self._outline: Any = None
        self._watch = Watch()
        self._successor: tuple[object, set[int]] = _STALE, set()
        """A list that is likely to be followed next, and the only places at which it may differ from the originals."""

    @property
    def is_large(self) -> bool:
        return bool(self.branches) or len(self.items) > LARGE

    def follow(self, original: Any) -> Any:
        """Become a copy of this value. Items that it shares with the last one are not copied again."""
        if original is not self.original:
            if self.is_original:
                self._forget()
            try:
                self._become(original)
                self.value = self._outline.copy() if kind_of(original) in (list, dict) else self.items[0]
            except RecursionError:
                if self._depth:
                    raise
                self._watch_original(original)
        return self.value

    def follow_joined(self, original: list[Any], added: list[Any]) -> None:
        """Become a copy of a list with more items at its end."""
        joined, (successor, places) = original + added, self._successor
        if original is successor:
            self._successor = joined, places.union(range(len(original), len(joined)))
        self.follow(joined)

    def adopt(self, original: Any) -> None:
        """Stand for the value that the changes to this copy have made, and keep the objects that others may hold."""
        changed, value = items_of(self.value), self.value
        self.abandon()
        if self.is_original or original is value:  # Past the limits, a write is kept as it is.
            self._forget()
            self.follow(original)
        elif kind_of(original) is type(value) or kind_of(original) not in (list, dict):
            self._become(original, offered=changed)
            if kind_of(original) in (list, dict):
                restore(value, self._outline)
            else:
                self.value = self.items[0]

    def borrow(self, objects: Mapping[int, Any]) -> list[object]:
        """Use these objects as the copies of the originals with their keys as ids, if equal. Gives those taken."""
        if self.is_original:
            return []
        twins, taken = list(map(objects.get, map(id, self.originals), self.items)), []
        for at in changed_places(self.items, twins)[1]:
            if type(twin := twins[at]) not in ATOMS and is_same(twin, self.originals[at]):
                self.branches.pop(at, None)
                self.items[at], self._watch[at] = twin, entry_for(parts_of(twin, objects=self._objects))
                taken.append(twin)
        if (kind := kind_of(self.original)) not in (list, dict):
            self.value = self.items[0]
            return taken
        whole = objects.get(id(self.original))
        if whole is not self.value and type(whole) is kind and is_same(whole, self.value):
            self.value = whole
            taken.append(whole)
        if taken:
            self._outline = dict(zip(self.original, self.items, strict=True)) if kind is dict else self.items
            restore(self.value, self._outline)
        return taken

    def disown(self, ids: Container[int]) -> None:
        """Leave the copies that have these ids to whoever holds them."""
        self.dirty, self.reshaped = [at for at, item in enumerate(self.items) if id(item) in ids], True
        self.abandon()

    def check(self, exact: Container[int] = ()) -> bool:
        """Whether the copy has been changed. If its id is in `exact`, also to something equal, such as 0 to False."""
        return self._check(id(self.value) in exact, adding=False)

    def check_again(self) -> None:
        """Add what a validator has changed since `check`."""
        self._check(False, adding=True)

    def undo(self) -> None:
        """Take back every change, also one to something equal."""
        self._check(True, adding=True)
        if self.reshaped:
            restore(self.value, self._outline)
        for at in self.dirty:
            if branch := self.branches.get(at):
                branch.undo()
            for part, snapshot in self._watch.pairs(at):
                if not is_intact(part, snapshot):
                    restore(part, snapshot)
        self.reshaped = False
        if self.dirty:
            spoilt = {at for at, branch in self.branches.items() if branch.original is _STALE}
            spoilt.update(at for at in self.dirty for part, _ in self._watch.pairs(at) if type(part) is Opaque)
            self.dirty = [at for at in self.dirty if at in spoilt]
            self.abandon()

    def abandon(self) -> None:
        """Leave what `check` found changed to whoever holds it. The next `follow` copies those items afresh."""
        if self.dirty or self.reshaped:
            self.original = _STALE
            self._successor[1].update(self.dirty)
        for at in self.dirty:
            self.originals[at] = _STALE
            if branch := self.branches.get(at):
                branch.abandon()
        self.dirty, self.reshaped = [], False

    def renew(self) -> None:
        """Be a true copy again, and leave what `check` found changed to whoever holds it."""
        original = self.original
        self.abandon()
        self.follow(original)

    def appended(self) -> list[Any] | None:
        """The items that were added to the end of a list, if it has kept the others in place."""
        if type(self.value) is not list:
            return None
        return None if changed_places(self.items, self.value)[0] else self.value[len(self.items) :]

    def with_originals(self, value: Any) -> tuple[list[Any], list[int]]:
        """The items of a list or dict, with the original in place of each unchanged copy, and the others' places."""
        items, dirty = value if type(value) is list else items_of(value), set(self.dirty)
        left, filled = changed_places(self.items, items)
        if _are_mostly_new_atoms(items, filled):
            return items.copy(), list(range(len(items)))
        keys = old_keys = None
        if type(value) is dict:  # An original counts only under its own key.
            gone, come = changed_places(old_keys := list(self._outline), keys := list(value))
            left, filled = left + gone, filled + come
        moved = {(old_keys and old_keys[at], id(self.items[at])): self.originals[at] for at in left if at not in dirty}
        merged, fresh = _resized(self.originals, items), []
        for at in sorted({*filled, *(at for at in dirty if at < len(items))}):
            if (known := moved.get((keys and keys[at], id(items[at])), _STALE)) is _STALE:
                fresh.append(at)
            merged[at] = items[at] if known is _STALE else known
        self._successor = merged, {*left, *filled, *dirty}
        return merged, fresh

    def sealed(self, value: Any) -> Any:
        """A value as the state holds it. If `with_originals` gave it, following it takes no search."""
        held, (successor, places) = read_only(value, self.name), self._successor
        if value is successor:
            self._successor = held, places
        return held

    def branches_for(self, value: Any, places: list[int]) -> dict[int, Replica]:
        """Of these places in a new value, those whose item takes the place of a large one of its own class."""
        if not self.branches:
            return {}
        own = dict(zip(self._outline, range(len(self.items)), strict=True)) if type(value) is dict else None
        items, keys = items_of(value), list(value) if own else []
        pairs = ((at, own.get(keys[at], -1) if own else at) for at in places)
        found = ((at, old) for at, old in pairs if old in self.branches)
        return {at: self.branches[old] for at, old in found if type(items[at]) is type(self.items[old])}

    def revalidate(self) -> None:
        """Raise `Misfit` if a model that was changed in place now breaks its own rules."""
        for at in self.dirty:
            earlier, untouched = dict[int, Any](), set[int]()
            self._note_changes(at, earlier, untouched)
            try:
                with suppress(RecursionError):
                    revalidate(self.items[at], earlier, dict.fromkeys(untouched, False))
            except ValidationError as error:
                steps = [list(self._outline)[at]] if type(self._outline) is dict else [at] * (type(self.value) is list)
                raise Misfit(problems(error, self.name, *steps)) from None
        if self.dirty and self.branches:  # Or else an original would stand in for what has just been changed.
            self.check_again()

    def _check(self, exact: bool, *, adding: bool) -> bool:
        self.reshaped = (adding and self.reshaped) or (
            kind_of(self.original) in (list, dict) and not (is_intact if exact else is_same)(self.value, self._outline)
        )
        dirty = self._watch.changed(exact=exact)
        if self.branches or adding:
            changed = [at for at, branch in self.branches.items() if branch._check(exact, adding=adding)]
            dirty = sorted({*dirty, *changed, *(self.dirty if adding else ())})
        self.dirty = dirty
        return self.reshaped or bool(dirty)

    def _note_changes(self, at: int, earlier: dict[int, Any], untouched: set[int]) -> None:
        """Collect, by id, the snapshots of an item's changed parts, and what need not be searched for any."""
        pairs = self._watch.pairs(at)
        earlier |= {id(getattr(part, "owner", part)): old for part, old in pairs if not is_intact(part, old)}
        if branch := self.branches.get(at):
            earlier |= {id(branch.value): branch._outline} if branch.reshaped else {}
            untouched |= set(map(id, branch.items)).difference(id(branch.items[inner]) for inner in branch.dirty)
            for inner in branch.dirty:
                branch._note_changes(inner, earlier, untouched)

    def _become(self, original: Any, *, offered: Sequence[object] = (), copies: Sequence[object] = ()) -> None:
        """An item that is `offered` at its place serves as the copy, if it is equal. `copies` are known to be."""
        originals, objects, before = items_of(original), self._objects, self.items
        left, filled = self._places_changed_by(original, originals)
        if _are_mostly_new_atoms(originals, filled):
            self._watch, self.branches = Watch(), {}
            before, left, filled = originals, [], []
        watch = self._watch
        vacated = {at: self.branches.pop(at) for at in self.branches.keys() & left} if self.branches else {}
        spare = {id(self.originals[at]): (before[at], watch[at], at) for at in left} if left else None
        kept = {id(originals[at]) for at in filled} if vacated else ()
        bases = {at: each for at, each in vacated.items() if id(self.originals[at]) not in kept}
        self.items = items = _resized(before, originals)
        watch.resize(len(items))
        for at in filled if left or not ATOMS.issuperset(map(type, originals[len(before) :])) else ():
            item, twin = originals[at], offered[at] if at < len(offered) else _STALE
            if spare and (known := spare.pop(id(item), None)):
                items[at], watch[at], source = known
                if source in vacated:
                    self.branches[at] = vacated[source]
            elif type(item) in ATOMS:
                items[at], watch[at] = item, UNWATCHED
            elif at in bases and type(item) is type(before[at]) and (twin is _STALE or type(twin) is type(item)):
                self.branches[at] = bases[at]
                items[at] = bases[at]._regrown(item, twin)
            elif twin is not _STALE and is_same(twin, item):
                items[at], watch[at] = twin, entry_for(parts_of(twin, objects=objects))
            else:
                items[at] = twin = copies[at] if copies else tree_copy(item, objects)
                watch[at] = entry_for(self._parts_unless_large(at, item, twin))
        self.original, self.originals = original, originals
        self._outline = dict(zip(original, items, strict=True)) if kind_of(original) is dict else items

    def _places_changed_by(self, original: object, originals: list[Any]) -> tuple[list[int], list[int]]:
        (successor, places), self._successor = self._successor, (_STALE, set())
        if original is not successor:
            return changed_places(self.originals, originals)
        known = sorted(places)
        return known[: bisect_left(known, len(self.originals))], known[: bisect_left(known, len(originals))]

    def _watch_original(self, original: Any) -> None:
        self._forget()
        self.is_original, self.original, self.value, seen = True, original, writable(original), set[int]()
        self.originals, self.items = items_of(original), items_of(original)
        self._outline = original.copy() if kind_of(original) is dict else self.items
        self._watch.resize(len(self.items))
        for at, item in enumerate(self.items):
            self._watch[at] = entry_for(parts_of(item, objects=self._objects, seen=seen))

    def _parts_unless_large(self, at: int, item: object, twin: object) -> list[Any]:
        """A large item gets a branch in place of parts."""
        if len(parts := parts_of(twin, objects=self._objects, most=LARGE)) <= LARGE:
            return parts
        if self._depth == _DEEPEST or (contents := contents_of(twin)) is None:
            return parts_of(twin, objects=self._objects)
        branch = self.branches[at] = Replica(self.name, objects=self._objects, depth=self._depth + 1)
        branch._become(contents_of(item), copies=items_of(contents))
        branch.value = contents
        return []

    def _regrown(self, item: object, offered: object) -> object:
        """Stand for the contents of another item, and give that item's copy."""
        if offered is _STALE:
            self.original = _STALE  # The last copy may be held still, and must not share its list or dict.
            return with_contents(item, self.follow(contents_of(item)))
        self.value = contents_of(offered)
        self.adopt(contents_of(item))
        return offered
