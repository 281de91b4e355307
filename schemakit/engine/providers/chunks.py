"""Listening to a reply while it streams."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolCallChunk
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig

from schemakit.engine.providers.calls import without_calls

_BROKEN = "broken_calls"


@dataclass(slots=True)
class StreamedCall:
    """A call with its arguments as they were sent."""

    id: str | None
    name: str = ""
    pieces: list[str] = field(default_factory=list)


class StreamedCalls(list[StreamedCall]):
    """The calls of one reply, so far."""

    def __init__(self) -> None:
        self._by_index: dict[int | None, StreamedCall] = {}

    def add(self, part: ToolCallChunk) -> None:
        call = self._by_index.get(part["index"])
        if call is None or (part["id"] and (part["index"] is None or call.id not in (None, part["id"]))):
            self.append(call := StreamedCall(None))
            self._by_index[part["index"]] = call
        call.id, call.name = call.id or part["id"] or None, call.name or part["name"] or ""
        call.pieces.append(part["args"] or "")

    def note_broken(self, message: BaseMessage) -> None:
        sent = ([call.id or "", call.name, "".join(call.pieces)] for call in self)
        if broken := [call for call in sent if not _is_json(call[2] or "{}")]:
            message.response_metadata[_BROKEN] = broken


class Chunks(BaseCallbackHandler):
    """A callback that keeps the calls of each streamed reply as they were sent."""

    run_inline = True
    ignore_llm = False
    """LangChain asks this for each token, and the base class has a property."""

    def __init__(self) -> None:
        self.calls: defaultdict[UUID, StreamedCalls] = defaultdict(StreamedCalls)
        """By LangChain's run, since a router and the model inside it stream at the same time."""
        self.has_streamed = False
        """Whether any of the latest reply has arrived."""

    def added_to(self, config: RunnableConfig) -> RunnableConfig:
        callbacks: Any = config.get("callbacks") or []
        if isinstance(callbacks, list):
            return {**config, "callbacks": [*callbacks, self]}
        callbacks = callbacks.copy()
        callbacks.add_handler(self)
        return {**config, "callbacks": callbacks}

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        self.has_streamed = False

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **kwargs: Any) -> None:
        message, self.has_streamed = getattr(chunk, "message", None), True
        for part in getattr(message, "tool_call_chunks", ()):
            self.calls[run_id].add(part)
        # A note in the last chunk is part of the reply that a cache keeps, and so holds when that is played again.
        if getattr(message, "chunk_position", None) == "last":
            self.calls[run_id].note_broken(chunk.message)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        """A client that streams inside its own `_generate` marks no chunk as the last."""
        if (calls := self.calls.pop(run_id, None)) and (reply := reply_in(response)):
            calls.note_broken(reply)


def reply_in(response: LLMResult) -> AIMessage | None:
    reply = next((getattr(each, "message", None) for choices in response.generations for each in choices), None)
    return reply if isinstance(reply, AIMessage) else None


def with_broken_calls_of(source: AIMessage, reply: AIMessage) -> AIMessage:
    """A reply that was made from another, with a note on each call that comes from a broken one."""
    sent = _broken_in(source)
    broken = [
        [call["id"] or "", call["name"], sent[origin]]
        for call in (reply.tool_calls if sent else ())
        if (origin := _origin_of(call, source.tool_calls)) in sent
    ]
    if not broken:
        return reply
    about = reply.response_metadata
    return reply.model_copy(update={"response_metadata": {**about, _BROKEN: [*about.get(_BROKEN, ()), *broken]}})


def as_sent(reply: AIMessage) -> AIMessage:
    """LangChain completes a streamed call's broken JSON, so a tool would run on half of a path or a number."""
    if _BROKEN not in reply.response_metadata:
        return reply
    sent, about = _broken_in(reply), {key: value for key, value in reply.response_metadata.items() if key != _BROKEN}
    broken = {at: sent[key] for at, call in enumerate(reply.tool_calls) if (key := call["id"] or call["name"]) in sent}
    return without_calls(reply.model_copy(update={"response_metadata": about}), broken)


def _broken_in(reply: AIMessage) -> dict[str, str]:
    """The arguments of each broken call as they were sent, by its id or else its name."""
    return {call_id or name: text for call_id, name, text in reply.response_metadata.get(_BROKEN, ())}


def _origin_of(call: ToolCall, calls: list[ToolCall]) -> str:
    """The id or name of the call that is most like this one. A router may have given it a new id, or more arguments."""
    alike = [each for each in calls if (call["id"] and each["id"] == call["id"]) or each["name"] == call["name"]]
    best = max(alike, key=lambda each: (each["id"] == call["id"], each["args"] == call["args"]), default=call)
    return best["id"] or best["name"]


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except ValueError:
        return False
    return True
