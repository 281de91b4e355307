"""One run of one graph: its live values, its saver, and the door by which its input comes in."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import END
from langgraph.types import Command, Interrupt, Send

from schemakit.errors import StoredStateError, UpdateError, quoted
from schemakit.graph.caller import Caller
from schemakit.graph.channels import Entry, StateChannel
from schemakit.graph.checkpoints.codec import Codec, Opened
from schemakit.graph.checkpoints.saver import ThreadSaver
from schemakit.graph.definition import Program
from schemakit.graph.sends import refuse_repeated_keys, sealed
from schemakit.graph.upstream import (
    CHECKPOINTER,
    READ,
    RUN,
    RUNTIME,
    TASK,
    TASK_ID,
    TaskParts,
    let_go,
    loop_of,
    save_in_line,
)
from schemakit.modes import Mode
from schemakit.schema.changes import DEFERRED, Change, Replace, Validated
from schemakit.schema.layout import OUTBOX, Values
from schemakit.storage.backends.store import Store
from schemakit.storage.format.records import STATE
from schemakit.writes.commands import ToParent, refuse_lost_writes, targets_of, updates_of
from schemakit.writes.draft import INPUT, Batch, Draft
from schemakit.writes.live import live_values, masked
from schemakit.writes.step import combine

_is_pause_id = re.compile(r"[0-9a-f]{32}").fullmatch


@dataclass
class Step:
    """What the tasks of one step share."""

    checkpoint: str
    claims: dict[str, object] = field(default_factory=dict)
    finished: dict[Any, Batch] = field(default_factory=dict)
    to_parent: ToParent = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)


class Run:
    def __init__(self, program: Program, configurable: Mapping[str, Any], caller: Caller | None = None) -> None:
        self.program, self.configurable = program, configurable
        self.caller = caller or Caller()
        if caller:
            caller.run = self
        self.nested = TASK_ID in configurable
        self.parent: Run | None = configurable.get(RUN) if self.nested else None
        self.given: dict[str, Any] = dict(self.parent.given) if self.parent else {}
        """The live values that came in an input, this run's or an ancestor's."""
        self.context: Any = None
        self.live: dict[str, Any] = {name: program.supplied.get(name) for name in program.layout.live}
        self.saver: ThreadSaver | None = None
        self.durability: str | None = None
        self.admitted = self.entering = False
        """Whether the input has passed the gate, and whether a run with a saver has yet to start a task."""
        self.hops_left = 0
        """How many more steps the run may take without LangGraph's help."""
        self.channels: Mapping[str, Any] = {}
        """LangGraph's own, once a task has started."""
        self.pauses: dict[Any, tuple[Interrupt, ...]] = {}
        self.latest_step = Step("")
        self._steps: dict[str, Step] = {}
        self._resumed_at: Values | None = None
        """The values under a step that an earlier run began. A fork has none, since it runs every task again."""
        self._command: Command[Any] | None = None
        self._loop: Any = None

    @property
    def channel(self) -> StateChannel | None:
        return self.channels.get(STATE)

    @property
    def opened(self) -> Opened:
        return (self.saver and self.saver.opened) or Opened()

    @property
    def values(self) -> Values:
        """The latest values, with the writes of the tasks that finished if the last step did not."""
        values = self.channel.values if self.channel else self.opened.values
        finished = self.latest_step.finished
        waiting = [finished[path] for path in sorted(finished) if finished[path].draft]
        if values is self._resumed_at or (self.channel is None and not self.admitted):
            waiting = self.opened.finished + waiting
        with suppress(UpdateError):
            return combine(self.program.layout, values, waiting, self.program.salvage) if waiting else values
        return values

    async def entered(self, mode: Mode, configurable: Mapping[str, Any]) -> None:
        """Wait until the input is stored. LangGraph waits for a step's checkpoint, but not for the input's."""
        self.entering, self._loop = False, loop_of(configurable)
        if not mode.is_async and self.durability in ("sync", "exit"):
            save_in_line(self._loop)
        if not (self.saver and self.saver.first_save and self.admitted):  # A resumed child ignores its input.
            return
        if mode.is_async:
            await asyncio.wrap_future(self.saver.first_save)
        else:
            self.saver.first_save.result()

    def close(self) -> None:
        """Break the cycles that lead back to a run that ended well, so that its state is freed at once."""
        if self._loop:
            let_go(self._loop)
        if self.saver:
            self.saver.close()
        self.caller, self._command, self._loop = replace(self.caller, run=None), None, None

    def step(self, checkpoint: str) -> Step:
        if (step := self._steps.get(checkpoint)) is None:
            if not (self._steps or self.admitted or self.configurable.get("checkpoint_id")):
                self._resumed_at = self.channels[STATE].values
            step = self.latest_step = self._steps.setdefault(checkpoint, Step(checkpoint))
            for earlier in [key for key in list(self._steps) if key != checkpoint]:
                self._steps.pop(earlier, None)
        return step

    def hopped(self) -> None:
        self.hops_left -= 1
        self._steps.clear()

    def mask(self, text: str) -> str:
        layout = self.program.layout
        secrets = [value for name, value in self.live.items() if not layout.live[name].owner]
        secrets += [secret for engine in (self.live.get("engines") or {}).values() for secret in engine.secrets()]
        given = self.context.values() if isinstance(self.context, Mapping) else ()
        text = masked(text, [*secrets, *(value for value in given if hasattr(value, "get_secret_value"))])
        return self.parent.mask(text) if self.parent else text

    def use(self, saver: Any, kind: type[ThreadSaver] = ThreadSaver) -> None:
        """Wrap whatever LangGraph takes for the run's saver, if it is one."""
        store = saver if isinstance(saver, Store) else None
        if isinstance(saver, ThreadSaver):
            saver = saver.inner
        elif store:
            saver = store.for_thread(str(self.configurable.get("thread_id")))
        if isinstance(saver, BaseCheckpointSaver):
            inherited = CHECKPOINTER in self.configurable
            namespace = self.configurable.get("checkpoint_ns") or "" if inherited else ""
            self.saver = kind(saver, Codec(self.program, self.mask), namespace)
            if store:
                self.saver.recent, self.saver.inner.lane = store.recent, store.lane

    def enter(self, input: Any, context: Any) -> Any:
        """The input as LangGraph is given it: free of live values, and validated once the thread has been read."""
        if isinstance(input, Command):
            input = self._command = self._command_door(input)
        elif input is not None:
            input = self.entry(input)
        runtime = self.configurable.get(RUNTIME)
        self.context = getattr(runtime, "context", None) if context is None else context
        self.live = live_values(self.program.layout, self.program.supplied, self.given, self.context)
        self.program.start(self)
        return input

    def on_open(self, opened: Opened) -> dict[str, Any] | None:
        """Runs before anything is stored. For a caller's resume, it gives all the answers that the run will use."""
        command, answers = self._command, self.caller.answers
        resume = command.resume if command else None
        if not opened.exists and (answers is not None or (resume is not None and self.saver and not self.nested)):
            thread = self.configurable["thread_id"]
            if at := self.configurable.get("checkpoint_id"):
                raise StoredStateError(
                    f"thread {thread!r} has no checkpoint {at!r}. history() lists those that it has."
                )
            raise StoredStateError(f"there is no thread {thread!r} to resume. Start it with an input.")
        if answers is None and resume is not None and not self.nested and not self.configurable.get("checkpoint_id"):
            by_id = isinstance(resume, dict) and resume and all(_is_pause_id(str(key)) for key in resume)
            answers = resume if by_id else {pause.id: resume for pause in opened.pauses[:1]}
        if answers:
            waiting = [pause.id for pause in opened.pauses]
            if unknown := [key for key in answers if key not in waiting]:
                raise UpdateError(f"{quoted(unknown)} is not a pending pause. Pending: {quoted(waiting) or 'none'}.")
            self.program.check_answers(self, opened, answers)
        if command and command.update:
            command.update[0][1].batch()
        if self.caller.answers is None or not isinstance(resume, dict):
            return None
        resume |= opened.answers | resume
        return resume

    def entry(self, input: Any) -> Entry:
        update = self._without_live(self.program.as_update(input))
        if self.nested and READ in self.configurable and not self._parent_is_ours():
            # LangGraph's own graph passes a subgraph every field that it has.
            theirs = TaskParts(self.configurable).channels
            update = {
                name: value for name, value in update.items() if name in self.program.inputs or name not in theirs
            }

        def admit() -> Batch:
            draft = Draft(self.program.layout, self.opened.values, INPUT, self.live)
            self._inherit(draft)
            self.program.begin(draft, update, input, self.opened)
            self.admitted = True
            return draft.batch()

        return Entry(_shown(update), admit)

    def _parent_is_ours(self) -> bool:
        task = self.configurable.get(TASK)
        return task is not None and task.id == self.configurable[TASK_ID]

    def _inherit(self, draft: Draft) -> None:
        caller, layout = self.caller, self.program.layout
        for name, value in caller.inherited.items():
            assert caller.parent is not None
            mine, theirs = layout.held[name], caller.parent.held[name]
            if mine is theirs or (
                mine.annotation == theirs.annotation and not mine.constraints and mine.rules <= theirs.rules
            ):
                draft.apply(Change(mine, "set", value, DEFERRED))
            else:
                draft.write({name: Replace(Validated(value, theirs.rules))})
        if caller.hand_up or draft.values.get(OUTBOX.name):
            draft.record(**{OUTBOX.name: [sorted(caller.hand_up)] if caller.hand_up else None})

    def _command_door(self, command: Command[Any]) -> Command[Any]:
        targets = [target for target in targets_of(command) if target != END]
        for name in (target for target in targets if isinstance(target, str)):
            self.program.check_node(name, INPUT)
        goto = [sealed(t, self.program, INPUT, stored=True) if isinstance(t, Send) else t for t in targets]
        refuse_repeated_keys(target for target in goto if isinstance(target, Send))
        if not (command.update or goto):  # A jump may start a thread, which then needs its defaults.
            return replace(command, goto=goto, update=None)
        updates = [self._without_live(update) for update in updates_of(command, self.program.layout, INPUT)]
        refuse_lost_writes(updates, self.program.layout, INPUT)

        def admit() -> Batch:
            draft = Draft(self.program.layout, self.opened.values, INPUT, self.live)
            for update in updates:
                draft.write(update, owner=self.program.owner)
            self.program.check_complete(draft.values)
            return draft.batch()

        shown = {name: value for update in updates for name, value in _shown(update).items()}
        return replace(command, goto=goto, update=[(STATE, Entry(shown, admit))])

    def _without_live(self, update: Mapping[str, Any]) -> Mapping[str, Any]:
        layout, kept = self.program.layout, {}
        for name, value in update.items():
            spec = layout.live.get(layout.aliases.get(name, name))
            if spec is None:
                kept[name] = value
            elif not spec.owner and (value := _shown({name: value})[name]) is not None:
                self.given[spec.name] = value
        return kept


def _shown(update: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.value if isinstance(value, Validated) else value for name, value in update.items()}
