"""One attempt at one node."""

import threading
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Self
from weakref import WeakKeyDictionary

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.types import RESUME, TASKS
from langgraph.constants import START
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import Command, Interrupt, Overwrite, Send

from schemakit.context import current_config
from schemakit.errors import UpdateError, log_refusal
from schemakit.graph.checkpoints.answers import note_refusal
from schemakit.graph.checkpoints.run_saver import RunSaver
from schemakit.graph.checkpoints.saver import TaskWrites, ThreadSaver
from schemakit.graph.child_redaction import redacting_children
from schemakit.graph.execution.open_calls import OpenCalls
from schemakit.graph.execution.returns import Given, returned_writes
from schemakit.graph.execution.routes import detached, has_sends, relinked
from schemakit.graph.execution.run import GraphRun
from schemakit.graph.sends import Envelope, arrived, refuse_repeated_keys, refuse_unstorable, sealed
from schemakit.graph.upstream import Surroundings, TaskContext, Write, keep_the_pause, node_started_by
from schemakit.graph.views import View
from schemakit.modes import Mode
from schemakit.schema.layout import Values, visible
from schemakit.schema.lending.commons import SharedLoan
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.loan import LazyValues, Loan, Replicas
from schemakit.schema.state import StateSchema, layout_of, lent_anew
from schemakit.storage.format.records import STATE
from schemakit.storage.run_storage import RunStorage, storage_for
from schemakit.writes.commands import AnyCommand
from schemakit.writes.draft import INPUT, Batch, Draft
from schemakit.writes.edits import with_edits, with_sent_edits, write_all, write_shared
from schemakit.writes.live_marks import Mark
from schemakit.writes.step import combine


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
        base, commons, pool = self.context.channels[STATE].values, self.step.commons, self.run.workspace.pool
        if commons and not base and not self.is_input:  # Nothing has been written, but reducers have their start.
            base = commons.base
        self.draft = Draft(self.layout, base, author, self.run.workspace)
        self.loan = SharedLoan(commons, self.context.path, was_sent=self.context.was_sent) if commons else Loan(pool)
        """The copies of the state's values that the task's code holds."""
        self.owner = self.definition.owner
        """Whose fields the task may write."""
        self.input: object = None
        self.lock = threading.RLock()
        """Guards the draft, since a node may call children and tools from several threads."""
        self.key: str | None = None
        """The key of the `Send` that started this task."""
        self.sent_live: Sequence[str | Mark] = ()
        """The live fields that were taken out of that `Send`'s argument."""
        self.vet: Callable[[str], None] | None = None
        """May refuse a write to a field that does not come through what the node returns."""
        self.commands: list[AnyCommand] = []
        """Commands for the parent graph, beside those that the node returns."""
        self.memories_in_use: set[str] = set()
        self.ended = self.has_committed = False
        self._config = config
        self._given: Given | None = None
        self._sent: Loan | None = None
        """The fields of a `StateSchema` that a `Send` has brought."""
        self._batch: Batch | None = None
        self._routes: list[Write] = []

    @classmethod
    def current(cls, config: RunnableConfig | None = None) -> Self | None:
        found = Surroundings(config).task or Surroundings(current_config()).task
        return found if isinstance(found, cls) else None

    @property
    def is_innermost(self) -> bool:
        """Whether the running code is the task's own, and not that of a graph which it has called."""
        around = Surroundings(current_config())
        return around.task is self and around.in_own_task

    @property
    def is_input(self) -> bool:
        return bool(self.context.path[-1] == START)

    @cached_property
    def calls(self) -> Counter[str]:
        """How often the task has made each call of a child."""
        return Counter()

    @cached_property
    def open_calls(self) -> OpenCalls:
        return OpenCalls()

    @property
    def live(self) -> Mapping[str, object]:
        if not self.layout.managed:
            return self.run.live
        return self.run.live | {name: self.context.managed(kind) for name, kind in self.layout.managed.items()}

    def config(self) -> RunnableConfig:
        """What the node is given. If the task kept it, the two would live until the garbage collector came."""
        config = self.context.for_node(self._config, self, self._write, self._read, self.state)
        return redacting_children(config, self.run.redaction_below()) if self.run.workspace.redact else config

    def state(self) -> Any:
        """The state with this task's writes so far."""
        return self.definition.view(self.layout.cls).given(self.draft.values, self.live, self.loan)

    def give(self, view: View, values: Values, *, is_open: bool = False) -> object:
        """The state for the node or a router. What that assigns to it is found when it returns.

        As in LangGraph, a router that `is_open`, with no schema of its own, sees the unknown keys that its node wrote.
        """
        state = view.given(values, self.live, self.loan)
        if is_open and self.draft.dropped and type(state) is dict:
            state = self.draft.dropped | state
        self._given = view, state, view.fields_of(state)
        return state

    def receive(self, input: object) -> object:
        """The node's input, out of its envelope if a `Send` gave it one."""
        if type(input) is Envelope:
            if not self.step.keys_checked:  # Two nodes may each have sent the same key.
                refuse_repeated_keys(self.context.channels[TASKS].get())
                self.step.keys_checked = True
            self.key, self.sent_live, input = input.key, input.live, input.arg
        self.input = input
        return input

    def argument(self) -> Any:
        """The argument of the task's `Send`, for this attempt to change as it likes.

        No other task gets the same copy afterwards, since this one may have streamed it or put it in a store.
        """
        arg: Any = self.input
        if shared := self.run.sent.pop(id(arg), None):
            arg = self.step.arguments[id(self.input)] = shared[1]
        elif self.step.commons and id(arg) in self.step.arguments:
            arg = relinked(clone(arg, objects=True), self.step.arguments[id(arg)], self.step.commons.object_ids())
        elif (self.run.saver or not self.layout.is_plain) and not isinstance(arg, StateSchema):
            arg = clone(arg, objects=self.run.saver is not None)
        if isinstance(arg, StateSchema):
            self._sent = Loan(Replicas(stored=self.run.saver is not None, as_is=layout_of(type(arg)).unstored))
            arg = lent_anew(arg, self._sent.lend)
        elif not self.sent_live:
            return arg
        return arrived(arg, self.sent_live, self.live, self.run.marks)

    def admit(self, output: Any) -> object:
        """Put what the node returned through the gate. Gives the same output, holding the validated update."""
        if isinstance(output, Batch) and output.author == INPUT and self.is_input:  # It is validated already.
            if output.draft and output.draft.base is self.draft.base:
                self.draft = output.draft
            else:
                self.draft.values = combine(self.layout, self.draft.base, [output], None)
                self.draft.changes = list(output.changes)
            self._batch = output if output.changes or not self.layout.is_plain else None
            return output
        many = isinstance(output, (list, tuple)) and any(isinstance(item, Command) for item in output)
        commands: list[AnyCommand] = []
        returned = []
        for item in (*(output if many else (output,)), *self.commands):
            if isinstance(item, Send):
                item = Command(goto=item)
            if isinstance(item, Command) and item.graph == Command.PARENT:
                commands.append(self._for_parent(item))
                continue
            if isinstance(item, Command):
                goto = detached(item.goto, self.run, self.draft.author)
                commands.append(Command(graph=item.graph, resume=item.resume, goto=goto))
                item = item.update
            if item is not None:
                returned.append(item)
        self.settle(returned, sends=any(has_sends(command.goto) for command in commands if not command.graph))
        draft = self.draft
        fixes_defaults = draft.values and not draft.base and not self.layout.is_plain
        batch = self._batch = draft.batch() if draft.changes or draft.echoes or fixes_defaults else None
        if not commands:
            return batch
        if len(commands) == 1 and commands[0].graph is None:
            return Command(update=batch, goto=commands[0].goto)
        self.step.to_parent[self.context.path] = [command for command in commands if command.graph == Command.PARENT]
        return [Command(update=batch), *commands]

    def settle(self, returned: Sequence[object] = (), *, sends: bool = False) -> None:
        """Write what the node or a router has returned, with what it has changed in place."""
        draft, loan, given, self._given = self.draft, self.loan, self._given, None
        changed, self._sent = [each.name for each in self._sent.check()] if self._sent else [], None
        updates, is_whole = returned_writes(draft, loan, returned, given)
        if changed:
            updates = with_sent_edits(changed, updates, draft.author)
        if not loan.is_lent and not (updates and loan.is_shared):
            for update in updates:
                draft.write(update, owner=self.owner)
            return
        with loan.settling():
            own = ChainMap(*map(dict, updates), loan.unshared()) if sends and isinstance(loan, SharedLoan) else None
            updates = with_edits(draft, loan, updates, draft.author, keeps=self.layout.is_plain, is_whole=is_whole)
            edited = write_shared(draft, loan, updates, self.owner) if isinstance(loan, SharedLoan) else {}
            write_all(draft, loan, updates, draft.author, self.owner)
            draft.check()
            loan.give_back(edited)
            if own and (commons := self.step.commons):
                for name, value in own.items():
                    commons.sent.note(name, draft.values.get(name), value.value if type(value) is Overwrite else value)

    def _for_parent(self, command: AnyCommand) -> AnyCommand:
        """Without the runtime's fields that were only passed on, and with copies of what this task was lent."""
        update = command.update
        if isinstance(update, dict):
            owned = {name for name in update if (spec := self.layout.held.get(name)) and spec.owner}
            update = {n: v for n, v in update.items() if not (n in owned and self.draft.holds(self.layout.held[n], v))}
        return replace(command, update=clone(self.run.reported(update)))

    def sealed(self, writes: Iterable[Write]) -> list[Write]:
        """Check where the writes lead, and prepare their `Send`s for storage."""
        author, checked, sends = self.draft.author, [], []
        for channel, value in writes:
            if channel == TASKS:
                sends.append(value := sealed(value, self.definition, author))
            elif node := node_started_by(channel):
                self.definition.check_node(node, author)
            checked.append((channel, value))
        if len(sends) > 1:
            refuse_repeated_keys(sends)
        if sends and (serde := self.run.workspace.serde):
            refuse_unstorable(sends, self.definition, author, serde)
        return checked

    def commit(self) -> None:
        """Hand LangGraph the task's writes. It drops those of an attempt that has timed out."""
        routes, draft, self.has_committed = self.sealed(self._routes), self.draft, True
        with self.loan.settling():
            if self.loan.is_lent:  # A sibling may have left its changes to this task since.
                self.settle()
            self.ended, self._given = True, None
            self.loan.close()
        self.step.note_end()
        if len(draft.changes) > len(self._batch.changes if self._batch is not None else ()):
            self._batch = draft.batch().shown_like(self._batch)
        if (
            self.context.write(routes if self._batch is None else [(STATE, self._batch), *routes])
            and self._batch is not None
        ):
            self.step.finished[self.context.path] = self._batch

    def fail(self, error: BaseException) -> None:
        """Undo the attempt's changes. Note a pause, or the writes that go up with a command for the parent."""
        if isinstance(error, GraphInterrupt):
            for pause in error.args[0]:
                pause.value = clone(pause.value)
            self.run.paused[self.context.path] = error.args[0]
        elif isinstance(error, ParentCommand) and self._batch is not None:
            self.step.finished[self.context.path] = self._batch
        self.step.note_end(error)
        log_refusal(error, self.run.mask)
        self.ended, self._given = True, None
        self.loan.break_off()
        self.run.mask_error(error)

    def pause_again(self, pauses: Sequence[Interrupt]) -> NoReturn:
        """Pause with what other tasks have asked. That is stored with them already."""
        assert isinstance(self.run.saver, RunSaver)
        self.run.saver.leave_out(self.id)
        raise GraphInterrupt(pauses)

    def refuse_answer(self, error: Exception) -> None:
        """Have an error end the resume, and leave the task's last pause waiting for another answer."""
        if pause := self.context.last_answered:
            keep_the_pause(error)
            note_refusal(error, pause)
            self.context.take_back_answer()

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
                    self.draft.write({channel: value}, owner=self.definition.editor)
            elif channel == RESUME:
                self.context.write([(channel, value)])
            else:
                self._routes.append((channel, value))

    def _read(self, select: str | Sequence[str], fresh: bool = False) -> object:
        values = LazyValues(visible(self.draft.values if fresh else self.draft.base), self.loan.lend)
        return (
            values.get(select) if isinstance(select, str) else {name: values[name] for name in select if name in values}
        )


