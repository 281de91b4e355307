"""One write to one field: validating it, and applying it to the old value.

Every refusal here is a `Misfit` with the value's path. The gate adds who wrote it.
"""

from collections.abc import Mapping, Sequence, Set
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal

from langgraph.types import Overwrite
from pydantic import BaseModel, ValidationError

from schemakit.errors import problems
from schemakit.schema.checks import are_alike, checked_messages, checked_whole, copied, for_validators, validated
from schemakit.schema.codec.base import Misfit, SecretMisfit, Shape
from schemakit.schema.codec.infer import default_of
from schemakit.schema.codec.objects import is_holding
from schemakit.schema.codec.records import noting_defaults
from schemakit.schema.codec.wrappers import OrDefault
from schemakit.schema.custom_reducers import UNSET, of_own_type, reduced
from schemakit.schema.fields import Batched, ByChannel, FieldSpec
from schemakit.schema.lending.copies import ATOMS
from schemakit.schema.lending.loan import Replicas
from schemakit.schema.lending.parts import is_same, uncopied
from schemakit.schema.lending.replica import Replica
from schemakit.schema.lent_writes import from_lent
from schemakit.schema.limits import SHALLOW, TooDeep, check_size
from schemakit.schema.readonly import kind_of, read_only
from schemakit.schema.reducers import BY_NAME, Reducer, add, append, as_messages, empty_of, merge, messages

Op = Literal["set", "overwrite", "reduce", "reduce unchecked"]
"""`overwrite` is an explicit `Overwrite`. An `unchecked` write is of a type that only a custom reducer knows."""

NOT_PLAIN: Any = object()
DEFERRED: Any = object()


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


def dump_change(change: Change) -> list[Any]:
    """Its stored form: `[field, operation, plain value]`."""
    if (plain := change.stored()) is NOT_PLAIN:
        return [change.spec.name, "set", change.spec.shape.dump(change.outcome)]
    named = isinstance(change.reducer, Reducer) and change.reducer.name in BY_NAME
    return [change.spec.name, change.reducer.name if named else change.op, plain]


@dataclass(frozen=True, slots=True)
class Validated:
    """A value that has met these validators, which therefore do not run again. None stands for all of them."""

    value: Any
    rules: frozenset[Any] | None = None
    checked_as: object = None
    """The `kind` of a child's field that has checked and copied it. One of the same kind need do neither again."""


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
        return Change(spec, "reduce", *copied(spec.change_shape, added), reducer) if reducer else change
    return change


def change_for(
    spec: FieldSpec, value: Any, state: Mapping[str, Any], lent: Replica | None = None, pool: Replicas | None = None
) -> Change:
    """Validate a write. The result holds a private copy, which is exactly what a reload gives.

    `lent` is the writer's copy of the field, just checked. Items that are unchanged there need no second check.
    """
    op: Op = "set" if spec.reducer is None else "reduce"
    if isinstance(value, Replace):
        op, value = "set", value.value
    elif explicit := _as_overwrite(value):
        op, value = "overwrite" if spec.reducer else "set", explicit.value
    trusted, checked_as = False, None
    if isinstance(value, Validated):
        trusted = value.rules is None or (bool(spec.rules) and spec.rules <= value.rules)
        value, checked_as = value.value, value.checked_as
    try:
        if not spec.stored:
            return Change(spec, op, value, NOT_PLAIN, spec.reducer if op == "reduce" else None)
        if checked_as and checked_as == spec.kind and (op != "reduce" or isinstance(spec.reducer, Reducer)):
            return Change(spec, op, value, DEFERRED, spec.reducer if op == "reduce" else None)
        if lent and (change := _lent_change(spec, op, value, state, lent, trusted)):
            return change
        depth = _depth_of(spec, value)
        with for_validators(state, pool) if spec.rules else nullcontext(state) as seen:
            change = (_held_change if depth is None else _stored_change)(spec, op, value, seen, trusted)
        if depth and depth > SHALLOW:
            check_size(change.plain, iterators=True)
        return change
    except Exception as error:
        raise _as_misfit(spec, error) from _cause(error)


def restates(written: Any, held: Any) -> bool:
    """Whether a write to a reducer is long enough to repeat most of its field, as `state["messages"] + [reply]` is."""
    return type(written) is type(held) in (list, dict) and 0 < len(held) < 2 * len(written)


def _lent_change(
    spec: FieldSpec, op: Op, value: Any, state: Mapping[str, Any], lent: Replica, trusted: bool
) -> Change | None:
    """A write that is made of the items which its writer was lent. None if it must be checked whole."""
    if op == "reduce" and not (isinstance(spec.reducer, Reducer) and restates(value, lent.value)):
        return None
    if (items := from_lent(spec, value, state, lent, trusted)) is None:
        return None
    if op == "reduce":
        return Change(spec, op, items, DEFERRED, spec.reducer)
    if spec.reducer is messages:  # An id that is there twice, or a removal, takes effect.
        items = messages.reduce([], items)
    return Change(spec, op, lent.sealed(checked_whole(spec, items, state)), DEFERRED)


def _depth_of(spec: FieldSpec, value: object) -> int | None:
    """None for a value past the limits that a plain state takes as it is, since nothing will be stored."""
    try:
        return check_size(value, iterators=is_holding() and (spec.lenient or not spec.converts_iterators))
    except Misfit as misfit:
        if is_holding() and (spec.lenient or (spec.channel is not None and isinstance(misfit, TooDeep))):
            return None
        raise


