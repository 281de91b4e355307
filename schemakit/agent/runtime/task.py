"""A task of an agent, or of a hand-built graph with tools."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import Checkpointer

from schemakit.agent.protocol.plugin import Call
from schemakit.agent.runtime.definition import EquippedDefinition, tool_fields
from schemakit.agent.runtime.in_flight import InFlight
from schemakit.agent.runtime.pauses import TAB, Answer, note_usage, paused_tabs, sign
from schemakit.agent.runtime.run import AgentRun
from schemakit.context import current_config
from schemakit.engine.usage import Usage
from schemakit.events import Custom, Event, StateChange
from schemakit.graph import CompiledGraph, GraphBuilder, Task
from schemakit.modes import Mode
from schemakit.schema.changes import Validated
from schemakit.schema.lending.copies import clone
from schemakit.schema.markers import RUNTIME
from schemakit.storage.backends.store import Target
from schemakit.writes.draft import Batch
from schemakit.writes.edits import Update, with_edits, write_all

_ROUTINE = {"messages", "usage", "step_count", "stop_reason", "final_output"}


class AgentTask(Task):
    """A task whose state has tools, and whose writes and pauses become events."""

    run: AgentRun
    definition: EquippedDefinition

    def __init__(self, mode: Mode, config: RunnableConfig, author: str) -> None:
        super().__init__(mode, config, author)
        self.asked: list[str] = []
        """The ids of the calls that have asked for approval."""
        self.approvals: dict[str, tuple[Call, Answer]] = {}
        self.dispatched: set[tuple[str, str]] = set()
        """The name and id of each call that the dispatcher has let through."""
        self.in_flight = InFlight()
        self._own_calls: list[Usage] = []
        self._shown = 0
        if not self.is_input:
            self.run.begin(self)
            self.definition = self.run.definition  # In a hand-off, it has just become the speaker's.

    @property
    def live(self) -> Mapping[str, object]:
        return {**super().live, **self._tool_fields} if self.definition.supplied.get("tools") else super().live

    @cached_property
    def _tool_fields(self) -> Mapping[str, object]:
        """Their tools are bound to this task, and so work from any thread."""
        handles = {name: handle.bound(self) for name, handle in self.definition.handles.items()}
        return self.definition.live_only(tool_fields(handles))

    def peek(self) -> Any:
        """`state()`, more cheaply: its tools find their task through the caller's context."""
        return self.layout.state(self.draft.values, self.live if self.layout.managed else self.run.live, self.loan.lend)

    def write(self, updates: Sequence[Update], author: str, owner: str | None, *, keeps: bool = False) -> None:
        """Write a hook's updates with what it has changed in place, all or none. Then it holds no copies."""
        with self.lock, self.undoing(), self.draft.all_or_nothing(author):
            write_all(
                self.draft, self.loan, with_edits(self.draft, self.loan, updates, author, keeps=keeps), author, owner
            )

    def give_output(self, output: object, fields: Sequence[str] = ("final_output",)) -> None:
        """Write the run's answer. It has its type already, but the state may have validators for these fields."""
        held = self.layout.held
        self.draft.write(
            {name: output if held[name].validators else Validated(output) for name in fields}, owner=RUNTIME
        )

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Give back the copies that were lent. If the block fails, what was changed in them is undone."""
        try:
            yield
        except BaseException:
            self.loan.recheck()
            self.loan.give_back()
            raise
        self.loan.give_back({})

    def current_config(self) -> RunnableConfig:
        """The caller's config if it belongs to this task, since that one knows where callbacks have got to."""
        config = current_config()
        return config if config and Task.current(config) is self else self.config()

    def labelled(self, config: RunnableConfig, path: tuple[str, ...], emit: Callable[[Event], None]) -> RunnableConfig:
        """What is written to LangGraph's stream under this config becomes an event with this path."""
        if not self.run.streams:
            return config
        return self.context.with_stream_writer(config, lambda data: emit(Custom(path, data)))

    @contextmanager
    def reporting(self, tool: str | None) -> Iterator[None]:
        """Say who asks if the block pauses, and what it changed if it ends."""
        try:
            yield
        except GraphInterrupt as raised:
            self.sign(raised, tool)
            raise
        self.emit_changes()

    def admit(self, output: Any) -> object:
        """A hand-built node that returns `usage` has counted its children itself."""
        before = self.draft.values.get("usage")
        output = super().admit(output)
        if self.run.tabs and self.draft.values.get("usage") is not before:
            self.run.tabs.pop(self.id, None)
        return output

    def record_own_call(self, usage: Usage) -> None:
        """Count a call of the agent's model where later hooks see it. If the task pauses or fails, it joins the tab."""
        with self.lock:
            if self.has_committed or self.ended:
                self.run.put_on_tab(self, usage)
            else:
                self.draft.record(usage=usage)
                self._own_calls.append(usage)

    def commit(self) -> None:
        with self.lock:
            for tab in self.run.close_tab(self) if self.run.tabs else ():
                if self.counts_usage:
                    self.draft.record(usage=tab)
        super().commit()

    def fail(self, error: BaseException) -> None:
        run = self.run
        if self._own_calls and not (self.has_committed or isinstance(error, ParentCommand)):
            run.put_on_tab(self, sum(self._own_calls, Usage()))
        if isinstance(error, GraphInterrupt):
            spent = {self.id: run.paused_children.pop(self.id, None), self.id + TAB: run.tabs.get(self.id)}
            note_usage(error, owed := {key: usage for key, usage in spent.items() if usage and self.counts_usage})
            if self.id in owed:  # Children that this task called before.
                owed["ended"] = self.draft.values["usage"] - sum(self._own_calls, self.draft.base["usage"])
            run.stored_tabs |= paused_tabs(owed)
            run.unsettled[self.id] = sum(owed.values(), Usage())
        super().fail(error)

    @property
    def is_limited(self) -> bool:
        """Whether its model calls must ask the limits. The last answer that `WrapUp` asks for goes beyond them."""
        return self.run.metered and not getattr(self.draft.values.get("run_record"), "limit", None)

    @property
    def counts_usage(self) -> bool:
        return bool(getattr(self.layout.held.get("usage"), "owner", None))

    def sign(self, raised: GraphInterrupt, tool: str | None) -> None:
        sign(raised, self.run.path, tool, self.asked)

    def emit_changes(self) -> None:
        if self.run.streams:
            fresh, self._shown = self.draft.changes[self._shown :], len(self.draft.changes)
            changes = [c for c in fresh if c.spec.name not in _ROUTINE and c.spec.name in self.definition.outputs]
            if update := clone(dict(Batch("", changes))):
                self.run.emit(StateChange(self.run.path, update))


def compiled(
    builder: GraphBuilder, definition: EquippedDefinition, checkpointer: Checkpointer | Target, **options: Any
) -> CompiledGraph:
    """A graph whose runs are `AgentRun`s, and whose tasks are `AgentTask`s."""

    def new_run(caller: Task | None) -> AgentRun:
        return (definition.run_class or AgentRun)(definition, caller, caller.key if caller else None)

    return builder.compile_as(definition, checkpointer, new_run=new_run, task_class=AgentTask, **options)
