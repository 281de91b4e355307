"""One agent's place in a running tree of agents."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from schemakit.agent.events import Event, StateChange
from schemakit.agent.hooks import Hooks
from schemakit.agent.plugin import ModelCall, Stop
from schemakit.engine.history import History
from schemakit.engine.usage import Usage
from schemakit.graph.gate import Batch
from schemakit.graph.task import Task
from schemakit.graph.upstream import RUNTIME
from schemakit.modes import Mode
from schemakit.schema.layout import Values

if TYPE_CHECKING:
    from schemakit.agent.assembly import Assembly

_spending = threading.Lock()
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

    def emit(self, event: Event) -> None:
        if self._write:
            self._write(event)

    def emit_changes(self, task: Task) -> None:
        fresh, task.shown = task.draft.changes[task.shown :], len(task.draft.changes)
        changes = [c for c in fresh if c.spec.name not in _ROUTINE]
        if update := dict(Batch("", [c for c in changes if c.spec.name in task.program.outputs])):
            self.emit(StateChange(self.path, update))

    async def charge(self, mode: Mode, call: ModelCall) -> Usage:
        for frame in self.lineage():
            for plugin in frame.hooks.charge:
                call = ModelCall(call.model, call.prompt, call.reply, await mode.resolve(plugin.charge(call)))
        self._spend(call.usage)
        return call.usage

    async def over_limit(self, mode: Mode) -> Stop | None:
        for frame in self.lineage():
            for plugin in frame.hooks.limit:
                if stop := await mode.resolve(plugin.limit(frame.spent)):
                    return stop  # type: ignore[no-any-return]
        return None

    def _enter(self, task: Task) -> None:
        with _spending:
            first, self._entered = not self._entered, True
            if self.streams and self._write is None:
                self._write = task.configurable[RUNTIME].stream_writer
        if first and self.metered and "run_record" in task.draft.base:
            # On a resume, what was spent before it counts too: the tasks that finished, and this agent's own calls.
            waiting = task.run.opened.finished if task.draft.base is task.run.opened.values else ()
            self._spend(sum((batch["usage"] for batch in waiting if "usage" in batch), run_usage(task.draft.base)))

    def _spend(self, usage: Usage) -> None:
        with _spending:
            for frame in self.lineage():
                frame.spent += usage


def run_usage(values: Values) -> Usage:
    usage: Usage = values["usage"] - values["run_record"].usage_before
    return usage
