"""A write of messages, without the text that the graph may not store."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from langchain_core.messages import BaseMessage

from schemakit.schema.changes import DEFERRED, Change
from schemakit.schema.readonly import read_only

Redact = Callable[[BaseMessage], BaseMessage]


def in_turn(steps: Sequence[Redact]) -> Redact | None:
    return (lambda message: reduce(lambda done, step: step(done), steps, message)) if steps else None


def redacted(change: Change, redact: Redact, held: Sequence[BaseMessage]) -> Change:
    """The change itself if there is nothing to redact. Text that is `held` already is not redacted again."""
    if not isinstance(change.value, list):
        return change
    known = {message.id: message.content for message in held} if len(change.value) > 1 else {}
    messages = [
        m if not isinstance(m, BaseMessage) or known.get(m.id) == m.content else redact(m) for m in change.value
    ]
    if all(new is old for new, old in zip(messages, change.value, strict=True)):
        return change
    return replace(change, value=messages if change.reducer else read_only(messages, change.spec.name), plain=DEFERRED)
