"""One write to one field: validating it, and applying it to the old value.

Every refusal here is a `Misfit` with the value's path. The gate adds who wrote it.
"""

import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from typing import Any, Literal

from langchain_core.messages import RemoveMessage
from langgraph.types import Overwrite
from pydantic import BaseModel, ValidationError

from schemakit.errors import problems
from schemakit.schema.codec.base import Misfit, SecretMisfit, Shape
from schemakit.schema.codec.infer import default_of
from schemakit.schema.codec.objects import is_holding, noting_misses
from schemakit.schema.codec.wrappers import OrDefault
from schemakit.schema.fields import Batched, ByChannel, FieldSpec
from schemakit.schema.lending.copies import ATOMS, clone
from schemakit.schema.lending.loan import Replicas
from schemakit.schema.lending.parts import is_same
from schemakit.schema.lending.replica import Replica, items_of
from schemakit.schema.limits import check_size
from schemakit.schema.readonly import kind_of, read_only, writable
from schemakit.schema.reducers import Reducer, add, append, as_messages, empty_of, merge, messages
from schemakit.schema.validators import Check

Op = Literal["set", "overwrite", "reduce", "reduce unchecked"]
"""`overwrite` is an explicit `Overwrite`. An `unchecked` write is of a type that only a custom reducer knows."""

NOT_PLAIN: Any = object()
DEFERRED: Any = object()

_UNSET = object()
_MISSES = ("_type", "_parsing", "_from_float", "missing", "literal_error", "enum", "is_instance_of")
"""How the types of pydantic's errors end where a value misses a hint, and breaks no constraint or validator."""

_CONTAINERS = (list, tuple, set, frozenset, dict)
_SHALLOW = 24
"""A stored form is up to four times as deep as its value, so past this depth it is measured too."""


@dataclass(slots=True)
class Change:
    """One validated write to one field."""

    spec: FieldSpec
    op: Op
    value: Any
    plain: Any
    """The stored form of `value`, or `NOT_PLAIN` if it has none, or `DEFERRED` until it is needed."""
    reducer: Any = None
    outcome: Any = None
    """For a write that is `NOT_PLAIN`, the field's value after it, which is stored in its place."""
    written: Any = None
    """A copy of what was written, if streams show that and not `value`."""

    @property
    def shape(self) -> Shape:
        return self.spec.shape if self.reducer is None else self.spec.change_shape

    def stored(self) -> Any:
        return self.shape.dump(self.value) if self.plain is DEFERRED else self.plain


@dataclass(frozen=True, slots=True)
class Validated:
    """A value that has met these validators, which therefore do not run again. None stands for all of them."""

    value: Any
    rules: frozenset[Any] | None = None


@dataclass(frozen=True, slots=True)
class Replace:
    """A whole value for a field, past its reducer. Unlike an `Overwrite`, it never wins over a parallel write."""

    value: Any


class Edit(Replace):
    """A field's value as a task has changed it in place. The other writes of the step go on top of it."""


class Amend(Replace):
    """A whole value that is written as what it adds, if it only adds. That does not clash with parallel writes."""


def as_addition(change: Change, old: Any) -> Change:
    """The same write through a built-in reducer, if one can say it."""
    spec, new, reducer = change.spec, change.value, None
    if spec.validators or not spec.stored or isinstance(spec.reducer, ByChannel | Batched):
        return change
    if kind_of(old) is kind_of(new) is list and len(new) >= len(old):
        edited = [(one, other) for one, other in zip(old, new, strict=False) if not is_same([one], [other])]
        if not edited or (spec.reducer is messages and all(one.id == other.id for one, other in edited)):
            reducer = messages if spec.reducer is messages else append
            added: Any = [*(other for _, other in edited), *new[len(old) :]]
    elif kind_of(old) is kind_of(new) is dict and list(new)[: len(old)] == list(old):
        added = {key: item for key, item in new.items() if key not in old or not is_same([old[key]], [item])}
        reducer = merge if all(type(old.get(key)) in ATOMS for key in added) else None
    with suppress(Misfit):
        return Change(spec, "reduce", *_copied(spec.change_shape, added), reducer) if reducer else change
    return change


