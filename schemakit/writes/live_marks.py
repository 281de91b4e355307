"""Taking live values out of data that will be stored, and putting them back when it is read."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from enum import Enum
from functools import cached_property
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.types import Interrupt, Overwrite, Send
from pydantic import BaseModel

from schemakit.errors import UpdateError, path_of
from schemakit.schema.codec.classes import by_type
from schemakit.schema.layout import Layout
from schemakit.schema.lending.copies import ATOMS
from schemakit.schema.state import StateSchema, layout_of
from schemakit.writes.mask import STARS
from schemakit.writes.secrets import (
    attributes_in,
    is_data,
    is_data_kind,
    is_declared,
    is_url,
    looks_random,
    names_a_credential,
)

Source = tuple[str, ...]
"""A live field's name, then the way to a part of its value."""
Mark = Sequence[Sequence[Any]]
"""The place in some data from which a value was taken, and its `Source`. It is kept beside the data, and not in it,
so that no input can pose as one and be given a secret."""

_REVEALED, _AS_TEXT = "get_secret_value()", "__str__()"
_DEEPEST = 32
_COMMON = frozenset({type(None), bool, int, float, str})


class Withheld(str):
    """What a reader with no live values is shown in the place of one. An edit stores it as the mark that it was."""

    source: Source


class LiveMarks:
    """The live values of one run, known wherever they turn up. With None, there is no run."""

    def __init__(self, live: Mapping[str, object] | None = None, stored: Iterable[object] = ()) -> None:
        """A name or an id that is also among the `stored` values is no secret, and stays where it is."""
        self.live, self._stored = live, {value for value in stored if type(value) is str}

    @classmethod
    def of(cls, layout: Layout, live: Mapping[str, object], stored: Iterable[object]) -> "LiveMarks":
        own = {n: v for n, v in live.items() if v is not None and not (n in layout.live and layout.live[n].owner)}
        return cls(own, stored if own else ())

    def __bool__(self) -> bool:
        return bool(self.live)

    def taken(self, data: object, spares: Callable[[object], bool] = lambda value: False) -> tuple[object, list[Mark]]:
        """The data with None for each live value, and their marks. What it `spares` goes only under its own name."""
        marks: list[Mark] = []
        within: set[int] = set()
        names, (by_id, by_text) = self.live or {}, self._index

        def take(value: object, place: tuple[object, ...]) -> object:
            named = self._named(value, place[-1]) if place else None
            if (source := named or self._source_of(value)) and (named or not spares(value)):
                marks.append([list(place), list(source)])
                return None
            if type(value) in ATOMS or id(value) in within or len(place) > _DEEPEST:
                return value
            within.add(id(value))
            new = {}
            for at, part in parts_in(value):
                is_ordinary = type(part) in _COMMON and not (at in names or id(part) in by_id or part in by_text)
                if not is_ordinary and (kept := take(part, (*place, at))) is not part:
                    new[at] = kept
            within.remove(id(value))
            return with_parts(value, new) if new else value

        return take(data, ()), marks

    def restored(self, data: object, marks: Iterable[Mark]) -> object:
        for place, source in marks:
            data = _put(data, place, self._value_of(tuple(source)))
        return data

    def _named(self, value: object, name: object) -> Source | None:
        """A field's own name gives away even a number, or a copy of its value."""
        if isinstance(name, str) and self.live and (own := self.live.get(name)) is not None:
            with suppress(Exception):  # Arrays have no single answer.
                return (name,) if value is own or (type(value) is type(own) and value == own) else None
        return None

    def _source_of(self, value: object) -> Source | None:
        if type(value) is Withheld:
            return value.source
        by_id, by_text = self._index
        return by_id.get(id(value)) or (by_text.get(value) if type(value) in (str, bytes) else None)

    def _value_of(self, source: Source) -> object:
        if self.live is None:
            withheld = Withheld(STARS)
            withheld.source = source
            return withheld
        if source[0] in self.live and source not in self._values:
            raise UpdateError(
                f"a waiting task was given the live value {path_of(source)}, which this run's {source[0]!r} lacks."
            )
        return self._values.get(source)

    @cached_property
    def _values(self) -> dict[Source, object]:
        """Each live value and its named parts, as they were when first asked for."""
        found: dict[Source, object] = {}
        seen: set[int] = set()
        todo: list[tuple[Source, object]] = [((name,), value) for name, value in (self.live or {}).items()]
        for source, value in todo:
            found[source] = value
            if type(value) not in ATOMS and id(value) not in seen:
                seen.add(id(value))
                todo += [((*source, name), part) for name, part in _named_parts(value, is_whole=len(source) == 1)]
        return found

    @cached_property
    def _index(self) -> tuple[dict[int, Source], dict[object, Source]]:
        """Text that is merely equal to a live value may be chance, so only a credential is known by its text."""
        by_id: dict[int, Source] = {}
        by_text: dict[object, Source] = {}
        for source, value in reversed(self._values.items()):
            if isinstance(value, str | bytes):
                is_random = looks_random(value if isinstance(value, str) else value.decode("latin-1"))
                is_credential = source[-1] in (_REVEALED, _AS_TEXT) or names_a_credential(source[-1])
                if len(value) > 1 and (is_credential or (is_random and value not in self._stored)):
                    by_id[id(value)] = source
                if is_credential and is_random:
                    by_text[value] = source
            elif is_declared(value) or is_url(value) or (len(source) == 1 and _has_identity(value)):
                by_id[id(value)] = source
        return by_id, by_text


