"""The messages that a graph has removed or edited, of which its children may still hold copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from schemakit.schema.codec.base import TAG
from schemakit.schema.codec.containers import pack
from schemakit.storage.format.marks import owned_in
from schemakit.storage.format.records import Plain, record_in

_FIELD, _ANSWER = "messages", "final_output"


@dataclass(frozen=True)
class _Conversation:
    """One graph's messages, as they are and as they have been."""

    history: Sequence[CheckpointTuple]
    state: Plain

    @cached_property
    def present(self) -> dict[str, Any]:
        return {fields["id"]: message for message in _messages(self.state) if (fields := _fields(message))}

    @cached_property
    def past(self) -> dict[str, set[bytes]]:
        """All that each message has ever said."""
        past: dict[str, set[bytes]] = {}
        for fields in _ever_in(self.history):
            past.setdefault(fields["id"], set()).add(_said(fields))
        return past

    def current(self, message: Any) -> Any:
        """A child's message as this graph has it now, or None if it has been removed."""
        if not (fields := _fields(message)) or (at := fields["id"]) not in self.past:
            return message
        if at not in self.present:
            return None
        is_stale = _said(fields) in self.past[at] and _said(fields) != _said(_fields(self.present[at]))
        return self.present[at] if is_stale else message


@dataclass(frozen=True)
class Erasures:
    """What the graphs above a child have taken out of their conversations."""

    conversations: tuple[_Conversation, ...] = ()

    def with_those_of(self, history: Sequence[CheckpointTuple], state: Plain) -> Erasures:
        return Erasures((*self.conversations, _Conversation(history, state)))

    def applied_to(self, state: Plain) -> Plain:
        """A child's state without its copies."""
        for conversation in self.conversations:
            pairs = [(message, conversation.current(message)) for message in _messages(state)]
            if any(new is not old for old, new in pairs):
                state = state | {_FIELD: [new for _, new in pairs if new is not None]}
        return state


def without_erased_answer(history: Sequence[CheckpointTuple], state: Plain) -> Plain:
    """An agent's last answer is a copy of a message's text, and goes if no message says that any more."""
    answer = state.get(_ANSWER)
    if not (answer and isinstance(answer, str) and _ANSWER in owned_in(state)):
        return state
    if any(_text(_fields(message)) == answer for message in _messages(state)):
        return state
    return state | {_ANSWER: None} if any(_text(fields) == answer for fields in _ever_in(history)) else state


def _ever_in(history: Sequence[CheckpointTuple]) -> Iterator[dict[str, Any]]:
    """Every version of every message. Each is in some record's patch, so no state need be built."""
    for record in filter(None, map(record_in, history)):
        yield from _within(record["patch"] and record["patch"][1].get(_FIELD))


def _text(fields: dict[str, Any]) -> str:
    parts = content if isinstance(content := fields.get("content", ""), list) else [content]
    return "".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in parts)


def _messages(state: Plain) -> list[Any]:
    return found if isinstance(found := state.get(_FIELD), list) else []


def _fields(message: object) -> dict[str, Any]:
    """Empty for anything but a message with an id."""
    if isinstance(message, dict) and TAG in message and "v" in message:
        return _fields(message["v"])
    is_message = isinstance(message, dict) and isinstance(message.get("id"), str) and "type" in message
    return message if isinstance(message, dict) and is_message else {}


def _said(fields: dict[str, Any]) -> bytes:
    return pack([fields.get("content"), fields.get("tool_calls"), fields.get("artifact")])


def _within(patch: object) -> Iterator[dict[str, Any]]:
    if fields := _fields(patch):
        yield fields
    elif isinstance(patch, list):
        for part in patch:
            yield from _within(part)
