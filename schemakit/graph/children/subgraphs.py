"""A graph as a node. It starts from the fields that it has in common with its parent, and hands back its writes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels import AnyValue, EphemeralValue, LastValue, UntrackedValue
from langgraph.errors import ParentCommand
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from schemakit.graph.child_redaction import redacting_children
from schemakit.graph.children.call import call_child
from schemakit.graph.children.langgraph_child import LangGraphChild, Notes, Write
from schemakit.graph.children.sent_fields import sent_fields, with_sent_fields
from schemakit.graph.children.shared_edits import share_edits
from schemakit.graph.compiled import CompiledGraph
from schemakit.graph.definition import Graph, GraphDefinition
from schemakit.graph.execution.input import Inheritance
from schemakit.graph.execution.run import GraphRun
from schemakit.graph.execution.task import Task
from schemakit.graph.pacing import UNREAD
from schemakit.modes import Mode
from schemakit.schema.changes import Amend, Replace, Validated
from schemakit.schema.codec.objects import keeping
from schemakit.schema.layout import OUTBOX, Layout, Values
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.loan import LazyValues, gift
from schemakit.schema.reducers import append, messages
from schemakit.storage.format.writes import outbox_changes

CallChild = Callable[..., Awaitable[object]]


def subgraph_node(name: str, graph: Graph, parent: GraphDefinition, key: str | None = None) -> Subgraph:
    kind: type[Subgraph] = _Ours if isinstance(graph, CompiledGraph) else Subgraph
    if LangGraphChild.fits(graph):
        kind = _Fieldless if isinstance(graph.output_channels, str) else _Theirs
    return kind(name, graph, parent.layout, key)


class Subgraph:
    """A graph as a node. This one has no fields of its own, as an `@entrypoint`: what it returns is its update."""

    def __init__(self, name: str, graph: Any, parent: Layout, key: str | None) -> None:
        self.name, self.graph, self.parent, self.key = name, graph, parent, key

    async def __call__(self, mode: Mode, task: Task, input: object, config: RunnableConfig) -> object:
        task.key = self.key or task.key
        if task.run.workspace.redact and "messages" in self.parent.held and self.may_write("messages"):
            config = redacting_children(config, task.run.shared_redaction())
        return await self.run(task, input, partial(call_child, mode, task, config, name=self.name, key=task.key))

    def may_write(self, field: str) -> bool:
        return True

    async def run(self, task: Task, input: object, call: CallChild) -> object:
        return await call(self.graph, input if task.context.was_sent else task.state())

    def hand_up(self, task: Task, updates: list[Values]) -> None:
        draft = task.draft
        for update in updates:
            for name, value in update.items():
                if self.parent.held[name].reducer is messages and isinstance(value, list):
                    value = _for_parent(value, draft.values.get(name, ()), inherited=not task.context.was_sent)
                draft.write({name: value}, owner=task.definition.owner)


class _Fieldless(Subgraph):
    """A graph whose state is one value, such as a `dict`. It is given its parent's fields, and gives an update."""

    async def run(self, task: Task, input: object, call: CallChild) -> object:
        if not task.context.was_sent:
            held = self.parent.held
            fields = {name: value for name, value in task.draft.base.items() if name in held and not held[name].owner}
            state = task.definition.node_views[self.name].shown(fields, gift) if self.parent.is_plain else clone(fields)
            input = dict(state) if type(state) is LazyValues else state
        return await call(LangGraphChild(self.graph), input)


class _Ours(Subgraph):
    """A schemakit graph as a node."""

    def may_write(self, field: str) -> bool:
        return field in self.graph.definition.outputs

    async def run(self, task: Task, input: object, call: CallChild) -> object:
        held, run = self.parent.held, self.graph.new_run(task)
        totals = [name for name in task.definition.totals if name in held and held[name].owner]
        wanted = [n for n, spec in run.definition.outputs.items() if n in totals or (n in held and not spec.owner)]
        inherited: Values = {}
        if not task.context.was_sent:
            inherited = {name: value for name, value in task.draft.base.items() if name in run.definition.inputs}
            has_transcript = (task.key or self.graph.checkpointer is True) and "messages" in inherited
            input = {"messages": inherited.pop("messages")} if has_transcript else {}
            if run.layout.is_plain and self.graph.checkpointer is True:  # As in LangGraph, it meets the reducers.
                input, inherited = input | inherited, {}
        run.inheritance = Inheritance(self.parent, inherited, wanted)
        sent = sent_fields(task, input, wanted) if run.layout.is_plain else []
        pools = task.run.workspace.pool.children if inherited else {}
        run.earlier_copies = pools.pop(self.name, None)
        try:
            await call(self.graph, input, run=run, **UNREAD)
        except ParentCommand:
            self.hand_up(task, handed_up(run))
            raise
        pools[self.name] = run.workspace.pool
        updates = with_sent_fields(task, handed_up(run), sent, run.values) if sent else handed_up(run)
        shares = self.parent.is_plain and inherited and not task.key
        shared = share_edits(task, updates) if shares else None
        self.hand_up(task, updates)
        return shared or None


