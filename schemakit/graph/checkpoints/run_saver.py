"""The savers of a run and of an edit. They decide when each checkpoint and write is stored."""

import logging
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME

from schemakit.errors import StoredStateError
from schemakit.graph.channels import RunInput
from schemakit.graph.checkpoints.answers import ANSWERS, LEFT_OVER, Answers, refused_by
from schemakit.graph.checkpoints.codec import Codec
from schemakit.graph.checkpoints.reader import due_nodes
from schemakit.graph.checkpoints.saver import Put, Saver, TaskWrites, ThreadSaver
from schemakit.graph.child_redaction import redaction_in
from schemakit.graph.definition import Opened
from schemakit.graph.upstream import Surroundings, Write, is_from_input, stored_values, was_triggered
from schemakit.modes import Mode
from schemakit.schema.codec.objects import keeping
from schemakit.schema.layout import Values
from schemakit.storage.format.call_start import CALL_TASK, CALLED_WITH, is_start, noted_start, start_note
from schemakit.storage.format.damage import gone
from schemakit.storage.format.records import STATE, Link
from schemakit.storage.format.steps import needs_outcome
from schemakit.storage.format.values import dump_values
from schemakit.writes.draft import EMPTY, Batch
from schemakit.writes.redacted import Redact, redacted_within
from schemakit.writes.reports import Reports
from schemakit.writes.step import combine

log = logging.getLogger("schemakit")


class Running(Protocol):
    """What a saver asks of its run."""

    around: Surroundings
    channels: Mapping[str, Any]
    durability: str | None
    keeps_input: bool
    standing: Answers
    reports: Reports | None

    @property
    def has_answers(self) -> bool: ...

    def on_open(self, opened: Opened) -> Mapping[str, object] | None: ...

    def to_run(self, saved: CheckpointTuple) -> CheckpointTuple: ...

    def is_worth_storing(self) -> bool: ...

    def left_over(self) -> Mapping[str, object]: ...

    def redaction_below(self) -> Redact | None: ...


