"""Repairs to the calls of one reply: their ids, their names and their arguments."""

import json
import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from hashlib import blake2b
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.messages.tool import invalid_tool_call

from schemakit.engine.providers.replies import blocks_of, calls_of

_legal_id = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch
is_legal_name = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch
_CALL_BLOCKS = ("tool_use", "tool_call", "invalid_tool_call", "function_call")
_ISSUER = "requested_model"


def usable_ids(calls: Sequence[Any], taken: Container[str], *, portable: bool) -> set[str] | None:
    """The calls' ids, or None if any needs a repair."""
    seen = set()
    for call in calls:
        if not (call_id := call.get("id")) or call_id in taken or call_id in seen:
            return None
        if portable and not _legal_id(call_id):
            return None
        seen.add(call_id)
    return seen


def has_portable_ids(reply: AIMessage) -> bool:
    return all(_legal_id(call.get("id") or "none") for call in calls_of(reply))


def issuer_of(reply: AIMessage) -> str | None:
    """The model that gave the reply. Its ids may carry a tool's name or a signature, which that model needs back."""
    return reply.response_metadata.get(_ISSUER) or reply.response_metadata.get("model_name")


def signed(reply: AIMessage, model: str) -> AIMessage:
    """With the name that its model was asked under, if its ids make that matter. A server may report another."""
    if has_portable_ids(reply) or issuer_of(reply) == model:
        return reply
    return reply.model_copy(update={"response_metadata": {**reply.response_metadata, _ISSUER: model}})


def without_calls(reply: AIMessage, arguments: Mapping[int, str]) -> AIMessage:
    """Make the calls at these places invalid, with this text as their arguments, so that nothing runs them."""
    calls = reply.tool_calls
    invalid = [
        invalid_tool_call(name=calls[at]["name"], args=text, id=calls[at]["id"]) for at, text in arguments.items()
    ]
    sound = [call for at, call in enumerate(calls) if at not in arguments]
    return reply.model_copy(update={"tool_calls": sound, "invalid_tool_calls": reply.invalid_tool_calls + invalid})


def with_unique_ids(reply: AIMessage, taken: Container[str], *, portable: bool) -> AIMessage:
    """Give a new id to each call whose own is missing or taken, or, if `portable`, one that some provider refuses."""
    calls = calls_of(reply)
    if usable_ids(calls, taken, portable=portable) is not None:
        return reply
    ids: dict[str, None] = {}
    for call in calls:
        new = call.get("id") or ""
        if not new or (portable and not _legal_id(new)) or new in taken or new in ids:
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


def with_well_formed_calls(reply: AIMessage) -> AIMessage:
    """Servers refuse arguments that are not JSON, a name that no tool could have, and traces of a removed call."""
    sound = {call["id"] for call in reply.tool_calls if is_legal_name(call["name"])}
    # Clients rebuild a call's content block from `tool_calls` when the block is absent.
    stale = [
        b for b in blocks_of(reply) if b.get("type") in _CALL_BLOCKS and b.get("call_id", b.get("id")) not in sound
    ]
    is_left_over = not reply.tool_calls and "tool_calls" in reply.additional_kwargs
    if len(sound) == len(calls_of(reply)) and not stale and not is_left_over:
        return reply
    calls = [
        {"type": "tool_call", "id": call["id"], "name": legal_name(call.get("name")), "args": _arguments(call)}
        for call in calls_of(reply)
    ]
    by_id = {call["id"]: call for call in calls}
    mended = (_mended(part, by_id) if part in stale else part for part in reply.content)
    content = [part for part in mended if part is not None] if stale else reply.content
    extras = {name: value for name, value in reply.additional_kwargs.items() if name != "tool_calls"}
    changes = {"content": content, "tool_calls": calls, "invalid_tool_calls": [], "additional_kwargs": extras}
    return reply.model_copy(update=changes)


def _mended(block: Any, calls: Mapping[str, Any]) -> dict[str, Any] | None:
    """The Responses API refuses a reasoning item without the item that followed it, so a call keeps its item's id."""
    if (call := calls.get(block.get("call_id", block.get("id")))) is None:
        return None
    if block["type"] == "function_call":
        return {**block, "name": call["name"], "arguments": json.dumps(call["args"])}
    return {**call, "extras": block["extras"]} if "item_id" in (block.get("extras") or ()) else None


def legal_name(name: str | None) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name or "unnamed")[:64]


def _arguments(call: Any) -> dict[str, Any]:
    return call["args"] if isinstance(call["args"], dict) else {}