class _Theirs(Subgraph):
    """A plain LangGraph graph as a node."""

    def __init__(self, name: str, graph: Any, parent: Layout, key: str | None) -> None:
        fields = [field for field in graph.output_channels if field in parent.held]
        self.reduced = {field for field in fields if _reduces(graph.channels[field])}
        transcripts = [field for field in self.reduced if parent.held[field].reducer is messages]
        self.child = LangGraphChild(graph, fields, transcripts)
        super().__init__(name, self.child.graph, parent, key)

    def may_write(self, field: str) -> bool:
        return field in self.graph.output_channels

    async def run(self, task: Task, input: object, call: CallChild) -> None:
        sizes: dict[str, int] = {}
        if not task.context.was_sent:
            base = task.draft.base
            input = {name: task.loan.lend(name, value) for name, value in base.items() if name in self.graph.channels}
            if not (task.key or self.graph.checkpointer is True):
                sizes = {name: len(value) for name, value in input.items() if isinstance(value, list)}
            live = task.run.marks.live or {}
            input |= {name: live[name] for name in self.parent.live if name in live and name in self.graph.channels}
        notes, sent = Notes(), sent_fields(task, input, self.graph.output_channels)
        try:
            output: Any = await call(self.child, input, notes=notes)
        except ParentCommand:
            output = {name: each.get() for name, each in notes.running.siblings.items() if each.is_available()}
            self.hand_up(task, self._updates(notes.running.so_far(), output))
            raise
        self.hand_up(task, with_sent_fields(task, self._updates(notes.running.writes, output), sent, output or {}))
        self._hand_up_appended(task, sizes, output)

    def _hand_up_appended(self, task: Task, sizes: dict[str, int], output: Values) -> None:
        """A node that appends to the child's list in place makes no write, so only the output has those items."""
        draft = task.draft
        for name in sizes.keys() & self.reduced & (output or {}).keys():
            written = len(draft.values[name]) - len(draft.base[name])
            if self.parent.held[name].reducer in (append, messages) and len(output[name]) - sizes[name] > written:
                draft.write({name: Amend(output[name])}, owner=task.definition.owner)

    def _updates(self, writes: list[Write], output: Values) -> list[Values]:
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


def _reduces(channel: object) -> bool:
    return not isinstance(channel, LastValue | EphemeralValue | UntrackedValue | AnyValue)


def _for_parent(written: list[BaseMessage], held: Sequence[BaseMessage], *, inherited: bool) -> list[BaseMessage]:
    """A child may remove messages that only it has, and clears its parent's only if it started from them."""
    if RemoveMessage not in map(type, written):
        return written
    known = {message.id for message in held} | ({REMOVE_ALL_MESSAGES} if inherited else set())
    return [message for message in written if type(message) is not RemoveMessage or message.id in known]


def handed_up(run: GraphRun) -> list[Values]:
    """The child's writes to the fields that were asked for, in order, as updates for the parent."""
    values, parent = run.values, run.inheritance
    if not (outbox := values.get(OUTBOX.name)):
        return []
    updates: list[Values] = []
    last: Values = {}
    with keeping(run.workspace.serde):
        changes = outbox_changes(run.layout, outbox)
    is_kept_alike = run.parent is not None and run.parent.workspace.serde is run.workspace.serde
    for change in changes:
        if (name := change.spec.name) not in parent.hand_up:
            continue
        validated = partial(Validated, rules=change.spec.rules, checked_as=change.spec.kind if is_kept_alike else None)
        if change.spec.reducer is None or parent.layout.held[name].reducer is None:
            last[name] = validated(values[name])
        elif change.reducer is None:
            whole = Amend if run.layout.is_plain and change.op == "set" else Replace
            updates.append({name: whole(validated(change.value))})
        else:
            updates.append({name: validated(change.value) if change.op == "reduce" else change.value})
    return [*updates, last] if last else updates
