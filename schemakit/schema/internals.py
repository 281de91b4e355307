"""The one module that uses pydantic's private names. Each use has a plain way, for a release that drops the name."""

from copy import copy
from inspect import signature
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

_set = object.__setattr__
_INFO_SLOTS = vars(FieldInfo).get("__slots__")
_TAKES_NAMES = "_types_namespace" in signature(BaseModel.model_rebuild).parameters

TYPE_BY_VALIDATOR = {
    "EmailStr._validate": "email",
    "pattern_either_validator": "pattern",
    "pattern_str_validator": "pattern",
    "validate_str_is_valid_iana_tz": "zone",
}
"""Pydantic's types whose core schema is only a function, by that function's name."""


def _setter(name: str) -> Any:
    """A `RootModel` hides the slot behind a class attribute of None, so setting it by name would add to its fields."""

    def by_name(model: Any, value: Any) -> None:
        if getattr(model, name, ...) is not value:
            _set(model, name, value)

    return getattr(vars(BaseModel).get(name), "__set__", by_name)


_set_values, _set_given = _setter("__dict__"), _setter("__pydantic_fields_set__")
_set_extra, _set_private = _setter("__pydantic_extra__"), _setter("__pydantic_private__")


def new_model(cls: Any, values: dict[str, Any], given: set[str], extra: Any = None, private: Any = None) -> Any:
    """A pydantic instance around values that are known to be valid."""
    model = object.__new__(cls)
    _set_values(model, values)
    _set_given(model, given)
    _set_extra(model, extra)
    _set_private(model, private)
    return model


def copy_of(info: FieldInfo) -> FieldInfo:
    """`copy(info)`, which takes several times as long."""
    if not _INFO_SLOTS:
        return copy(info)
    twin = FieldInfo.__new__(FieldInfo)
    for slot in _INFO_SLOTS:
        setattr(twin, slot, getattr(info, slot))
    return twin


def has_resolved_fields(model: Any) -> bool:
    """Whether the model's annotations are resolved. Without the private flag, only a built model is known to be."""
    return bool(getattr(model, "__pydantic_fields_complete__", model.__pydantic_complete__))


def rebuild(model: Any, names: dict[str, Any], *, force: bool = False) -> None:
    """Build the model, with `names` for its forward references. The plain way has only those that pydantic finds."""
    model.model_rebuild(force=force, **({"_types_namespace": names} if _TAKES_NAMES else {}))


def is_placeholder(annotation: Any) -> bool:
    """Whether pydantic left this where a generic model contains itself."""
    return hasattr(annotation, "type_ref")


def stands_for(placeholder: Any, cls: type) -> bool:
    return f":{id(getattr(cls, '__pydantic_generic_metadata__', {}).get('origin') or cls)}[" in placeholder.type_ref
