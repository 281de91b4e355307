"""The saver that one graph sees. It stores states as plain data, and gives back typed values."""

import random
import threading
from typing import Any, NamedTuple, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.types import TASKS
from langgraph.constants import START

from schemakit.graph.checkpoints.child_values import (
    as_child_stored,
    as_child_wrote,
    checkpoint_to_store,
    writes_to_store,
)
from schemakit.graph.checkpoints.codec import Codec
from schemakit.graph.checkpoints.history import History, matching
from schemakit.graph.checkpoints.memory import stamped, unstamped
from schemakit.graph.checkpoints.reader import Head, read_to_continue, restated_step
from schemakit.graph.definition import Opened
from schemakit.graph.upstream import Surroundings, Write, followed_after, without_mark, without_task_ids
from schemakit.modes import Mode
from schemakit.schema.codec.objects import keeping
from schemakit.schema.layout import Values
from schemakit.storage.backends.bridge import Bridge
from schemakit.storage.backends.store import Store
from schemakit.storage.clock import is_ahead
from schemakit.storage.format.records import STATE, Link, RecordReader, next_record
from schemakit.storage.format.standalone import Apart, standalone_record
from schemakit.storage.format.steps import STEP
from schemakit.storage.format.values import dump_values
from schemakit.storage.run_storage import RunStorage, storage_for
from schemakit.writes.draft import EMPTY, Batch
from schemakit.writes.live_marks import LiveMarks

Saver = BaseCheckpointSaver[Any]


class Put(NamedTuple):
    """A checkpoint on its way to a saver."""

    config: RunnableConfig
    checkpoint: Checkpoint
    metadata: CheckpointMetadata
    new_versions: ChannelVersions


class TaskWrites(NamedTuple):
    """A task's writes on their way to a saver."""

    config: RunnableConfig
    writes: list[Write]
    task_id: str
    task_path: str

    @property
    def checkpoint(self) -> str:
        return str(self.config["configurable"]["checkpoint_id"])