def change_for(spec: FieldSpec, value: Any, state: Mapping[str, Any], lent: Replica | None = None) -> Change:
    """Validate a write. The result holds a private copy, which is exactly what a reload gives.

    `lent` is the writer's copy of the field, just checked. Items that are unchanged there need no second check.
    """
    op: Op = "set" if spec.reducer is None else "reduce"
    if isinstance(value, Replace):
        op, value = "set", value.value
    elif explicit := _as_overwrite(value):
        op, value = "overwrite" if spec.reducer else "set", explicit.value
    trusted = False
    if isinstance(value, Validated):
        trusted = value.rules is None or (bool(spec.rules) and spec.rules <= value.rules)
        value = value.value
    try:
        if not spec.stored:
            return Change(spec, op, value, NOT_PLAIN, spec.reducer if op == "reduce" else None)
        if lent and op != "reduce" and (whole := _from_lent(spec, value, state, lent, trusted)) is not None:
            _check_whole(spec, whole, state)
            return Change(spec, op, read_only(whole, spec.name), DEFERRED)
        if (depth := _depth_of(spec, value)) is None:
            return Change(spec, op, value, NOT_PLAIN, spec.reducer if op == "reduce" else None)
        change = _stored_change(spec, op, value, state, trusted)
        if depth > _SHALLOW:
            check_size(change.plain, iterators=True)
        return change
    except Exception as error:
        raise _as_misfit(spec, error) from _cause(error)


def _depth_of(spec: FieldSpec, value: object) -> int | None:
    """None for a value past the limits that a plain state takes as it is, since nothing will be stored."""
    try:
        return check_size(value, iterators=is_holding() and (spec.lenient or not spec.converts_iterators))
    except Misfit:
        if spec.lenient and is_holding():
            return None
        raise


def _stored_change(spec: FieldSpec, op: Op, value: Any, state: Mapping[str, Any], trusted: bool) -> Change:
    if spec.reducer is messages:
        value = _messages(spec, value, state, trusted, removals=op == "reduce")
    elif op == "reduce" and not isinstance(spec.reducer, Reducer):
        return _custom_change(spec, value, state, trusted)
    elif not trusted:
        value = _validated(spec, spec.validate_items if spec.reducer else spec.validate, value, state)
    if op == "reduce":
        return Change(spec, op, *_copied(spec.change_shape, value), spec.reducer)
    value, plain = _copied(spec.shape, value)
    if spec.reducer:
        _check_whole(spec, value, state)
    return Change(spec, op, read_only(value, spec.name), plain)


def _validated(spec: FieldSpec, check: Check, value: object, state: Mapping[str, Any]) -> Any:
    """A bare hint converts nothing in a lenient class. Its shape says whether the value misses it."""
    if not spec.lenient:
        return check(value, state)
    try:
        return check(value, state) if spec.rules else value
    except ValidationError as error:
        if all(each["type"].endswith(_MISSES) for each in error.errors()):
            return value
        raise


def _from_lent(spec: FieldSpec, value: Any, state: Mapping[str, Any], lent: Replica, trusted: bool) -> Any:
    """A whole list or dict, in which only the new and changed items are checked. None if it must be checked whole."""
    if (shape := spec.collection_shape) is None or not type(value) is type(lent.value) in (list, dict):
        return None
    items, places = lent.with_originals(value)
    keys = list(value) if type(value) is dict else None
    fresh: Any = {keys[at]: items[at] for at in places} if keys is not None else [items[at] for at in places]
    try:
        check_size(fresh)
        if spec.reducer is messages:
            fresh = _messages(spec, fresh, state, trusted, removals=True)
        elif fresh and not (trusted or spec.lenient):
            fresh = spec.validate_items(fresh, state)
        with noting_misses() as misses:
            fresh = _copied(shape, fresh)[0]
    except (Misfit, ValidationError):  # Its path counts only the fresh items.
        return None
    if misses or len(fresh) != len(places) or (keys is not None and list(fresh) != [keys[at] for at in places]):
        return None
    for at, item in zip(places, items_of(fresh), strict=True):
        items[at] = item
    if spec.reducer is messages and places:  # An id that is there twice, or a removal, takes effect.
        return messages.reduce([], items)
    return items if keys is None else dict(zip(keys, items, strict=True))


