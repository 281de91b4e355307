"""The checks on a field's value. Each refuses with a `Misfit` or with pydantic's error."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

from langchain_core.messages import RemoveMessage
from pydantic import ValidationError

from schemakit.schema.codec.base import Misfit, Shape
from schemakit.schema.codec.containers import pack
from schemakit.schema.codec.objects import noting_misses
from schemakit.schema.fields import FieldSpec
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.loan import LazyValues, Loan, Replicas
from schemakit.schema.lending.parts import is_same
from schemakit.schema.lending.replica import Replica
from schemakit.schema.reducers import as_messages
from schemakit.schema.validators import Check

_MISSES = ("_type", "_parsing", "_from_float", "missing", "literal_error", "enum", "is_instance_of")
"""How the types of pydantic's errors end where a value misses a hint, and breaks no constraint or validator."""


def validated(spec: FieldSpec, check: Check, value: object, state: Mapping[str, Any]) -> Any:
    """A bare hint converts nothing in a lenient class. Its shape says whether the value misses it."""
    if not spec.lenient:
        return check(value, state)
    try:
        return check(value, state) if spec.rules else value
    except ValidationError as error:
        if all(each["type"].endswith(_MISSES) for each in error.errors()):
            return value
        raise


def copied(shape: Shape, value: Any) -> tuple[Any, Any]:
    """The value as a reload gives it, and its stored form."""
    plain = shape.dump(value)
    return shape.load(plain), plain


def checked_messages(spec: FieldSpec, value: Any, state: Mapping[str, Any], trusted: bool, *, removals: bool) -> Any:
    found = as_messages(value)
    if not removals and any(type(message) is RemoveMessage for message in found):
        raise Misfit("a RemoveMessage cannot be part of a whole value")
    # A message validated itself when it was made, so only a narrower item type has anything to add.
    if trusted or not (spec.rules or spec.narrows_messages):
        return found
    return [m if type(m) is RemoveMessage else spec.validate_items([m], state)[0] for m in found]


class _Copies(LazyValues):
    """The state as a field's validators read it, with the pool that lends it."""

    __slots__ = ("pool",)

    def __init__(self, state: Mapping[str, Any], loan: Loan) -> None:
        super().__init__({name: value for name, value in state.items() if name[0] != "$"}, loan.lend)
        self.pool = loan.pool


@contextmanager
def validators_loan(pool: Replicas) -> Iterator[Loan]:
    """What a validator changes in these copies reaches nobody else."""
    with closing(Loan(pool)) as loan:
        yield loan
        loan.give_back({})


@contextmanager
def for_validators(state: Mapping[str, Any], pool: Replicas | None) -> Iterator[Mapping[str, Any]]:
    """The state for `info.data`. It holds copies, so a validator changes nothing through it."""
    with validators_loan(pool or Replicas()) as loan:
        yield _Copies(state, loan)


def are_alike(spec: FieldSpec, one: object, other: object) -> bool:
    """Whether two values of a field are stored alike. `==` cannot say so of a NaN or an array."""
    if one is other or not spec.stored:
        return one is other or is_same(one, other)
    try:
        with noting_misses():
            forms = spec.shape.dump(one), spec.shape.dump(other)
    except (Misfit, RecursionError):
        return False
    with suppress(TypeError):  # A held object cannot be packed.
        return pack(forms[0]) == pack(forms[1])
    return is_same(*forms)


def edited_in(loan: Loan, specs: Mapping[str, FieldSpec]) -> list[Replica]:
    """The copies that would be stored differently. Reading a cached property changes a model, but not its value."""
    changed = loan.check(exact={id(replica.value) for replica in loan.held if not replica.is_large})
    return [each for each in changed if not are_alike(specs[each.name], each.value, each.original)]


def has_only_edited_items(replica: Replica) -> bool:
    return not replica.reshaped and type(replica.value) is not set


def with_edited_items(spec: FieldSpec, replica: Replica) -> Any:
    """The value that a validator has made of a reducer's field. Its items have met their own validators already."""
    replica.revalidate()
    value = clone(replica.value)  # With no store, an object in it may be kept as it is.
    return copied(spec.shape, value)[0] if spec.stored else value


def checked_whole(spec: FieldSpec, value: Any, state: Mapping[str, Any]) -> Any:
    """The value, with any items that the field's validators have changed in place. They read `for_validators`."""
    if spec.constraints:
        spec.constraints.check(value)
    if not spec.validators or value is None:
        return value
    assert isinstance(state, _Copies)
    if (edited := _edited(spec, value, state)) is not value and _edited(spec, edited, state) is not edited:
        raise Misfit("a validator changes its items each time that it runs, and it runs for every write")
    return edited


def _edited(spec: FieldSpec, value: Any, state: _Copies) -> Any:
    with validators_loan(state.pool) as loan:
        result = spec.validate_whole(mine := loan.lend(spec.name, value), state)
        edited = next(iter(edited_in(loan, {spec.name: spec})), None)
        is_returned = is_same([result], [mine]) or are_alike(spec, result, mine)
        if not is_returned or (edited and not has_only_edited_items(edited)):
            raise Misfit(
                "a validator changed the reduced value. On a field with a reducer, a validator of the whole field "
                "may only refuse; transform the items with a validator on the item type"
            )
        return with_edited_items(spec, edited) if edited else value
