"""The checks on a field's value. Each refuses with a `Misfit` or with pydantic's error."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from langchain_core.messages import RemoveMessage
from pydantic import ValidationError

from schemakit.schema.codec.base import Misfit, Shape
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
def for_validators(state: Mapping[str, Any], pool: Replicas | None) -> Iterator[Mapping[str, Any]]:
    """The state for `info.data`: copies, which may not be changed."""
    with closing(Loan(pool or Replicas())) as loan:
        yield _Copies(state, loan)
        if edited := edited_in(loan):
            raise Misfit(f"its validator changed {edited[0].name!r} in info.data. Use a model validator for that")


def edited_in(loan: Loan) -> list[Replica]:
    """The copies that no longer equal their originals. Reading a cached property changes a model, but not its value."""
    return [replica for replica in loan.check() if not is_same(replica.value, replica.original)]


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
    with closing(Loan(state.pool)) as loan:
        result, edited = spec.validate_whole(mine := loan.lend(spec.name, value), state), edited_in(loan)
        if (result is not mine and result != mine) or (edited and (edited[0].reshaped or type(mine) is set)):
            raise Misfit(
                "a validator changed the reduced value. On a field with a reducer, a validator of the whole field "
                "may only refuse; transform the items with a validator on the item type"
            )
        if not edited:
            return value
        edited[0].revalidate()
        return copied(spec.shape, mine)[0] if spec.stored else clone(mine)
