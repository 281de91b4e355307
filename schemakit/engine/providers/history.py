"""Turn whatever a thread holds into a history that every provider accepts.

The stored messages are never changed. A message that needs no repair is sent as it is, and a repair depends only
on the messages before it, so the start of the prompt stays the same from turn to turn and prompt caches hit.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from itertools import pairwise
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from schemakit.engine.providers.calls import (
    is_legal_name,
    issuer_of,
    legal_name,
    usable_ids,
    with_unique_ids,
    with_well_formed_calls,
)
from schemakit.engine.providers.replies import blocks_of, calls_of, cut_short, is_suspended

NO_RESULT = "This call did not finish, so it has no result. Make it again if it is still needed."

CONTINUE = HumanMessage("Continue.")
_NOT_THE_USER = (AIMessage, SystemMessage)
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use", "server_tool_call", "server_tool_call_chunk")
_THINKING = {"reasoning", "thinking", "redacted_thinking", "reasoning_content"}


def sendable(messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    return History().sendable(messages)


class History:
    """A growing thread's messages, repaired for sending. The work for each message is done once."""

    def __init__(self, copy: Callable[[list[BaseMessage]], list[BaseMessage]] = lambda messages: messages) -> None:
        """`copy` is given each message on its way into the prompt."""
        self._copy = copy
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
        self._source += messages[start:]  # Comparing whole lists spares a copy of the earlier part.
        if self._source != messages:
            self._forget()
            self._source, start = list(messages), 0
        if start < len(messages) and not isinstance(messages[start], AIMessage):  # The last exchange has grown.
            start, sent, used = self._last_exchange
            del self._prompt[sent:]
            self._ids -= used
        for end in range(start + 1, len(messages) + 1):
            if end == len(messages) or isinstance(messages[end], AIMessage):
                sent = len(self._prompt)
                self._ids |= (used := self._repair(self._copy(self._source[start:end]), self._prompt))
                self._last_exchange, start = (start, sent, used), end
        prompt = self._prompt.copy()
        if not _awaits_reply(prompt):
            prompt.append(CONTINUE)
        return prompt

    def __contains__(self, call_id: object) -> bool:
        """Whether the last history sent has a call with this id."""
        return call_id in self._ids

    def _repair(self, exchange: Sequence[BaseMessage], prompt: list[BaseMessage]) -> set[str]:
        """Add one exchange to the prompt, and return the call ids that it uses."""
        used: set[str] = set()
        if exchange and isinstance(reply := exchange[0], AIMessage):
            ids = _ids_if_clean(reply, exchange, self._ids)
            if ids is not None and prompt and not isinstance(prompt[-1], _NOT_THE_USER):
                prompt += exchange[: len(ids) + 1]
                used, exchange = ids, exchange[len(ids) + 1 :]
            else:
                used, exchange = self._repair_reply(reply, exchange[1:], prompt), exchange[1:]
        for message in exchange:
            if isinstance(message, ToolMessage) or not _says_something(message):
                continue
            if isinstance(message, SystemMessage) and prompt and not isinstance(prompt[-1], SystemMessage):
                message = HumanMessage(message.content, id=message.id)
            prompt.append(_tidied(message))
        return used

    def _repair_reply(self, reply: AIMessage, following: Sequence[BaseMessage], prompt: list[BaseMessage]) -> set[str]:
        sent = with_well_formed_calls(with_unique_ids(reply, self._ids, portable=not issuer_of(reply)))
        if prompt and isinstance(before := prompt[-1], AIMessage) and is_suspended(before):
            prompt[-1] = _without_unfinished(before, sent)
        if cut_short(sent) and (following or not is_suspended(sent)):
            sent = _without_unfinished(sent, sent)
        sent = _without_last_reasoning(sent)
        if sent.tool_calls or _says_something(sent) or "audio" in sent.additional_kwargs:
            if not _awaits_reply(prompt):
                prompt.append(CONTINUE)
            prompt += (_tidied(sent), *_results(calls_of(reply), sent.tool_calls, following))
        return {call["id"] or "" for call in sent.tool_calls}


