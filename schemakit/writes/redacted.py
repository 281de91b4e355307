"""A write of messages, without the text that the graph may not store."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce

from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages
from langgraph.types import Overwrite

from schemakit.schema.changes import DEFERRED, Change
from schemakit.schema.readonly import read_only
from schemakit.writes.live_marks import parts_in, with_parts
from schemakit.writes.mask import Mask

Redact = Callable[[BaseMessage], BaseMessage]


def in_turn(rules: Iterable[Redact | None]) -> Redact | None:
    steps = [rule for rule in rules if rule]
    return (lambda message: reduce(lambda done, step: step(done), steps, message)) if steps else None


def masked_failure(new_mask: Callable[[], Mask], message: BaseMessage) -> BaseMessage:
    """The result of a failed call has its secrets masked, since whoever wrote it may have copied an error's text."""
    return (
        masked_content(message, new_mask())
        if isinstance(message, ToolMessage) and message.status == "error"
        else message
    )


def masked_content(result: ToolMessage, mask: Mask) -> ToolMessage:
    content = mask.within(result.content)
    return result if content is result.content else result.model_copy(update={"content": content})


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


def redacted_within(data: object, redact: Redact, name: object = None, within: tuple[int, ...] = ()) -> object:
    """Unvalidated data with its messages redacted. Under the name `messages`, one may be text, a pair or a dict."""
    if message := data if isinstance(data, BaseMessage) else name == "messages" and _as_message(data):
        return data if (clean := redact(message)) is message else clean
    if id(data) in within:
        return data
    inherits = isinstance(data, list | Overwrite)
    parts = (
        (at, part, redacted_within(part, redact, name if inherits else at, (*within, id(data))))
        for at, part in parts_in(data)
    )
    new = {at: clean for at, part, clean in parts if clean is not part}
    return with_parts(data, new) if new else data


def _as_message(data: object) -> BaseMessage | None:
    if isinstance(data, str | dict) or type(data) is tuple:
        with suppress(ValueError, NotImplementedError, KeyError, TypeError):
            return convert_to_messages([data])[0]
    return None
