"""The wrapper that one run puts around its saver. It stores changes as plain data, and gives back typed values."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from schemakit.graph.gate import EMPTY
from schemakit.graph.storage.bridge import Bridge
from schemakit.graph.storage.checkpoints import Codec, Opened, opened
from schemakit.graph.storage.foreign import moved_in
from schemakit.graph.storage.log import STATE, Link, Plain, Reader, next_record
from schemakit.graph.storage.values import dump_values, load_values
from schemakit.graph.storage.writes import outbox_changes, outbox_entry
from schemakit.graph.upstream import recast_checkpoint_ns, was_triggered
from schemakit.modes import Mode
from schemakit.schema.layout import OUTBOX, Values


class ThreadSaver(Bridge):
    """Converts the checkpoints of one graph's namespace. Those of its children pass through as they are."""

    def __init__(self, inner: BaseCheckpointSaver[Any], codec: Codec, namespace: str) -> None:
        super().__init__(inner)
        self.raw = Bridge(inner)
        self.codec = codec
        self.opened: Opened | None = None
        """What the first read found."""
        self.on_open: Callable[[Opened], None] | None = None
        self.hold_lone_writes = False
        """Keep back the writes of a step's only task. The checkpoint that follows at once holds them anyway."""
        self.worth_storing: Callable[[], bool] = lambda: True
        self.first_save: Future[None] = Future()
        self._namespace = recast_checkpoint_ns(namespace)
        self._head: tuple[Link, Values] | None = None
        self._held: dict[str, tuple[Any, ...]] = {}
        self._saved_early: set[str] = set()
        self.failure: BaseException | None = None
        """The error that a read or a save of this graph's own ended in."""

    async def on_get_tuple(self, mode: Mode, config: Any) -> Any:
        saved = await self.forward(mode, "get_tuple", config)
        return await self._open(mode, saved) if self._is_own(config) else saved

    async def on_list(self, mode: Mode, config: Any, **options: Any) -> Any:
        found: list[CheckpointTuple] = await self.forward(mode, "list", config, **options)
        if self.on_open and self.opened is None and self._is_own(config):  # A replayed subgraph opens this way.
            return list(filter(None, [await self._open(mode, next(iter(found), None))]))
        reader, newer = Reader(self.raw, found), None
        for at, saved in enumerate(found):
            if self._is_own(saved.config):
                found[at], head = await self._load(mode, reader, saved, newer)
                newer = head and (head[0].plain, head[1])
        return found

    async def on_put(self, mode: Mode, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        if not self._is_own(config):
            return await self.forward(mode, "put", config, checkpoint, metadata, new_versions)
        if self.failure:
            raise self.failure
        if not self.worth_storing():
            return config
        try:
            with self._noting_failure():
                return await self._put(mode, config, checkpoint, metadata, new_versions)
        finally:
            if not self.first_save.done():
                self.first_save.set_exception(self.failure) if self.failure else self.first_save.set_result(None)

    async def _put(self, mode: Mode, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        layout = self.codec.program.layout
        parent, known = self._head or (None, EMPTY)
        if parent and parent.id != config["configurable"].get("checkpoint_id"):
            parent, known = None, EMPTY
        values = checkpoint["channel_values"].get(STATE, EMPTY)
        plain = dump_values(layout, values, known, parent.plain if parent else {})
        record, link = next_record(parent, checkpoint["id"], layout.version, plain)
        channels = {
            name: record if name == STATE else self.codec.dump(name, value, link)
            for name, value in (checkpoint["channel_values"] | {STATE: values}).items()
        }
        stored = {**checkpoint, "channel_values": channels}
        if STATE not in new_versions:  # Some savers keep one value for each version, and every record is different.
            new_versions = {**new_versions, STATE: self._unused_version(checkpoint["channel_versions"])}
            stored["channel_versions"] = checkpoint["channel_versions"] | new_versions
        result = await self.forward(mode, "put", config, stored, metadata, new_versions)
        self._head = link, values
        for superseded in [at for at in list(self._held) if at < link.id]:
            del self._held[superseded]
        return result

    async def on_put_writes(self, mode: Mode, config: Any, writes: Any, task_id: str, task_path: str) -> Any:
        if not self._is_own(config):
            await self.forward(mode, "put_writes", config, writes, task_id, task_path)
        elif task_id in self._saved_early:
            self._saved_early.remove(task_id)
        elif self.hold_lone_writes and was_triggered(task_path) and writes[0][0] == STATE:
            self._held[config["configurable"]["checkpoint_id"]] = (config, writes, task_id, task_path)
        elif self.worth_storing():
            await self._put_writes(mode, config, writes, task_id, task_path)

    async def save_early(self, mode: Mode, config: Any, writes: Any, task_id: str, task_path: str) -> None:
        """Store a task's writes from the task itself. LangGraph would queue them behind the tasks yet to run."""
        await self._put_writes(mode, config, writes, task_id, task_path)
        self._saved_early.add(task_id)

    async def flush(self, mode: Mode) -> None:
        """Store the writes that were kept back for a checkpoint that never came."""
        if self._head and (held := self._held.pop(self._head[0].id, None)) and not self.failure:
            await self._put_writes(mode, *held)

    async def _put_writes(self, mode: Mode, config: Any, writes: Any, task_id: str, task_path: str) -> None:
        head = self._head
        link = head[0] if head and head[0].id == config["configurable"]["checkpoint_id"] else None
        with self._noting_failure():  # LangGraph would report it only when the run ends.
            stored = [(channel, self.codec.dump(channel, value, link)) for channel, value in writes]
            await self.forward(mode, "put_writes", config, stored, task_id, task_path)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = error
            raise

    async def _open(self, mode: Mode, saved: CheckpointTuple | None) -> CheckpointTuple | None:
        found, head = Opened(), None
        if saved is not None:
            with self._noting_failure():
                saved, head = await self._load(mode, Reader(self.raw), saved, None)
                saved, found = opened(self.codec.program, saved)
        if self.opened is None:
            self.opened, self._head = found, head
            if self.on_open:
                self.on_open(found)
        return saved

    async def _load(
        self, mode: Mode, reader: Reader, saved: CheckpointTuple, newer: tuple[Plain, Values] | None
    ) -> tuple[CheckpointTuple, tuple[Link, Values] | None]:
        layout = self.codec.program.layout
        link = await reader.link(mode, saved)
        load = self.codec.load
        pending = saved.pending_writes or []
        if link is None:
            ours = [(task, channel, load(channel, value, None)) for task, channel, value in pending]
            return await moved_in(mode, self.raw, layout, saved._replace(pending_writes=ours)), None
        values, known = load_values(layout, link, newer)
        if link.version != layout.version and (outbox := values.get(OUTBOX.name)):
            values[OUTBOX.name] = [list(layout.held), *map(outbox_entry, outbox_changes(layout, outbox, link))]
        channels = {
            name: (values or EMPTY) if name == STATE else load(name, value, link)
            for name, value in saved.checkpoint["channel_values"].items()
        }
        checkpoint: Any = {**saved.checkpoint, "channel_values": channels}
        writes = [(task, channel, load(channel, value, link)) for task, channel, value in pending]
        return saved._replace(checkpoint=checkpoint, pending_writes=writes), (link, known)

    def _is_own(self, config: Any) -> bool:
        namespace = config["configurable"].get("checkpoint_ns") or "" if config else ""
        return namespace == self._namespace or recast_checkpoint_ns(namespace) == self._namespace

    def _unused_version(self, versions: dict[str, Any]) -> Any:
        latest = max(versions.values(), default=None)
        version = self.inner.get_next_version(latest, None)
        return version if isinstance(version, str) else version - random.uniform(0.1, 0.9)
