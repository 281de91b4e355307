"""What a node may return, as the writes that it stands for."""

import dataclasses
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from schemakit.errors import UpdateError
from schemakit.schema.changes import Replace, Validated
from schemakit.schema.compose.sources import declarations_of
from schemakit.schema.layout import Values
from schemakit.schema.lending.parts import is_same
from schemakit.schema.readonly import kind_of
from schemakit.schema.state import StateSchema, layout_of
from schemakit.writes.draft import EMPTY


def as_update(thing: object, author: str, *, seen: Values | None = None, plain: bool = False) -> Mapping[str, Any]:
    """The writes that a dict, a model or a dataclass stands for.

    A model writes the fields that were set, and to a `plain` state its defaults too, as in LangGraph. A `StateSchema`
    that a node returns writes only the fields that differ from the values it has `seen`, and writes them whole.
    """
    if isinstance(thing, Mapping):
        return thing
    if isinstance(thing, StateSchema):
        return _changed_fields(thing, seen)
    if isinstance(thing, BaseModel):
        rules, infos = _rules_of(type(thing)), type(thing).model_fields
        return {
            name: Validated(value, rules.get(name, frozenset()))
            for name, value in (thing.__dict__ | (thing.__pydantic_extra__ or {})).items()
            if name in thing.model_fields_set
            or (plain and name in infos and (value is not None or infos[name].default is not None))
        }
    names = getattr(thing, "__dataclass_fields__", None) or getattr(type(thing), "__annotations__", None)
    if not names or isinstance(thing, type):
        raise UpdateError(f"{author} gave a {type(thing).__name__}. An update is a dict of fields, or a model.")
    if dataclasses.is_dataclass(thing):
        names = [field.name for field in dataclasses.fields(thing)]
    return {name: getattr(thing, name) for name in names if hasattr(thing, name)}


@lru_cache(maxsize=256)
def _rules_of(model: type) -> dict[str, frozenset[object]]:
    return {spec.name: spec.rules for spec in declarations_of(model)}


def _changed_fields(state: StateSchema, seen: Values | None) -> Values:
    own, validated = layout_of(type(state)), getattr(state, "__validated__", EMPTY)
    update = {}
    for name, value in (state.__peek__() | (state.__pydantic_extra__ or {})).items():
        if name not in state.model_fields_set:
            continue
        if seen is not None and (name in own.live or (name in seen and _unchanged(seen[name], value))):
            continue
        if name in own.held:
            value = state[name]
            value = Validated(value, own.held[name].rules) if validated.get(name, EMPTY) is value else value
        update[name] = value if seen is None else Replace(value)
    return update


def _unchanged(old: object, new: object) -> bool:
    return old is new or (kind_of(old) is kind_of(new) and is_same(old, new))


def unwrapped(update: Mapping[str, object]) -> dict[str, Any]:
    """The update's values, without the marks that say which have been validated."""
    return {name: value.value if isinstance(value, Validated) else value for name, value in update.items()}
