"""One attempt at one node."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.types import RESUME, TASKS
from langgraph.constants import START
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import Command, Send

from schemakit.context import current_config
from schemakit.errors import UpdateError
from schemakit.graph.checkpoints.run_saver import RunSaver
from schemakit.graph.checkpoints.saver import TaskWrites
from schemakit.graph.execution.run import GraphRun
from schemakit.graph.sends import Envelope, refuse_repeated_keys, sealed
from schemakit.graph.upstream import Surroundings, TaskContext, Write, keep_the_pause, node_started_by
from schemakit.modes import Mode
from schemakit.schema.layout import visible
from schemakit.storage.format.records import STATE
from schemakit.writes.commands import AnyCommand, refuse_lost_writes, updates_of
from schemakit.writes.draft import INPUT, Batch, Draft
from schemakit.writes.step import combine
from schemakit.writes.updates import as_update


class BadAnswer(UpdateError):
    """A refused answer. It ends the resume, and leaves the pause as it was."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        keep_the_pause(self)


class Task:
    """One attempt at a node. Its writes gather here, and reach LangGraph together once all have passed the gate."""

    def __init__(self, mode: Mode, config: RunnableConfig, author: str) -> None:
        configurable = config["configurable"]
        self.context = TaskContext(configurable)
        self.id = self.context.id
        self.run: GraphRun = Surroundings(config).run
        self.definition, self.layout = self.run.definition, self.run.layout
        self.namespace: str = configurable.get("checkpoint_ns", "").rpartition("|")[0]
        """The namespace of the task's graph."""
        self.step = self.run.step_of(mode, self.context, configurable.get("checkpoint_map", {}).get(self.namespace, ""))
        self.draft = Draft(self.layout, self.context.channels[STATE].values, author, self.run.live)
        self.lock = threading.RLock()
        """Guards the draft, since a node may call children and tools from several threads."""
        self.key: str | None = None
        """The key of the `Send` that started this task."""
        self.sent_live: Sequence[str] = ()
        """The live fields that were taken out of that `Send`'s argument."""
        self.vet: Callable[[str], None] | None = None
        """May refuse a write to a field that does not come through what the node returns."""
        self.commands: list[AnyCommand] = []
        """Commands for the parent graph, beside those that the node returns."""
        self.memories_in_use: set[str] = set()
        self.ended = False
        self._config = config
        self._batch: Batch | None = None
        self._routes: list[Write] = []

    @classmethod
    def current(cls, config: RunnableConfig | None = None) -> Self | None:
        found = Surroundings(config).task or Surroundings(current_config()).task
        return found if isinstance(found, cls) else None

    @property
    def is_input(self) -> bool:
        return bool(self.context.path[-1] == START)

    @cached_property
    def calls(self) -> Counter[str]:
        """How often the task has made each call of a child."""
        return Counter()

    @cached_property
    def live(self) -> Mapping[str, object]:
        return self.run.live | {name: self.context.managed(kind) for name, kind in self.layout.managed.items()}

    def config(self) -> RunnableConfig:
        """What the node is given. If the task kept it, the two would live until the garbage collector came."""
        return self.context.for_node(self._config, self, self._write, self._read, self.state)

    def state(self) -> Any:
        """The state with this task's writes so far."""
        return self.layout.state(self.draft.values, self.live)

    def receive(self, input: object) -> object:
        """The node's input, out of its envelope if a `Send` gave it one."""
        if type(input) is not Envelope:
            return input
        if not self.step.keys_checked:  # Two nodes may each have sent the same key.
            refuse_repeated_keys(self.context.channels[TASKS].get())
            self.step.keys_checked = True
        self.key, self.sent_live = input.key, input.live
        return input.arg

    def admit(self, output: Any) -> object:
        """Put what the node returned through the gate. Gives the same output, holding the validated update."""
        if isinstance(output, Batch) and output.author == INPUT and self.is_input:  # It is validated already.
            if output.draft and output.draft.base is self.draft.base:
                self.draft = output.draft
            else:
                self.draft.values = combine(self.layout, self.draft.base, [output], None)
            self._batch = output
            return output
        many = isinstance(output, list | tuple) and any(isinstance(item, Command) for item in output)
        draft, commands, updates = self.draft, [], []
        for item in (*(output if many else (output,)), *self.commands):
            if isinstance(item, Command):
                if item.graph != Command.PARENT and item.update is not None:
                    updates += updates_of(item, draft.author, draft.base)
                    item = replace(item, update=None)
                commands.append(item)
            elif isinstance(item, Send):
                commands.append(Command(goto=item))
            elif item is not None:
                updates.append(as_update(item, draft.author, seen=draft.base))
        if len(updates) > 1:
            refuse_lost_writes(updates, self.layout, draft.author)
        for update in updates:
            draft.write(update, owner=self.definition.owner)
        # The first step of a thread fixes its defaults, even if it writes nothing.
        batch = self._batch = draft.batch() if draft.changes or not draft.base else None
        if not commands:
            return batch
        if len(commands) == 1 and commands[0].graph is None:
            return Command(update=batch, goto=commands[0].goto)
        self.step.to_parent[self.context.path] = [command for command in commands if command.graph == Command.PARENT]
        return [Command(update=batch), *commands]

    def sealed(self, writes: Iterable[Write]) -> list[Write]:
        """Check where the writes lead, and prepare their `Send`s for storage."""
        author, stored, checked = self.draft.author, self.run.saver is not None, []
        for channel, value in writes:
            if node := node_started_by(channel):
                self.definition.check_node(node, author)
            checked.append(
                (channel, sealed(value, self.definition, author, stored=stored) if channel == TASKS else value)
            )
        refuse_repeated_keys(value for channel, value in checked if channel == TASKS)
        return checked

    def commit(self) -> None:
        """Hand LangGraph the task's writes. It drops those of an attempt that has timed out."""
        self.ended = True
        own = [] if self._batch is None else [(STATE, self._batch)]
        if self.context.write(own + self.sealed(self._routes)) and self._batch is not None:
            self.step.finished[self.context.path] = self._batch

    def fail(self, error: BaseException) -> None:
        """Note a pause, or the writes that go up with a command for the parent."""
        self.ended = True
        if isinstance(error, GraphInterrupt):
            self.run.paused[self.context.path] = error.args[0]
        elif isinstance(error, ParentCommand) and self._batch is not None:
            self.step.finished[self.context.path] = self._batch

    async def save(self, mode: Mode) -> None:
        """A task that a `Send` started stores its writes as soon as it ends."""
        context, saver = self.context, self.run.saver
        if (
            context.was_sent
            and self.run.durability == "sync"
            and self.step.finished.get(context.path, 0) is self._batch
        ):
            assert isinstance(saver, RunSaver)
            where = {
                "thread_id": self.run.thread,
                "checkpoint_id": self.step.checkpoint,
                "checkpoint_ns": self.namespace,
            }
            pending = TaskWrites({"configurable": where}, list(context.writes), self.id, context.stored_path)
            await saver.save_early(mode, pending)

    def _write(self, writes: Sequence[Write]) -> None:
        """Routers, `interrupt` and libraries built on LangGraph write through this function, so it is a door too."""
        for channel, value in writes:
            if channel in self.layout.fields:
                if self.vet:
                    self.vet(channel)
                with self.lock:
                    self.draft.write({channel: value}, owner=self.definition.library_owner or self.definition.owner)
            elif channel == RESUME:
                self.context.write([(channel, value)])
            else:
                self._routes.append((channel, value))

    def _read(self, select: str | Sequence[str], fresh: bool = False) -> object:
        values = visible(self.draft.values if fresh else self.draft.base)
        return (
            values.get(select) if isinstance(select, str) else {name: values[name] for name in select if name in values}
        )
