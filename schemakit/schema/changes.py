"""One write to one field: validating it, and applying it to the old value.

Every refusal here is a `Misfit` with the value's path. The gate adds who wrote it.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, is_dataclass
from typing import Any, Literal

from langchain_core.messages import RemoveMessage
from langgraph.types import Overwrite
from pydantic import BaseModel, ValidationError

from schemakit.errors import problems
from schemakit.schema.fields import FieldSpec
from schemakit.schema.limits import check_size
from schemakit.schema.plain.base import Misfit, SecretMisfit, Shape
from schemakit.schema.plain.infer import default_of
from schemakit.schema.readonly import kind_of, read_only, writable
from schemakit.schema.reducers import Reducer, add, as_messages, empty_of, messages

Op = Literal["set", "overwrite", "reduce", "reduce unchecked"]
"""`overwrite` is an explicit `Overwrite`. An `unchecked` write is of a type that only a custom reducer knows."""

NOT_PLAIN: Any = object()
DEFERRED: Any = object()


@dataclass(slots=True)
class Change:
    spec: FieldSpec
    op: Op
    value: Any
    plain: Any
    """The stored form of `value`, or `NOT_PLAIN` if it has none, or `DEFERRED` until it is needed."""
    reducer: Any = None
    outcome: Any = None
    """For a write that is `NOT_PLAIN`, the field's value after it, which is stored in its place."""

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


def change_for(spec: FieldSpec, value: Any, state: Mapping[str, Any]) -> Change:
    """Validate a write. The result holds a private copy, which is exactly what a reload gives."""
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
        check_size(value)
        if spec.reducer is messages:
            value = _messages(spec, value, state, trusted, removals=op == "reduce")
        elif op != "reduce":
            value = value if trusted else spec.validate(value, state)
        elif not isinstance(spec.reducer, Reducer):
            return _custom_change(spec, value, state, trusted)
        elif not trusted:
            value = spec.validate_items(value, state)
        if op == "reduce":
            return Change(spec, op, *_copied(spec.change_shape, value), spec.reducer)
        value, plain = _copied(spec.shape, value)
        if spec.reducer is messages:
            _check_whole(spec, value, state)
        return Change(spec, op, read_only(value, spec.name), plain)
    except Exception as error:
        raise _as_misfit(spec, error) from _cause(error)


def trusted_change(spec: FieldSpec, value: Any) -> Change:
    """A write of a value that is known to be valid and storable, and that nobody else will change."""
    return Change(spec, "reduce" if spec.reducer else "set", value, DEFERRED, spec.reducer)


def applied(change: Change, state: Mapping[str, Any]) -> Any:
    """The field's value after the change."""
    if change.reducer is None:
        return change.value
    spec = change.spec
    try:
        old = state[spec.name] if spec.name in state else _starting_value(spec, state)
        if isinstance(change.reducer, Reducer):
            value = change.reducer.reduce(old, change.value)
            if change.reducer is add and spec.stored and not spec.owner:
                spec.shape.dump(value)
        else:
            value = change.outcome = _custom_result(change, old, state)
        if spec.constraints or spec.validators:
            _check_whole(spec, value, state)
    except Exception as error:
        raise _as_misfit(spec, error) from _cause(error)
    return read_only(value, spec.name)


def write_between(spec: FieldSpec, old: Any, new: Any) -> Any:
    """A write that turns `old` into `new`: one for the reducer if there is such a write, so that it can be combined."""
    if isinstance(spec.reducer, Reducer):
        with suppress(TypeError, AttributeError, ValueError):
            if spec.reducer(old, difference := spec.reducer.difference(old, new)) == new:
                return difference
    return Replace(new)


def _starting_value(spec: FieldSpec, state: Mapping[str, Any]) -> Any:
    return empty_of(spec.annotation) if spec.required else default_of(spec.info, dict(state))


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
    if not trusted:
        with suppress(ValidationError):
            checked = spec.validate_items(value, state)
            is_record = isinstance(checked, BaseModel) or is_dataclass(checked)
            if kind_of(checked) is kind_of(value) or (is_record and isinstance(value, dict)):
                op, value = "reduce", checked
    try:
        return Change(spec, op, *_copied(spec.change_shape, value), spec.reducer)
    except SecretMisfit:
        raise
    except Misfit:
        return Change(spec, op, value, NOT_PLAIN, spec.reducer)


def _custom_result(change: Change, old: Any, state: Mapping[str, Any]) -> Any:
    spec = change.spec
    if not spec.stored:
        return change.reducer(writable(old), change.value)
    mine = deepcopy(old)
    held = list(mine.values() if isinstance(mine, dict) else mine) if isinstance(mine, list | set | dict) else None
    written = change.value if change.plain is NOT_PLAIN else spec.change_shape.load(change.plain)
    value = change.reducer(mine, written)
    if change.op == "reduce unchecked":
        value = _validate_new_parts(spec, value, held, state)
    return _copied(spec.shape, value)[0]


def _validate_new_parts(spec: FieldSpec, value: Any, held: list[Any] | None, state: Mapping[str, Any]) -> Any:
    """Validators have run on the items that the field held, and must not transform them again."""
    if not spec.rules or not held or type(value) not in (list, set, dict):
        return spec.validate_items(value, state)
    old = set(map(id, held))
    if isinstance(value, dict):
        return {
            name: part
            for key, item in value.items()
            for name, part in ({key: item} if id(item) in old else spec.validate_items({key: item}, state)).items()
        }
    kind = type(value)
    return kind(item if id(item) in old else next(iter(spec.validate_items(kind([item]), state))) for item in value)


def _check_whole(spec: FieldSpec, value: Any, state: Mapping[str, Any]) -> None:
    if spec.constraints:
        spec.constraints.check(value)
    if spec.validators:
        mine = value.copy() if isinstance(value, list | dict | set) else value
        if spec.validate_whole(mine, state) != value:
            raise Misfit(
                "a validator changed the reduced value. On a field with a reducer, a validator of the whole field "
                "may only refuse; transform the items with a validator on the item type"
            )


def _as_misfit(spec: FieldSpec, error: Exception) -> Misfit:
    if isinstance(error, Misfit):
        return error.at(spec.name)
    if isinstance(error, ValidationError) and error.title == "State":
        return Misfit(problems(error))
    reason = problems(error) if isinstance(error, ValidationError) else f"{type(error).__name__}: {error}"
    return Misfit(reason).at(spec.name)


def _cause(error: Exception) -> Exception | None:
    """A fault in the user's validator or reducer keeps its traceback. Pydantic's error would show the value."""
    return None if isinstance(error, Misfit | ValidationError) else error
