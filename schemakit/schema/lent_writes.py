"""Checking a write that is made of what its writer was lent. Only what is new or changed is checked, at any depth."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

from pydantic import ValidationError

from schemakit.schema.checks import checked_messages, copied
from schemakit.schema.codec.anything import Anything
from schemakit.schema.codec.base import Misfit, Shape
from schemakit.schema.codec.containers import Entries, Items, are_told_by_equality
from schemakit.schema.codec.lenient import Unstored
from schemakit.schema.codec.objects import noting_misses
from schemakit.schema.codec.records import Record
from schemakit.schema.codec.unions import OneOf
from schemakit.schema.codec.wrappers import Constrained, Constraints, Wrapper
from schemakit.schema.fields import FieldSpec
from schemakit.schema.lending.copies import contents_of
from schemakit.schema.lending.parts import uncopied
from schemakit.schema.lending.replica import Replica, items_of
from schemakit.schema.limits import SHALLOW, check_size
from schemakit.schema.reducers import messages


class _Comparison:
    """A list or dict beside the replica of the one that it replaces."""

    def __init__(self, contents: Any, lent: Replica) -> None:
        self.keys = list(contents) if isinstance(contents, dict) else None
        self.items, self.places = lent.with_originals(contents)
        """The state's own object stands for each item that is unchanged. The others are at the `places`."""
        self.branches = lent.branches_for(contents, self.places)

    def part(self, places: Sequence[int]) -> Any:
        """A list or dict of these items alone."""
        keys, items = self.keys, self.items
        return [items[at] for at in places] if keys is None else {keys[at]: items[at] for at in places}

    def put(self, places: Sequence[int], part: Any) -> None:
        """Take back what has been made of a `part`."""
        if len(part) != len(places) or (self.keys and list(part) != [self.keys[at] for at in places]):
            raise Misfit("its keys or its length have changed")
        for at, item in zip(places, items_of(part), strict=True):
            if at in self.branches and type(item) is not type(self.items[at]):
                del self.branches[at]
            self.items[at] = item

    def novelties(self) -> list[object]:
        """All that is new or changed, each at its own depth."""
        inner = (_Comparison(contents_of(self.items[at]), branch) for at, branch in self.branches.items())
        return [self.part(self._small()), *(each.novelties() for each in inner)]

    def copy_as(self, shape: Shape) -> Any:
        found = _opened(shape, [] if self.keys is None else {}) if self.branches else None
        if found and isinstance(whole := found[0], Items | Entries):
            of_item = whole.item if isinstance(whole, Items) else whole.value
            for at, branch in self.branches.items():
                self.items[at] = _copied(of_item, self.items[at], branch)
        else:
            self.branches = {}
        self.put(small := self._small(), copied(shape, self.part(small))[0])
        return self.items if self.keys is None else dict(zip(self.keys, self.items, strict=True))

    def _small(self) -> list[int]:
        return [at for at in self.places if at not in self.branches] if self.branches else self.places


class _Copied(Shape):
    """The shape of a record's field that has been checked and copied already."""

    def __init__(self, value: object) -> None:
        self.value = value

    def dump(self, value: object) -> None:
        return None

    def load(self, plain: None) -> object:
        return self.value


def from_lent(spec: FieldSpec, value: Any, state: Mapping[str, Any], lent: Replica, trusted: bool) -> Any:
    """The value as a reload gives it, made of the state's own objects where it is unchanged.

    None if it must be checked whole. So must one that is refused, since a path here counts only the fresh items.
    """
    if spec.rules or lent.is_original or type(value) is not type(lent.value):
        return None
    check = _COLLECTIONS.get(type(value), _as_one) if spec.collection_shape else _as_one
    with suppress(Misfit, ValidationError), noting_misses() as misses:
        result = check(spec, value, state, lent, trusted)
        return None if misses else result
    return None


