"""Turn whatever a thread holds into a history that every provider accepts.

The stored messages are never changed. A message that needs no repair is sent as it is, and a repair depends only
on the messages before it, so the start of the prompt stays the same from turn to turn and prompt caches hit.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from hashlib import blake2b
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from schemakit.engine.replies import calls_of

NO_RESULT = "This call did not finish, so it has no result. Make it again if it is still needed."

_CONTINUE = HumanMessage("Continue.")
_NOT_THE_USER = (AIMessage, SystemMessage)
_legal_id = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch
_THINKING = {"reasoning", "thinking", "redacted_thinking", "reasoning_content"}


def sendable(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    return History().sendable(messages)


class History:
    """Repairs a growing thread, doing the work for each message once."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._source: list[BaseMessage] = []
        self._prompt: list[BaseMessage] = []
        self._ids: set[str] = set()
        self._last_exchange: tuple[int, int, set[str]] = 0, 0, set()
        """Where it starts in the source and in the prompt, and the ids that it uses."""

    def sendable(self, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
        """An exchange is a reply and what follows it, and is repaired as a whole."""
        start = len(self._source)
        if messages[:start] != self._source:
            self._forget()
            start = 0
        if start < len(messages) and not isinstance(messages[start], AIMessage):  # The last exchange has grown.
            start, sent, used = self._last_exchange
            del self._source[start:], self._prompt[sent:]
            self._ids -= used
        self._source += messages[start:]
        for end in range(start + 1, len(messages) + 1):
            if end == len(messages) or isinstance(messages[end], AIMessage):
                sent = len(self._prompt)
                self._ids |= (used := self._repair(messages[start:end], self._prompt))
                self._last_exchange, start = (start, sent, used), end
        prompt = self._prompt.copy()
        if not prompt or isinstance(prompt[-1], _NOT_THE_USER):
            prompt.append(_CONTINUE)
        return prompt

    def __contains__(self, call_id: object) -> bool:
        """Whether the last history sent has a call with this id."""
        return call_id in self._ids

    def _repair(self, exchange: Sequence[BaseMessage], prompt: list[BaseMessage]) -> set[str]:
        """Add one exchange to the prompt, and return the call ids that it uses."""
        used: set[str] = set()
        if exchange and isinstance(reply := exchange[0], AIMessage):
            exchange = exchange[1:]
            if _is_clean(reply, exchange, self._ids) and prompt and not isinstance(prompt[-1], _NOT_THE_USER):
                prompt += (reply, *exchange)
                return {call["id"] or "" for call in reply.tool_calls}
            if calls_of(reply) or _says_something(reply):
                if not prompt or isinstance(prompt[-1], _NOT_THE_USER):
                    prompt.append(_CONTINUE)
                sent = with_unique_ids(reply, self._ids)
                prompt.append(_without_blank_text(_with_well_formed_calls(sent)))
                prompt += _results(calls_of(reply), calls_of(sent), exchange)
                used = {call["id"] for call in calls_of(sent)}
        for message in exchange:
            if isinstance(message, ToolMessage) or not _says_something(message):
                continue
            if isinstance(message, SystemMessage) and prompt and not isinstance(prompt[-1], SystemMessage):
                message = HumanMessage(message.content, id=message.id)
            prompt.append(_without_blank_text(message))
        return used


def _is_clean(reply: AIMessage, following: Sequence[Any], taken: Container[str]) -> bool:
    """The usual exchange: well-formed calls, each followed by its result in plain text."""
    calls = reply.tool_calls
    if not calls or len(calls) != len(following) or reply.invalid_tool_calls or not _has_usable_ids(calls, taken):
        return False
    for call, result in zip(calls, following, strict=True):
        if type(result) is not ToolMessage or (result.tool_call_id, result.name) != (call["id"], call["name"]):
            return False
        if type(result.content) is not str or _is_blank(result.content) or not _legal_id(call["name"]):
            return False
    return type(reply.content) is str and not reply.content.isspace()


def _has_usable_ids(calls: Sequence[Any], taken: Container[str]) -> bool:
    seen = set()
    for call in calls:
        if not (call_id := call.get("id")) or call_id in taken or call_id in seen or not _legal_id(call_id):
            return False
        seen.add(call_id)
    return True


def with_unique_ids(reply: AIMessage, taken: Container[str]) -> AIMessage:
    """Give a new id to each call whose own is missing, taken, or of a form that some provider refuses."""
    calls = calls_of(reply)
    if _has_usable_ids(calls, taken):
        return reply
    ids: dict[str, None] = {}
    for call in calls:
        new = call.get("id") or ""
        if not _legal_id(new) or new in taken or new in ids:
            stem = re.sub(r"[^A-Za-z0-9_-]", "_", new)[:24] or "call"
            new = f"{stem}_{_digest(reply.id, new, len(ids))}"
            attempt = 0
            while new in taken or new in ids:
                new = f"{stem}_{_digest(new, attempt := attempt + 1)}"
        ids[new] = None
    return _renamed(reply, list(ids))


def _digest(*parts: object) -> str:
    return blake2b(ascii(parts).encode(), digest_size=6).hexdigest()


def _renamed(reply: AIMessage, ids: list[str]) -> AIMessage:
    """Change the ids wherever a provider's client keeps them: calls, content blocks, and signatures by id."""
    calls = [{**call, "id": new} for call, new in zip(calls_of(reply), ids, strict=True)]
    waiting: dict[str | None, list[str]] = defaultdict(list)
    for call, new in zip(calls_of(reply), ids, strict=True):
        waiting[call.get("id")].append(new)
    first = {old: new[0] for old, new in waiting.items()}

    def block(part: Any) -> Any:
        for key in ("call_id", "id") if isinstance(part, dict) else ():
            if part.get(key) and waiting.get(part[key]):
                return {**part, key: waiting[part[key]].pop(0)}
        return part

    extras = {
        name: {first.get(key, key): item for key, item in value.items()} if isinstance(value, dict) else value
        for name, value in reply.additional_kwargs.items()
        if name != "tool_calls"
    }
    content = reply.content if isinstance(reply.content, str) else [block(part) for part in reply.content]
    valid = len(reply.tool_calls)
    changes = {"tool_calls": calls[:valid], "invalid_tool_calls": calls[valid:], "additional_kwargs": extras}
    return reply.model_copy(update={"content": content, **changes})


def _with_well_formed_calls(reply: AIMessage) -> AIMessage:
    """Servers refuse a history with arguments that are not JSON, or with a name that no tool could have."""
    if not reply.invalid_tool_calls and all(call["name"] == _legal_name(call) for call in reply.tool_calls):
        return reply
    broken = {call["id"] for call in reply.invalid_tool_calls}
    calls = [
        {"type": "tool_call", "id": c["id"], "name": _legal_name(c), "args": {} if c["id"] in broken else c["args"]}
        for c in calls_of(reply)
    ]
    # Clients rebuild a call's content block from `tool_calls` when the block is absent.
    stale = broken | {call["id"] for call in reply.tool_calls if call["name"] != _legal_name(call)}
    content = reply.content
    if not isinstance(content, str):
        content = [b for b in content if isinstance(b, str) or not {b.get("id"), b.get("call_id")} & stale]
    extras = {name: value for name, value in reply.additional_kwargs.items() if name != "tool_calls"}
    changes = {"content": content, "tool_calls": calls, "invalid_tool_calls": [], "additional_kwargs": extras}
    return reply.model_copy(update=changes)


def _legal_name(call: Any) -> str:
    name: str = call.get("name") or "unnamed"
    return name if _legal_id(name) else re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]