def _checked(spec: FieldSpec, op: Op, value: Any, state: Mapping[str, Any], trusted: bool) -> Any:
    if spec.reducer is messages:
        return checked_messages(spec, value, state, trusted, removals=op == "reduce")
    if trusted:
        return value
    _refuse_lone_model(spec, value)
    return validated(spec, spec.validate_write, value, state)


def _held_change(spec: FieldSpec, op: Op, value: Any, state: Mapping[str, Any], trusted: bool) -> Change:
    """A write that cannot be copied. It is validated all the same."""
    if op == "reduce" and not isinstance(spec.reducer, Reducer):
        return Change(spec, op if trusted else "reduce unchecked", value, NOT_PLAIN, spec.reducer)
    value = uncopied(_checked(spec, op, value, state, trusted), value)
    if op == "reduce":
        return Change(spec, op, value, NOT_PLAIN, spec.reducer)
    if spec.reducer or not spec.rules:
        value = checked_whole(spec, value, state)
    return Change(spec, op, value, NOT_PLAIN)


def _stored_change(spec: FieldSpec, op: Op, value: Any, state: Mapping[str, Any], trusted: bool) -> Change:
    if op == "reduce" and not isinstance(spec.reducer, Reducer):
        return _custom_change(spec, value, state, trusted)
    value = _checked(spec, op, value, state, trusted)
    if op == "reduce":
        return Change(spec, op, *copied(spec.change_shape, value), spec.reducer)
    with noting_defaults() as filled:
        value, plain = copied(spec.shape, value)
    whole = checked_whole(spec, value, state) if spec.reducer else value
    plain = spec.shape.dump(whole) if filled or whole is not value else plain
    return Change(spec, op, read_only(whole, spec.name), plain)


def _refuse_lone_model(spec: FieldSpec, value: object) -> None:
    """pydantic would take a model for the list of its `(name, value)` pairs."""
    takes_items = isinstance(spec.reducer, Reducer) and spec.reducer.kind in (Sequence, Set)
    if takes_items and isinstance(value, BaseModel) and type(value).__iter__ is BaseModel.__iter__:
        raise Misfit(f"it takes a list of items, not one {type(value).__name__}. Put the item in a list")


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
        with for_validators(state, pool) if spec.rules else nullcontext(state) as seen:
            if isinstance(change.reducer, Reducer):
                value = change.reducer.reduce(None if old is UNSET else old, change.value)
                if change.reducer is add and spec.stored and not spec.owner:
                    copied(spec.shape, value)  # A sum may not be of its terms' type.
            else:
                pool, is_checked = pool or Replicas(), change.op == "reduce"
                value = reduced(spec, change.reducer, old, change.value, seen, pool, is_checked=is_checked)
            if spec.constraints or spec.validators:
                value = checked_whole(spec, value, seen)
    except Exception as error:
        raise _as_misfit(spec, error) from _cause(error)
    if not isinstance(change.reducer, Reducer):
        change.outcome = value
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
    return copied(spec.shape, value)[0]


def settled(spec: FieldSpec, value: Any, state: Mapping[str, Any]) -> Any:
    """A value that a model validator gave a field, validated like a write."""
    if spec.reducer or spec.owner or spec.live:
        raise Misfit("a model validator may not change a field that has a reducer or an owner, or is Live").at(
            spec.name
        )
    checked = change_for(spec, value, state).value
    if spec.rules and not are_alike(spec, change_for(spec, checked, state).value, checked):
        raise Misfit("a model validator changed it, and its own validator would then transform it twice").at(spec.name)
    return checked


def _starting_value(spec: FieldSpec, state: Mapping[str, Any]) -> Any:
    if spec.channel is not None:  # As in LangGraph, the first write to an empty channel is its value.
        return UNSET
    return empty_of(spec.bare) if spec.required else default_for(spec, state)


def _as_overwrite(value: Any) -> Overwrite | None:
    """LangGraph also takes two spellings of `Overwrite` that survive JSON."""
    if type(value) is dict:
        if len(value) == 1 and "__overwrite__" in value:
            return Overwrite(value["__overwrite__"])
        if "value" in value and type(value.get("type")) is str and value["type"] == "__overwrite__":
            return Overwrite(value["value"])
    return value if isinstance(value, Overwrite) else None


def _custom_change(spec: FieldSpec, value: Any, state: Mapping[str, Any], trusted: bool) -> Change:
    """A write of the field's own type is validated now. Any other is known only by what the reducer makes of it."""
    checked = value if trusted else of_own_type(spec, value, state)
    op: Op = "reduce unchecked" if checked is UNSET else "reduce"
    value = value if checked is UNSET else checked
    shape = spec.collection_shape if type(checked) is list else None
    try:
        if shape is None:
            return Change(spec, op, *copied(spec.change_shape, value), spec.reducer)
        items = copied(shape, value)[0]  # As the field will hold them.
        return Change(spec, op, items, DEFERRED if is_holding() else spec.change_shape.dump(items), spec.reducer)
    except SecretMisfit:
        raise
    except Misfit:
        if isinstance(spec.reducer, ByChannel):
            raise
        return Change(spec, "reduce unchecked" if shape else op, value, NOT_PLAIN, spec.reducer)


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
