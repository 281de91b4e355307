"""LangGraph sees one channel. Its streams are made to show fields, as they do for any graph."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.constants import START
from langgraph.types import Command
from pydantic import BaseModel

from schemakit.graph.definition import Program
from schemakit.graph.sends import Envelope, with_live
from schemakit.graph.upstream import StreamProtocol
from schemakit.schema.layout import Layout
from schemakit.schema.state import StateSchema
from schemakit.storage.format.records import STATE
from schemakit.writes.draft import Batch

_TASK_MODES = {"updates", "tasks", "checkpoints", "debug"}


def shown(update: Any) -> Any:
    """A batch as a plain dict, which holds on to no state or live value. Anything else is left as it is."""
    return dict(update) if isinstance(update, Batch) else update


def by_field(mode: str, data: Any) -> Any:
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


def toward(parent: Any) -> StreamProtocol:
    """For a parent that is not schemakit's, and would pass events on as they are."""
    return StreamProtocol(lambda chunk: parent((chunk[0], chunk[1], by_field(chunk[1], chunk[2]))), parent.modes)


async def without_live_input(events: Any, program: Program) -> AsyncIterator[Any]:
    """LangChain puts the caller's own input in the first event, in place of the one that the run was given."""
    async with aclosing(events):
        first = True
        async for event in events:
            if first and "input" in event["data"]:
                event["data"]["input"] = _without_live(event["data"]["input"], program.layout)
            first = False
            yield event


def _without_live(input: Any, layout: Layout) -> Any:
    if isinstance(input, Command):
        return replace(input, update=_without_live(input.update, layout))
    if isinstance(input, StateSchema):
        return with_live(input, {})
    if isinstance(input, Mapping | BaseModel) and not isinstance(input, BaseMessage):
        return {name: value for name, value in dict(input).items() if layout.aliases.get(name, name) not in layout.live}
    return input


def reshaper(program: Program, options: dict[str, Any], keys: Any, namespace: str) -> Callable[[Any], Any] | None:
    """What to do to each chunk of a stream with these options, if anything. `keys` are the fields asked for."""
    modes = options["stream_mode"]
    typed = options.get("version") == "v2"
    if not (typed or keys is not None or _TASK_MODES & ({modes} if isinstance(modes, str) else set(modes))):
        return None
    if not isinstance(modes, str):  # Only for a list does LangGraph say which mode a chunk is of.
        options["stream_mode"] = list(modes)
    subgraphs, own = options.get("subgraphs"), tuple(filter(None, namespace.split("|")))

    def payload(path: tuple[str, ...], mode: str, data: Any) -> Any:
        if subgraphs and path != own:
            return by_field(mode, data)
        if mode == "values" and typed and (keys is None or keys is program.outputs):
            return program.view(program.output)(data, None)
        if mode == "values" and keys is not None:
            return _only(data, keys)
        if mode == "updates" and keys is not None:
            return {
                node: (_only(each, keys) or None) if isinstance(each, Batch) else each for node, each in data.items()
            }
        point = data.get("payload") if mode == "debug" else data if mode == "checkpoints" else None
        if typed and point and isinstance(point.get("values"), dict) and point["values"] and START not in point["next"]:
            point["values"] = program.view(program.state)(point["values"], None)
        return by_field(mode, data)

    def reshape(chunk: Any) -> Any:
        if typed:
            return chunk | {"data": payload(chunk["ns"], chunk["type"], chunk["data"])}
        path, rest = (chunk[0], chunk[1:]) if subgraphs else (own, (chunk,) if isinstance(modes, str) else chunk)
        mode = modes if isinstance(modes, str) else rest[0]
        parts = (*([path] if subgraphs else ()), *([mode] if isinstance(modes, list) else ()))
        data = payload(path, mode, rest[-1])
        return (*parts, data) if parts else data

    return reshape


def _only(values: dict[str, Any], keys: str | Collection[str]) -> Any:
    if isinstance(keys, str):
        return values.get(keys)
    return {name: value for name, value in values.items() if name in keys or name.startswith("__")}
