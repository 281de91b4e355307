"""LangGraph sees one channel. Its streams are made to show fields, as they do for any graph."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.constants import START
from langgraph.types import Command
from pydantic import BaseModel

from schemakit.graph.definition import GraphDefinition
from schemakit.graph.sends import Envelope, with_live
from schemakit.schema.layout import Layout, Values
from schemakit.schema.state import StateSchema
from schemakit.storage.format.records import STATE
from schemakit.writes.draft import Batch

Keys = str | Collection[str]
_TASK_MODES = {"updates", "tasks", "checkpoints", "debug"}


def shown(update: object) -> object:
    """A batch as a plain dict, which holds on to no state or live value. Anything else is left as it is."""
    return dict(update) if isinstance(update, Batch) else update


def by_field(mode: str, data: object) -> object:
    """Show what tasks were given and wrote as LangGraph would. A payload is new, so it is changed in place."""
    if mode not in _TASK_MODES or not isinstance(data, dict):
        return data
    if mode == "updates":
        data.update({node: shown(update) or None for node, update in data.items() if isinstance(update, Batch)})
        return data
    payload = data["payload"] if mode == "debug" else data
    for task in payload.get("tasks", [payload]):
        if isinstance(result := task.get("result"), dict):
            task["result"] = shown(result.get(STATE, result))
        if isinstance(task.get("input"), Envelope):
            task["input"] = task["input"].arg
    return data


async def without_live_input(events: Any, definition: GraphDefinition) -> AsyncIterator[object]:
    """LangChain puts the caller's own input in the first event, in place of the one that the run was given."""
    async with aclosing(events):
        first = True
        async for event in events:
            if first and "input" in event["data"]:
                event["data"]["input"] = _without_live(event["data"]["input"], definition.layout)
            first = False
            yield event


def _without_live(input: object, layout: Layout) -> object:
    if isinstance(input, Command):
        return replace(input, update=_without_live(input.update, layout))
    if isinstance(input, StateSchema):
        return with_live(input, {})
    if isinstance(input, Mapping | BaseModel) and not isinstance(input, BaseMessage):
        return {name: value for name, value in dict(input).items() if layout.aliases.get(name, name) not in layout.live}
    return input


def reshaper(
    definition: GraphDefinition, options: dict[str, Any], keys: Keys | None, namespace: str
) -> Callable[[object], object] | None:
    """What to do to each chunk of a stream with these options, if anything. `keys` are the fields asked for."""
    modes = options["stream_mode"]
    typed = options.get("version") == "v2"
    if not (typed or keys is not None or _TASK_MODES & ({modes} if isinstance(modes, str) else set(modes))):
        return None
    if not isinstance(modes, str):  # Only for a list does LangGraph say which mode a chunk is of.
        options["stream_mode"] = list(modes)
    subgraphs, own = options.get("subgraphs"), tuple(filter(None, namespace.split("|")))

    def payload(path: tuple[str, ...], mode: str, data: Any) -> object:
        if subgraphs and path != own:
            return by_field(mode, data)
        if mode == "values" and typed and (keys is None or keys is definition.outputs):
            return definition.view(definition.output)(data, None)
        if mode == "values" and keys is not None:
            return _only(data, keys)
        if mode == "updates" and keys is not None:
            return {
                node: (_only(each, keys) or None) if isinstance(each, Batch) else each for node, each in data.items()
            }
        point = data.get("payload") if mode == "debug" else data if mode == "checkpoints" else None
        if typed and point and isinstance(point.get("values"), dict) and point["values"] and START not in point["next"]:
            point["values"] = definition.view(definition.state)(point["values"], None)
        return by_field(mode, data)

    def reshape(chunk: Any) -> object:
        if typed:
            return chunk | {"data": payload(chunk["ns"], chunk["type"], chunk["data"])}
        path, rest = (chunk[0], chunk[1:]) if subgraphs else (own, (chunk,) if isinstance(modes, str) else chunk)
        mode = modes if isinstance(modes, str) else rest[0]
        parts = (*([path] if subgraphs else ()), *([mode] if isinstance(modes, list) else ()))
        data = payload(path, mode, rest[-1])
        return (*parts, data) if parts else data

    return reshape


def _only(values: Values, keys: Keys) -> object:
    if isinstance(keys, str):
        return values.get(keys)
    return {name: value for name, value in values.items() if name in keys or name.startswith("__")}
