"""What a tool returned, sorted into its result and its writes."""

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.constants import END
from langgraph.types import Command

from schemakit.agent.protocol.plugin import Call
from schemakit.agent.runtime.to_parent import result_in
from schemakit.engine.providers.media import are_blocks, image_in
from schemakit.engine.tools.tool import Update
from schemakit.errors import UpdateError
from schemakit.json_data import json_text
from schemakit.schema.codec.anything import MESSAGE
from schemakit.schema.reducers import as_messages, new_id
from schemakit.writes.commands import AnyCommand, writes_of


@dataclass(slots=True)
class Outcome:
    """What a call comes to: its result for the model, and its writes."""

    value: object
    """What a caller in code gets."""
    result: ToolMessage
    updates: list[Mapping[str, object]] = field(default_factory=list)
    commands: list[AnyCommand] = field(default_factory=list)
    """Commands for a parent graph."""
    foreign: bool = False
    """Whether the updates came as LangGraph commands, and so may write a middleware's fields."""


def outcome_of(call: Call, value: Any) -> Outcome:
    if type(value) is str:
        return Outcome(value, result_for(call, value))
    if isinstance(value, Update):
        content = value.content.content if isinstance(value.content, ToolMessage) else value.content
        return Outcome(content, result_for(call, value.content), [value.fields])
    if not are_commands(value):
        return Outcome(value, result_for(call, value))
    updates: list[Mapping[str, object]] = []
    result, commands, ends = None, [], False
    for part in value if isinstance(value, list) else [value]:
        if isinstance(part, Command) and part.graph == Command.PARENT:
            commands.append(part)
            result = result or result_in(part, call.id)
            continue
        if isinstance(part, Command) and part.goto:
            if part.goto not in (END, "model", [END], ["model"]):
                raise UpdateError(f"tool {call.name!r} goes to {part.goto!r}. In an agent it can go only to END.")
            ends = part.goto in (END, [END])
        for name, written in writes_of(part) if isinstance(part, Command) else [("messages", part)]:
            if name == "messages" and isinstance(written, list | ToolMessage | dict | tuple):
                written = as_messages(written)
                own = [m for m in written if isinstance(m, ToolMessage) and (m.tool_call_id == call.id or m is part)]
                result = own[0] if own else result
                written = [message for message in written if message is not result]
            if name != "messages" or written:
                updates.append({name: written})
    result = result or result_for(call, "Done.")
    about = result.response_metadata | ({"ends_run": True} if ends else {})
    result = result.model_copy(update={"name": call.name, "tool_call_id": call.id, "response_metadata": about})
    return Outcome(result.content, result, updates, commands, foreign=True)


def are_commands(value: object) -> bool:
    """Whether a tool speaks LangGraph: with a command, a message, or a list of those."""
    parts = value if isinstance(value, list) else [value]
    return bool(parts) and all(isinstance(part, Command | ToolMessage) for part in parts)


def result_for(call: Call, value: Any, *, ok: bool = True) -> ToolMessage:
    """Text and content blocks stay as they are. Anything else becomes JSON."""
    if isinstance(value, ToolMessage):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        value = _read(bytes(value))
    if not isinstance(value, str) and not are_blocks(value):
        value = json_text(value)
    about = {"tool_call_id": call.id, "name": call.name, "id": new_id(), "status": "success" if ok else "error"}
    if type(value) is str:
        return MESSAGE.load({"type": "tool", "content": value, **about})  # type: ignore[no-any-return]
    return ToolMessage(value, **about)


def _read(data: bytes) -> object:
    """Bytes as the image or the text that they hold, or else as base64."""
    if image := image_in(data):
        return [image]
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {"base64": b64encode(data).decode()}