def trusted_change(spec: FieldSpec, value: Any) -> Change:
    """A write of a value that is known to be valid and storable, and that nobody else will change."""
    return Change(spec, "reduce" if spec.reducer else "set", value, DEFERRED, spec.reducer)


def applied(change: Change, state: Mapping[str, Any], pool: Replicas | None = None) -> Any:
    """The field's value after the change."""
    if change.reducer is None:
        return change.value
    spec = change.spec
    try:
        old = state[spec.name] if spec.name in state else _starting_value(spec, state)
        if isinstance(change.reducer, Reducer):
            value = change.reducer.reduce(None if old is _UNSET else old, change.value)
            if change.reducer is add and spec.stored and not spec.owner:
                _copied(spec.shape, value)  # A sum may not be of its terms' type.
        else:
            value = change.outcome = _custom_result(change, old, state, pool or Replicas())
        if spec.constraints or spec.validators:
            _check_whole(spec, value, state)
    except Exception as error:
        raise _as_misfit(spec, error) from _cause(error)
    return read_only(value, spec.name)


def default_for(spec: FieldSpec, state: Mapping[str, Any]) -> Any:
    """The field's default, as a reload gives it. As in pydantic, it is not validated unless the field says so."""
    value = default_of(spec.info, dict(state))
    if not spec.stored:
        return value
    if spec.validates_default:
        value = spec.validate(value, state)
    elif isinstance(spec.shape, OrDefault) and isinstance(spec.reducer, Reducer) and value is not None:
        try:
            spec.change_shape.dump(value)
        except Misfit:  # A reducer builds on it, so it must be of the field's type.
            value = as_messages(value) if spec.reducer is messages else spec.validate_items(value, state)
    return _copied(spec.shape, value)[0]


def settled(spec: FieldSpec, value: Any, state: Mapping[str, Any]) -> Any:
    """A value that a model validator gave a field, validated like a write."""
    if spec.reducer or spec.owner or spec.live:
        raise Misfit("a model validator may not change a field that has a reducer or an owner, or is Live").at(
            spec.name
        )
    checked = change_for(spec, value, state).value
    if spec.rules and change_for(spec, checked, state).value != checked:
        raise Misfit("a model validator changed it, and its own validator would then transform it twice").at(spec.name)
    return checked


def _starting_value(spec: FieldSpec, state: Mapping[str, Any]) -> Any:
    if spec.channel is not None:  # As in LangGraph, the first write to an empty channel is its value.
        return _UNSET
    return empty_of(spec.bare) if spec.required else default_for(spec, state)


def _as_overwrite(value: Any) -> Overwrite | None:
    """LangGraph also takes two spellings of `Overwrite` that survive JSON."""
    if type(value) is dict:
        if len(value) == 1 and "__overwrite__" in value:
            return Overwrite(value["__overwrite__"])
        if "value" in value and type(value.get("type")) is str and value["type"] == "__overwrite__":
            return Overwrite(value["value"])
    return value if isinstance(value, Overwrite) else None


def _copied(shape: Shape, value: Any) -> tuple[Any, Any]:
    plain = shape.dump(value)
    return shape.load(plain), plain


def _messages(spec: FieldSpec, value: Any, state: Mapping[str, Any], trusted: bool, *, removals: bool) -> Any:
    found = as_messages(value)
    if not removals and any(type(message) is RemoveMessage for message in found):
        raise Misfit("a RemoveMessage cannot be part of a whole value")
    # A message validated itself when it was made, so only a narrower item type has anything to add.
    if trusted or not (spec.rules or spec.narrows_messages):
        return found
    return [m if type(m) is RemoveMessage else spec.validate_items([m], state)[0] for m in found]


