"""Validating what a custom reducer made of a write that is not of the field's type."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from schemakit.schema.fields import FieldSpec

_CONTAINERS = (list, tuple, set, frozenset, dict)


def parts_of(value: Any) -> list[Any]:
    return list(value.values() if isinstance(value, dict) else value) if isinstance(value, _CONTAINERS) else []


def validate_new_parts(spec: FieldSpec, value: Any, held: list[Any], given: list[Any], state: Mapping[str, Any]) -> Any:
    """Validators have run on the items that the field `held`, and must not transform them again.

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
