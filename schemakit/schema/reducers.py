"""The built-in reducers. Each is an ordinary `(old, new)` callable that changes neither argument."""

import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from copy import copy
from dataclasses import dataclass, field
from datetime import date
from os import urandom
from typing import Any, get_args, get_origin

from langchain_core.messages import BaseMessage, BaseMessageChunk, RemoveMessage
from langchain_core.messages.utils import convert_to_messages, message_chunk_to_message
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages
from typing_extensions import is_typeddict

from schemakit.errors import suggest
from schemakit.schema.hints import members_of
from schemakit.schema.readonly import Positions, ReadOnlyList, kind_of, writable

_TEXTS = (str, bytes, bytearray)


@dataclass(frozen=True, repr=False)
class Reducer:
    """A built-in way to combine a field's value with a write."""

    name: str
    kind: type = field(compare=False)
    """The kind of field that it can reduce."""
    reduce: Callable[[Any, Any], Any] = field(compare=False)
    key: Any = None

    def __call__(self, old: Any, new: Any) -> Any:
        return writable(self.reduce(writable(old), new))

    def __repr__(self) -> str:
        return self.name if self.key is None else f"{self.name}({getattr(self.key, '__name__', repr(self.key))})"

    @property
    def __name__(self) -> str:
        return self.name


def _items(written: Any) -> Any:
    """Text, a dict and a model are iterable too, and would be taken apart without a word."""
    if written is not None and (isinstance(written, str | bytes) or not isinstance(written, Sequence | Set)):
        raise TypeError(f"the reducer takes a list of items, not a {type(written).__name__}")
    return written or ()


def _in_kind(items: list[Any], old: Any, new: Any) -> Any:
    """The items in the kind of sequence that the field holds."""
    model = new if old is None else old
    return tuple(items) if isinstance(model, tuple) else deque(items, model.maxlen) if type(model) is deque else items


def _append(old: Any, new: Any) -> Any:
    if isinstance(old, list) and isinstance(new, list):
        return old + new
    return _in_kind([*(old or ()), *_items(new)], old, new)


def _union(old: Any, new: Any) -> Any:
    if not isinstance(old, set | frozenset):
        old = (frozenset if isinstance(new, frozenset) else set)(old or ())
    return old.union(_items(new))


def _merge(old: Any, new: Any) -> Any:
    if old is None:
        return copy(new) if isinstance(new, Mapping) else dict(new or {})
    if kind_of(old) is dict:
        return old | dict(new or {})
    merged = copy(old)
    for key, value in (new or {}).items():  # A `Counter`'s own `update` would add.
        merged[key] = value
    return merged


def _add(old: Any, new: Any) -> Any:
    return new if old is None else old + new


append = Reducer("append", Sequence, _append)
"""A reducer that adds the written items to the end of a list."""

union = Reducer("union", Set, _union)
"""A reducer that adds the written items to a set."""

merge = Reducer("merge", Mapping, _merge)
"""A reducer that sets the written keys of a dict, and keeps the others."""

add = Reducer("add", object, _add)
"""A reducer that gives `old + new`, as for a counter."""


def upsert(key: str | Callable[[Any], Hashable]) -> Reducer:
    """Make a reducer for a list, in which a written item replaces the one with the same key, or else is appended.

    Args:
        key: The name of the items' field that identifies them, or a function of an item.

    Returns:
        The reducer, as in `Annotated[list[Task], upsert("id")]`.
    """

    def key_of(item: Any) -> Any:
        if not isinstance(key, str):
            return key(item)
        return item[key] if isinstance(item, Mapping) else getattr(item, key)

    def reduce(old: Any, new: Any) -> Any:
        return _in_kind(_upsert(old, _items(new), key_of), old, new)

    return Reducer("upsert", Sequence, reduce, key)


def _upsert(old: Sequence[Any] | None, new: Iterable[Any], key_of: Callable[[Any], Any]) -> ReadOnlyList:
    """Every version of a list shares one index, so that a new key costs no scan.

    Versions may hold a key at different places, or not at all. The index has each place that it has had.
    """
    items = ReadOnlyList(old.copy() if isinstance(old, list) else old or ())  # Only an exact list is copied fast.
    positions = getattr(old, "positions", None)
    if positions is None:
        positions = Positions({key_of(items[at]): at for at in reversed(range(len(items)))})
    items.positions = positions
    for item in new:
        key = key_of(item)
        for at in positions.of(key):
            if at < len(items) and key_of(items[at]) == key:
                list.__setitem__(items, at, item)
                break
        else:
            positions.add(key, len(items))
            list.append(items, item)
    return items


