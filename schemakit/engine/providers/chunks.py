"""Listening to a reply while it streams."""

import json
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.messages.tool import invalid_tool_call
from langchain_core.runnables import RunnableConfig


class Chunks(BaseCallbackHandler):
    """A callback that keeps the arguments of streamed calls as they were sent."""

    run_inline = True

    def __init__(self) -> None:
        self.arguments: dict[str | None, list[str]] = {}
        self._ids: dict[int | None, str] = {}

    def added_to(self, config: RunnableConfig) -> RunnableConfig:
        callbacks: Any = config.get("callbacks") or []
        if isinstance(callbacks, list):
            return {**config, "callbacks": [*callbacks, self]}
        callbacks = callbacks.copy()
        callbacks.add_handler(self)
        return {**config, "callbacks": callbacks}

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        """For a handler without this, LangChain renders the whole prompt as text on every call."""

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        for part in getattr(getattr(chunk, "message", None), "tool_call_chunks", ()):
            if part["id"] and (part["index"] is None or part["index"] not in self._ids):
                self._ids[part["index"]] = part["id"]
                self.arguments[part["id"]] = []
            self.arguments.get(self._ids.get(part["index"]), []).append(part["args"] or "")

    def strict(self, reply: AIMessage) -> AIMessage:
        """LangChain completes a streamed call's broken JSON, so a tool would run on half of a path or a number."""
        sent = {call_id: "".join(parts) for call_id, parts in self.arguments.items()}
        broken = [call for call in reply.tool_calls if not _is_json(sent.get(call["id"]) or "{}")]
        if not broken:
            return reply
        invalid = [invalid_tool_call(name=call["name"], args=sent[call["id"]], id=call["id"]) for call in broken]
        sound = [call for call in reply.tool_calls if call not in broken]
        return reply.model_copy(update={"tool_calls": sound, "invalid_tool_calls": reply.invalid_tool_calls + invalid})


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except ValueError:
        return False
    return True