def _results(stored: list[Any], sent: list[Any], following: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Exactly one result for each call, in call order."""
    found: dict[str, list[ToolMessage]] = defaultdict(list)
    for message in following:
        if isinstance(message, ToolMessage):
            found[message.tool_call_id].append(message)
    results: list[BaseMessage] = []
    for old, call in zip(stored, sent, strict=True):
        if not (answers := found.get(old.get("id"))):
            results.append(ToolMessage(NO_RESULT, tool_call_id=call["id"], name=_legal_name(call), status="error"))
            continue
        result = answers.pop(0)
        if not _says_something(result):
            result = result.model_copy(update={"content": "(no output)"})
        if result.tool_call_id != call["id"] or result.name not in (None, _legal_name(call)):
            result = result.model_copy(update={"tool_call_id": call["id"], "name": _legal_name(call)})
        results.append(_without_blank_text(result))
    return results


def _is_blank(part: Any) -> bool:
    if isinstance(part, str):
        return not part or part.isspace()
    return part.get("type") == "text" and _is_blank(part.get("text") or "") and not part.get("extras")


def _says_something(message: BaseMessage) -> bool:
    if isinstance(message.content, str):
        return not _is_blank(message.content)
    said = (part for part in message.content if not _is_blank(part))
    return any(isinstance(part, str) or part.get("type") not in _THINKING for part in said)


def _without_blank_text(message: BaseMessage) -> BaseMessage:
    content = message.content
    if isinstance(content, str):
        return message.model_copy(update={"content": ""}) if content.isspace() else message
    kept = [part for part in content if not _is_blank(part)]
    return message if len(kept) == len(content) else message.model_copy(update={"content": kept})
