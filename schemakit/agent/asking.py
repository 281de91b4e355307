"""One call of the model: what it is sent, its tokens on their way, and what it cost."""

from __future__ import annotations

from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig

from schemakit.agent.events import Token
from schemakit.agent.frame import Frame
from schemakit.agent.plugin import ModelCall
from schemakit.agent.turn import Turn
from schemakit.engine.history import with_unique_ids
from schemakit.engine.usage import Usage
from schemakit.errors import UpdateError
from schemakit.modes import Mode
from schemakit.schema.plain.anything import simplified
from schemakit.schema.reducers import new_id


class _Tokens(BaseCallbackHandler):
    """A chat model streams when a handler has the two `tap_output` methods."""

    run_inline = True

    def __init__(self, frame: Frame) -> None:
        self.frame, self.seen = frame, False

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        if text := token if isinstance(token, str) else str(chunk.message.text):
            self.seen = True
            self.frame.emit(Token(self.frame.path, text))

    def tap_output_iter(self, run_id: Any, output: Any) -> Any:
        return output

    tap_output_aiter = tap_output_iter


async def ask_model(
    mode: Mode, turn: Turn, model: Any, bound: Runnable[Any, Any], prompt: list[BaseMessage]
) -> AIMessage:
    """Make the call, count its usage, and give back a reply that can be stored."""
    frame = turn.frame
    config: RunnableConfig = {**turn.config, "tags": turn.config.get("tags") or []}
    config.pop("run_name", None)
    if frame.streams:
        callbacks: Any = config["callbacks"]
        config["callbacks"] = callbacks = callbacks.copy()
        callbacks.add_handler(tokens := _Tokens(frame), inherit=False)
    reply: AIMessage = await mode.method(bound, "invoke", prompt, config)
    if not isinstance(reply, AIMessage):
        raise UpdateError(f"the model of {frame.path[-1]!r} gave a {type(reply).__name__}. Use a chat model.")
    if frame.streams and not tokens.seen and reply.text:
        frame.emit(Token(frame.path, str(reply.text)))
    usage = Usage.of(reply)
    if frame.metered:
        usage = await frame.charge(mode, ModelCall(model, prompt, reply, usage))
    turn.draft.record(usage=usage)
    return storable(reply, turn)


def storable(reply: AIMessage, turn: Turn) -> AIMessage:
    """Clients leave their SDK's objects in a reply, and some servers give every reply the same id."""
    changes: dict[str, Any] = {}
    for name in ("additional_kwargs", "response_metadata", "content"):
        if (value := getattr(reply, name)) and not isinstance(value, str):
            changes[name] = simplified(value)
    if not reply.id or holds_id(turn.values["messages"], reply.id):
        changes["id"] = new_id()
    return with_unique_ids(reply.model_copy(update=changes) if changes else reply, turn.frame.history)


def holds_id(messages: list[BaseMessage], message_id: str) -> bool:
    if (positions := getattr(messages, "positions", None)) is not None:
        return message_id in positions
    return any(message.id == message_id for message in messages)
