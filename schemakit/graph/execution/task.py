"""One execution of one node."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import START
from langgraph.types import Command, Send

from schemakit.graph.execution.run import Run
from schemakit.graph.sends import Envelope, refuse_repeated_keys, sealed
from schemakit.graph.upstream import READ, READ_STATE, RUN, SCRATCHPAD, SEND, TASK, TASK_ID, TASKS, TRIGGER, TaskParts
from schemakit.schema.layout import visible
from schemakit.storage.format.records import STATE
from schemakit.writes.commands import refuse_lost_writes, updates_of
from schemakit.writes.draft import INPUT, Batch, Draft, as_update
from schemakit.writes.step import combine


class Task:
    """Collects the node's writes in a draft: what it returns, and what its children and tools hand to it."""

    def __init__(self, config: RunnableConfig, author: str) -> None:
        configurable = self.configurable = config["configurable"]
        self.id: str = configurable[TASK_ID]
        self.run: Run = configurable[RUN]
        self.parts = TaskParts(configurable)
        self.program = self.run.program
        self.run.channels = self.parts.channels
        self.namespace: str = configurable.get("checkpoint_ns", "").rpartition("|")[0]
        """The namespace of the task's graph."""
        self.step = self.run.step(configurable.get("checkpoint_map", {}).get(self.namespace, ""))
        self.draft = Draft(self.program.layout, self.parts.channels[STATE].values, author, self.run.live)
        self.key: str | None = None
        """The key of the `Send` that started this task."""
        self.sent_live: Sequence[str] = ()
        """The live fields that were taken out of that `Send`'s argument."""
        self.lock = threading.RLock()
        """Guards the draft, since a node may call children and tools from several threads."""
        self.calls: Counter[str] | None = None
        self.vet: Callable[[str], None] | None = None
        """May refuse a write to a field that does not come through what the node returns."""
        self.commands: list[Command[Any]] = []
        """Commands for the parent graph that tools have returned."""
        self.shown = 0
        """How many of the draft's changes have been sent as events."""
        self.ended = False
        self._live: Mapping[str, Any] | None = None
        self._config = config

    def config(self) -> RunnableConfig:
        """What the node is given. If the task kept it, the two would live until the garbage collector came."""
        own = {TASK: self, SEND: self._send, READ: self._read, READ_STATE: self.state}
        return {**self._config, "configurable": self.configurable | own}

    @classmethod
    def current(cls, config: RunnableConfig | None = None) -> Task | None:
        for each in (config, var_child_runnable_config.get()):
            if each and (task := each.get("configurable", {}).get(TASK)):
                return task  # type: ignore[no-any-return]
        return None

    @property
    def live(self) -> Mapping[str, Any]:
        if self._live is None:
            managed = self.program.layout.managed.items()
            steps = {name: each.get(self.configurable[SCRATCHPAD]) for name, each in managed}
            self._live = {**self.run.live, **self.program.bound_to(self), **steps}
        return self._live

    def state(self) -> Any:
        """The state with this task's writes so far. Its tools work from any thread."""
        return self.program.layout.state(self.draft.values, self.live)

    def peek(self) -> Any:
        """The same state, more cheaply: its tools find their task through the caller's context."""
        layout = self.program.layout
        return layout.state(self.draft.values, self.live if layout.managed else self.run.live)

    def receive(self, envelope: Envelope) -> Any:
        """The argument of the `Send` that started this task."""
        if "keys checked" not in self.step.notes:  # Two nodes may each have sent the same key.
            refuse_repeated_keys(self.parts.channels[TASKS].get())
            self.step.notes["keys checked"] = True
        self.key, self.sent_live = envelope.key, envelope.live
        return envelope.arg

    def admit(self, output: Any) -> Any:
        """Put what the node returned through the gate. Gives the same output, holding the validated update."""
        if isinstance(output, Batch) and output.author == INPUT and self.parts.path[-1] == START:
            # A run's input, which is validated already.
            if output.draft and output.draft.base is self.draft.base:
                self.draft = output.draft
            else:
                self.draft.values = combine(self.draft.layout, self.draft.base, [output], None)
            return self._submit(output)
        many = isinstance(output, list | tuple) and any(isinstance(item, Command) for item in output)
        draft, commands, updates = self.draft, [], []
        for item in (*(output if many else (output,)), *self.commands):
            if isinstance(item, Command):
                if item.graph != Command.PARENT and item.update is not None:
                    updates += updates_of(item, draft.layout, draft.author, draft.base)
                    item = replace(item, update=None)
                commands.append(item)
            elif isinstance(item, Send):
                commands.append(Command(goto=item))
            elif item is not None:
                updates.append(as_update(item, draft.layout, draft.author, seen=draft.base))
        if len(updates) > 1:
            refuse_lost_writes(updates, draft.layout, draft.author)
        for update in updates:
            draft.write(update, owner=self.program.owner)
        # The first step of a thread fixes its defaults, even if it writes nothing.
        batch = self._submit(draft.batch()) if draft.changes or not draft.base else None
        if not commands:
            return batch
        if len(commands) == 1 and commands[0].graph is None:
            return Command(update=batch, goto=commands[0].goto)
        self.step.to_parent[self.parts.path] = [command for command in commands if command.graph == Command.PARENT]
        return [Command(update=batch), *commands]

    def seal(self) -> None:
        """Check where the task goes next, and prepare its `Send`s for storage."""
        self.ended = True
        writes, sends = self.parts.writes, []
        for at, (channel, value) in enumerate(tuple(writes)):
            if channel == TASKS:
                sends.append(sealed(value, self.program, self.draft.author, stored=self.run.saver is not None))
                writes[at] = (channel, sends[-1])
            elif channel.startswith(TRIGGER):
                self.program.check_node(channel.removeprefix(TRIGGER), self.draft.author)
        if len(sends) > 1:
            refuse_repeated_keys(sends)

    def _submit(self, batch: Batch) -> Batch:
        self.configurable[SEND]([(STATE, batch)])
        self.step.finished[self.parts.path] = batch
        return batch

    def _send(self, writes: Sequence[tuple[str, Any]]) -> None:
        """Libraries built on LangGraph write fields through this function, so it is a door too."""
        for channel, value in writes:
            if channel in self.program.layout.fields:
                if self.vet:
                    self.vet(channel)
                with self.lock:
                    self.draft.write({channel: value}, owner=self.program.library_owner or self.program.owner)
            else:
                self.configurable[SEND](((channel, value),))

    def _read(self, select: str | Sequence[str], fresh: bool = False) -> Any:
        values = visible(self.draft.values if fresh else self.draft.base)
        return (
            values.get(select) if isinstance(select, str) else {name: values[name] for name in select if name in values}
        )
