"""A graph of LangGraph's own as a child. It gives back only its state, so a copy of it is run that notes its writes.

The notes are kept in one more channel of the child, and so last through its pauses like the rest of its state.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.channels import BaseChannel
from langgraph.constants import START
from langgraph.errors import ParentCommand
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, Overwrite

from schemakit.graph.execution.body import Body
from schemakit.graph.upstream import CHECKPOINTER, SEND, TaskParts
from schemakit.modes import Mode
from schemakit.schema.reducers import as_messages
from schemakit.writes.commands import ToParent, with_all_commands

NOTES = "__writes__"
Write = Sequence[Any]
"""A field's name, and what was written to it."""


class Notes(BaseChannel[list[Write], list[Write] | None, list[Write]]):
    """The writes since the child's latest input. A write of None marks an input."""

    ValueType = UpdateType = Any

    def __init__(self, writes: list[Write] | None = None) -> None:
        super().__init__(Any)
        self.writes = writes or []
        self.unapplied: dict[Any, list[Write]] = {}
        """Those of the current step, which never ends if a node leaves by `Command.PARENT`."""
        self.to_parent: ToParent = {}
        self.siblings: Mapping[str, Any] = {}
        """The child's other channels, once a node has left by `Command.PARENT`."""
        self.running = self
        """The copy that LangGraph made for its run."""

    def from_checkpoint(self, checkpoint: Any) -> Self:
        self.running = twin = type(self)(checkpoint if isinstance(checkpoint, list) else None)
        return twin

    def copy(self) -> Self:
        return type(self)(self.writes)

    def get(self) -> list[Write]:
        return self.writes

    def update(self, values: Sequence[list[Write] | None]) -> bool:
        for writes in values:
            self.writes, self.unapplied = [] if writes is None else self.writes + writes, {}
        return bool(values)

    def so_far(self) -> list[Write]:
        return [*self.writes, *(write for path in sorted(self.unapplied) for write in self.unapplied[path])]


class Tapped:
    """`fields` are those whose writes are noted. Of them, `transcripts` hold messages."""

    def __init__(self, graph: Any, fields: Collection[str] = (), transcripts: Collection[str] = ()) -> None:
        self.graph = copy(graph)
        self.graph.channels = graph.channels | {NOTES: Notes()}
        self.graph.nodes = {}
        for name, node in graph.nodes.items():
            writers = [_NoteCommands(), *node.writers, *([_NoteWrites(name, fields, transcripts)] if fields else ())]
            self.graph.nodes[name] = node.copy({"writers": writers})

    @staticmethod
    def fits(graph: Any) -> bool:
        return isinstance(graph, CompiledStateGraph) and not hasattr(graph, "program")

    async def call(self, mode: Mode, notes: Notes, input: Any, config: RunnableConfig, **options: Any) -> Any:
        """The child's output. Afterwards `notes.running` has its writes, even if it raised."""
        graph = copy(self.graph)
        graph.channels = graph.channels | {NOTES: notes}
        try:
            return await mode.method(graph, "invoke", input, config, **options)
        except ParentCommand as raised:
            raise with_all_commands(raised, notes.running.to_parent) from None

    async def recall(self, mode: Mode, notes: Notes, config: RunnableConfig) -> None:
        """Add the writes of the tasks that finished the child's last step before a pause."""
        if self.graph.checkpointer is False or config["configurable"].get(CHECKPOINTER) is None:
            return
        graph = copy(self.graph)
        graph.stream_channels = NOTES
        where = {key: config["configurable"][key] for key in ("thread_id", "checkpoint_ns", CHECKPOINTER)}
        for task in (await mode.method(graph, "get_state", {"configurable": where})).tasks:
            notes.unapplied.setdefault(task.path[:2], task.result or [])


class _NoteCommands(Body):
    """A node's first writer. The next one raises at the first command for the parent."""

    async def run(self, mode: Mode, input: Any, config: RunnableConfig) -> Any:
        items = input if isinstance(input, list | tuple) else [input]
        if commands := [item for item in items if isinstance(item, Command) and item.graph == Command.PARENT]:
            parts = TaskParts(config["configurable"])
            notes: Notes = parts.channels[NOTES]
            notes.to_parent[parts.path], notes.siblings = commands, parts.channels
        return input


class _NoteWrites(Body):
    """A node's last writer."""

    def __init__(self, node: str, fields: Collection[str], transcripts: Collection[str]) -> None:
        self.node, self.fields, self.transcripts = node, fields, transcripts

    async def run(self, mode: Mode, input: Any, config: RunnableConfig) -> Any:
        parts = TaskParts(config["configurable"])
        if self.node == START:
            config["configurable"][SEND]([(NOTES, None)])
            return input
        noted: list[Write] = []
        for at, (name, value) in enumerate(tuple(parts.writes)):
            if name in self.transcripts and not isinstance(value, Overwrite | dict):
                value = as_messages(value)  # Child and parent must know a message by the same id.
                parts.writes[at] = (name, value)
            if name in self.fields:
                noted.append([name, {"__overwrite__": value.value} if isinstance(value, Overwrite) else copy(value)])
        if noted:
            config["configurable"][SEND]([(NOTES, noted)])
            parts.channels[NOTES].unapplied[parts.path[:2]] = noted
        return input
