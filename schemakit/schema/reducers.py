"""The built-in reducers. Each is an ordinary `(old, new)` callable that changes neither argument."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from os import urandom
from typing import Any, get_args, get_origin

from langchain_core.messages import BaseMessage, BaseMessageChunk, RemoveMessage
from langchain_core.messages.utils import convert_to_messages, message_chunk_to_message
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages
from typing_inspection.introspection import is_union_origin

from schemakit.schema.readonly import ReadOnlyList


@dataclass(frozen=True, repr=False)
class Reducer:
    name: str
    kind: type = field(compare=False)
    """The kind of field that it can reduce."""
    reduce: Callable[[Any, Any], Any] = field(compare=False)
    difference: Callable[[Any, Any], Any] = field(compare=False)
    """Proposes the write that turns one value into another. The caller checks that it does."""
    key: Any = None

    def __call__(self, old: Any, new: Any) -> Any:
        return self.reduce(old, new)

    def __repr__(self) -> str:
        return self.name if self.key is None else f"{self.name}({getattr(self.key, '__name__', repr(self.key))})"

    @property
    def __name__(self) -> str:
        return self.name


def _append(old: Any, new: Any) -> Any:
    if isinstance(old, list) and isinstance(new, list):
        return old + new
    return (tuple if isinstance(old, tuple) else list)([*(old or ()), *(new or ())])


def _union(old: Any, new: Any) -> Any:
    return (old if isinstance(old, set | frozenset) else set(old or ())).union(new or ())


def _merge(old: Any, new: Any) -> Any:
    return (old or {}) | dict(new or {})


def _add(old: Any, new: Any) -> Any:
    return new if old is None else old + new


def _tail(old: Any, new: Any) -> Any:
    return new[len(old or ()) :]


def _changed_entries(old: Any, new: Any) -> Any:
    return {key: value for key, value in new.items() if key not in (old or ()) or old[key] != value}


append = Reducer("append", Sequence, _append, _tail)
"""Adds the written items to the end of a list."""

union = Reducer("union", Set, _union, lambda old, new: new - (old or set()))
"""Adds the written items to a set."""

merge = Reducer("merge", Mapping, _merge, _changed_entries)
"""Sets the written keys of a dict, and keeps the others."""

add = Reducer("add", object, _add, lambda old, new: _tail(old, new) if isinstance(new, Sequence) else new - (old or 0))
"""`old + new`."""


def upsert(key: str | Callable[[Any], Hashable]) -> Reducer:
    """Replaces the list's item that has the same key, or else appends. `key` names a field, or is a function."""

    def key_of(item: Any) -> Any:
        if not isinstance(key, str):
            return key(item)
        return item[key] if isinstance(item, Mapping) else getattr(item, key)

    def difference(old: Any, new: Any) -> Any:
        before = {key_of(item): item for item in old or ()}
        return [item for item in new if before.get(key_of(item)) != item]

    return Reducer("upsert", Sequence, lambda old, new: _upsert(old, new, key_of), difference, key)


def _upsert(old: Sequence[Any] | None, new: Iterable[Any], key_of: Callable[[Any], Any]) -> ReadOnlyList:
    """Every version of a list shares one index, so that a new key costs no scan.

    Versions may hold a key at different places, or not at all. The index has the earliest, and a search starts there.
    """
    items = ReadOnlyList(old or ())
    positions = getattr(old, "positions", None)
    if positions is None:
        positions = {key_of(items[at]): at for at in reversed(range(len(items)))}
    items.positions = positions
    for item in new:
        key = key_of(item)
        at = positions.get(key, len(items))
        while at < len(items) and key_of(items[at]) != key:
            at += 1
        if at < len(items):
            list.__setitem__(items, at, item)
        else:
            at = len(items)
            list.append(items, item)
        if positions.setdefault(key, at) > at:
            positions[key] = at
    return items


_id_of = operator.attrgetter("id")


def new_id() -> str:
    return urandom(16).hex()


def as_messages(value: Any) -> list[BaseMessage]:
    """Messages with ids, from any of the forms that LangChain takes. The caller's objects are left as they are."""
    found = []
    for item in value if isinstance(value, list) else [value]:
        message = item if isinstance(item, BaseMessage) else convert_to_messages([item])[0]
        if isinstance(message, BaseMessageChunk):
            message = message_chunk_to_message(message)
        found.append(message if message.id else message.model_copy(update={"id": new_id()}))
    return found


def _add_messages(old: Any, new: list[BaseMessage]) -> Any:
    if RemoveMessage not in map(type, new):
        return _upsert(old, new, _id_of)
    by_id = {message.id: message for message in old or ()}
    known = set(by_id)
    for message in new:
        if type(message) is not RemoveMessage:
            by_id[message.id] = message
            known.add(message.id)
        elif message.id == REMOVE_ALL_MESSAGES:
            by_id.clear()
        elif message.id not in known:
            raise ValueError(f"there is no message with id {message.id!r} to remove")
        elif message.id in by_id:
            by_id[message.id] = message  # It holds the place, in case a later message takes the id again.
    return [message for message in by_id.values() if type(message) is not RemoveMessage]


def _changed_messages(old: Any, new: Any) -> list[BaseMessage]:
    before = {message.id: message for message in old or ()}
    changed = [message for message in new if before.pop(message.id, None) != message]
    return [*(RemoveMessage(id=gone) for gone in before), *changed]


messages = Reducer("add_messages", Sequence, _add_messages, _changed_messages)

BY_NAME = {reducer.name: reducer for reducer in (append, union, merge, add, messages)}


def twin_of(reducer: Any, annotation: Any) -> Any:
    """The built-in reducer that does what `reducer` does on this type, or else `reducer` itself."""
    if reducer is add_messages:
        return messages
    if reducer in (add, operator.add, operator.iadd, operator.concat, operator.iconcat):
        return append if holds(annotation, Sequence) else add
    if reducer in (operator.or_, operator.ior):
        return union if holds(annotation, Set) else merge if holds(annotation, Mapping) else reducer
    return reducer


def holds(annotation: Any, kind: type) -> bool:
    """Whether every value of the type, None apart, is a container of this kind. Text is not one."""
    origin = get_origin(annotation) or annotation
    if is_union_origin(origin):
        return all(holds(member, kind) for member in get_args(annotation) if member is not type(None))
    if hasattr(origin, "__value__"):
        return holds(origin.__value__, kind)
    return isinstance(origin, type) and issubclass(origin, kind) and not issubclass(origin, str | bytes)


def empty_of(annotation: Any) -> Any:
    """Where a reducer starts on a field with no default, or None if the type has no empty value."""
    for kind, empty in ((tuple, tuple), (Sequence, list), (Mapping, dict), (frozenset, frozenset), (Set, set)):
        if holds(annotation, kind):
            return empty()
    return annotation() if annotation in (int, float, str) else None