class RunSaver(ThreadSaver):
    """The saver of a run. It stores writes after their checkpoint, and leaves out what the next checkpoint holds."""

    def __init__(self, saver: Saver, codec: Codec, run: Running) -> None:
        super().__init__(saver, codec, run.around)
        self._run, self._standing = run, run.standing
        self._reports = run.reports
        self._redaction_below = run.redaction_below
        """Asked at each save, since a hand-off changes the rules."""
        self._is_in_step = codec.definition.runs_alone and run.durability == "sync"
        """Whether a checkpoint follows at once on the input, and on the writes of a task that an edge has started."""
        self._input: Put | None = None
        self._held: dict[str, TaskWrites] = {}
        """The writes of a step's only task, by their checkpoint. With `_input`, kept back for the next checkpoint."""
        self._ahead: list[TaskWrites] = []
        """Writes that have overtaken their checkpoint. They wait for it, to be stored as patches on its state."""
        self._answered: tuple[CheckpointTuple, Mapping[str, object]] | None = None
        """The checkpoint that the run resumes, with the answers that are stored beside it."""
        self._asked: dict[str, object] = {}
        """By task, the pauses that are stored already. LangGraph has each task ask again on every resume."""
        self._refused: set[str] = set()
        self._unfinished: RunnableConfig | None = None
        """The latest checkpoint whose stored writes only this code could apply."""
        self._called_with: Link | None = None
        """In a child, the latest state in which it had nothing to hand up."""
        self._due_at: RunnableConfig | None = None
        """The latest checkpoint, if a node is due there and `_called_with` is an earlier one."""
        self._unstored_start: Values | None = None
        """What stands for `_called_with` in a run that stores only its last state."""
        self._left_out: set[str] = set()
        self._stored = ""
        """The id of the latest checkpoint that is stored."""
        self._ordering = threading.Lock()
        self._writes_aside = False
        """Whether LangGraph has had writes stored in the background. No checkpoint waits for those."""
        self._has_ended = False
        """Whether the last save has begun, which may free the thread."""

    async def on_get_tuple(self, mode: Mode, config: RunnableConfig) -> CheckpointTuple | None:
        saved = await super().on_get_tuple(mode, config)
        if saved and not self._is_own(config):
            self._standing.leave_to(saved)
        return saved

    async def on_list(self, mode: Mode, config: RunnableConfig, **options: object) -> list[CheckpointTuple]:
        if self.opened is None and self._is_own(config):  # A replayed subgraph opens this way.
            found = await self.forward(mode, "list", config, **options)
            return list(filter(None, [await self._start(mode, next(iter(found), None), forks=True)]))
        return await super().on_list(mode, config, **options)

    async def on_put(self, mode: Mode, *parts: Any) -> RunnableConfig:
        config, checkpoint, *rest = parts
        if not self._is_own(config):
            checkpoint = checkpoint | {
                "channel_values": dict(self._gated(config, checkpoint["channel_values"].items()))
            }
        return await super().on_put(mode, config, checkpoint, *rest)

    async def on_put_writes(self, mode: Mode, *parts: Any) -> None:
        config, writes, *rest = parts
        await super().on_put_writes(
            mode, config, writes if self._is_own(config) else self._gated(config, writes), *rest
        )

    def _gated(self, config: RunnableConfig, given: Iterable[Write]) -> list[Write]:
        """A plain LangGraph child has no gate, so its values meet its callers' rules here."""
        writes = list(given)
        if redact := redaction_in(config) or self._redaction_below():
            writes = [(channel, redacted_within(value, redact, channel)) for channel, value in writes]
        if self._reports:
            update = dict(writes)
            writes = [(channel, self._reports.in_field(channel, value, update)) for channel, value in writes]
        return writes

    def get_next_version(self, current: object, channel: None) -> Any:
        """LangGraph asks for this just before it applies a step's writes."""
        if self._namespace and self._run.durability == "exit" and self._run.channels:
            values = self._run.channels[STATE].values
            self._unstored_start = values if is_start(values) else self._unstored_start
        return super().get_next_version(current, channel)

    async def save_early(self, mode: Mode, pending: TaskWrites) -> None:
        """Store a task's writes from the task itself. LangGraph would queue them behind the tasks yet to run."""
        await self._put_writes(mode, pending)
        self.leave_out(pending.task_id)

    def leave_out(self, task_id: str) -> None:
        """Do not store what LangGraph hands over for this task, since that is stored already."""
        self._left_out.add(task_id)

    async def flush(self, mode: Mode) -> None:
        """End the run: store what was kept back for a checkpoint that never came."""
        if self._input and not self.failure:
            await self._store(mode, self._input)
        await super().flush(mode)
        if self._has_ended and not self.failure:
            if held := self._held.pop(self._stored, None):  # A cancel or Ctrl-C has cut that save short.
                with suppress(Exception):  # If it went through all the same, the store takes no more.
                    await self._put_writes(mode, held)
            return
        if self._answered and self._refused and not self.failure:
            saved, answers = self._answered
            await self._keep_answers(mode, saved, {at: to for at, to in answers.items() if at not in self._refused})
        if held := self._held.pop(self._stored, None):
            await self._put_writes(mode, held)
        while self._ahead and not self.failure:
            await self._put_writes(mode, self._ahead.pop(0))
        if self._stored and not self.failure and self._run.is_worth_storing() and (left := self._run.left_over()):
            thread = str(self._run.around.configurable["thread_id"])
            where = {"thread_id": thread, "checkpoint_ns": self._stored_in, "checkpoint_id": self._stored}
            await self._put_writes(mode, TaskWrites({"configurable": where}, [(RESUME, left)], LEFT_OVER, ""))
        if self._unfinished and self._unfinished["configurable"]["checkpoint_id"] == self._stored and not self.failure:
            await self.restate(mode, self._unfinished)
        if self._due_at and (link := self._link_at(self._stored)) and not self.failure:
            note = start_note(self._start_of_call(link), link)
            await self.forward(mode, "put_writes", self._due_at, [(CALLED_WITH, note)], CALL_TASK, "")

    def close(self) -> None:
        """Let go of the run, which has nothing more to store."""
        redact = self._redaction_below()
        self._redaction_below = lambda: redact  # A child that was left running may still save.
        del self._run
        self._unfinished = None  # Its config leads to the run.
        self.codec = Codec(self.codec.definition)

    def _start_of_call(self, latest: Link) -> Link:
        if self._unstored_start:
            with keeping(self.serde):
                plain = dump_values(self.codec.definition.layout, self._unstored_start, EMPTY, latest, ())
            return Link("", latest.version, plain)
        assert self._called_with
        return self._called_with

    async def _keep_answers(self, mode: Mode, saved: CheckpointTuple, answers: Mapping[str, object]) -> None:
        self._answered = saved, answers
        await self._put_writes(mode, TaskWrites(saved.config, [(RESUME, answers)], ANSWERS, ""))

    async def _put_writes(self, mode: Mode, pending: TaskWrites) -> None:
        await super()._put_writes(mode, pending)
        link = self._link_at(pending.checkpoint)
        if link and any(self._needs_code(link, value) for channel, value in pending.writes if channel == STATE):
            self._unfinished = pending.config

    def _needs_code(self, link: Link, batch: Batch | RunInput) -> bool:
        layout = self.codec.definition.layout
        changes = (batch.batch() if isinstance(batch, RunInput) else batch).changes
        return link.version != layout.version or any(needs_outcome(change, link.plain) for change in changes)

    async def _open(self, mode: Mode, config: RunnableConfig, saved: CheckpointTuple | None) -> CheckpointTuple | None:
        where = config["configurable"]
        if saved is None and self._namespace and where.get("checkpoint_id"):
            self._note_missing(where["thread_id"], where["checkpoint_ns"], where["checkpoint_id"])
        if saved and self.opened and where.get("checkpoint_id", "") is None:  # A fork asks whether it is the latest.
            # If so, LangGraph may run its tasks again in place, beside the stored writes of those that had finished.
            is_named = where.get("checkpoint_ns") in where.get("checkpoint_map", ())
            is_spent = self.opened.finished and (is_named if self._namespace else not self._run.has_answers)
            return saved._replace(checkpoint=saved.checkpoint | {"id": ""}) if is_spent else saved
        return await self._start(mode, saved, forks=bool(where.get("checkpoint_id")))

    def _note_missing(self, thread: str, namespace: str, checkpoint_id: str) -> None:
        """A child's memory may expire where anyone deletes checkpoints. Anywhere else its loss is damage."""
        with self.storage.noting_failure():
            if self.storage.chains or namespace not in self.storage.memories:
                raise gone(checkpoint_id, thread)
        log.warning("the memory %r of thread %r has expired, so the child starts afresh", namespace, thread)

    async def _start(self, mode: Mode, saved: CheckpointTuple | None, *, forks: bool) -> CheckpointTuple | None:
        is_first, stored = self.opened is None, saved
        if is_first and saved and not forks:
            self._asked = {task: value for task, channel, value in saved.pending_writes or () if channel == INTERRUPT}
        saved = await self._in_order(mode, await self._read(mode, saved, runs=True, forks=forks), forks=forks)
        if is_first and self.opened:
            self._stored = saved.checkpoint["id"] if saved else ""
            try:
                answers = self._run.on_open(self.opened)
            except StoredStateError as error:  # A child's must end the whole run, as a failed read does.
                self.storage.failures.append(error)
                raise
            link = self._link_at(self._stored)
            if stored and link:
                self._called_with = link if is_start(link.plain) else noted_start(stored, link)
            if saved and link and any(self._needs_code(link, batch) for batch in self.opened.finished):
                self._unfinished = saved.config
            if answers and saved:
                await self._keep_answers(mode, saved, answers)
            if saved and not forks:
                return self._run.to_run(saved)
        return saved

    async def _put(self, mode: Mode, put: Put) -> RunnableConfig:
        if not self._run.is_worth_storing():
            return put.config
        if self._is_in_step and not self._run.keeps_input and put.metadata["source"] == "input":
            self._input = put
            self._note_input(put.checkpoint)
            return put.config
        if skipped := self._input:
            versions = {**skipped.new_versions, **put.new_versions}
            put = Put(skipped.config, put.checkpoint, put.metadata | {"source": "input"}, versions)
        return await self._store(mode, put)

    async def _store(self, mode: Mode, put: Put) -> RunnableConfig:
        self._input, stored = None, put.checkpoint["id"]
        with self._ordering:
            self._has_ended = bool(self._cache) and self._ends_with(put)
        if self._cache and self._has_ended:
            self._cache.unlock_after(str(put.config["configurable"]["thread_id"]), stored)
        result = await super()._put(mode, put)
        if (link := self._link_at(stored)) and is_start(link.plain):
            self._called_with, self._due_at = link, None
        elif self._called_with or self._unstored_start:
            self._due_at = result if due_nodes(put.checkpoint["channel_values"].items()) else None
        for superseded in [at for at in list(self._held) if at < stored]:
            del self._held[superseded]
        while pending := self._next_due(stored):
            await self._put_writes(mode, pending)
        return result

    def _ends_with(self, put: Put) -> bool:
        """Whether nothing will be stored after this checkpoint. The writes of the step before it were kept back."""
        if self._ahead or self._writes_aside or put.config["configurable"].get("checkpoint_id") not in self._held:
            return False
        return not due_nodes(put.checkpoint["channel_values"].items()) and not self._run.left_over()

    async def _take(self, mode: Mode, pending: TaskWrites) -> None:
        if self._answered and pending.writes[-1][0] == ERROR:
            self._refused |= refused_by(pending.task_id, pending.writes[-1][1], self._answered[0])
        if pending.task_id in self._left_out:
            self._left_out.remove(pending.task_id)
        elif self._is_in_step and was_triggered(pending.task_path) and pending.writes[0][0] == STATE:
            self._held[pending.checkpoint] = pending
        elif self._run.is_worth_storing() and not self._is_stored(pending):
            with self._ordering:
                if self._has_ended:  # The last checkpoint has overtaken them, and holds what they did.
                    return None
                if pending.checkpoint > self._stored:
                    return self._ahead.append(pending)
                self._writes_aside = True
            await self._put_writes(mode, pending)
        return None

    def _is_stored(self, pending: TaskWrites) -> bool:
        """Whether a task has only paused, as it did before."""
        stored, (channel, value) = self._asked.pop(pending.task_id, None), pending.writes[0]
        if stored is None or channel != INTERRUPT or len(pending.writes) > 1:
            return False
        with self.storage.noting_failure(), keeping(self.serde):
            return self.codec.dump(channel, value, None) == stored

    def _next_due(self, stored: str) -> TaskWrites | None:
        with self._ordering:
            for at, pending in enumerate(self._ahead):
                if pending.checkpoint <= stored:
                    return self._ahead.pop(at)
            self._stored = stored
        return None


