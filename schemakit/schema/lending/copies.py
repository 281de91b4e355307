"""Deep copies of state values. They run none of the user's code, and take a tenth of the time of `deepcopy`."""

from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, Literal, TypeVar
from uuid import UUID

from langchain_core.runnables import Runnable
from pydantic import BaseModel

from schemakit.schema.codec.classes import by_type
from schemakit.schema.internals import new_model
from schemakit.schema.readonly import kind_of

T = TypeVar("T")
Structure = Literal["shared", "model", "dict", "list", "set", "tuple", "record", "object"]

ATOMS = frozenset({type(None), bool, int, float, str, bytes, datetime, date, time, timedelta, Decimal, UUID})
"""The common types whose values cannot change."""

_SHARED = (str, int, float, bytes, frozenset, Enum, PurePath, type, Runnable)
_NAMESPACES = (SimpleNamespace, UserDict, UserList, ChainMap)
_EMPTY = (list, dict)


def clone(value: T, *, objects: bool = False) -> T:
    """A deep copy. An object that is no container, model or dataclass is shared, unless `objects` are copied too."""
    try:
        return value if type(value) in ATOMS else tree_copy(value, objects)
    except RecursionError:  # It contains itself, which only a run with no checkpointer allows.
        return value


def tree_copy(value: T, objects: bool) -> T:
    """Like `clone`, but raises `RecursionError` for a value that contains itself."""
    return _way_to_copy(type(value))(value, objects)  # type: ignore[no-any-return]


@by_type
def structure_of(kind: type) -> Structure:
    if kind in ATOMS or issubclass(kind, _SHARED):
        return "shared"
    if issubclass(kind, BaseModel):
        return "model"
    if issubclass(kind, dict):
        return "dict"
    if issubclass(kind, list | deque):
        return "list"
    if issubclass(kind, set | bytearray):
        return "set"
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return "tuple"
    return "record" if is_dataclass(kind) or issubclass(kind, _NAMESPACES) else "object"


def attributes_of(record: Any) -> dict[str, Any]:
    if hasattr(record, "__dict__"):
        return dict(vars(record))
    return {field.name: getattr(record, field.name, None) for field in fields(record)}


def set_attributes(record: object, attributes: Mapping[str, object]) -> None:
    for name, value in attributes.items():
        object.__setattr__(record, name, value)


def contents_of(value: Any) -> Any:
    """The one list or dict in which a value holds all that it has. None if there is no such thing."""
    if kind_of(value) in (list, dict):
        return value
    return value.__dict__ if _keeps_its_dict(type(value)) else None


def with_contents(value: Any, contents: Any) -> Any:
    """A copy of the value around other `contents_of` it."""
    if isinstance(value, BaseModel):
        return new_model(type(value), contents, value.__pydantic_fields_set__.copy())
    if kind_of(value) in (list, dict):
        return contents
    object.__setattr__(twin := object.__new__(type(value)), "__dict__", contents)
    return twin


@by_type
def _keeps_its_dict(kind: Any) -> bool:
    """With `validate_assignment`, pydantic gives an object a new `__dict__` for each assignment."""
    config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
    if config.get("validate_assignment") or config.get("extra") == "allow" or hasattr(kind, "__clone__"):
        return False
    if issubclass(kind, BaseModel):
        return structure_of(kind) == "model" and not kind.__private_attributes__
    is_ordinary = kind.__new__ is object.__new__ and not hasattr(kind, "__slots__")
    return structure_of(kind) == "record" and is_dataclass(kind) and is_ordinary


def _copy_dict(value: dict[Any, Any], objects: bool) -> dict[Any, Any]:
    twin = value.copy() if type(value) is dict else copy(value)
    for key, item in twin.items() if type(value) is dict else tuple(twin.items()):
        if (kind := type(item)) not in ATOMS:
            twin[key] = kind() if kind in _EMPTY and not item else _way_to_copy(kind)(item, objects)
    return twin


def _copy_items(value: Collection[object], objects: bool) -> list[object]:
    if ATOMS.issuperset(map(type, value)):
        return list(value)
    return [item if (kind := type(item)) in ATOMS else _way_to_copy(kind)(item, objects) for item in value]


def _copy_list(value: Any, objects: bool) -> object:
    if kind_of(value) is list:
        return _copy_items(value, objects)
    (twin := copy(value)).clear()
    twin.extend(_copy_items(value, objects))
    return twin


def _copy_model(value: BaseModel, objects: bool) -> object:
    extra, private = value.__pydantic_extra__, value.__pydantic_private__
    return new_model(
        type(value),
        _copy_dict(value.__dict__, objects),
        value.__pydantic_fields_set__.copy(),
        None if extra is None else _copy_dict(extra, objects) if extra else {},
        None if private is None else _copy_dict(private, objects),
    )


def _copy_record(value: object, objects: bool) -> object:
    set_attributes(twin := copy(value), _copy_dict(attributes_of(value), objects))
    return twin


def _copy_object(value: object, objects: bool) -> object:
    with suppress(Exception):  # What cannot be copied is stored by a schema of its own.
        return deepcopy(value) if objects else value
    return value


_WAYS: dict[Structure, Callable[[Any, bool], Any]] = {
    "shared": lambda value, objects: value,
    "model": _copy_model,
    "dict": _copy_dict,
    "list": _copy_list,
    "set": lambda value, objects: value.copy() if kind_of(value) is set else copy(value),
    "tuple": lambda value, objects: tuple.__new__(type(value), _copy_items(value, objects)),
    "record": _copy_record,
    "object": _copy_object,
}


@by_type
def _way_to_copy(kind: Any) -> Callable[[Any, bool], Any]:
    return getattr(kind, "__clone__", None) or _WAYS[structure_of(kind)]
