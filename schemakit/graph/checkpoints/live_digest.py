"""A digest that two sets of live values share only if a node could not tell them apart."""

import pickle
from collections import deque
from collections.abc import Mapping
from enum import Enum
from fractions import Fraction
from hashlib import sha256
from pathlib import PurePath
from uuid import uuid4
from weakref import finalize

from schemakit.schema.lending.copies import ATOMS
from schemakit.writes.secrets import attributes_in, is_data, is_declared, is_url, secrets_in

_DEEPEST = 64
_tokens: dict[int, str] = {}
"""For each object that is still alive, a name that no later object at its address gets."""


def live_digest(values: object) -> str:
    return sha256(ascii(_described(values, ())).encode()).hexdigest()


def _described(value: object, within: tuple[int, ...]) -> object:
    kind = type(value)
    if kind in ATOMS:
        return repr(value)
    if id(value) in within:
        return within.index(id(value))
    if len(within) > _DEEPEST:
        return uuid4().hex
    return kind.__module__, kind.__qualname__, _content(value, (*within, id(value)))


def _content(value: object, within: tuple[int, ...]) -> object:
    if is_declared(value):
        return _described(value.get_secret_value(), within)  # type: ignore[attr-defined]
    if isinstance(value, Mapping):
        return sorted(ascii((_described(key, within), _described(item, within))) for key, item in list(value.items()))
    if isinstance(value, list | tuple | deque | bytearray):
        return [_described(item, within) for item in list(value)]
    if isinstance(value, set | frozenset):
        return sorted(ascii(_described(item, within)) for item in list(value))
    if isinstance(value, Enum | PurePath | Fraction | complex | range):
        return repr(value)
    if is_data(value):
        return _described(attributes_in(value), within)
    if isinstance(value, str) or is_url(value):
        return str.__str__(value) if isinstance(value, str) else str(value)
    # Any other object is equal only to itself, and only while its settings and credentials stay as they are.
    settings = {name: part for name, part in attributes_in(value).items() if _is_setting(part)}
    return _token_of(value), _described(settings, within), sorted(secrets_in([value])), _pickled(value)


def _pickled(value: object) -> str | None:
    """The content of an object, such as an array, that its attributes do not show."""
    try:
        return sha256(pickle.dumps(value)).hexdigest()
    except Exception:
        return None


def _is_setting(value: object) -> bool:
    return type(value) in (*ATOMS, dict, list, tuple, set) or isinstance(value, Enum) or is_data(value)


def _token_of(value: object) -> str:
    if (token := _tokens.get(id(value))) is None:
        try:
            finalize(value, _tokens.pop, id(value), None)
        except TypeError:  # Nothing would say when its address is used again.
            return uuid4().hex
        token = _tokens.setdefault(id(value), uuid4().hex)
    return token
