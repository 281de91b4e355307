"""Finding the text that a live value holds, at any depth."""

import gc
import re
from asyncio import AbstractEventLoop, Future
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from enum import Enum, IntEnum
from itertools import chain, repeat
from logging import Logger
from threading import Thread
from types import CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import NamedTuple
from urllib.parse import unquote

from pydantic import BaseModel

from schemakit.schema.codec.classes import by_type

_SHORTEST = 4
_PROCESS = (type, ModuleType, CodeType, FrameType, Logger, Thread, AbstractEventLoop, Future, Enum)
"""What leads to the rest of the process, or is part of the program."""
_NAMES = "password|passwd|pwd|passphrase|secret|token|key|signature|sig|auth|authorization|credentials|credential"
_ENDINGS = tuple(_NAMES.split("|"))
may_hold_credentials = re.compile(r"[@=]|^(?i:bearer|basic|token) ").search
_is_passwords_name = re.compile(r"pass|pwd|secret", re.I).search
_is_lookup_key = re.compile(r"(?!.*(?:api|access|private|auth|license|subscription|client|app)).+key$", re.I).match
_is_ids_name = re.compile(r"(?:^|_)id$|[a-z]I[Dd]$").search
_KEY = re.compile(r"^[\w+=-]{16,}$|[0-9A-Za-z]{16,}", re.ASCII)
_WITHIN = [
    re.compile(r"(?:://|^|,)[^/:@\s,]*:(?!//)([^@\s]+)@"),
    re.compile(r"://[^/:@\s]*:(\S+)@"),  # A password whose own @ was not encoded.
    re.compile(r"://([^/:@\s]{16,})[:@]"),  # A token in the place of a user.
    re.compile(rf"(?:{_NAMES}) ?= ?(?:'([^']+)'|([^\s&;']+))", re.I),
    re.compile(r"^(?:bearer|basic|token) (\S+)$", re.I),
]


class Secret(NamedTuple):
    """A text to mask. Bytes that are no UTF-8 are held as surrogates."""

    text: str
    is_word: bool
    """Whether ordinary prose may have it inside a longer word, which must then be left alone."""


@dataclass(frozen=True)
class OnlyDeclared:
    """A value that is not live itself, such as a run's context. Only its `SecretStr`s and the like count."""

    value: object


class Reach(IntEnum):
    """How much of the text in a part of a value counts."""

    DECLARED_ONLY = 0
    LABEL = 1
    """A dict's key, or text under a name such as `user_id`."""
    CREDENTIALS = 2
    """Deep in a client, whose words such as "connection" are no secrets of the user's."""
    ATTRIBUTES = 3
    DATA = 4
    NAMED = 5
    """Text under a name such as `password`."""
    SECRET = 6


Texts = dict[Reach, set[str]]


def secrets_in(values: Iterable[object]) -> set[Secret]:
    texts = texts_in(values).items()
    return {secret for reach, each in texts for text in each for secret in (*wholes(text, reach), *credentials(text))}


def texts_in(values: Iterable[object]) -> Texts:
    return search(values)[0]


def search(values: Iterable[object]) -> tuple[Texts, int]:
    """The texts, and about how many parts were looked at."""
    found: Texts = {reach: set() for reach in Reach}
    seen: dict[tuple[int, Reach], object] = {}
    todo = [(v.value, Reach.DECLARED_ONLY) if isinstance(v, OnlyDeclared) else (v, Reach.DATA) for v in values]
    while todo:
        value, reach = todo.pop()
        if type(value) is str:
            found[reach].add(value)
            continue
        if value is None or type(value) in (bool, float) or (id(value), reach) in seen:
            continue
        seen[id(value), reach] = value
        if (text := _text_of(value, reach)) is not None:
            found[reach].add(text)
        elif not issubclass(type(value), _PROCESS):
            with suppress(Exception):  # A proxy or a lazy mapping may raise, and must not hide the error being masked.
                todo += _parts(value, reach)
    size = len(seen) + sum(map(len, found.values()))
    del found[Reach.DECLARED_ONLY]
    return found, size


def credentials_among(texts: Texts) -> Texts:
    """The texts that give access to something, as against plain live data such as a user's id or "prod"."""
    in_clients = (texts[Reach.CREDENTIALS] | texts[Reach.ATTRIBUTES]) - texts[Reach.LABEL] - texts[Reach.DATA]
    return {
        Reach.SECRET: texts[Reach.SECRET],
        Reach.NAMED: texts[Reach.NAMED].union(filter(_looks_like_key, in_clients)),
        Reach.DECLARED_ONLY: set(filter(may_hold_credentials, chain(*texts.values()))),  # For the passwords in them.
    }


def is_declared(value: object) -> bool:
    """Whether a value is a `SecretStr` or the like. A mock claims every attribute, so its class is asked."""
    return hasattr(type(value), "get_secret_value")


