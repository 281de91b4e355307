"""What a node may return, as the writes that it stands for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from schemakit.errors import UpdateError
from schemakit.schema.changes import Replace, Validated
from schemakit.schema.compose.sources import declarations_of
from schemakit.schema.layout import Layout, Values
from schemakit.schema.readonly import kind_of
from schemakit.schema.state import StateSchema, layout_of
from schemakit.writes.draft import EMPTY


def as_update(thing: object, author: str, *, seen: Values | None = None) -> Mapping[str, Any]:
    """The writes that a dict, a model or a dataclass stands for.

    A model writes the fields that were set. A state that a node returns writes only those that differ from the
    values it has `seen`, and writes them whole.
    """
    if isinstance(thing, Mapping):
        return thing
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        return {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)}
    if not isinstance(thing, BaseModel):
        raise UpdateError(f"{author} gave a {type(thing).__name__}. An update is a dict of fields, or a model.")
    held = thing.__dict__ | (thing.__pydantic_extra__ or {})
    given = {name: value for name, value in held.items() if name in thing.model_fields_set}
    if not isinstance(thing, StateSchema):
        rules = {spec.name: spec.rules for spec in declarations_of(type(thing))}
        return {name: Validated(value, rules.get(name, frozenset())) for name, value in given.items()}
    own, validated = layout_of(type(thing)), getattr(thing, "__validated__", EMPTY)
    update = {}
    for name, value in given.items():
        if seen is not None and (name in own.live or (name in seen and _unchanged(seen[name], value))):
            continue
        if name in own.held and name in validated and validated[name] is value:
            value = Validated(value, own.held[name].rules)
        update[name] = value if seen is None else Replace(value)
    return update


def changed_fields(state: object, seen: Values, layout: Layout) -> dict[str, Any]:
    """The update for a node that returns its state, where that is a dict, a dataclass or a plain model."""
    if isinstance(state, BaseModel):
        held = {name: value for name, value in state if name in state.model_fields_set}
    else:
        held = dict(as_update(state, "the node"))
    return {
        name: Replace(value)
        for name, value in held.items()
        if name not in layout.live and not (name in seen and _unchanged(seen[name], value))
    }


def _unchanged(old: Any, new: Any) -> bool:
    return old is new or (kind_of(old) is kind_of(new) and old == new)


def unwrapped(update: Mapping[str, object]) -> dict[str, Any]:
    """The update's values, without the marks that say which have been validated."""
    return {name: value.value if isinstance(value, Validated) else value for name, value in update.items()}
