"""How a model would give an answer that a script holds as a plain value, for the output schema on offer."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from langchain_core.messages import BaseMessage, ToolCall
from pydantic import BaseModel
from pydantic_core import to_json, to_jsonable_python

from schemakit.engine.outputs import BOX_FIELD, FINAL_ANSWER, output_name


def is_call(part: object) -> bool:
    return isinstance(part, dict) and {"name", "args"} <= part.keys()


def as_output(reply: object, options: Mapping[str, Any]) -> str | ToolCall | None:
    """JSON text under a response format, or else a call. None if the reply is not an answer of such a kind."""
    is_list = isinstance(reply, list | tuple)
    if isinstance(reply, BaseMessage) or is_call(reply) or (is_list and any(map(is_call, reply))):  # type: ignore[call-overload]
        return None
    tools = [tool["function"] for tool in options.get("tools", ()) if "function" in tool]
    box = next(filter(_is_box, tools), None)
    if isinstance(reply, str) or is_list:  # Text, and a list of parts, are answers only where nothing else would do.
        shown = box["parameters"]["properties"][BOX_FIELD] if box else {}
        shapes = shown.get("anyOf", [shown])
        if not any(shape.get("type") == "array" if is_list else reply in shape.get("enum", ()) for shape in shapes):
            return None
    is_instance = isinstance(reply, BaseModel) or is_dataclass(reply)
    name = output_name(type(reply)) if is_instance else None
    data = _data(reply)
    if options.get("response_format") and all(tool["name"] != name for tool in tools):
        return to_json(data).decode()
    if isinstance(data, dict) and not is_instance:
        name = _taker_of(data, tools)
    if box and all(tool["name"] != name for tool in tools):
        name, data = box["name"], {BOX_FIELD: data}
    elif isinstance(reply, BaseModel) and all(tool["name"] != name for tool in tools):
        name = next((tool["name"] for tool in tools if tool["name"].startswith(f"{name}_")), name)  # A generic's.
    return ToolCall(type="tool_call", name=name, args=data, id=None) if name else None


def _data(reply: object) -> Any:
    if isinstance(reply, BaseModel):
        return reply.model_dump(mode="json", by_alias=True, round_trip=True)
    return to_jsonable_python(reply, by_alias=True, round_trip=True, fallback=_refuse)


def _refuse(value: object) -> None:
    raise TypeError(f"a scripted reply is text, a call(), an output, a list of those or an AIMessage, not {value!r}")


def _is_box(tool: Mapping[str, Any]) -> bool:
    fields = tool.get("parameters", {}).get("properties", {})
    return tool["name"].startswith("Answer") and tool.get("description") == FINAL_ANSWER and [*fields] == [BOX_FIELD]


def _taker_of(data: Mapping[str, object], tools: Sequence[Mapping[str, Any]]) -> str | None:
    """A dict does not say which output it is, so it goes to the tool that has its keys, an output's first."""
    for tool in sorted(tools, key=lambda tool: tool.get("description") == FINAL_ANSWER)[::-1]:
        about = tool.get("parameters", {})
        fields = about.get("properties", {}).keys()
        if set(about.get("required", ())) <= data.keys() <= fields or [*fields] == ["arguments"]:
            return str(tool["name"])
    return None
