"""Listening to a reply while it streams."""

import json
from dataclasses import dataclass, field
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolCallChunk
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import RunnableConfig

from schemakit.engine.providers.calls import without_calls

_BROKEN = "broken_calls"


@dataclass(slots=True)
class StreamedCall:
    """A call with its arguments as they were sent."""

    id: str | None
    name: str = ""
    pieces: list[str] = field(default_factory=list)


class Chunks(BaseCallbackHandler):
    """A callback that keeps the calls of a streamed reply as they were sent."""

    run_inline = True
    has_streamed = False
    """Whether any of the latest reply has arrived."""

    def __init__(self) -> None:
        self.start_again()

    def start_again(self) -> None:
        self.calls: list[StreamedCall] = []
        self._by_index: dict[int | None, StreamedCall] = {}

    def added_to(self, config: RunnableConfig) -> RunnableConfig:
        callbacks: Any = config.get("callbacks") or []
        if isinstance(callbacks, list):
            return {**config, "callbacks": [*callbacks, self]}
        callbacks = callbacks.copy()
        callbacks.add_handler(self)
        return {**config, "callbacks": callbacks}

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        """A retry or a fallback starts another reply."""
        self.has_streamed = False
        self.start_again()

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        message, self.has_streamed = getattr(chunk, "message", None), True
        for part in getattr(message, "tool_call_chunks", ()):
            self._add(part)
        # A note in the last chunk is part of the reply that a cache keeps, and so holds when that is played again.
        if getattr(message, "chunk_position", None) == "last" and (broken := self._broken()):
            chunk.message.response_metadata[_BROKEN] = broken

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        """A client that streams inside its own `_generate` marks no chunk as the last."""
        if (broken := self._broken()) and isinstance(generation := response.generations[0][0], ChatGeneration):
            generation.message.response_metadata[_BROKEN] = broken

    def _add(self, part: ToolCallChunk) -> None:
        call = self._by_index.get(part["index"])
        if call is None or (part["id"] and (part["index"] is None or call.id not in (None, part["id"]))):
            self.calls.append(call := StreamedCall(None))
            self._by_index[part["index"]] = call
        call.id, call.name = call.id or part["id"] or None, call.name or part["name"] or ""
        call.pieces.append(part["args"] or "")

    def _broken(self) -> list[list[str]]:
        sent = ([call.id or "", call.name, "".join(call.pieces)] for call in self.calls)
        return [call for call in sent if not _is_json(call[2] or "{}")]


def as_sent(reply: AIMessage) -> AIMessage:
    """LangChain completes a streamed call's broken JSON, so a tool would run on half of a path or a number."""
    if _BROKEN not in reply.response_metadata:
        return reply
    about = reply.response_metadata.copy()
    sent = {call_id or name: text for call_id, name, text in about.pop(_BROKEN)}
    broken = {at: sent[key] for at, call in enumerate(reply.tool_calls) if (key := call["id"] or call["name"]) in sent}
    return without_calls(reply.model_copy(update={"response_metadata": about}), broken)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except ValueError:
        return False
    return True