def _awaits_reply(prompt: list[BaseMessage]) -> bool:
    """A turn that the provider has suspended goes on from its own reply."""
    return bool(prompt) and (not isinstance(prompt[-1], _NOT_THE_USER) or is_suspended(prompt[-1]))


def _without_unfinished(reply: AIMessage, rest: AIMessage) -> AIMessage:
    """A call of the provider's own tool is refused unless its result is in the reply, or in the `rest` of its turn."""
    ended = {block.get("tool_use_id") or block.get("tool_call_id") for block in (*blocks_of(reply), *blocks_of(rest))}
    unfinished = [
        block for block in blocks_of(reply) if block.get("type") in _SERVER_CALLS and block.get("id") not in ended
    ]
    if not unfinished:
        return reply
    content = [part for part in reply.content if part not in unfinished]
    return reply.model_copy(update={"content": content or "(unfinished)"})


def _without_last_reasoning(reply: AIMessage) -> AIMessage:
    """The Responses API refuses a reasoning item that nothing follows."""
    content = reply.content
    while content and _is_reasoning_item(content[-1]):
        content = content[:-1]
    return reply if content is reply.content else reply.model_copy(update={"content": content})


def _is_reasoning_item(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "reasoning" and str(part.get("id")).startswith("rs_")


def _ids_if_clean(reply: AIMessage, exchange: Sequence[Any], taken: Container[str]) -> set[str] | None:
    """The usual exchange starts with plain text or well-formed calls, and each call's result follows in plain text."""
    calls, text = reply.tool_calls, reply.content
    if type(text) is not str or text.isspace() or reply.invalid_tool_calls or len(calls) >= len(exchange):
        return None
    if reply.name and not is_legal_name(reply.name):
        return None
    if not calls:
        return set() if text and "tool_calls" not in reply.additional_kwargs else None
    for at, call in enumerate(calls, 1):
        result, name = exchange[at], call["name"]
        if type(result) is not ToolMessage or result.tool_call_id != call["id"] or result.name != name:
            return None
        if type(text := result.content) is not str or not text or text.isspace() or not is_legal_name(name):
            return None
    return usable_ids(calls, taken, portable=True)


def _results(stored: list[Any], sent: list[Any], following: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Exactly one result for each call, in call order."""
    found: dict[str, list[ToolMessage]] = defaultdict(list)
    for message in following:
        if isinstance(message, ToolMessage):
            found[message.tool_call_id].append(message)
    results: list[BaseMessage] = []
    for old, call in zip(stored, sent, strict=True):
        if not (answers := found.get(old.get("id"))):
            results.append(ToolMessage(NO_RESULT, tool_call_id=call["id"], name=call["name"], status="error"))
            continue
        result = answers.pop(0)
        if not _says_something(result):
            result = result.model_copy(update={"content": "(no output)"})
        if result.tool_call_id != call["id"] or result.name not in (None, call["name"]):
            result = result.model_copy(update={"tool_call_id": call["id"], "name": call["name"]})
        results.append(_tidied(result))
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


def _tidied(message: BaseMessage) -> BaseMessage:
    """Without blank text, and under a name that OpenAI takes."""
    changes: dict[str, Any] = {}
    if isinstance(content := message.content, str):
        changes = {"content": ""} if content.isspace() else {}
    else:
        parts = pairwise([None, *content])
        kept = [_as_text(part) for before, part in parts if not _is_blank(part) or _is_reasoning_item(before)]
        changes = {"content": kept} if kept != content else {}
    if message.name and not is_legal_name(message.name):
        changes["name"] = legal_name(message.name)
    return message.model_copy(update=changes) if changes else message


def _as_text(part: Any) -> Any:
    """A result in Anthropic's own form, inside a user's message, answers no call that is sent."""
    if isinstance(part, dict) and part.get("type") == "tool_result":
        return {"type": "text", "text": f"The result of a tool: {part.get('content')}"}
    return part
