"""LangGraph sees one channel. Its streams are made to show fields, as they do for any graph."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from schemakit.graph.program import Program
from schemakit.graph.storage.log import STATE
from schemakit.graph.upstream import StreamProtocol


def by_field(mode: str, data: Any) -> Any:
    """Name the fields in a task's result. The payload is new for each event, so it is changed in place."""
    task = data.get("payload") if mode == "debug" else data if mode == "tasks" else None
    if task and isinstance(result := task.get("result"), dict) and STATE in result:
        task["result"] = result[STATE]
    return data


def toward(parent: Any) -> StreamProtocol:
    """For a parent that is not schemakit's, and would pass events on as they are."""
    return StreamProtocol(lambda chunk: parent((chunk[0], chunk[1], by_field(chunk[1], chunk[2]))), parent.modes)


def reshaper(program: Program, options: dict[str, Any], keys: Any, namespace: str) -> Callable[[Any], Any] | None:
    """What to do to each chunk of a stream with these options, if anything. `keys` are the fields asked for."""
    modes = options["stream_mode"]
    typed = options.get("version") == "v2"
    if not (typed or keys is not None or {"tasks", "debug"} & ({modes} if isinstance(modes, str) else set(modes))):
        return None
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
                node: each if node.startswith("__") else each and (_only(each, keys) or None)
                for node, each in data.items()
            }
        point = data.get("payload") if mode == "debug" else data if mode == "checkpoints" else None
        if typed and point and point.get("values") and "__start__" not in point["next"]:
            point["values"] = program.view(program.state)(point["values"], None)
        return by_field(mode, data)

    def reshape(chunk: Any) -> Any:
        if typed:
            return chunk | {"data": payload(chunk["ns"], chunk["type"], chunk["data"])}
        if not isinstance(modes, list):
            return (chunk[0], payload(chunk[0], modes, chunk[1])) if subgraphs else payload(own, modes, chunk)
        return (*chunk[:-1], payload(chunk[0] if subgraphs else own, chunk[-2], chunk[-1]))

    return reshape


def _only(values: dict[str, Any], keys: str | Collection[str]) -> Any:
    if isinstance(keys, str):
        return values.get(keys)
    return {name: value for name, value in values.items() if name in keys or name.startswith("__")}