def with_parts(value: Any, new: Mapping[Any, object]) -> Any:
    """A shallow copy of a container or a record with some of its parts replaced."""
    if isinstance(value, Send):
        return Send(value.node, new["arg"], timeout=value.timeout)
    if isinstance(value, BaseModel):
        return value.model_copy(update=new)
    if isinstance(value, list | tuple):
        items = [new.get(at, item) for at, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    twin = copy(value)
    for name, part in new.items():
        twin.__setitem__(name, part) if isinstance(twin, dict | deque) else object.__setattr__(twin, name, part)
    return twin


def _has_identity(value: object) -> bool:
    """Python shares small numbers, enums' members and the empty tuple among all who use them."""
    return type(value) not in ATOMS and not isinstance(value, Enum | type) and not (type(value) is tuple and not value)


def parts_in(value: object) -> Iterable[tuple[Any, object]]:
    return _way_to_parts(value.__class__)(value)


@by_type
def _way_to_parts(kind: type) -> Callable[[Any], Iterable[tuple[Any, object]]]:
    if issubclass(kind, dict):
        return lambda value: [item for item in value.items() if type(item[0]) in (str, int)]
    if issubclass(kind, list | tuple):
        return enumerate
    if issubclass(kind, Send):
        return lambda send: [("arg", send.arg)]
    if issubclass(kind, Overwrite):
        return lambda write: [("value", write.value)]
    if issubclass(kind, StateSchema):
        given = [name for name, spec in layout_of(kind).live.items() if not spec.owner]
        return lambda state: [*state, *((name, getattr(state, name, None)) for name in given)]
    if is_data_kind(kind) and not issubclass(kind, BaseMessage | Interrupt):
        return lambda value: attributes_in(value).items()
    return lambda value: ()


def _named_parts(value: Any, *, is_whole: bool) -> Iterator[tuple[str, object]]:
    if is_declared(value):
        yield _REVEALED, value.get_secret_value()
    elif is_url(value):
        yield _AS_TEXT, str(value)
    elif isinstance(value, dict):
        yield from ((key, item) for key, item in list(value.items()) if type(key) is str)
    elif is_data(value) or is_whole:
        yield from attributes_in(value).items()


def _put(data: object, place: Sequence[object], value: object) -> object:
    if not place:
        return value
    parts = dict(parts_in(data))
    if place[0] not in parts and not (len(place) == 1 and (isinstance(data, dict) or is_data(data))):
        return data  # A migration has moved it.
    return with_parts(data, {place[0]: _put(parts.get(place[0]), place[1:], value)})
