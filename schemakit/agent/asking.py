"""One call of the model: what it is sent, its tokens on their way, and what it cost."""

from __future__ import annotations

import json
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.messages.tool import invalid_tool_call
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import TAG_NOSTREAM

from schemakit.agent.events import Token
from schemakit.agent.frame import Frame
from schemakit.agent.plugin import ModelCall
from schemakit.agent.turn import Turn
from schemakit.engine.calls import with_unique_ids
from schemakit.engine.usage import Usage
from schemakit.errors import UpdateError
from schemakit.graph.nodes import is_observed
from schemakit.modes import Mode
from schemakit.schema.plain.anything import simplified
from schemakit.schema.reducers import new_id


class _Chunks(BaseCallbackHandler):
    """Keeps the arguments of streamed calls as they were sent."""

    run_inline = True

    def __init__(self) -> None:
        self.arguments: dict[str | None, list[str]] = {}
        self._ids: dict[int | None, str] = {}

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


class _Tokens(_Chunks):
    """A chat model streams when a handler has the two `tap_output` methods."""

    def __init__(self, frame: Frame) -> None:
        super().__init__()
        self.frame, self.seen = frame, False

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        super().on_llm_new_token(token, chunk=chunk)
        if text := str(chunk.message.text) if hasattr(chunk, "message") else token:
            self.seen = True
            self.frame.emit(Token(self.frame.path, text))

    def tap_output_iter(self, run_id: Any, output: Any) -> Any:
        return output

    tap_output_aiter = tap_output_iter


async def ask_model(
    mode: Mode,
    turn: Turn,
    model: Any,
    bound: Runnable[Any, Any],
    prompt: list[BaseMessage],
    given: RunnableConfig | None = None,
) -> AIMessage:
    """Make the call, count its usage, and give back a reply that can be stored."""
    frame, config = turn.frame, (given or turn.config).copy()
    config.pop("run_name", None)
    chunks = _Tokens(frame) if frame.streams and not is_hidden(config) else None
    listener = chunks or (_Chunks() if is_observed(config) or vars(model).get("streaming") else None)
    # A model with tools merges its caller's config with the one it is given, tags and all.
    token = var_child_runnable_config.set(config)
    try:
        reply: AIMessage = await mode.method(bound, "invoke", prompt, _with(listener, config) if listener else config)
    finally:
        var_child_runnable_config.reset(token)
    if not isinstance(reply, AIMessage):
        raise UpdateError(f"the model of {frame.path[-1]!r} gave a {type(reply).__name__}. Use a chat model.")
    if chunks and not chunks.seen and reply.text:
        frame.emit(Token(frame.path, str(reply.text)))
    usage = Usage.of(reply)
    if frame.metered:
        usage = await frame.charge(mode, ModelCall(model, prompt, reply, usage))
    turn.draft.record(usage=usage)
    return storable(listener.strict(reply) if listener else reply, turn)


def is_hidden(config: RunnableConfig) -> bool:
    """Whether middleware keeps a call off the stream, as it does to redact the reply before anyone sees it."""
    return TAG_NOSTREAM in (*(config.get("tags") or ()), *getattr(config.get("callbacks"), "inheritable_tags", ()))


def _with(listener: BaseCallbackHandler, config: RunnableConfig) -> RunnableConfig:
    callbacks: Any = config.get("callbacks") or []
    if isinstance(callbacks, list):
        return {**config, "callbacks": [*callbacks, listener]}
    callbacks = callbacks.copy()
    callbacks.add_handler(listener)
    return {**config, "callbacks": callbacks}


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except ValueError:
        return False
    return True


def storable(reply: AIMessage, turn: Turn) -> AIMessage:
    """Clients leave their SDK's objects in a reply, and some servers give every reply the same id."""
    changes: dict[str, Any] = {}
    for name in ("additional_kwargs", "response_metadata", "content"):
        if (value := getattr(reply, name)) and not isinstance(value, str):
            changes[name] = simplified(value)
    if not reply.id or _holds_id(turn.values["messages"], reply.id):
        changes["id"] = new_id()
    return with_unique_ids(reply.model_copy(update=changes) if changes else reply, turn.frame.history)


def _holds_id(messages: list[BaseMessage], message_id: str) -> bool:
    if (positions := getattr(messages, "positions", None)) is not None:
        return message_id in positions
    return any(message.id == message_id for message in messages)
