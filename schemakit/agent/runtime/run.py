"""One agent's place in a running tree of agents."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from schemakit.agent.events import Custom, Event, StateChange
from schemakit.agent.protocol.hooks import Hooks, owner_of
from schemakit.agent.protocol.plugin import ModelCall, Stop
from schemakit.engine.providers.history import History
from schemakit.engine.usage import Usage
from schemakit.errors import UpdateError
from schemakit.graph.execution.task import Task
from schemakit.graph.upstream import RUNTIME
from schemakit.modes import Mode
from schemakit.schema.layout import Values
from schemakit.writes.draft import Batch

if TYPE_CHECKING:
    from schemakit.agent.build.assembly import Assembly
    from schemakit.agent.runtime.tokens import Mark, Tokens

_spending = threading.RLock()
_SPENT = "x-spent"
"""In a pause's response schema: the task of the child that it came up through, and what that child has used."""

_ROUTINE = {"messages", "usage", "step_count", "stop_reason", "final_output"}


class Frame:
    def __init__(self, assembly: Assembly, label: str, called_by: Task | None = None, *, streams: bool = False) -> None:
        self.assembly = assembly
        self.hooks: Hooks = assembly.hooks
        self.called_by = called_by
        """The task of the parent that is running this agent."""
        self.parent: Frame | None = Frame.of(called_by) if called_by else None
        self.path: tuple[str, ...] = (*self.parent.path, label) if self.parent else (label,)
        self.streams: bool = streams or bool(self.parent and self.parent.streams)
        self.metered: bool = bool(self.hooks.limit or self.hooks.charge or (self.parent and self.parent.metered))
        self.history = History()
        self.spent = Usage()
        """What this run has used so far, with its running children. Kept only if it is `metered`."""
        self.paused: dict[str, Usage] = {}
        """What the children that are paused have used. It reaches the state when they end."""
        self._advanced: dict[str, Usage] = {}
        """What `spent` holds for each child that an earlier process or resume left paused, until it goes on."""
        self._write: Callable[[Any], None] | None = self.parent._write if self.parent else None
        self._entered = False

    @staticmethod
    def of(task: Task) -> Frame:
        frame: Frame = task.run.caller.frame
        if not frame._entered:
            frame._enter(task)
        return frame

    def lineage(self) -> Iterator[Frame]:
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.parent

    def emit(self, event: Event | Tokens | Mark) -> None:
        if self._write:
            self._write(event)

    def labelling(self, config: RunnableConfig, emit: Callable[[Event], None]) -> RunnableConfig:
        """What is written to LangGraph's stream under this config becomes an event with this agent's path."""
        if not self.streams:
            return config
        runtime = config["configurable"][RUNTIME].override(stream_writer=lambda data: emit(Custom(self.path, data)))
        return {**config, "configurable": config["configurable"] | {RUNTIME: runtime}}

    def emit_changes(self, task: Task) -> None:
        fresh, task.shown = task.draft.changes[task.shown :], len(task.draft.changes)
        changes = [c for c in fresh if c.spec.name not in _ROUTINE]
        if update := dict(Batch("", [c for c in changes if c.spec.name in task.program.outputs])):
            self.emit(StateChange(self.path, update))

    def note_pause(self, task: Task, raised: GraphInterrupt, child: Frame, values: Values) -> None:
        """Store a paused child's usage with its pause, so that on a resume it counts before any sibling goes on."""
        usage = self.paused[task.id] = sum(child.paused.values(), run_usage(values))
        for pause in raised.args[0]:
            pause.response_schema = {**(pause.response_schema or {}), _SPENT: {task.id: usage.model_dump()}}

    def catch_up(self, values: Values) -> None:
        """Count a child that had ended before a resume: it hands up its usage without running again."""
        if values["usage"].model_calls > values["run_record"].usage_before.model_calls + self.spent.model_calls:
            self._spend(run_usage(values) - self.spent)

    async def charge(self, mode: Mode, call: ModelCall) -> Usage:
        for frame in self.lineage():
            for plugin in frame.hooks.charge:
                if not isinstance(usage := await mode.resolve(plugin.charge(call)), Usage):
                    raise UpdateError(f"charge of {owner_of(plugin)} must return a Usage, such as call.usage.")
                call = ModelCall(call.model, call.prompt, call.reply, usage)
        self._spend(call.usage)
        return call.usage

    async def over_limit(self, mode: Mode) -> Stop | None:
        for frame in self.lineage():
            with _spending:
                spent = frame.spent
            for plugin in frame.hooks.limit:
                if isinstance(stop := await mode.resolve(plugin.limit(spent)), Stop):
                    return stop
                if stop is not None:
                    raise UpdateError(f"limit of {owner_of(plugin)} must return a Stop or None.")
        return None

    def _enter(self, task: Task) -> None:
        with _spending:  # No task of this frame goes on before the earlier usage is counted.
            if self._entered:
                return
            if self.streams and self._write is None:
                self._write = task.configurable[RUNTIME].stream_writer
            if self.metered and "run_record" in task.draft.base:
                self._count_earlier_usage(task)
            self._entered = True

    def _count_earlier_usage(self, task: Task) -> None:
        """A resume starts from this agent's own calls, the tasks that finished, and the children that paused."""
        opened, earlier = task.run.opened, [run_usage(task.draft.base)]
        if task.draft.base is opened.values:
            self._advanced = paused_usage(opened.pauses)
            earlier += [*self._advanced.values(), *(batch["usage"] for batch in opened.finished if "usage" in batch)]
        self._spend(sum(earlier, Usage()))
        if self.parent and self.called_by and (advance := self.parent._advanced.pop(self.called_by.id, None)):
            self.parent._spend(Usage() - advance)

    def _spend(self, usage: Usage) -> None:
        with _spending:
            for frame in self.lineage():
                frame.spent += usage


def paused_usage(pauses: Iterable[Interrupt]) -> dict[str, Usage]:
    """What each paused child has used, by the id of the task that runs it."""
    schemas: list[Any] = [pause.response_schema or {} for pause in pauses]
    return {task: Usage(**used) for schema in schemas for task, used in schema.get(_SPENT, {}).items()}


def run_usage(values: Values) -> Usage:
    usage: Usage = values["usage"] - values["run_record"].usage_before
    return usage
