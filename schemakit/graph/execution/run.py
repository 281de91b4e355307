"""One run of one graph, from reserving its thread to releasing it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde.types import TASKS
from langgraph.constants import END
from langgraph.errors import GraphDrained, ParentCommand
from langgraph.runtime import RunControl
from langgraph.types import Command, Interrupt, Send

from schemakit.context import is_observed
from schemakit.errors import StoredStateError, UpdateError, quoted
from schemakit.graph.channels import RunInput
from schemakit.graph.checkpoints.answers import Answers
from schemakit.graph.checkpoints.codec import Codec
from schemakit.graph.checkpoints.run_saver import ExitSaver, RunSaver, UpdateSaver
from schemakit.graph.checkpoints.saver import ThreadSaver
from schemakit.graph.child_redaction import redaction_in
from schemakit.graph.definition import GraphDefinition, Opened
from schemakit.graph.execution.input import Inheritance, answers_in, is_by_id
from schemakit.graph.execution.privacy import Privacy
from schemakit.graph.execution.superstep import Superstep, TaskPath, commons_at
from schemakit.graph.sends import refuse_repeated_keys, refuse_unstorable, sealed
from schemakit.graph.streams import StreamView
from schemakit.graph.upstream import NO_TASK, PregelLoop, Surroundings, TaskContext, with_message_ids
from schemakit.modes import Mode
from schemakit.schema.fields import FieldSpec
from schemakit.schema.layout import Values
from schemakit.schema.lending.commons import Commons
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.loan import Replicas
from schemakit.schema.lending.sent import SentObjects
from schemakit.storage.backends.hold import Hold
from schemakit.storage.backends.store import Store
from schemakit.storage.format.records import STATE
from schemakit.writes.commands import AnyCommand, refuse_lost_writes, targets_of, updates_of, with_all_commands
from schemakit.writes.draft import INPUT, Batch, Draft, Workspace
from schemakit.writes.live import given_live, live_values
from schemakit.writes.live_marks import LiveMarks
from schemakit.writes.step import combine
from schemakit.writes.updates import unwrapped

_ABANDONED = "the caller has left"


class GraphRun(Privacy):
    """One call of a compiled graph. schemakit's own callers make it themselves, and read their result from it."""

    keeps_input = True
    """Whether the input gets a checkpoint of its own. The one after it holds the same."""
    is_scratch = False
    """Whether the thread is worth storing only if it pauses."""
    parent: "GraphRun | None"
    answers: Mapping[str, object] | None = None
    """Set for a resume that must find its thread, and each pause that it answers."""
    is_abandoned = False
    """Whether its stream has been closed, or its caller cancelled or interrupted."""
    control: RunControl | None = None
    """If nobody else has it, the way to stop the descendants that are plain LangGraph graphs."""
    earlier_copies: Replicas | None = None
    """The working copies that the last run of the same subgraph node has left."""

    def __init__(self, definition: GraphDefinition) -> None:
        super().__init__(definition)
        self.inheritance = Inheritance(self.layout, {})
        self.around = Surroundings(None)
        self.workspace = Workspace(self.live)
        self.watched = Replicas(as_is=self.layout.unstored)
        """The copies that callbacks are shown."""
        self.sent: dict[int, tuple[object, object]] = {}
        """For a plain state, each `Send`'s argument as it is stored and as it was given, by the first one's id."""
        self.saver: ThreadSaver | None = None
        self.durability: str | None = None
        self.channels: Mapping[str, Any] = {}
        """LangGraph's own, once a task has started."""
        self.paused: dict[TaskPath, tuple[Interrupt, ...]] = {}
        self.standing = Answers()
        self.latest_step = Superstep("")
        self.is_observed = False
        self.admitted = False
        """Whether the input has passed the gate."""
        self._steps: dict[str, Superstep] = {}
        self._resumed_at: Values | None = None
        """The values under a step that an earlier run began. A fork has none, since it runs every task again."""
        self._sent_objects = SentObjects()
        self._command: AnyCommand | None = None
        self._loop: PregelLoop | None = None
        self.hold = Hold()
        """On its thread. `end` releases it, and so does a sync caller, in case Ctrl-C cuts that short."""
        self._taken_from: Store | None = None

    @property
    def thread(self) -> str:
        return str(self.around.configurable.get("thread_id", ""))

    @property
    def opened(self) -> Opened:
        return (self.saver and self.saver.opened) or Opened()

    @property
    def has_answers(self) -> bool:
        """Whether its input is a `Command` that resumes."""
        return self._command is not None and self._command.resume is not None

    @property
    def pauses(self) -> list[Interrupt]:
        """In the order of their tasks. LangGraph lists them as the tasks end."""
        return [pause for path in sorted(self.paused) for pause in self.paused[path]]

    @property
    def values(self) -> Values:
        """The latest values, with the writes of the tasks that finished if the last step did not."""
        values: Values = self.channels[STATE].values if self.channels else self.opened.values
        finished = self.latest_step.finished
        waiting = [finished[path] for path in sorted(finished) if finished[path].draft]
        if values is self._resumed_at or not (self.channels or self.admitted):
            waiting = self.opened.finished + waiting
        with suppress(UpdateError):
            return combine(self.layout, values, waiting, self.definition.salvage) if waiting else values
        return values

    def attach(self, config: RunnableConfig | None, merged: RunnableConfig) -> RunnableConfig:
        """Take a place in the task that calls the graph, if one does. Gives the config that leads back to this run."""
        self.around = around = Surroundings(merged)
        self.is_observed, self.handed_down = is_observed(merged), redaction_in(merged)
        if around.in_task and around.run:
            self.parent, self.given = around.run, dict(around.run.given)
            self.standing = around.run.standing
        else:
            self.standing.by_id |= TaskContext(around.configurable).answers if around.in_task else {}
            config = around.with_answers(config or {}, self.standing.by_id)
        config = around.with_store(config or {}, self.definition.store)
        return around.for_run(config, self, StreamView(self.definition).shown)

    def enter(self, input: object, context: object) -> object:
        """The input as LangGraph is given it: free of live values, and validated once the thread has been read."""
        if isinstance(input, Command):
            if is_by_id(input.resume) and not self.around.in_task:
                self.standing.by_id |= input.resume
                input = replace(input, resume=self.standing.by_id)
            input = self._command = self._checked(input)
        elif input is not None:
            input = self.as_input(input)
        self.context = self.around.context if context is None else context
        self.live = live_values(self.layout, self.definition.supplied, self.given, self.context)
        if self.given or given_live(self.layout, self.live):
            self.marks = LiveMarks.of(
                self.layout, self.given | self.live, input.values() if type(input) is RunInput else ()
            )
        return input

    async def reserve(self, mode: Mode, saver: object, durability: str | None = None, *, edits: bool = False) -> None:
        """Take the thread, and wrap whatever LangGraph takes for the run's saver, if it is one."""
        if isinstance(saver, Store) and self.around.configurable.get("thread_id") is not None:
            await saver.take(mode, self.thread, self.hold, opens=True)
            self._taken_from = saver
        serde = saver.serde if isinstance(saver, BaseCheckpointSaver) else None
        pool = self.earlier_copies or Replicas(stored=serde is not None, as_is=self.layout.unstored)
        run_id = None if self.around.in_task or self._command else self.around.configurable.get("run_id")
        identify = partial(_identified, run_id)
        self.workspace = Workspace(self.live, serde, pool, self.redaction(), identify, self.watch_reports())
        if self._command and serde:
            sends = (target for target in targets_of(self._command) if isinstance(target, Send))
            refuse_unstorable(sends, self.definition, INPUT, serde)
        if not isinstance(saver, BaseCheckpointSaver):
            self.on_open(self.opened)
        elif edits:
            self.saver = UpdateSaver(saver, Codec(self.definition, self.mask), self.around)
        else:
            self.durability = durability or self.around.durability or self.definition.durability
            kind = ExitSaver if self.durability == "exit" and not self.definition.salvage else RunSaver
            self.saver = kind(saver, Codec(self.definition, self.mask), self)
            self.saver.marks = self.marks

    def narrow(self, input: object) -> object:
        """Go on with only this part of the input that was entered."""
        self._command = input if isinstance(input, Command) else None
        return input

    def on_open(self, opened: Opened) -> Mapping[str, object] | None:
        """Refuse a resume or a `Command` before anything is stored. Gives the answers that must outlive a crash."""
        command, answers, is_root = self._command, self.answers, not self.around.in_task
        resume, at = command.resume if command else None, self.around.configurable.get("checkpoint_id")
        if not opened.exists and (answers is not None or (resume is not None and self.saver and is_root)):
            raise StoredStateError(
                f"thread {self.thread!r} has no checkpoint {at!r}. history() lists those that it has."
                if at
                else f"there is no thread {self.thread!r} to resume. Start it with an input."
            )
        if answers is None and resume is not None and is_root and not at:
            answers = answers_in(resume, opened)
        if answers and self.around.resumes_strictly and not answers.keys() <= {pause.id for pause in opened.pauses}:
            return None
        if answers:
            self.check_answers(opened.pauses, answers)
        if command and command.update:
            command.update[0][1].batch()
        if keeps := self.parent is None and not at:
            if not is_root:  # A plain LangGraph parent keeps no answer through a cancel.
                offered = self.standing.by_id
                answers = {pause.id: offered[pause.id] for pause in opened.pauses if pause.id in offered}
            self.standing.recall(opened.given, answers or {})
        self.standing.offer_to(opened.pauses)
        return opened.given | dict(answers) if answers and keeps else None

    def check_answers(self, pauses: list[Interrupt], answers: Mapping[str, object]) -> None:
        waiting = [pause.id for pause in pauses]
        if unknown := [key for key in answers if key not in waiting]:
            raise UpdateError(f"{quoted(unknown)} is not a pending pause. Pending: {quoted(waiting) or 'none'}.")

    def to_run(self, saved: CheckpointTuple) -> CheckpointTuple:
        """The checkpoint that the run has opened, with the tasks that LangGraph is to start."""
        return saved

    def is_worth_storing(self) -> bool:
        return not self.is_scratch or bool(self.paused)

    def left_over(self) -> Values:
        """By task, plain data for the run that goes on with the tasks which this one has not finished."""
        return {}

    def step_of(self, mode: Mode, task: TaskContext, checkpoint: str) -> Superstep:
        """The step that a starting task belongs to."""
        if self.is_orphaned():
            raise GraphDrained(_ABANDONED)
        self.channels = task.channels
        if self._loop is None:
            self._loop = task.loop()
            self._loop.before_exit(self.note_exit)
            if isinstance(self.saver, RunSaver) and not mode.is_async and self.durability in ("sync", "exit"):
                self._loop.save_in_line()
        if (step := self._steps.get(checkpoint)) is None:
            if not (self._steps or self.admitted or self.around.configurable.get("checkpoint_id")):
                self._resumed_at = self.channels[STATE].values
            self.channels[STATE].show = self.watched.show
            is_resumed = not (self._steps.keys() - {checkpoint} or self.admitted)
            for earlier in [key for key in list(self._steps) if key != checkpoint]:
                if (ended := self._steps.pop(earlier, None)) and ended.commons:
                    ended.commons.close()
            step = Superstep(checkpoint, self._commons() if self.layout.is_plain else None, is_resumed)
            if task.was_sent:
                sends = sum(send is not NO_TASK for send in self.channels[TASKS].checkpoint())
                step.sends_left = sends - (len(self.opened.finished) if is_resumed else 0)
            step = self.latest_step = self._steps.setdefault(checkpoint, step)
        return step

    def _commons(self) -> Commons:
        base = self.channels[STATE].values
        finished = self.opened.finished if base is self._resumed_at else ()
        if not self.channels[TASKS].is_available():
            self._sent_objects.release(self.workspace.pool)
        return commons_at(base or self.layout.starting(), finished, self.workspace.pool, self._sent_objects)

    def note_exit(self, error: BaseException | None) -> None:
        """If the caller is leaving, have the descendants stop at their next step. A resume takes them on from there."""
        if error is not None and not isinstance(error, Exception):
            self.is_abandoned = True
            if self.control:
                self.control.request_drain(_ABANDONED)
            if self._taken_from:
                self._taken_from.expect_release(self.thread)

    def has_lost_its_caller(self) -> bool:
        return self.is_abandoned or self.is_orphaned()

    def is_orphaned(self) -> bool:
        """Whether a run above this one has lost its caller."""
        return bool(self.parent and self.parent.has_lost_its_caller())

    def for_parent(self, raised: ParentCommand) -> ParentCommand:
        """What the run raises, when a task has given a command for the parent graph."""
        return with_all_commands(raised, self.latest_step.to_parent)

    async def end(self, mode: Mode) -> None:
        if commons := self.latest_step.commons:
            commons.close()
            self._sent_objects.release(self.workspace.pool)
        try:
            if self.saver:
                await self.saver.flush(mode)
        finally:
            self.hold.release()

    def close(self) -> None:
        """Break the cycles that lead back to a run that ended well, so that its state is freed at once."""
        if self._loop:
            self._loop.let_go()
        if isinstance(self.saver, RunSaver):
            self.saver.close()
        self._command = self._loop = None

    def as_input(self, input: object) -> RunInput:
        update, theirs = self._without_live(self.definition.as_update(input)), self.around.foreign_keys()
        # LangGraph's own graph passes a subgraph every field that it has, or all that it was sent.
        update = {name: value for name, value in update.items() if name in self.definition.inputs or name not in theirs}

        def admit() -> Batch:
            draft = Draft(self.layout, self.opened.values, INPUT, self.workspace)
            self.inheritance.write_to(draft)
            self.definition.begin(draft, update, input, self.opened)
            self.admitted = True
            return draft.batch()

        return RunInput(clone(unwrapped(update)) if self.is_observed else unwrapped(update), admit)

    def _checked(self, command: AnyCommand) -> AnyCommand:
        targets = [target for target in targets_of(command) if target != END]
        for name in (target for target in targets if isinstance(target, str)):
            self.definition.check_node(name, INPUT)
        goto = [sealed(t, self.definition, INPUT) if isinstance(t, Send) else t for t in targets]
        refuse_repeated_keys(target for target in goto if isinstance(target, Send))
        if not (command.update or goto):  # A jump may start a thread, which then needs its defaults.
            return replace(command, goto=goto, update=None)
        updates = [self._without_live(update) for update in updates_of(command, INPUT, plain=self.layout.is_plain)]
        refuse_lost_writes(updates, self.layout, INPUT)

        def admit() -> Batch:
            draft = Draft(self.layout, self.opened.values, INPUT, self.workspace)
            for update in updates:
                draft.write(update, owner=self.definition.owner)
            self.definition.check_complete(draft.values)
            if self.opened.pauses:
                self.definition.check_edit(draft.values, self.opened)
            return draft.batch()

        shown = {name: value for update in updates for name, value in unwrapped(update).items()}
        return replace(command, goto=goto, update=[(STATE, RunInput(shown, admit))])


def _identified(run_id: object, draft: Draft, spec: FieldSpec, value: object) -> object:
    held, channel = draft.values.get(spec.name), spec.channel or DeltaChannel(spec.reducer.reducer)
    return with_message_ids(spec.name, channel, value, held, run_id if draft.author == INPUT else None)