_id_of = operator.attrgetter("id")


def new_id() -> str:
    """A random UUID, in a fraction of the time of `uuid4`."""
    digits = urandom(15).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[12:15]}-a{digits[15:18]}-{digits[18:]}"


def as_messages(value: Any) -> list[BaseMessage]:
    """Messages with ids, from any of the forms that LangChain takes. The caller's objects are left as they are."""
    found = []
    for item in value if isinstance(value, list) else [value]:
        message = item if isinstance(item, BaseMessage) else convert_to_messages([item])[0]
        if isinstance(message, BaseMessageChunk):
            message = message_chunk_to_message(message)
        found.append(message if message.id else message.model_copy(update={"id": new_id()}))
    return found


def is_message_list(value: object) -> bool:
    return type(value) is list and all(isinstance(item, BaseMessage) for item in value)


def _add_messages(old: Any, new: list[BaseMessage]) -> Any:
    if RemoveMessage not in map(type, new):
        return _upsert(old, new, _id_of)
    cleared = [at for at, m in enumerate(new) if type(m) is RemoveMessage and m.id == REMOVE_ALL_MESSAGES]
    if cleared:
        old, new = [], new[cleared[-1] + 1 :]
    by_id = {message.id: message for message in old or ()}
    for message in new:
        if type(message) is RemoveMessage and message.id not in by_id:
            raise ValueError(f"there is no message with id {message.id!r} to remove")
        by_id[message.id] = message  # A removal holds the place, in case a later message takes the id again.
    return [message for message in by_id.values() if type(message) is not RemoveMessage]


messages = Reducer("add_messages", Sequence, _add_messages)

BY_NAME = {reducer.name: reducer for reducer in (append, union, merge, add, messages)}


def twin_of(reducer: Any, annotation: Any) -> Any:
    """The built-in reducer that does what `reducer` does on this type, or else `reducer` itself."""
    if reducer is add_messages:
        return messages
    if reducer in (add, operator.add, operator.iadd, operator.concat, operator.iconcat):
        # What is added to a date is not a date, so only a custom reducer can take it.
        return append if holds(annotation, Sequence) else operator.add if holds(annotation, date) else add
    if reducer in (merge, operator.or_, operator.ior) and any(map(is_typeddict, members_of(annotation))):
        return operator.or_  # Some of a TypedDict's keys are not a valid value of it.
    if reducer in (operator.or_, operator.ior) and not holds(annotation, Counter):
        return union if holds(annotation, Set) else merge if holds(annotation, Mapping) else reducer
    return reducer


def unfit_for(reducer: Reducer, annotation: Any) -> str | None:
    """Why a built-in reducer cannot reduce this type, if it cannot."""
    members = [member for member in members_of(annotation) if member not in (Any, object)]
    if reducer.kind is object:
        return None
    for member in members:
        kind, args = get_origin(member) or member, get_args(member)
        if not isinstance(kind, type):
            continue
        if not holds(member, reducer.kind):
            return f"{reducer} reduces a {reducer.kind.__name__.lower()}."
        if hasattr(kind, "_fields") or (kind is tuple and args and args[-1] is not ...):
            return f"{reducer} changes its length. Use a list, or tuple[X, ...]."
        for item in members_of(args[0]) if args and isinstance(reducer.key, str) else ():
            names = getattr(item, "__pydantic_fields__", None) or getattr(item, "__dataclass_fields__", None)
            if names and reducer.key not in names and not hasattr(item, reducer.key):
                return f"{item.__name__} has no {reducer.key!r} for {reducer}. {suggest(reducer.key, names)}"
    return None


def holds(annotation: Any, kind: type) -> bool:
    """Whether every value of the type, None apart, is of this kind. Text is not a sequence."""
    classes = [get_origin(member) or member for member in members_of(annotation)]
    return all(isinstance(cls, type) and issubclass(cls, kind) and not issubclass(cls, _TEXTS) for cls in classes)


def empty_of(annotation: Any) -> Any:
    """Where a reducer starts on a field with no default, or None if the type has no empty value."""
    for kind in (tuple, deque, frozenset, Counter, OrderedDict, defaultdict):
        if holds(annotation, kind):
            return kind()
    for abstract, empty in ((Sequence, list), (Mapping, dict), (Set, set)):
        if holds(annotation, abstract):
            return empty()
    return annotation() if annotation in (int, float, str, bytes, bool) else None
