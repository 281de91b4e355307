"""A graph as a node. It starts from the fields that it has in common with its parent, and hands back its writes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.channels import BaseChannel
from langgraph.errors import ParentCommand
from langgraph.pregel import Pregel

from schemakit.graph.children import Seat, seated
from schemakit.graph.compiled import CompiledGraph
from schemakit.graph.run import Caller
from schemakit.graph.storage.writes import outbox_changes
from schemakit.graph.task import Task
from schemakit.graph.upstream import CHECKPOINTER
from schemakit.modes import Mode
from schemakit.schema.changes import Replace, Validated, write_between
from schemakit.schema.layout import OUTBOX, Layout
from schemakit.schema.readonly import writable


class Subgraph:
    def __init__(self, name: str, graph: Pregel[Any, Any, Any, Any]) -> None:
        self.name, self.graph = name, graph

    async def __call__(self, mode: Mode, task: Task, input: Any, config: RunnableConfig) -> None:
        async with seated(mode, task, config, self.name, task.key) as seat:
            if isinstance(self.graph, CompiledGraph):
                await self._run_ours(mode, task, input, seat, self.graph)
            else:
                await self._run_theirs(mode, task, input, seat)

    async def _run_ours(self, mode: Mode, task: Task, input: Any, seat: Seat, graph: CompiledGraph) -> None:
        parent, child = task.program.layout, graph.program
        wanted = [
            name
            for name, spec in child.outputs.items()
            if name in parent.held and (not spec.owner or (name == "usage" and parent.held[name].owner))
        ]
        caller = Caller(parent, hand_up=wanted)
        if not task.parts.was_sent:
            input, caller.inherited = (
                {},
                {name: value for name, value in task.draft.base.items() if name in child.inputs},
            )
            if graph.checkpointer is True and "messages" in caller.inherited:  # It keeps a transcript of its own.
                input["messages"] = caller.inherited.pop("messages")
        try:
            await exhaust(mode, graph, input, seat.config, caller=caller)
        except ParentCommand:
            hand_up(task, caller, f"node {self.name!r}")
            raise
        hand_up(task, caller, f"node {self.name!r}")

    async def _run_theirs(self, mode: Mode, task: Task, input: Any, seat: Seat) -> None:
        """LangGraph's own graph gives back only its state, so its writes are worked out from where it started."""
        parent, graph = task.program.layout, self.graph
        if not task.parts.was_sent:
            input = {name: writable(value) for name, value in task.draft.base.items() if name in graph.channels}
        before = await self._starting_point(mode, task, input, seat)
        after = await mode.method(graph, "invoke", input, seat.config)
        for name, value in after.items() if isinstance(after, Mapping) else ():
            if (spec := parent.held.get(name)) is None or (name in before and before[name] == value):
                continue
            reduces = hasattr(graph.channels.get(name), "operator") or hasattr(graph.channels.get(name), "reducer")
            written = write_between(spec, before.get(name), value) if spec.reducer and reduces else value
            task.draft.write({name: written}, owner=task.program.owner)

    async def _starting_point(self, mode: Mode, task: Task, input: Any, seat: Seat) -> dict[str, Any]:
        remembered: dict[str, Any] = {}
        if seat.memory:
            config = {"configurable": seat.memory["configurable"] | {CHECKPOINTER: task.run.saver}}
            remembered = (await mode.method(self.graph, "get_state", config)).values
        before = dict(remembered)
        given = input if isinstance(input, Mapping) else getattr(input, "__dict__", {})
        for name, value in given.items():
            if isinstance(channel := self.graph.channels.get(name), BaseChannel) and name in task.program.layout.held:
                channel = channel.from_checkpoint(remembered[name]) if name in remembered else channel.copy()
                channel.update([value])
                before[name] = channel.get()
        return before


async def exhaust(mode: Mode, graph: CompiledGraph, input: Any, config: RunnableConfig, **options: Any) -> None:
    """Run a graph for its effect on the `caller`."""
    if mode.is_async:
        async with aclosing(graph.astream(input, config, stream_mode=[], **options)) as chunks:  # type: ignore[type-var]
            async for _ in chunks:
                pass
    else:
        for _ in graph.stream(input, config, stream_mode=[], **options):
            pass


def hand_up(task: Task, caller: Caller, author: str) -> None:
    with task.lock:
        for update in handed_up(task.program.layout, caller):
            task.draft.write(update, author=author, owner=task.program.owner)


def handed_up(parent: Layout, caller: Caller) -> list[dict[str, Any]]:
    """The child's writes to the fields that were asked for, in order, as updates for the parent."""
    if caller.run is None or not (outbox := caller.run.values.get(OUTBOX.name)):
        return []
    child, values = caller.run.program.layout, caller.run.values
    updates: list[dict[str, Any]] = []
    last: dict[str, Any] = {}
    for change in outbox_changes(child, outbox):
        name, rules = change.spec.name, change.spec.rules
        if name not in parent.held:
            continue
        if change.spec.reducer is None or parent.held[name].reducer is None:
            last[name] = Validated(values[name], rules)
        elif change.reducer is None:
            updates.append({name: Replace(Validated(change.value, rules))})
        else:
            updates.append({name: Validated(change.value, rules) if change.op == "reduce" else change.value})
    return [*updates, last] if last else updates
