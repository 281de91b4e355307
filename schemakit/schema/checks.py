"""The checks on a field's value. Each refuses with a `Misfit` or with pydantic's error."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from langchain_core.messages import RemoveMessage
from pydantic import ValidationError

from schemakit.schema.codec.base import Misfit, Shape
from schemakit.schema.fields import FieldSpec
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


@contextmanager
def for_validators(state: Mapping[str, Any], pool: Replicas | None) -> Iterator[LazyValues]:
    """The state as a field's validators read it: copies, which they may not change."""
    with closing(Loan(pool or Replicas())) as loan:
        yield LazyValues({name: value for name, value in state.items() if name[0] != "$"}, loan.lend)
        if edited := edited_in(loan):
            raise Misfit(
                f"its validator changed {edited[0].name!r} in place. On another field or a reduced value it may only "
                "refuse; transform the items with a validator on the item type, or use a model validator"
            )


def edited_in(loan: Loan) -> list[Replica]:
    """The copies that no longer equal their originals. Reading a cached property changes a model, but not its value."""
    return [replica for replica in loan.check() if not is_same(replica.value, replica.original)]


def check_whole(spec: FieldSpec, value: Any, state: Mapping[str, Any]) -> None:
    """If the field has validators, the state is the one `for_validators`."""
    if spec.constraints:
        spec.constraints.check(value)
    if spec.validators and value is not None:
        assert isinstance(state, LazyValues)
        mine = state.lend(spec.name, value)
        if (result := spec.validate_whole(mine, state)) is not mine and result != mine:
            raise Misfit(
                "a validator changed the reduced value. On a field with a reducer, a validator of the whole field "
                "may only refuse; transform the items with a validator on the item type"
            )
