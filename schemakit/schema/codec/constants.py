"""Telling, without calling it, that a `default_factory` has no effects and makes the same value each time."""

import dataclasses
from collections import OrderedDict, deque
from types import FunctionType

from pydantic import BaseModel

_EMPTY = (list, dict, set, str, int, float, tuple, frozenset, bool, bytes, deque, OrderedDict)


def is_constant(factory: object, within: tuple[object, ...] = ()) -> bool:
    """True of an empty container's class, a function that returns a literal, and a class of such defaults."""
    if isinstance(factory, FunctionType):
        code = factory.__code__
        return not (code.co_names or code.co_freevars or code.co_varnames or _has_inner_code(factory))
    if not isinstance(factory, type) or factory in within:
        return False
    if issubclass(factory, BaseModel):
        if factory.__pydantic_post_init__ or factory.__pydantic_custom_init__ or _validates_defaults(factory):
            return False
        fields = [(info.is_required(), info.default_factory) for info in factory.model_fields.values()]
    elif dataclasses.is_dataclass(factory) and not hasattr(factory, "__post_init__"):
        made = [(each.default, each.default_factory) for each in dataclasses.fields(factory)]
        fields = [(it is make, None if make is dataclasses.MISSING else make) for it, make in made]
    else:
        return factory in _EMPTY
    return all(not required and (make is None or is_constant(make, (*within, factory))) for required, make in fields)


def _has_inner_code(function: FunctionType) -> bool:
    return any(type(each) is type(function.__code__) for each in function.__code__.co_consts)


def _validates_defaults(model: type[BaseModel]) -> bool:
    return bool(
        model.__pydantic_decorators__.model_validators
        or model.model_config.get("validate_default")
        or any(info.validate_default for info in model.model_fields.values())
    )
