"""LangGraph sees one channel. Its streams are made to show fields, as they do for any graph."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.constants import START
from langgraph.types import Command, Overwrite
from pydantic import BaseModel

from schemakit.graph.definition import GraphDefinition
from schemakit.graph.sends import Envelope, with_live
from schemakit.graph.views import View
from schemakit.schema.layout import Layout, Values
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.loan import LazyValues, Lend, Replicas, gift
from schemakit.schema.readonly import writable
from schemakit.schema.state import StateSchema
from schemakit.storage.format.records import STATE
from schemakit.writes.draft import Batch
from schemakit.writes.live_marks import LiveMarks
from schemakit.writes.secrets import attributes_in, is_data

Keys = str | Collection[str]
_TASK_MODES = {"updates", "tasks", "checkpoints", "debug"}


def shown(update: object, lend: Lend) -> Any:
    """A batch as an ordinary dict of copies. Anything else is left as it is."""
    if not isinstance(update, Batch):
        return update
    reduced = {change.spec.name for change in update.changes if change.reducer}
    return {
        name: Overwrite(lend(name, value.value))
        if isinstance(value, Overwrite)
        else (gift if name in reduced else lend)(name, value)
        for name, value in update.items()
    }


def is_listed(definition: GraphDefinition, node: str, batch: Batch) -> bool:
    """Whether a task's writes show one by one, as in LangGraph when a node has written a field more than once."""
    return len(batch.writes) > len(batch) and definition.layout.is_plain and node not in definition.subgraphs


def shown_result(definition: GraphDefinition, node: str, result: Any, lend: Lend) -> Any:
    """A task's result, with several writes to one field in the form that LangGraph gives them."""
    if not (isinstance(result, Batch) and is_listed(definition, node, result)):
        return shown(result, lend)
    writes = {name: [clone(value) for each, value in result.writes if each == name] for name in result}
    return {name: {"$writes": values} if values[1:] else values[0] for name, values in writes.items()}


def owned(name: str, value: object) -> object:
    """A value of a run that is over, or of a thread that was just read. Nobody else holds its items."""
    return writable(value)


class StreamView:
    """Makes a stream's chunks show fields, in ordinary containers that belong to whoever reads the stream."""

    def __init__(self, definition: GraphDefinition, lend: Lend | None = None) -> None:
        self.definition, self.lend = definition, lend or Replicas(as_is=definition.layout.unstored).show

    def shown(self, mode: str, data: Any) -> Any:
        if mode == "values":
            return self._values(data)
        if mode not in _TASK_MODES or not isinstance(data, dict):
            return data
        if mode == "updates":
            return {node: self._update(node, each) if isinstance(each, Batch) else each for node, each in data.items()}
        if mode == "debug":
            return data | {"payload": self.shown("tasks", data["payload"])}
        if "tasks" in data:
            return data | {"values": self._values(data["values"]), "tasks": list(map(self._task, data["tasks"]))}
        return self._task(data)

    def _update(self, node: str, batch: Batch) -> object:
        if is_listed(self.definition, node, batch):
            return [{name: clone(value)} for name, value in batch.writes]
        return shown(batch, self.lend) or None

    def _values(self, values: object) -> object:
        return values.resolved(self.lend) if type(values) is LazyValues else values

    def _task(self, task: Values) -> Values:
        task, given = task.copy(), task.get("input")
        if isinstance(result := task.get("result"), dict):
            task["result"] = shown_result(self.definition, task["name"], result.get(STATE, result), self.lend)
        if type(given) is LazyValues:
            task["input"] = self._values(self.definition.node_views[task["name"]].shown(given.originals, self.lend))
        elif "input" in task:
            task["input"] = (
                shown(given, self.lend)
                if isinstance(given, Batch)
                else clone(given.arg if type(given) is Envelope else given)
            )
        return task


class ScreenedEvents(Runnable[Any, Any]):
    """LangChain's events with no live value. It is a base after LangGraph's, whose warnings then name their caller."""

    definition: GraphDefinition

    def astream_events(self, input: object, config: RunnableConfig | None = None, **options: Any) -> Any:
        return _without_live_input(super().astream_events(input, config, **options), self.definition)


async def _without_live_input(events: Any, definition: GraphDefinition) -> AsyncIterator[object]:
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
    if isinstance(input, Mapping) or (is_data(input) and not isinstance(input, BaseMessage)):
        fields = dict(input) if isinstance(input, Mapping | BaseModel) else attributes_in(input)
        return {name: value for name, value in fields.items() if layout.aliases.get(name, name) not in layout.live}
    return input


def reshaper(
    view: StreamView, options: Values, keys: Keys | None, namespace: str, marks: LiveMarks
) -> Callable[[object], object] | None:
    """What to do to each chunk of a stream with these options, if anything. `keys` are the fields asked for."""
    definition, modes = view.definition, options["stream_mode"]
    typed = options.get("version") == "v2"
    is_unread = modes == "updates" and view.lend is owned
    if is_unread or not {"values", *_TASK_MODES} & ({modes} if isinstance(modes, str) else set(modes)):
        return None
    if not isinstance(modes, str):  # Only for a list does LangGraph say which mode a chunk is of.
        options["stream_mode"] = list(modes)
    subgraphs, own = options.get("subgraphs"), tuple(filter(None, namespace.split("|")))

    def typed_as(schema: type, values: Values) -> object:
        state = definition.view(schema).shown(values, lambda name, value: value)
        return dict(state) if type(state) is LazyValues else state

    def payload(path: tuple[str, ...], mode: str, data: Any) -> object:
        if subgraphs and path != own:  # The child has done it, but a plain one knows nothing of live values.
            return marks.taken(data)[0] if marks and mode in ("values", *_TASK_MODES) else data
        if mode == "updates" and view.lend is owned:  # `invoke` looks only for pauses in these.
            return data
        updated = [node for node, each in data.items() if isinstance(each, Batch)] if mode == "updates" else ()
        data = view.shown(mode, data)
        if mode == "values" and typed and (keys is None or keys is definition.outputs):
            return (
                typed_as(definition.output, data)
                if keys or type(definition.view(definition.output)) is not View
                else data
            )
        if mode == "values" and keys is not None:
            return _only(data, keys)
        if mode == "updates" and keys is not None:
            return data | {node: _only(data[node] or {}, keys) or None for node in updated}
        point = data.get("payload") if mode == "debug" else data if mode == "checkpoints" else None
        if typed and point and isinstance(point.get("values"), dict) and point["values"] and START not in point["next"]:
            point["values"] = typed_as(definition.state, point["values"])
        return data

    def reshape(chunk: Any) -> object:
        if typed:
            return chunk | {"data": payload(chunk["ns"], chunk["type"], chunk["data"])}
        path, rest = (chunk[0], chunk[1:]) if subgraphs else (own, (chunk,) if isinstance(modes, str) else chunk)
        mode = modes if isinstance(modes, str) else rest[0]
        parts = (*([path] if subgraphs else ()), *([mode] if isinstance(modes, list) else ()))
        data = payload(path, mode, rest[-1])
        return (*parts, data) if parts else data

    return reshape


def _only(values: Values | list[Values], keys: Keys) -> object:
    if isinstance(values, list):
        return [kept for each in values if (kept := _only(each, keys))]
    if isinstance(keys, str):
        return values.get(keys)
    return {name: value for name, value in values.items() if name in keys or name.startswith("__")}
