"""The saver that one graph sees. It stores changes as plain data, and gives back typed values."""

import random
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.constants import START

from schemakit.graph.checkpoints.codec import Codec
from schemakit.graph.checkpoints.memory import stamped, unstamped
from schemakit.graph.checkpoints.reader import Head, read_history, read_to_continue
from schemakit.graph.definition import Opened
from schemakit.graph.upstream import Surroundings, Write, without_task_ids
from schemakit.modes import Mode
from schemakit.storage.backends.bridge import Bridge
from schemakit.storage.backends.store import Store
from schemakit.storage.format.pruning import marked
from schemakit.storage.format.records import STATE, Link, RecordReader, next_record
from schemakit.storage.format.values import dump_values
from schemakit.storage.run_storage import RunStorage, storage_for
from schemakit.writes.draft import EMPTY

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

    def __init__(self, saver: Saver, codec: Codec, around: Surroundings) -> None:
        """`saver` is whatever LangGraph would use: a store, a parent graph's `ThreadSaver`, or any other."""
        store = saver if isinstance(saver, Store) else None
        if store:
            saver = store.for_thread(str(around.configurable.get("thread_id")))
        self.inner = self.storage = saver.storage if isinstance(saver, ThreadSaver) else storage_for(saver)
        if store:
            self.storage.lane = store.lane
        self.codec = codec
        self.opened: Opened | None = None
        """What the first read found."""
        self._recent = store.recent if store else None
        self._stored_in: str = (around.configurable.get("checkpoint_ns") or "") if around.saver else ""
        self._namespace = without_task_ids(self._stored_in)
        self._head: Head | None = None
        self._links: tuple[Link, ...] = ()
        """The latest few states, on which a task's writes are stored as patches."""

    @property
    def failure(self) -> BaseException | None:
        """The first error that a read or a save ended in, anywhere in the run."""
        return self.storage.failures[0] if self.storage.failures else None

    async def forward(self, mode: Mode, name: str, /, *args: object, **kwargs: object) -> Any:
        return await self.storage.forward(mode, name, *args, **kwargs)

    async def on_get_tuple(self, mode: Mode, config: RunnableConfig) -> CheckpointTuple | None:
        saved: CheckpointTuple | None = await self.forward(mode, "get_tuple", config)
        return await self._open(mode, config, saved) if self._is_own(config) else saved

    async def on_list(self, mode: Mode, config: RunnableConfig, **options: object) -> list[CheckpointTuple]:
        return await read_history(mode, self.storage, self.codec, config, self._is_own, options)

    async def on_put(self, mode: Mode, *parts: Any) -> RunnableConfig:
        put = Put(*parts)
        if not self._is_own(put.config):
            return await self.forward(mode, "put", *put)  # type: ignore[no-any-return]
        with self.storage.noting_failure():
            if self.failure:
                raise self.failure
            return await self._put(mode, put._replace(metadata=stamped(put.metadata, put.config)))

    async def on_put_writes(self, mode: Mode, *parts: Any) -> None:
        pending = TaskWrites(*parts)
        await (self._take(mode, pending) if self._is_own(pending.config) else self.forward(mode, "put_writes", *parts))

    async def flush(self, mode: Mode) -> None:
        """End the run or edit."""
        self.storage.heads.pop(self._stored_in, None)

    async def _open(self, mode: Mode, config: RunnableConfig, saved: CheckpointTuple | None) -> CheckpointTuple | None:
        return await self._read(mode, saved, runs=False, forks=bool(config["configurable"].get("checkpoint_id")))

    async def _read(
        self, mode: Mode, saved: CheckpointTuple | None, *, runs: bool, forks: bool
    ) -> CheckpointTuple | None:
        found, head = Opened(), None
        if saved is not None:
            thread, reader = str(saved.config["configurable"]["thread_id"]), RecordReader(self.storage)
            with self.storage.noting_failure():
                known = self._recent.link_of(thread, saved) if self._recent and runs else None
                link = await (reader.still_rooted(mode, saved, known) if known else reader.link(mode, saved))
                saved, head, found = await read_to_continue(
                    mode, self.storage, self.codec, saved, link, runs=runs, forks=forks
                )
        if self.opened is None:
            self.opened = found
            if saved and head:
                self._advance(saved.config, head)
        return saved and saved._replace(metadata=unstamped(saved.metadata))

    async def _put(self, mode: Mode, put: Put) -> RunnableConfig:
        config, checkpoint, metadata, new_versions = put
        layout, storage, where = self.codec.definition.layout, self.storage, config["configurable"]
        parent, known = self._head or (None, EMPTY)
        if parent and parent.id != where.get("checkpoint_id"):
            parent, known = None, EMPTY
        values = checkpoint["channel_values"].get(STATE, EMPTY)
        plain = dump_values(layout, values, known, parent.plain if parent else {})
        base, lender = None if storage.shallow else parent, storage.lender_for(where["checkpoint_ns"])
        record, link = next_record(base, checkpoint["id"], layout.version, plain, lender)
        channels = {
            name: record if name == STATE else self.codec.dump(name, value, link)
            for name, value in (checkpoint["channel_values"] | {STATE: values}).items()
        }
        stored = {**checkpoint, "channel_values": channels}
        # Some savers keep one value for each version, and these two are stored differently in every checkpoint.
        if stale := [name for name in (STATE, START) if name in channels and name not in new_versions]:
            new_versions = new_versions | dict.fromkeys(stale, self._unused_version(checkpoint["channel_versions"]))
            stored["channel_versions"] = checkpoint["channel_versions"] | new_versions
        metadata = marked(metadata, link) if storage.prunes else metadata
        result: RunnableConfig = await self.forward(mode, "put", config, stored, metadata, new_versions)
        self._advance(config, Head(link, values))
        if self._recent:
            self._recent.keep(str(where["thread_id"]), record, link)
        return result

    async def _take(self, mode: Mode, pending: TaskWrites) -> None:
        """Store a task's writes, now or later."""
        await self._put_writes(mode, pending)

    async def _put_writes(self, mode: Mode, pending: TaskWrites) -> None:
        link = next((link for link in self._links if link.id == pending.checkpoint), None)
        with self.storage.noting_failure():  # LangGraph would report it only when the run ends.
            writes = [(channel, self.codec.dump(channel, value, link)) for channel, value in pending.writes]
            await self.forward(mode, "put_writes", *pending._replace(writes=writes))

    def _advance(self, config: RunnableConfig, head: Head) -> None:
        self._head, self._stored_in = head, config["configurable"].get("checkpoint_ns", "")
        self._links = (*self._links[-7:], head.link)
        self.storage.heads[self._stored_in] = head.link

    def _is_own(self, config: RunnableConfig | None) -> bool:
        namespace = config["configurable"].get("checkpoint_ns") or "" if config else ""
        return namespace == self._namespace or without_task_ids(namespace) == self._namespace

    def _unused_version(self, versions: ChannelVersions) -> str | float:
        version: str | float = self.get_next_version(max(versions.values(), default=None), None)
        return version if isinstance(version, str) else version - random.uniform(0.1, 0.9)
