"""A reducer of the user's own. It is lent copies, and what it makes of them is checked like any write."""

import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from schemakit.schema.checks import copied, validated
from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.objects import is_holding
from schemakit.schema.fields import ByChannel, FieldSpec
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.loan import Replicas
from schemakit.schema.lending.parts import is_same
from schemakit.schema.lent_writes import from_lent, has_large_parts
from schemakit.schema.readonly import kind_of, writable

UNSET = object()
"""The old value of a field that has none."""

_CONTAINERS = (list, tuple, set, frozenset, dict)


def of_own_type(spec: FieldSpec, value: Any, state: Mapping[str, Any]) -> Any:
    """The validated write if it is of the field's own type, and else `UNSET`."""
    if spec.lenient or isinstance(spec.reducer, ByChannel):
        return UNSET
    with suppress(ValidationError, TypeError):  # LangChain's union of messages raises the second.
        checked = spec.validate_items(value, state)
        if spec.channel is not None and not _keeps_types(value, checked):
            return UNSET  # As in LangGraph, a plain model's reducer gets what was written, such as a partial item.
        is_record = isinstance(checked, BaseModel | Mapping) or is_dataclass(checked)
        if kind_of(checked) is kind_of(value) or (is_record and isinstance(value, dict)):
            return checked
    return UNSET


def _keeps_types(written: Any, checked: Any) -> bool:
    before, after = ([each, *_parts_of(each)] for each in (written, checked))
    return list(map(kind_of, before)) == list(map(kind_of, after))


def reduced(
    spec: FieldSpec, reducer: Any, old: Any, new: Any, state: Mapping[str, Any], pool: Replicas, *, is_checked: bool
) -> Any:
    """What the reducer makes of the old value and the new one, which `is_checked` if it is of the field's type."""
    if not spec.stored:
        return new if old is UNSET else reducer(writable(old), new)
    # Checked items are lent like those that the field holds, so that they too need no second check.
    is_joined = is_checked and spec.collection_shape is not None and kind_of(old) is type(new) is list
    lent = pool.take(spec.name, old, new if is_joined else None)
    try:
        mine = lent.value[: len(old)] if is_joined else lent.value
        written = lent.value[len(old) :] if is_joined else clone(new, objects=pool.stored)
        held = [] if is_checked else _parts_of(mine)
        value = written if old is UNSET else reducer(mine, written)
        if lent.check({id(lent.value)} if has_large_parts(spec, lent) else ()):
            if lent.is_original and (lent.dirty or lent.value is old):  # A step may apply a write more than once.
                lent.undo()
                raise Misfit("its reducer changed in place a value that contains itself. Return a new value")
            lent.revalidate()
        if (whole := from_lent(spec, value, state, lent, is_checked)) is not None:
            return lent.sealed(whole)
        if not is_checked:
            given = [written, *_parts_of(written)] if not is_same(_parts_of(value), held) else []
            value = validated(spec, lambda value, state: _checked_parts(spec, value, held, given, state), value, state)
        return _kept(spec, value)
    finally:
        if spec.rules or sys.exception():
            lent.check()
        lent.abandon()
        pool.give_back(lent)


def _kept(spec: FieldSpec, value: Any) -> Any:
    try:
        return copied(spec.shape, value)[0]
    except RecursionError:
        if is_holding() and (spec.lenient or spec.channel is not None):
            return value
        raise Misfit("what its reducer returns may not contain itself") from None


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
