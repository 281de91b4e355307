"""One run of one agent, in its place in a running tree of agents."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from langgraph.types import Interrupt

from schemakit.agent.build.assembly import Assembly
from schemakit.agent.build.state import run_usage
from schemakit.agent.protocol.plugin import Stop
from schemakit.agent.result import Result
from schemakit.agent.runtime.absent import refuse_absent_children
from schemakit.agent.runtime.definition import EquippedDefinition
from schemakit.agent.runtime.meter import Meter
from schemakit.agent.runtime.pauses import as_pause, checked_answer, is_approval, paused_usage
from schemakit.engine.providers.history import History
from schemakit.engine.providers.replies import open_calls
from schemakit.engine.usage import Usage
from schemakit.graph import GraphRun, Opened, Task
from schemakit.modes import Mode
from schemakit.schema.layout import Values
from schemakit.schema.lending.copies import clone
from schemakit.schema.readonly import read_only
from schemakit.writes.live import live_values

_beginning = threading.RLock()


def label_of(name: str, key: str | None) -> str:
    return f"{name}:{key}" if key else name


class AgentRun(GraphRun):
    """A run of an agent, or of a hand-built graph with engines. It adds events, and what the run has spent."""

    definition: EquippedDefinition

    def __init__(self, definition: EquippedDefinition, called_by: Task | None = None, key: str | None = None) -> None:
        super().__init__(definition)
        self.assembly, self.hooks = definition.assembly, definition.assembly.hooks
        self.called_by = called_by
        """The task that is running this agent, and `caller` is its run."""
        caller = called_by.run if called_by and isinstance(called_by.run, AgentRun) else None
        self.caller: AgentRun | None = caller
        self.path: tuple[str, ...] = (*(caller.path if caller else ()), label_of(self.assembly.name, key))
        self.streams: bool = bool(caller and caller.streams)
        self.meter: Meter = Meter(self.hooks, caller.meter if caller else None)
        self.metered = self.meter.is_on
        self.shown_replies: set[str] = set()
        """The ids that replies have had in this run's events."""
        self.paused_children: dict[str, Usage] = {}
        """What the children that are paused have used. It reaches the state when they end."""
        self._advanced: dict[str, Usage] = {}
        """What the meter holds for each child that an earlier process or resume left paused, until it goes on."""
        self._writer: Callable[[object], None] | None = caller._writer if caller else None
        self._open_calls: tuple[object, Values] = (None, {})
        self._has_begun = False

    @cached_property
    def history(self) -> History:
        """Callbacks are shown the prompt, which is then theirs to change."""
        return History(clone) if self.is_observed else History()

    @property
    def usage(self) -> Usage:
        return sum(self.paused_children.values(), run_usage(self.values))

    def result(self, thread: str) -> Result[Any, Any]:
        values, pending = self.values, [as_pause(pause, self.assembly.name) for pause in self.pauses]
        reason = "paused" if pending else values["stop_reason"] or "completed"
        return Result(self.definition.state_of(values), reason, self.usage, thread, pending)

    def emit(self, event: object) -> None:
        if self._writer:
            self._writer(event)

    def enter(self, input: object, context: object) -> object:
        input = super().enter(input, context)
        if self.parent and self.assembly.agent is None and "engines" in self.live:  # It also sees its parent's.
            self.live["engines"] = read_only({**self.parent.live.get("engines", {}), **self.live["engines"]}, "engines")
        for descendant in () if self.parent else self.assembly.descendants():
            if any(not spec.owner for spec in descendant.layout.live.values()):
                live_values(descendant.layout, {}, self.given, self.context)
        return input

    def secrets(self) -> Iterator[object]:
        yield from super().secrets()
        yield from (secret for engine in (self.live.get("engines") or {}).values() for secret in engine.secrets())

    def on_open(self, opened: Opened) -> Mapping[str, object] | None:
        if self.answers is not None or self._command or self.caller:  # New input drops a paused child.
            refuse_absent_children(self.assembly, opened, len(self.path))
        return super().on_open(opened)

    def check_answers(self, pauses: list[Interrupt], answers: Mapping[str, object]) -> None:
        super().check_answers(pauses, answers)
        for pause in (pause for pause in pauses if pause.id in answers and is_approval(pause)):
            asked, asker = as_pause(pause, self.assembly.name), self.assembly
            for label in asked.path[1:]:
                if (child := asker.children.get(label.partition(":")[0])) is None:
                    break  # An agent that a tool runs by itself checks the answer when it gets it.
                asker = child
            else:
                if entry := asker.entries.get(asked.tool or ""):
                    checked_answer(answers[pause.id], entry.tool)

    def open_calls(self, values: Values) -> Values:
        """The last reply's calls that have no result, by id. The tasks of a step share them."""
        if (known := self._open_calls)[0] is not (messages := values["messages"]):
            known = self._open_calls = messages, {call["id"]: call for call in open_calls(messages)}
        return known[1]

    def begin(self, task: Task) -> None:
        """Note the stream, and the usage before a resume, ahead of the run's first node."""
        with _beginning:
            if self._has_begun:
                return
            if self.streams and self._writer is None:
                self._writer = task.context.runtime.stream_writer
            if self.metered and "run_record" in task.draft.base:
                self._count_earlier_usage(task.draft.base)
            self._has_begun = True

    def catch_up(self, values: Values) -> None:
        """Count a child that had ended before a resume: it hands up its usage without running again."""
        spent = self.meter.spent
        if values["usage"].model_calls > values["run_record"].usage_before.model_calls + spent.model_calls:
            self.meter.add(run_usage(values) - spent)

    async def over_limit(self, mode: Mode) -> Stop | None:
        return await self.meter.over_limit(mode)

    def _count_earlier_usage(self, values: Values) -> None:
        """A resume starts from this agent's own calls, the tasks that finished, and the children that paused."""
        opened, earlier = self.opened, [run_usage(values)]
        if values is opened.values:
            self._advanced = paused_usage(opened.pauses)
            earlier += [*self._advanced.values(), *(batch["usage"] for batch in opened.finished if "usage" in batch)]
        self.meter.add(sum(earlier, Usage()))
        if self.caller and self.called_by and (advance := self.caller._advanced.pop(self.called_by.id, None)):
            self.caller.meter.add(Usage() - advance)


def new_run(assembly: Assembly, called_by: Task | None = None, key: str | None = None) -> AgentRun:
    definition = assembly.graph.definition
    assert isinstance(definition, EquippedDefinition)
    return AgentRun(definition, called_by, key)