def names_a_credential(name: object) -> bool:
    return isinstance(name, str) and name.lower().endswith(_ENDINGS)


def is_data(value: object) -> bool:
    return is_data_kind(value.__class__)


@by_type
def is_data_kind(kind: type) -> bool:
    """Whether an instance is no more than its attributes."""
    return issubclass(kind, BaseModel | SimpleNamespace) or is_dataclass(kind)


def attributes_in(value: object) -> dict[str, object]:
    """What an object holds by name, in its dict or its slots."""
    held = dict(getattr(value, "__dict__", None) or {})
    if isinstance(value, BaseModel):
        return held | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(slot).__name__ == "member_descriptor" and hasattr(value, name):
                held[name] = getattr(value, name)
    return held


def is_url(value: object) -> bool:
    return type(value).__name__.lower().endswith(("url", "dsn")) and type(value).__str__ is not object.__str__


def looks_random(text: str) -> bool:
    """Whether a text is more like a key than like a word, a number or a name in code."""
    if len(text) < 8:
        return False
    if re.search(r"\d", text) and re.search(r"[^\W\d]", text):
        return True
    return len(text) >= 16 and not re.fullmatch(r"[a-z_.-]+|[A-Z_]+|.* .*", text)


def _looks_like_key(text: str) -> bool:
    """Narrower than `looks_random`, which a region, a host and a version pass too."""
    return any(map(looks_random, _KEY.findall(text))) and not re.search(r"\s|://|^/", text)


def _text_of(value: object, reach: Reach) -> str | None:
    kind = type(value)
    if issubclass(kind, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode(errors="surrogateescape")
    return str(value) if kind is int and reach is Reach.SECRET else None


def wholes(text: str, reach: Reach) -> Iterator[Secret]:
    """The text itself, if it counts as a secret."""
    for whole in {text, text.strip()} - {""} if reach > Reach.DECLARED_ONLY else ():
        if reach is Reach.SECRET:
            yield Secret(whole, len(whole) < 8)
        elif (is_random := looks_random(whole)) or (reach > Reach.CREDENTIALS and len(whole) >= _SHORTEST):
            yield Secret(whole, not is_random)


def credentials(text: str) -> Iterator[Secret]:
    """The passwords and tokens inside a URL, a connection string or a header. A long text is a document instead."""
    if len(text) < 4096 and may_hold_credentials(text):
        for part in (match[match.lastindex or 0] for pattern in _WITHIN for match in pattern.finditer(text)):
            yield from (Secret(each, not looks_random(each)) for each in (part, unquote(part)))


def _parts(value: object, reach: Reach) -> list[tuple[object, Reach]]:
    if is_declared(value):
        secret = value.get_secret_value()  # type: ignore[attr-defined]
        return [(secret, Reach.SECRET), *([(str(secret), Reach.SECRET)] if secret and _is_opaque(secret) else ())]
    if isinstance(value, Mapping):
        keys = list(zip(list(value), repeat(min(reach, Reach.LABEL))))
        return keys + _named(list(value.items()), reach)
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [(item, reach) for item in list(value)]
    if is_data(value):
        return _named(attributes_in(value).items(), reach)
    if is_url(value):
        return [(str(value), reach)]
    deep = min(reach, Reach.CREDENTIALS)
    if isinstance(value, FunctionType):  # Not its globals, which are the whole program.
        return [(part, deep) for part in (value.__closure__, value.__defaults__, value.__kwdefaults__)]
    own = Reach.ATTRIBUTES if reach >= Reach.DATA else deep
    return _named(attributes_in(value).items(), own) + [(part, deep) for part in gc.get_referents(value)]


def _is_opaque(secret: object) -> bool:
    """Whether a secret, such as a date or a UUID, shows only through its `str`."""
    return not (isinstance(secret, str | bytes | Mapping | list | tuple) or is_data(secret))


def _named(items: Iterable[tuple[object, object]], reach: Reach) -> list[tuple[object, Reach]]:
    """Text under a name such as `password` counts, however deep it lies."""
    parts: list[tuple[object, Reach]] = []
    names_count = Reach.DECLARED_ONLY < reach < Reach.SECRET
    for name, item in items:
        parts.append((item, reach))
        if names_count and type(item) in (str, bytes) and (named := _reach_under(name, reach)):
            parts.append((item, named))
    return parts


def _reach_under(name: object, reach: Reach) -> Reach | None:
    if not names_a_credential(name):
        return Reach.LABEL if reach < Reach.DATA and _is_ids_name(str(name)) else None
    is_lookup = _is_lookup_key(str(name)) and not _is_passwords_name(str(name))  # Such as a `sort_key` or an `s3_key`.
    return Reach.ATTRIBUTES if is_lookup else Reach.NAMED
