"""The limits on one write. They are checked first, so that nothing slower ever sees a value past them."""

from collections import UserString
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from schemakit.schema.codec.base import Misfit

MAX_BYTES = 32 * 2**20
MAX_VALUES = 2_000_000
MAX_DEPTH = 100

_ATOMS = frozenset({type(None), bool, float})


def check_size(value: Any) -> int:
    """Returns the value's depth."""
    level, values, size = [value], 0, 0
    for depth in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is str or kind is bytes or kind is bytearray:
                size += len(item)
            elif kind is int:
                size += item.bit_length() >> 6 << 3
            elif kind not in _ATOMS and ((kind is not list and kind is not dict) or item):
                parts = item if kind is list else [*item, *item.values()] if kind is dict else _parts(item)
                if (values := values + len(parts)) > MAX_VALUES:
                    raise Misfit(f"a write may hold at most {MAX_VALUES:,} values, and none may contain itself")
                below += parts
        if size > MAX_BYTES:
            raise Misfit(f"a write may hold at most {MAX_BYTES >> 20} MiB of text and bytes; store a reference")
        if not below:
            return depth
        level = below
    raise Misfit(f"a write may be nested at most {MAX_DEPTH} deep, and may not contain itself")


def _parts(item: Any) -> Collection[Any]:
    if hasattr(item, "__pydantic_extra__") and not isinstance(item, type):
        others = (item.__pydantic_extra__, item.__pydantic_private__)
        return [*item.__dict__.values(), *filter(None, others)]
    if isinstance(item, Mapping):
        return [*item, *item.values()]
    if isinstance(item, Iterator):
        raise Misfit("an iterator has no known size; write a list")
    if isinstance(item, Enum):  # A flag, like text, is a collection of itself.
        return ()
    if isinstance(item, str | UserString):
        return [f"{item}"]
    if isinstance(item, Collection):
        return item
    if is_dataclass(item) and not isinstance(item, type):
        return [getattr(item, field.name, None) for field in fields(item)]
    return ()