class ExitSaver(RunSaver):
    """The saver of a run with `durability="exit"`. It stores a refused step as not begun, so that a resume runs it.

    LangGraph would store the checkpoint as the refusal left it, with the step's tasks done.
    """

    _before: Mapping[str, Any] = {}

    def get_next_version(self, current: object, channel: None) -> Any:
        if not self._was_refused():
            self._before = {name: each.copy() for name, each in self._run.channels.items()}
        return super().get_next_version(current, channel)

    async def _put(self, mode: Mode, put: Put) -> RunnableConfig:
        if self._was_refused():
            due = {name for name, each in self._before.items() if each.is_available()}
            versions_seen = {
                node: seen if node == INTERRUPT else {name: at for name, at in seen.items() if name not in due}
                for node, seen in put.checkpoint["versions_seen"].items()
            }
            checkpoint = put.checkpoint | {
                "channel_values": stored_values(self._before),
                "versions_seen": versions_seen,
            }
            put = put._replace(checkpoint=checkpoint)
        return await super()._put(mode, put)

    def _was_refused(self) -> bool:
        return bool(self._run.channels and self._run.channels[STATE].refused)


class UpdateSaver(ThreadSaver):
    """The saver of `update_state`. LangGraph stores an edit's writes before it combines them, so here they wait."""

    _waiting: tuple[TaskWrites, ...] = ()

    async def _open(self, mode: Mode, config: RunnableConfig, saved: CheckpointTuple | None) -> CheckpointTuple | None:
        """A `Command`'s update and an agent's finished calls wait beside the checkpoint, which an edit would leave."""
        forks = bool(config["configurable"].get("checkpoint_id"))
        saved = await self._in_order(mode, await super()._open(mode, config, saved), forks=forks)
        if saved is None or self.opened is None or not self.opened.exists:
            return saved
        definition = self.codec.definition
        finished = self.opened.finished if definition.salvage and not forks else []
        values = combine(definition.layout, self.opened.values, finished, definition.salvage)
        channels = saved.checkpoint["channel_values"] | {STATE: values}
        writes = [w for w in saved.pending_writes or () if not (w[1] == STATE and (finished or is_from_input(w)))]
        return saved._replace(checkpoint=saved.checkpoint | {"channel_values": channels}, pending_writes=writes)

    async def _take(self, mode: Mode, pending: TaskWrites) -> None:
        self._waiting += (pending,)

    async def _put(self, mode: Mode, put: Put) -> RunnableConfig:
        waiting, self._waiting = self._waiting, ()
        for pending in waiting:
            await self._put_writes(mode, pending)
        return await super()._put(mode, put)