_calls_of_plain: WeakKeyDictionary[object, OpenCalls] = WeakKeyDictionary()


class Caller(NamedTuple):
    """What a child needs to know of its caller to find its place on their thread."""

    context: TaskContext
    open_calls: OpenCalls
    storage: RunStorage
    thread: str
    namespace: str
    checkpoint: str
    author: str
    is_resumed: bool | None
    """Whether an earlier run may have begun its step. A plain graph does not tell."""

    @classmethod
    def of(cls, task: Task) -> Self:
        assert task.run.saver
        where = task.run.saver.storage, task.run.thread, task.namespace, task.step.checkpoint
        return cls(task.context, task.open_calls, *where, task.draft.author, task.step.is_resumed)

    @classmethod
    def plain(cls, config: RunnableConfig) -> Self:
        found = config["configurable"]
        saver: Any = Surroundings(config).saver
        context, thread = TaskContext(found), str(found["thread_id"])
        storage = saver.storage if isinstance(saver, ThreadSaver) else storage_for(saver, thread)
        namespace = found["checkpoint_ns"].rpartition("|")[0]
        where = storage, thread, namespace, found.get("checkpoint_map", {}).get(namespace, "")
        calls = _calls_of_plain.setdefault(context.identity, OpenCalls())
        return cls(context, calls, *where, f"node {context.node!r}", None)
