"""A graph as a node. It starts from the fields that it has in common with its parent, and hands back its writes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels import AnyValue, EphemeralValue, LastValue, UntrackedValue
from langgraph.errors import ParentCommand
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from schemakit.graph.caller import Caller
from schemakit.graph.children.call import seated
from schemakit.graph.children.langgraph_child import Notes, Tapped, Write
from schemakit.graph.compiled import CompiledGraph
from schemakit.graph.execution.task import Task
from schemakit.modes import Mode
from schemakit.schema.changes import Replace, Validated
from schemakit.schema.layout import OUTBOX, Layout
from schemakit.schema.readonly import writable
from schemakit.schema.reducers import messages
from schemakit.storage.format.writes import outbox_changes


class Subgraph:
    """A graph with no fields of its own, such as an `@entrypoint`: what it returns is its update."""

    def __init__(self, name: str, graph: Any, parent: Layout, key: str | None) -> None:
        self.name, self.graph, self.parent, self.key = name, graph, parent, key

    @staticmethod
    def of(name: str, graph: Any, parent: Layout, key: str | None = None) -> Subgraph:
        kind = _Ours if isinstance(graph, CompiledGraph) else _Theirs if Tapped.fits(graph) else Subgraph
        return kind(name, graph, parent, key)

    async def __call__(self, mode: Mode, task: Task, input: Any, config: RunnableConfig) -> Any:
        task.key = self.key or task.key
        async with seated(mode, task, config, self.name, task.key) as seat:
            return await self.run(mode, task, input, seat)

    async def run(self, mode: Mode, task: Task, input: Any, config: RunnableConfig) -> Any:
        return await mode.method(self.graph, "invoke", input if task.parts.was_sent else task.state(), config)

    def hand_up(self, task: Task, updates: list[dict[str, Any]]) -> None:
        draft = task.draft
        for update in updates:
            for name, value in update.items():
                if self.parent.held[name].reducer is messages and isinstance(value, list):
                    value = _for_parent(value, draft.values.get(name, ()), inherited=not task.parts.was_sent)
                draft.write({name: value}, owner=task.program.owner)


class _Ours(Subgraph):
    async def run(self, mode: Mode, task: Task, input: Any, config: RunnableConfig) -> None:
        held, child = self.parent.held, self.graph.program
        wanted = [
            name
            for name, spec in child.outputs.items()
            if name in held and (not spec.owner or (name == "usage" and held[name].owner))
        ]
        caller = Caller(self.parent, hand_up=wanted, may_hop=True)
        if not task.parts.was_sent:
            input = {}
            caller.inherited = {name: value for name, value in task.draft.base.items() if name in child.inputs}
            if (task.key or self.graph.checkpointer is True) and "messages" in caller.inherited:
                input["messages"] = caller.inherited.pop("messages")  # It keeps a transcript of its own.
        try:
            await exhaust(mode, self.graph, input, config, caller=caller)
        except ParentCommand:
            self.hand_up(task, handed_up(self.parent, caller))
            raise
        self.hand_up(task, handed_up(self.parent, caller))


class _Theirs(Subgraph):
    def __init__(self, name: str, graph: Any, parent: Layout, key: str | None) -> None:
        fields = [field for field in graph.output_channels if field in parent.held]
        self.reduced = {field for field in fields if _reduces(graph.channels[field])}
        self.tapped = Tapped(graph, fields, [field for field in self.reduced if parent.held[field].reducer is messages])
        super().__init__(name, self.tapped.graph, parent, key)

    async def run(self, mode: Mode, task: Task, input: Any, config: RunnableConfig) -> None:
        if not task.parts.was_sent:
            input = {name: writable(value) for name, value in task.draft.base.items() if name in self.graph.channels}
        notes = Notes()
        try:
            output = await self.tapped.call(mode, notes, input, config)
        except ParentCommand:
            await self.tapped.recall(mode, notes.running, config)
            output = {name: each.get() for name, each in notes.running.siblings.items() if each.is_available()}
            self.hand_up(task, self._updates(notes.running.so_far(), output))
            raise
        self.hand_up(task, self._updates(notes.running.writes, output))

    def _updates(self, writes: list[Write], output: Mapping[str, Any]) -> list[dict[str, Any]]:
        """As for a child of our own: every write where both have a reducer, and otherwise the last value."""
        updates, last = [], {}
        for name, value in writes:
            if name not in self.reduced:
                last[name] = value
            elif self.parent.held[name].reducer:
                updates.append({name: value})
            elif name in output:
                last[name] = output[name]
        return [*updates, last]


def _reduces(channel: Any) -> bool:
    return not isinstance(channel, LastValue | EphemeralValue | UntrackedValue | AnyValue)


def _for_parent(written: list[Any], held: Any, *, inherited: bool) -> list[Any]:
    """A child may remove messages that only it has, and clears its parent's only if it started from them."""
    if RemoveMessage not in map(type, written):
        return written
    known = {message.id for message in held} | ({REMOVE_ALL_MESSAGES} if inherited else set())
    return [message for message in written if type(message) is not RemoveMessage or message.id in known]


async def exhaust(mode: Mode, graph: CompiledGraph, input: Any, config: RunnableConfig, **options: Any) -> None:
    """Run a graph for its effect on the `caller`."""
    if mode.is_async:
        async with aclosing(graph.astream(input, config, stream_mode=[], **options)) as chunks:  # type: ignore[type-var]
            async for _ in chunks:
                pass
    else:
        for _ in graph.stream(input, config, stream_mode=[], **options):
            pass


def handed_up(parent: Layout, caller: Caller) -> list[dict[str, Any]]:
    """The child's writes to the fields that were asked for, in order, as updates for the parent."""
    if caller.run is None or not (outbox := caller.run.values.get(OUTBOX.name)):
        return []
    child, values = caller.run.program.layout, caller.run.values
    updates: list[dict[str, Any]] = []
    last: dict[str, Any] = {}
    for change in outbox_changes(child, outbox):
        name, rules = change.spec.name, change.spec.rules
        if name not in caller.hand_up:
            continue
        if change.spec.reducer is None or parent.held[name].reducer is None:
            last[name] = Validated(values[name], rules)
        elif change.reducer is None:
            updates.append({name: Replace(Validated(change.value, rules))})
        else:
            updates.append({name: Validated(change.value, rules) if change.op == "reduce" else change.value})
    return [*updates, last] if last else updates