class ThreadSaver(Bridge):
    """A saver that converts the checkpoints of one graph's namespace. Those of its children pass through."""

    storage: RunStorage
    """The checkpoints as they are stored."""
    marks = LiveMarks()
    """The live values of the run, if this is a run's saver."""

    def __init__(self, saver: Saver, codec: Codec, around: Surroundings) -> None:
        """`saver` is whatever LangGraph would use: a store, a parent graph's `ThreadSaver`, or any other."""
        thread = around.configurable.get("thread_id")
        self.inner = self.storage = saver.storage if isinstance(saver, ThreadSaver) else storage_for(saver, thread)
        self.codec = codec
        self.opened: Opened | None = None
        """What the first read found."""
        self.run_marks: Values = {}
        """What is added to the metadata of each of the graph's checkpoints."""
        self._cache = saver if isinstance(saver, Store) and saver.exclusive else None
        """The store that remembers the thread's latest state."""
        self._first_input: Batch | None = None
        """The input of a thread that has no state yet. What it leaves out starts as a default."""
        self._stored_in: str = (around.configurable.get("checkpoint_ns") or "") if around.saver else ""
        self._namespace = without_task_ids(self._stored_in)
        self._head: Head | None = None
        self._heads: tuple[Head, ...] = ()
        """The latest few states, on which a task's writes are stored as patches."""
        self._converting = threading.RLock()
        """LangGraph saves a step's writes and its checkpoint side by side, and the second reuses the first's work."""

    @property
    def failure(self) -> BaseException | None:
        """The first error that a read or a save ended in, anywhere in the run."""
        return self.storage.failures[0] if self.storage.failures else None

    async def forward(self, mode: Mode, name: str, /, *args: object, **kwargs: object) -> Any:
        result = await self.storage.forward(mode, name, *args, **kwargs)
        return as_child_wrote(result, self.marks) if name == "get_delta_channel_history" else result

    async def on_get_tuple(self, mode: Mode, config: RunnableConfig) -> CheckpointTuple | None:
        saved: CheckpointTuple | None = await self.forward(mode, "get_tuple", config)
        return (
            await self._open(mode, config, saved)
            if self._is_own(config)
            else saved and as_child_stored(saved, self.marks)
        )

    async def on_list(self, mode: Mode, config: RunnableConfig, **options: object) -> list[CheckpointTuple]:
        """Of the graph's own checkpoints, all but the first may be `Unopened`."""
        found = await matching(mode, self.storage, config, options)
        history = History(self.storage, self.codec, found)
        return [
            await history.entry(mode, saved) if self._is_own(saved.config) else as_child_stored(saved, self.marks)
            for saved in found
        ]

    async def on_put(self, mode: Mode, *parts: Any) -> RunnableConfig:
        put = Put(*parts)
        if not self._is_own(put.config):
            put = put._replace(checkpoint=checkpoint_to_store(put.checkpoint, self.marks))
            return await self.forward(mode, "put", *put)  # type: ignore[no-any-return]
        with self.storage.noting_failure(), keeping(self.serde):
            if self.failure:
                raise self.failure
            metadata = cast(CheckpointMetadata, {**stamped(put.metadata, put.config), **self.run_marks})
            return await self._put(mode, put._replace(metadata=metadata))

    async def on_put_writes(self, mode: Mode, *parts: Any) -> None:
        pending = TaskWrites(*parts)
        if self._is_own(pending.config):
            await self._take(mode, pending)
        else:
            writes = writes_to_store(pending.writes, self.marks, self.codec.mask)
            await self.forward(mode, "put_writes", *pending._replace(writes=writes))

    async def flush(self, mode: Mode) -> None:
        """End the run or edit."""
        self.storage.heads.pop(self._stored_in, None)

    async def restate(self, mode: Mode, config: RunnableConfig) -> None:
        """Store what the reducers made of an unfinished step's writes, since a later version may not have them."""
        saved = await self.forward(mode, "get_tuple", config)
        if (
            saved
            and (link := self._link_at(saved.checkpoint["id"]))
            and (note := restated_step(self.codec, saved, link))
        ):
            await self.forward(mode, "put_writes", config, [(STEP, note.packed)], note.task, "")

    async def _open(self, mode: Mode, config: RunnableConfig, saved: CheckpointTuple | None) -> CheckpointTuple | None:
        return await self._read(mode, saved, runs=False, forks=bool(config["configurable"].get("checkpoint_id")))

    async def _read(
        self, mode: Mode, saved: CheckpointTuple | None, *, runs: bool, forks: bool
    ) -> CheckpointTuple | None:
        found, head = Opened(), None
        if saved is not None:
            with self.storage.noting_failure(), keeping(self.serde):
                link = await (await self._reader(mode, saved, runs=runs)).link(mode, saved)
                saved, head, found = await read_to_continue(
                    mode, self.storage, self.codec, saved, link, runs=runs, forks=forks
                )
        if self.opened is None:
            self.opened = found
            if saved and head:
                self._advance(saved.config, head)
        return saved and saved._replace(metadata=unstamped(saved.metadata))

    async def _reader(self, mode: Mode, saved: CheckpointTuple, *, runs: bool) -> RecordReader:
        if self._cache is None:
            return RecordReader(self.storage)
        return await self._cache.recall(mode, self.storage, saved) if runs else self._cache.reader(self.storage)

    async def _in_order(self, mode: Mode, saved: CheckpointTuple | None, *, forks: bool) -> CheckpointTuple | None:
        """The checkpoint that is about to be continued, such that what follows counts as the latest by any clock."""
        if saved is None:
            return None
        latest = saved
        if forks:
            where = {key: saved.config["configurable"][key] for key in ("thread_id", "checkpoint_ns")}
            latest = await self.forward(mode, "get_tuple", {"configurable": where}) or saved
        at = latest.config["configurable"]["checkpoint_id"]
        return saved._replace(checkpoint=followed_after(saved.checkpoint, at)) if is_ahead(at) else saved

    async def _put(self, mode: Mode, put: Put) -> RunnableConfig:
        config, checkpoint, metadata, new_versions = put._replace(checkpoint=without_mark(put.checkpoint))
        layout, storage, where = self.codec.definition.layout, self.storage, config["configurable"]
        head = self._head if self._head and self._head.link.id == where.get("checkpoint_id") else None
        parent, values = head.link if head else None, checkpoint["channel_values"].get(STATE, EMPTY)
        with self._converting:
            plain = dump_values(layout, values, head.known if head else EMPTY, parent, self._filled(head, values))
        apart: dict[str, bytes] = {}
        if storage.chains:
            lender = storage.lender_for(where["checkpoint_ns"], is_input=metadata["source"] == "input")
            record, link = next_record(parent, checkpoint["id"], layout.version, plain, lender)
        else:
            record, apart, link = standalone_record(
                checkpoint["id"], layout.version, plain, splits=storage.shares_values
            )
        channels = {
            name: record if name == STATE else self.codec.dump(name, value, link)
            for name, value in (checkpoint["channel_values"] | {STATE: values}).items()
        }
        # Some savers keep one value for each version, and these may be stored differently in every checkpoint.
        restated = (STATE, START, TASKS) if parent and parent.version != layout.version else (STATE, START)
        kept = head.apart.unchanged(apart) if head else {}
        stale = [name for name in restated if name in channels and name not in new_versions]
        versions = checkpoint["channel_versions"]
        if stale := stale + [name for name in apart if name not in kept]:
            new_versions = new_versions | dict.fromkeys(stale, self._unused_version(versions))
            versions = versions | new_versions
        stored = {**checkpoint, "channel_values": channels | apart, "channel_versions": versions | kept}
        result: RunnableConfig = await self.forward(mode, "put", config, stored, metadata, new_versions)
        self._advance(config, Head(link, values, EMPTY, Apart.of(stored) if apart else Apart()))
        self._note_input(checkpoint)
        if self._cache:
            self._cache.recent.keep(str(where["thread_id"]), link)
        return result

    def _note_input(self, checkpoint: Checkpoint) -> None:
        given = checkpoint["channel_values"].get(START)
        self._first_input = given if isinstance(given, Batch) and not checkpoint["channel_values"].get(STATE) else None

    def _filled(self, head: Head | None, values: Values) -> set[str]:
        """The fields that are about to be stored for the first time, with a default that nothing has written."""
        if self._first_input is not None:
            return values.keys() - {change.spec.name for change in self._first_input.changes}
        return {name for name, value in head.filled.items() if values.get(name) is value} if head else set()

    async def _take(self, mode: Mode, pending: TaskWrites) -> None:
        """Store a task's writes, now or later."""
        await self._put_writes(mode, pending)

    async def _put_writes(self, mode: Mode, pending: TaskWrites) -> None:
        head = self._head_at(pending.checkpoint)
        link, known = (head.link, head.known) if head else (None, EMPTY)
        with self.storage.noting_failure(), keeping(self.serde):  # LangGraph would report it only when the run ends.
            with self._converting:
                writes = [(channel, self.codec.dump(channel, value, link, known)) for channel, value in pending.writes]
            await self.forward(mode, "put_writes", *pending._replace(writes=writes))

    def _head_at(self, checkpoint_id: str) -> Head | None:
        for head in reversed(self._heads):
            if head.link.id == checkpoint_id:
                return head
        return None

    def _link_at(self, checkpoint_id: str) -> Link | None:
        return head.link if (head := self._head_at(checkpoint_id)) else None

    def _advance(self, config: RunnableConfig, head: Head) -> None:
        self._head, self._stored_in = head, config["configurable"].get("checkpoint_ns", "")
        self._heads = (*self._heads[-7:], head)
        self.storage.heads[self._stored_in] = head.link

    def _is_own(self, config: RunnableConfig | None) -> bool:
        namespace = config["configurable"].get("checkpoint_ns") or "" if config else ""
        return namespace == self._namespace or without_task_ids(namespace) == self._namespace

    def _unused_version(self, versions: ChannelVersions) -> str | float:
        version: str | float = self.get_next_version(max(versions.values(), default=None), None)
        return version if isinstance(version, str) else version - random.uniform(0.1, 0.9)
