"""The messages that graphs have removed or edited, and how to take copies of them out of a stored value.

A copy of a message is found by its id. A copy of its text, such as a child's brief, is found by that text.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from schemakit.graph.threads.stored_values import (
    Fields,
    arguments_of,
    fields_of,
    leaves,
    mapped,
    messages_in,
    said_in,
    saying,
    text_of,
)
from schemakit.storage.backends.catalog import DROPPED
from schemakit.storage.format.marks import ERASED

T = TypeVar("T", bound=Hashable)

_DISTINCT = 8
"""A shorter text, such as "yes", turns up by chance. It is taken for a copy only where a whole text is expected."""
_STRUCTURE = ("type", "id", "name", "status")


class Conversation:
    """One graph's messages, as they have been in its `past` values and as they are in its `present` ones.

    One that was `trimmed` is not gone. It leaves the copies of the conversation, but its text stays where it is quoted.
    """

    def __init__(self, past: Iterable[object], present: object, trimmed: Iterable[Fields] = ()) -> None:
        self.present = {fields["id"]: fields for fields in messages_in(present)}
        held = {_version(fields) for fields in (*messages_in(present), *trimmed)}
        versions = {_version(fields): fields for value in past for fields in messages_in(value)}
        self.gone = {version: fields for version, fields in versions.items() if version not in held}
        self.removed = {at for at, _ in versions} - self.present.keys()

    def current(self, message: Any) -> Any:
        """A copy of a message as this graph has it now, or `DROPPED`."""
        if (fields := fields_of(message)) and fields["id"] in self.removed:
            return DROPPED
        is_stale = fields and _version(fields) in self.gone
        return saying(message, said_in(self.present[fields["id"]])) if is_stale else message


@dataclass(frozen=True)
class Erasures:
    """What some conversations have lost. What one of their messages still says is not lost."""

    conversations: tuple[Conversation, ...] = ()

    def __add__(self, other: Erasures) -> Erasures:
        return Erasures((*self.conversations, *other.conversations))

    def without_messages(self, value: Any) -> Any:
        """With each message that has been edited as it is now, and without those that have been removed."""
        return _with_messages(self._current, value) if self._has_lost else value

    def without_copies(self, value: Any) -> Any:
        """The same, and with the text erased from the other messages."""
        return _with_messages(self._uncopied, value) if self._has_lost else value

    def without_text(self, value: Any, documents: frozenset[frozenset[str]] | None = None) -> Any:
        """With each distinct text erased wherever it occurs, and all of any dict that a message or call held."""
        documents = self._documents if documents is None else documents
        if type(value) is str:
            erased = value
            for text in self._distinct if value not in self._still_said else ():
                erased = erased.replace(text, ERASED)
            return value if erased == value else erased
        if type(value) is dict and documents and frozenset(leaves(value)) in documents:
            return blanked(value)
        is_structure = type(value) is dict and ("type" in value or "args" in value)
        return mapped(lambda part: self.without_text(part, documents), value, _STRUCTURE if is_structure else ())

    def without_answer(self, value: Any) -> Any:
        """For an agent's output: a text, a structure, or a dict of them by name."""
        if type(value) is str and value in self.texts:
            return ERASED
        is_by_name = type(value) is dict and any(type(part) is str and part in self.texts for part in value.values())
        return blanked(value) if is_by_name else self.without_text(value)

    def was_argument(self, name: str, value: object) -> bool:
        return (name, frozenset(leaves(value))) in self._arguments

    @cached_property
    def texts(self) -> frozenset[str]:
        """The whole text of each message that is gone, and the brief of each of its calls."""
        return self._lost(_texts) - {"", ERASED}

    @cached_property
    def _distinct(self) -> list[str]:
        return sorted((text for text in self.texts if len(text) >= _DISTINCT), key=len, reverse=True)

    @cached_property
    def _answers(self) -> frozenset[frozenset[str]]:
        return self._lost(lambda fields: _contents(_parsed(fields)))

    @cached_property
    def _documents(self) -> frozenset[frozenset[str]]:
        return self._lost(lambda fields: _contents([*_parsed(fields), *arguments_of(fields)]))

    @cached_property
    def _arguments(self) -> frozenset[tuple[str, frozenset[str]]]:
        return self._lost(lambda it: [(k, frozenset(leaves(v))) for args in arguments_of(it) for k, v in args.items()])

    @cached_property
    def _still_said(self) -> frozenset[str]:
        present = [fields for each in self.conversations for fields in each.present.values()]
        return frozenset(text for fields in present for text in (text_of(fields), *leaves(said_in(fields))))

    @cached_property
    def _has_lost(self) -> bool:
        return any(each.gone or each.removed for each in self.conversations)

    def _lost(self, parts: Callable[[Fields], Iterable[T]]) -> frozenset[T]:
        gone = frozenset(part for each in self.conversations for fields in each.gone.values() for part in parts(fields))
        kept = (part for each in self.conversations for fields in each.present.values() for part in parts(fields))
        return gone and gone.difference(kept)

    def _current(self, message: Any) -> Any:
        for conversation in self.conversations:
            message = conversation.current(message)
        return message

    def _uncopied(self, message: Any) -> Any:
        fields = fields_of(message := self._current(message))
        if not fields or any(fields["id"] in each.present for each in self.conversations):
            return message
        said = said_in(fields)
        erased = mapped(lambda part: self.without_text(part, self._answers), said)
        if text_of(fields) in self.texts:
            erased = erased | {"content": ERASED}
        return message if erased is said else saying(message, erased)


def blanked(value: Any) -> Any:
    return ERASED if type(value) in (str, int, float) else mapped(blanked, value)


def _with_messages(convert: Callable[[Any], Any], value: Any, *, in_list: bool = False) -> Any:
    if not fields_of(value):
        return mapped(lambda part: _with_messages(convert, part, in_list=type(value) is list), value)
    new = convert(value)
    return saying(value, {"content": ERASED}) if new is DROPPED and not in_list else new


def _version(fields: Fields) -> tuple[str, tuple[str, ...]]:
    return fields["id"], tuple(leaves([fields["content"], arguments_of(fields), fields.get("artifact")]))


def _texts(fields: Fields) -> Iterator[str]:
    yield text_of(fields)
    yield from (args["task"] for args in arguments_of(fields) if type(args.get("task")) is str)


def _parsed(fields: Fields) -> list[object]:
    """A structured output, which a conversation holds as JSON."""
    with suppress(ValueError, RecursionError):
        return [json.loads(text)] if (text := text_of(fields)).startswith(("{", "[")) else []
    return []


def _contents(documents: Sequence[object]) -> list[frozenset[str]]:
    return [found for each in documents if sum(map(len, found := frozenset(leaves(each)))) >= _DISTINCT]
