"""The limits on one write. They are checked first, so that nothing slower ever sees a value past them."""

from array import array
from collections import ChainMap, UserDict, UserList, UserString, deque
from collections.abc import Collection, ItemsView, Iterator, KeysView, ValuesView
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import islice
from types import MappingProxyType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from schemakit.schema.codec.arrays import is_numpy
from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.classes import by_type, is_client

MAX_BYTES = 32 * 2**20
MAX_VALUES = 2_000_000
MAX_DEPTH = 100
SHALLOW = 24
"""A stored form is up to four times as deep as its value, so past this depth it is measured too."""

_WIDE = 5000
_ATOMS = frozenset({type(None), bool, float})
_MAPPINGS = (dict, UserDict, ChainMap, MappingProxyType)
_COLLECTIONS = (list, tuple, set, frozenset, deque, UserList, range, array, KeysView, ValuesView, ItemsView)


class TooDeep(Misfit):
    """A value that is nested past the limit, as any that contains itself is."""


def check_size(value: Any, *, iterators: bool = False) -> int:
    """Returns the value's depth. An object that the codec does not take apart is one value, as `iterators` may be."""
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
                if kind is list or kind is dict:
                    parts = item if kind is list else [*item, *item.values()]
                elif _is_model(kind):
                    parts = item.__dict__.values()
                    if (extra := item.__pydantic_extra__) or item.__pydantic_private__:
                        parts = [*parts, extra, item.__pydantic_private__]
                elif kind.__module__ == "numpy" and is_numpy(item):
                    size, parts = size + item.nbytes, item.ravel() if item.dtype.hasobject else ()
                else:
                    parts = _parts(item, iterators)
                if (values := values + len(parts)) > MAX_VALUES:
                    raise Misfit(f"a write may hold at most {MAX_VALUES:,} values, and none may contain itself")
                # One number stands for a list of them, which has no text to measure.
                below.extend(item[:1] if kind is list and _ATOMS.issuperset(map(type, item)) else parts)
        if size > MAX_BYTES:
            raise Misfit(f"a write may hold at most {MAX_BYTES >> 20} MiB of text and bytes; store a reference")
        if not below:
            return depth
        if len(level) <= _WIDE < len(below) and _goes_too_deep(value):
            break
        level = below
    raise TooDeep(f"a write may be nested at most {MAX_DEPTH} deep, and may not contain itself")


def _goes_too_deep(value: Any) -> bool:
    """Follows a few paths to their ends. Level by level, a value that contains itself grows until a limit stops it."""
    waiting = [(value, 0)]
    for _ in range(5 * MAX_DEPTH):
        if not waiting or waiting[-1][1] > MAX_DEPTH:
            break
        item, depth = waiting.pop()
        held = item.__dict__ if _is_model(type(item)) else item
        parts = islice(held.values() if type(held) is dict else _parts(held, True), 16)
        waiting += [(part, depth + 1) for part in parts if part is not None and not isinstance(part, str | int | float)]
    return bool(waiting) and waiting[-1][1] > MAX_DEPTH


@by_type
def _is_model(kind: type) -> bool:
    return issubclass(kind, BaseModel) and not is_client(kind)


def _parts(item: Any, iterators: bool) -> Collection[Any]:
    if isinstance(item, _MAPPINGS):
        return [*item, *item.values()]
    if isinstance(item, Iterator) and not iterators:
        raise Misfit("an iterator has no known size; write a list")
    if isinstance(item, Enum):
        return ()
    if isinstance(item, str | UserString):
        return [f"{item}"]
    if isinstance(item, _COLLECTIONS):
        return item
    if type(item) is SimpleNamespace:
        return [*vars(item).values()]
    if is_dataclass(item) and not isinstance(item, type) and not is_client(type(item)):
        return [getattr(item, field.name, None) for field in fields(item)]
    return ()
