"""One run of one agent, in its place in a running tree of agents."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, cast

from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.errors import ParentCommand
from langgraph.types import Interrupt

from schemakit.agent.build.assembly import Assembly
from schemakit.agent.build.state import run_usage
from schemakit.agent.protocol.plugin import Stop
from schemakit.agent.result import Result
from schemakit.agent.runtime.definition import AgentDefinition, EquippedDefinition
from schemakit.agent.runtime.meter import Meter
from schemakit.agent.runtime.outer_call import outer_call
from schemakit.agent.runtime.pauses import as_pause, asked_at, checked_answer, is_approval, owed_usage, paused_tabs
from schemakit.agent.runtime.to_parent import with_results
from schemakit.agent.runtime.waiting import Waiting
from schemakit.engine.providers.binding import LastBinding
from schemakit.engine.providers.history import History
from schemakit.engine.providers.replies import open_calls
from schemakit.engine.usage import Usage
from schemakit.errors import UpdateError
from schemakit.graph import GraphRun, Opened, Task
from schemakit.json_data import json_data
from schemakit.modes import Mode
from schemakit.schema.layout import Values
from schemakit.schema.lending.copies import clone
from schemakit.schema.readonly import read_only
from schemakit.schema.reducers import messages
from schemakit.writes.live import live_values
from schemakit.writes.step import combine

_beginning = threading.RLock()
_counting = threading.Lock()
_LATE = "late"
"""The tab of the code that runs on after its task, as a sync tool does after a timeout. The next task takes it."""


def label_of(name: str, key: str | None) -> str:
    return f"{name}:{key}" if key else name


class AgentRun(GraphRun):
    """A run of an agent, or of a hand-built graph with engines. It adds events, and what the run has spent."""

    definition: EquippedDefinition
    is_reported = False
    """Whether the caller records the run's usage, once it has ended."""
    waiting: Waiting | None = None
    """In a resume that leaves some approvals unanswered, the calls that it does not start."""

    def __init__(self, definition: EquippedDefinition, called_by: Task | None = None, key: str | None = None) -> None:
        super().__init__(definition)
        self.assembly, self.hooks = definition.assembly, definition.assembly.hooks
        self.max_steps = self.assembly.agent.max_steps if self.assembly.agent else 0
        self.called_by = called_by
        """The task that is running this agent, and `caller` is its run."""
        caller = called_by.run if called_by and isinstance(called_by.run, AgentRun) else None
        self.caller: AgentRun | None = caller
        self.path: tuple[str, ...] = (*(caller.path if caller else ()), label_of(self.assembly.name, key))
        self.streams: bool = bool(caller and caller.streams)
        within = called_by or Task.current()
        self.within = within if within and not within.ended and isinstance(within.run, AgentRun) else None
        """The task whose code has started the run, even if that is on a thread of its own."""
        above = cast(AgentRun, self.within.run) if self.within else None
        self.above: AgentRun | None = above
        self.is_overseen: bool = bool(
            above and (above.is_overseen or above.hooks.allows or above.hooks.before_tool or above.hooks.time_limit)
        )
        """Whether an ancestor has a plugin that judges calls."""
        self._outer_call = outer_call() if above else None
        """The model call that the run is a part of, as when an agent serves as a model."""
        is_exempt = bool(self._outer_call and not cast(Any, self.within).is_limited)
        self.meter: Meter = Meter(self.hooks, above.meter if above else None, is_exempt=is_exempt)
        self.metered = self.meter.is_on
        self.binding = LastBinding()
        self.shown_replies: set[str] = set()
        """The ids that replies have had in this run's events."""
        self.tabs: dict[str, Usage] = {}
        """By task, the model calls that its code has made, itself or through a run that does not report them."""
        self.stored_tabs: dict[str, Usage] = {}
        """The tabs as the thread has stored them, so that they are stored again only if they change."""
        self.paused_children: dict[str, Usage] = {}
        """By task, what the children that are paused have used. It reaches the state when they end."""
        self.unsettled: dict[str, Usage] = {}
        """By task, all that a paused one has used."""
        self._advanced: dict[str, Usage] = {}
        """What the meter holds for each child that an earlier process or resume left paused, until it goes on."""
        self._writer: Callable[[object], None] | None = caller._writer if caller else None
        self._open_calls: tuple[object, Values] = (None, {})
        self._has_begun = False

    @cached_property
    def history(self) -> History:
        """Callbacks are shown the prompt, which is then theirs to change."""
        return History(clone) if self.is_observed else History()

    @cached_property
    def asked_before(self) -> set[str]:
        """The calls that were up for approval when the run began."""
        return asked_at(self.opened.pauses, len(self.path))

    @property
    def pauses(self) -> list[Interrupt]:
        return self.waiting.pauses_with(self.paused) if self.waiting else super().pauses

    @property
    def values(self) -> Values:
        if not self.waiting:
            return super().values
        batches = self.waiting.finished_with(self.latest_step.finished)
        return combine(self.layout, self.opened.values, batches, self.definition.salvage)

    @property
    def usage(self) -> Usage:
        return self._usage_at(self.values)

    def _usage_at(self, values: Values) -> Usage:
        return sum(self.unsettled.values(), run_usage(values))

    def pass_up(self, usage: Usage) -> None:
        """Have each ancestor count a model call that has just been made in this run."""
        if self.above and self.within:
            if not self._reports():
                self.above.put_on_tab(self.within, usage)
            self.above.pass_up(usage)

    def put_on_tab(self, task: Task, usage: Usage) -> None:
        with _counting:
            key = _LATE if task.has_committed else task.id
            self.tabs[key] = self.tabs.get(key, Usage()) + usage

    def close_tab(self, task: Task) -> list[Usage]:
        with _counting:
            return [self.tabs.pop(key) for key in (task.id, _LATE) if key in self.tabs]

    def left_over(self) -> Values:
        """The tabs of the tasks that a cancel or an error has ended."""
        tabs = dict(self.tabs)
        is_known = all(self.stored_tabs.get(task) == tab for task, tab in tabs.items())
        return {} if is_known else {task: tab.model_dump() for task, tab in tabs.items()}

    async def end(self, mode: Mode) -> None:
        if self.paused and self.above and self.within and self._reports() and self.assembly.agent:
            with self.within.lock:
                waiting = self.above.paused_children
                waiting[self.within.id] = waiting.get(self.within.id, Usage()) + self.usage
        await super().end(mode)

    def is_orphaned(self) -> bool:
        """A run on a thread of its own stops with the task that started it, unless that has finished without it."""
        starter = self.within if self.within and not self.within.has_committed else None
        return super().is_orphaned() or bool(starter and starter.run.has_lost_its_caller())

    def for_parent(self, raised: ParentCommand) -> ParentCommand:
        raised = super().for_parent(raised)
        if self.assembly.agent:
            parent = self.inheritance  # Unless it tells messages apart by id, it would add a result twice.
            is_added = "messages" in parent.hand_up and parent.layout.held["messages"].reducer not in (None, messages)
            raised.args = (with_results(raised.args[0], self.values["messages"], are_handed_up=is_added),)
        return raised

    def result(self, thread: str) -> Result[Any, Any]:
        values, pending = self.values, [as_pause(pause, self.assembly.name) for pause in self.pauses]
        reason = "paused" if pending else values["stop_reason"] or "completed"
        usage = self._usage_at(values)
        if self._outer_call:  # After a resume, its answer may be one that was counted before.
            replies = (Usage.of(each) for each in values["messages"][-2:] if isinstance(each, AIMessage))
            self._outer_call.expect(*(each.total_tokens for each in (usage, *replies)))
        return Result(self.definition.state_of(values, self.unsettled.values()), reason, usage, thread, pending)

    def stream_to_caller(self) -> None:
        """Give the events to the code that iterates over this run, and not to its ancestors' stream."""
        self.streams, self._writer = True, None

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
            self.definition.refuse_absent(opened, len(self.path))
        return super().on_open(opened)

    def check_answers(self, pauses: list[Interrupt], answers: Mapping[str, object]) -> None:
        super().check_answers(pauses, answers)
        given = self.opened.answers
        for pause in (pause for pause in pauses if pause.id in answers and pause.id in given):
            if self.assembly.agent and json_data(answers[pause.id]) != json_data(given[pause.id]):
                raise UpdateError(
                    f"pause {pause.id!r} has had another answer, which may have been acted on. "
                    "Resume with no answer to finish the run, or give the thread new input to drop it."
                )
        for pause in (pause for pause in pauses if pause.id in answers and is_approval(pause)):
            asked, asker = as_pause(pause, self.assembly.name), self.assembly
            for label in asked.path[1:]:
                if (child := asker.children.get(label.partition(":")[0])) is None:
                    break  # An agent that a tool runs by itself checks the answer when it gets it.
                asker = child
            else:
                if entry := asker.entries.get(asked.tool or ""):
                    checked_answer(answers[pause.id], entry.tool)

    def to_run(self, saved: CheckpointTuple) -> CheckpointTuple:
        if self.answers and isinstance(self.definition, AgentDefinition):
            self.waiting = Waiting.at(saved, self.opened, self.answers, self.definition.depth_of_calls)
        return self.waiting.left_out_of(saved) if self.waiting else saved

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
            if self._outer_call:
                self._outer_call.give_way()
            if self.streams and self._writer is None:
                self._writer = task.context.runtime.stream_writer
            if not self.admitted:
                self._advanced = owed_usage(self.opened)
                self.stored_tabs = paused_tabs(self._advanced)
                self.tabs.update(self.stored_tabs)
            if self.metered and "run_record" in task.draft.base:
                self._count_earlier_usage(task.draft.base)
            self._has_begun = True

    def catch_up(self, values: Values) -> None:
        """Count a child that had ended before a resume: it hands up its usage without running again."""
        spent = self.meter.spent
        if values["usage"].model_calls > values["run_record"].usage_before.model_calls + spent.model_calls:
            self.meter.add(run_usage(values) - spent, self._levels())

    async def over_limit(self, mode: Mode) -> Stop | None:
        return await self.meter.over_limit(mode)

    def _count_earlier_usage(self, values: Values) -> None:
        """A resume starts from this agent's own calls, the tasks that finished, and the children that paused."""
        opened, earlier = self.opened, [run_usage(values)]
        if not self.admitted:
            earlier += [*self._advanced.values(), *(batch["usage"] for batch in opened.finished if "usage" in batch)]
        self.meter.add(sum(earlier, Usage()), self._levels())
        if (
            self.above
            and self.within
            and self._reports()
            and (advance := self.above._advanced.pop(self.within.id, None))
        ):
            self.above.meter.add(Usage() - advance, self.above._levels())

    def _reports(self) -> bool:
        return self.is_reported or "usage" in self.inheritance.hand_up

    def _levels(self) -> int:
        """How many meters learn of earlier calls from this run's state. Those above have them from a tab."""
        return 1 + self.above._levels() if self.above and self._reports() else 1


def new_run(assembly: Assembly, called_by: Task | None = None, key: str | None = None) -> AgentRun:
    definition = assembly.graph.definition
    assert isinstance(definition, EquippedDefinition)
    return (definition.run_class or AgentRun)(definition, called_by, key)