def _custom_change(spec: FieldSpec, value: Any, state: Mapping[str, Any], trusted: bool) -> Change:
    """A write of the field's own type is validated now. Any other is known only by what the reducer makes of it."""
    op: Op = "reduce" if trusted else "reduce unchecked"
    if not (trusted or spec.lenient or isinstance(spec.reducer, ByChannel)):
        with suppress(ValidationError, TypeError):  # LangChain's union of messages raises the second.
            checked = spec.validate_items(value, state)
            is_record = isinstance(checked, BaseModel | Mapping) or is_dataclass(checked)
            if kind_of(checked) is kind_of(value) or (is_record and isinstance(value, dict)):
                op, value = "reduce", checked
    try:
        return Change(spec, op, *_copied(spec.change_shape, value), spec.reducer)
    except SecretMisfit:
        raise
    except Misfit:
        if isinstance(spec.reducer, ByChannel):
            raise
        return Change(spec, op, value, NOT_PLAIN, spec.reducer)


def _custom_result(change: Change, old: Any, state: Mapping[str, Any], pool: Replicas) -> Any:
    """The reducer is lent a copy of the old value, which it may change."""
    spec = change.spec
    if not spec.stored:
        return change.value if old is _UNSET else change.reducer(writable(old), change.value)
    lent = pool.take(spec.name, old)
    try:
        held, written = _parts_of(lent.value), clone(change.value, objects=pool.stored)
        value = written if old is _UNSET else change.reducer(lent.value, written)
        if lent.check():
            lent.revalidate()
        if (whole := _from_lent(spec, value, state, lent, change.op == "reduce")) is not None:
            return whole
        if change.op == "reduce unchecked":
            given = [written, *_parts_of(written)] if _parts_of(value) != held else []
            value = _validated(spec, lambda value, state: _checked_parts(spec, value, held, given, state), value, state)
        return _copied(spec.shape, value)[0]
    finally:
        if spec.rules or sys.exception():
            lent.check()
        lent.abandon()
        pool.give_back(lent)


def _parts_of(value: Any) -> list[Any]:
    return list(value.values() if isinstance(value, dict) else value) if isinstance(value, _CONTAINERS) else []


def _checked_parts(spec: FieldSpec, value: Any, held: list[Any], given: list[Any], state: Mapping[str, Any]) -> Any:
    """Validate a custom reducer's result, but for the items that the field `held`, which were transformed already.

    Equal small ints and strings are one object, so an item that was also `given` is new at its last place.
    """
    kind = type(value)
    if not spec.rules or not held or kind not in _CONTAINERS:
        return spec.validate_items(value, state)
    old, fresh = set(map(id, held)), Counter(map(id, given))
    parts: list[Any] = []
    for entry in reversed(list(value.items() if kind is dict else value)):
        identity = id(entry[1] if kind is dict else entry)
        if identity not in old or fresh[identity] > 0:
            fresh[identity] -= 1
            checked = spec.validate_items(kind([entry]), state)
            (entry,) = checked.items() if kind is dict else checked
        parts.append(entry)
    return kind(reversed(parts))


def _check_whole(spec: FieldSpec, value: Any, state: Mapping[str, Any]) -> None:
    if spec.constraints:
        spec.constraints.check(value)
    if spec.validators and value is not None:
        mine = value.copy() if isinstance(value, list | dict | set) else value
        if (result := spec.validate_whole(mine, state)) is not value and result != value:
            raise Misfit(
                "a validator changed the reduced value. On a field with a reducer, a validator of the whole field "
                "may only refuse; transform the items with a validator on the item type"
            )


def _as_misfit(spec: FieldSpec, error: Exception) -> Misfit:
    if isinstance(error, Misfit):
        return error.at(spec.name)
    if isinstance(error, ValidationError) and error.title == "State":
        return Misfit(problems(error), error)
    if isinstance(error, ValidationError):
        return Misfit(problems(error), error).at(spec.name)
    return Misfit(f"{type(error).__name__}: {error}").at(spec.name)


def _cause(error: Exception) -> Exception | None:
    """A fault in the user's validator or reducer keeps its traceback. Pydantic's error would show the value."""
    return None if isinstance(error, Misfit | ValidationError) else error
