"""A graph of LangGraph's own as a child. It gives back only its state, so a copy of it is run that notes its writes.

The notes are kept in one more channel of the child, and so last through its pauses like the rest of its state.
"""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.channels import BaseChannel
from langgraph.constants import START
from langgraph.errors import ParentCommand
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, Overwrite

from schemakit.graph.child_redaction import redaction_in
from schemakit.graph.compiled import CompiledGraph
from schemakit.graph.definition import Graph
from schemakit.graph.execution.body import Body
from schemakit.graph.execution.masking import hiding_secrets
from schemakit.graph.execution.superstep import TaskPath
from schemakit.graph.upstream import Surroundings, TaskContext, with_saver
from schemakit.modes import Mode
from schemakit.schema.reducers import as_messages
from schemakit.writes.commands import ToParent, with_all_commands
from schemakit.writes.redacted import redacted_within

NOTES = "__writes__"
Write = Sequence[Any]
"""A field's name, and what was written to it."""


class Notes(BaseChannel[list[Write], list[Write] | None, list[Write]]):
    """A channel of the writes since the child's latest input. A write of None marks an input."""

    ValueType = UpdateType = Any

    def __init__(self, writes: list[Write] | None = None) -> None:
        super().__init__(Any)
        self.writes = writes or []
        self.unapplied: dict[TaskPath, list[Write]] = {}
        """Those of the current step, which never ends if a node leaves by `Command.PARENT`."""
        self.to_parent: ToParent = {}
        self.siblings: Mapping[str, BaseChannel[object, object, object]] = {}
        """The child's other channels, once a node has left by `Command.PARENT`."""
        self.running = self
        """The copy that LangGraph made for its run."""

    def from_checkpoint(self, checkpoint: object) -> Self:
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


class LangGraphChild(Body):
    """A copy of a plain graph that notes its writes to `fields`. Of them, `transcripts` hold messages."""

    def __init__(self, graph: Graph, fields: Collection[str] = (), transcripts: Collection[str] = ()) -> None:
        self.graph = copy(graph)
        self.graph.channels = graph.channels | {NOTES: Notes()}
        self.graph.nodes = {}
        for name, node in graph.nodes.items():
            writers = [_NoteCommands(), *node.writers, *([_NoteWrites(name, fields, transcripts)] if fields else ())]
            self.graph.nodes[name] = node.copy({"writers": writers})

    @staticmethod
    def fits(graph: object) -> bool:
        return isinstance(graph, CompiledStateGraph) and not isinstance(graph, CompiledGraph)

    async def call(
        self, mode: Mode, input: object, config: RunnableConfig, notes: Notes | None = None, **options: object
    ) -> object:
        """The child's output. Afterwards `notes.running` has its writes, even if it left by `Command.PARENT`."""
        graph, own = copy(self.graph), notes or Notes()
        graph.channels = graph.channels | {NOTES: own}
        config = hiding_secrets(config, Surroundings(config).run)  # It streams its nodes' errors itself.
        try:
            return await mode.method(graph, "invoke", input, config, **options)
        except ParentCommand as raised:
            if notes and graph.checkpointer is not False and (saver := Surroundings(config).saver):
                await self._recall(mode, own.running, config, saver)
            raise with_all_commands(raised, own.running.to_parent) from None

    async def _recall(self, mode: Mode, notes: Notes, config: RunnableConfig, saver: object) -> None:
        """Add the writes of the tasks that finished the child's last step before a pause."""
        graph = copy(self.graph)
        graph.stream_channels = NOTES
        where = {key: config["configurable"][key] for key in ("thread_id", "checkpoint_ns")}
        for task in (await mode.method(graph, "get_state", with_saver({"configurable": where}, saver))).tasks:
            notes.unapplied.setdefault(task.path[:2], task.result or [])


class _NoteCommands(Body):
    """A node's first writer. The next one raises at the first command for the parent."""

    async def call(self, mode: Mode, input: object, config: RunnableConfig) -> object:
        items = input if isinstance(input, list | tuple) else [input]
        if commands := [item for item in items if isinstance(item, Command) and item.graph == Command.PARENT]:
            task = TaskContext(config["configurable"])
            notes: Notes = task.channels[NOTES]
            notes.to_parent[task.path], notes.siblings = commands, task.channels
        return input


class _NoteWrites(Body):
    """A node's last writer, which notes what the others wrote."""

    def __init__(self, node: str, fields: Collection[str], transcripts: Collection[str]) -> None:
        self.node, self.fields, self.transcripts = node, fields, transcripts

    async def call(self, mode: Mode, input: object, config: RunnableConfig) -> object:
        task = TaskContext(config["configurable"])
        if self.node == START:
            task.write([(NOTES, None)])
            return input
        noted: list[Write] = []
        for at, (name, value) in enumerate(tuple(task.writes)):
            if name in self.transcripts and not isinstance(value, Overwrite | dict):
                value = as_messages(value)  # Child and parent must know a message by the same id.
                task.writes[at] = (name, value)
            if name in self.fields:
                if name == "messages" and (redact := redaction_in(config)):  # In a note, text is no longer a message.
                    value = redacted_within(value, redact, name)
                noted.append([name, {"__overwrite__": value.value} if isinstance(value, Overwrite) else copy(value)])
        if noted:
            task.write([(NOTES, noted)])
            task.channels[NOTES].unapplied[task.path[:2]] = noted
        return input