def has_large_parts(spec: FieldSpec, lent: Replica) -> bool:
    """Whether `from_lent` goes by the replica's check for what it would take whole if it were small."""
    return lent.is_large if spec.collection_shape is None else bool(lent.branches)


def _item_by_item(spec: FieldSpec, value: Any, state: Mapping[str, Any], lent: Replica, trusted: bool) -> Any:
    found = _Comparison(value, lent)
    is_all_new = len(found.places) == len(found.items) and not found.branches
    if is_all_new or spec.collection_shape is None or check_size(found.novelties()) > SHALLOW:
        return None
    if spec.reducer is messages:
        found.put(found.places, checked_messages(spec, found.part(found.places), state, trusted, removals=True))
    elif found.places and not (trusted or spec.lenient):
        validated = spec.validate_items(fresh := found.part(found.places), state)
        found.put(found.places, uncopied(validated, fresh) if found.branches else validated)
    if found.branches and not (trusted or spec.lenient):
        lent.check_again()
    return found.copy_as(spec.collection_shape)


def _by_difference(spec: FieldSpec, value: Any, state: Mapping[str, Any], lent: Replica, trusted: bool) -> Any:
    """A set of texts or of ints."""
    old = lent.original
    if spec.collection_shape is None or not are_told_by_equality(value, old):
        return None
    check_size(added := value - old)
    checked = added if trusted or spec.lenient else spec.validate_items(added, state)
    return value.copy() if copied(spec.collection_shape, checked)[0] == added else None


_COLLECTIONS: dict[type, Callable[..., Any]] = {list: _item_by_item, dict: _item_by_item, set: _by_difference}


def _as_one(spec: FieldSpec, value: Any, state: Mapping[str, Any], lent: Replica, trusted: bool) -> Any:
    """A large model, dataclass or TypedDict, or a member of a union. Pydantic must see the whole of it."""
    inner = lent if type(value) in (list, dict) else lent.branches.get(0)
    if inner is None or not lent.is_large or spec.reducer is messages:
        return None
    if check_size(_Comparison(contents_of(value), inner).novelties()) > SHALLOW:
        return None
    if not (trusted or spec.lenient):
        value = uncopied(spec.validate_write(value, state), value)
        lent.check_again()
    return _copied(spec.shape, value, inner) if type(value) is type(lent.value) else None


def _copied(shape: Shape, value: Any, lent: Replica) -> Any:
    """The value as a reload gives it, given a replica of the contents of the one that it replaces."""
    if not (opened := _opened(shape, value)):
        return copied(shape, value)[0]
    (shape, constraints), found = opened, _Comparison(contents := contents_of(value), lent)
    if isinstance(shape, Record):
        fields, fresh, shape = shape.fields, set(found.places), copy(shape)
        known = {
            name: _copied(fields[name], item, found.branches[at]) if at in found.branches else item
            for at, (name, item) in enumerate(zip(contents, found.items, strict=True))
            if name in fields and (at in found.branches or at not in fresh)
        }
        shape.fields = fields | {name: _Copied(item) for name, item in known.items()}
        result = copied(shape, value)[0]
    else:
        result = found.copy_as(shape)
    for each in constraints:
        each.check(result)
    return result


def _opened(shape: Shape, value: object) -> tuple[Shape, list[Constraints]] | None:
    """The one shape that takes this value apart, with the constraints on the way to it."""
    match shape:
        case Anything() if type(value) in (list, dict) and not isinstance(shape, Unstored):
            return shape.list if type(value) is list else shape.dict, []
        case Wrapper() if found := _opened(shape.inner, value):
            return (found[0], [*found[1], shape.constraints]) if isinstance(shape, Constrained) else found
        case OneOf():
            members = [found for member in shape.members if (found := _opened(member, value))]
            return members[0] if len(members) == 1 else None
        case Items() | Entries() if shape.kind is type(value):
            return shape, []
        case Record() if shape.is_own(value):
            return shape, []
    return None
