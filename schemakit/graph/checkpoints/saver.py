"""The wrapper that one run puts around its saver. It stores changes as plain data, and gives back typed values."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.constants import START

from schemakit.graph.checkpoints.codec import ANSWERS, Codec, Opened
from schemakit.graph.checkpoints.reader import Head, read_history, read_to_continue
from schemakit.graph.upstream import RESUME, recast_checkpoint_ns, was_triggered
from schemakit.modes import Mode
from schemakit.storage.access import Access, access_to, wait_for_clock
from schemakit.storage.backends.bridge import Bridge
from schemakit.storage.backends.recent import Recent
from schemakit.storage.format.pruning import marked
from schemakit.storage.format.records import STATE, Link, Reader, gone, next_record
from schemakit.storage.format.values import dump_values
from schemakit.writes.draft import EMPTY


class _Writes(NamedTuple):
    config: Any
    writes: Any
    task_id: str
    task_path: str

    @property
    def checkpoint(self) -> Any:
        return self.config["configurable"]["checkpoint_id"]


class ThreadSaver(Bridge):
    """Converts the checkpoints of one graph's namespace. Those of its children pass through as they are."""

    inner: Access
    """The checkpoints as they are stored."""

    def __init__(self, inner: BaseCheckpointSaver[Any], codec: Codec, namespace: str) -> None:
        self.inner = access_to(inner)
        self.codec = codec
        self.opened: Opened | None = None
        """What the first read found."""
        self.on_open: Callable[[Opened], dict[str, Any] | None] | None = None
        """Set for a run, and not for a mere read. It gives the answers that must outlive a crash."""
        self.hold_lone_writes = False
        """Keep back the writes of a step's only task. The checkpoint that follows at once holds them anyway."""
        self.worth_storing: Callable[[], bool] = lambda: True
        self.first_save: Future[None] | None = None
        """Set by a run that waits for its input to be stored."""
        self.recent: Recent | None = None
        """Set for a thread's root graph."""
        self._namespace = recast_checkpoint_ns(namespace)
        self._stored_in = namespace
        self._head: Head | None = None
        self._links: tuple[Link, ...] = ()
        self._held: dict[str, _Writes] = {}
        self._answers: _Writes | None = None
        self._saved_early: set[str] = set()
        self._stored = ""
        """The id of the latest checkpoint that is stored."""
        self._ahead: list[_Writes] = []
        """Writes that have overtaken their checkpoint. They wait for it, to be stored as patches on its state."""
        self._ordering = threading.Lock()

    @property
    def failure(self) -> BaseException | None:
        """The first error that a read or a save ended in, anywhere in the run."""
        return self.inner.failures[0] if self.inner.failures else None

    async def forward(self, mode: Mode, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return await self.inner.forward(mode, name, *args, **kwargs)

    async def on_get_tuple(self, mode: Mode, config: Any) -> Any:
        saved = await self.forward(mode, "get_tuple", config)
        if not self._is_own(config):
            return saved
        where = config["configurable"]
        if self.on_open and saved:
            with self.inner.noting_failure():
                await wait_for_clock(mode, saved)
            if self.opened and where.get("checkpoint_id", "") is None:  # A fork only asks whether it is the latest.
                return saved
        elif self.on_open and self._namespace and where.get("checkpoint_id"):  # The child's memory would start afresh.
            with self.inner.noting_failure():
                raise gone(where["checkpoint_id"], where["thread_id"])
        return await self._open(mode, saved, forks=bool(where.get("checkpoint_id")))

    async def on_list(self, mode: Mode, config: Any, **options: Any) -> Any:
        if self.on_open and self.opened is None and self._is_own(config):  # A replayed subgraph opens this way.
            found = await self.forward(mode, "list", config, **options)
            return list(filter(None, [await self._open(mode, next(iter(found), None), forks=True)]))
        return await read_history(mode, self.inner, self.codec, config, self._is_own, options)

    async def on_put(self, mode: Mode, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        if not self._is_own(config):
            return await self.forward(mode, "put", config, checkpoint, metadata, new_versions)
        try:
            with self.inner.noting_failure():
                if self.failure:
                    raise self.failure
                if not self.worth_storing():
                    return config
                return await self._put(mode, config, checkpoint, metadata, new_versions)
        finally:
            if self.first_save and not self.first_save.done():
                self.first_save.set_exception(self.failure) if self.failure else self.first_save.set_result(None)

    async def on_put_writes(self, mode: Mode, config: Any, writes: Any, task_id: str, task_path: str) -> Any:
        pending = _Writes(config, writes, task_id, task_path)
        if not self._is_own(config):
            await self.forward(mode, "put_writes", *pending)
        elif task_id in self._saved_early:
            self._saved_early.remove(task_id)
        elif self.hold_lone_writes and was_triggered(task_path) and writes[0][0] == STATE:
            self._held[pending.checkpoint] = pending
        elif self.worth_storing():
            with self._ordering:
                if pending.checkpoint > self._stored:
                    return self._ahead.append(pending)
            await self._put_writes(mode, pending)
        return None

    async def save_early(self, mode: Mode, config: Any, writes: Any, task_id: str, task_path: str) -> None:
        """Store a task's writes from the task itself. LangGraph would queue them behind the tasks yet to run."""
        await self._put_writes(mode, _Writes(config, writes, task_id, task_path))
        self._saved_early.add(task_id)

    async def flush(self, mode: Mode) -> None:
        """End the run: store the writes that were kept back for a checkpoint that never came."""
        self.inner.heads.pop(self._stored_in, None)
        if self._answers and self._answers.checkpoint == self._stored and not self.failure:
            await self._put_writes(mode, self._answers._replace(writes=[(RESUME, {})]))  # One may have been refused.
        if held := self._held.pop(self._stored, None):
            await self._put_writes(mode, held)
        while self._ahead and not self.failure:
            await self._put_writes(mode, self._ahead.pop(0))

    def close(self) -> None:
        """Let go of the run, which has nothing more to store."""
        self.on_open, self.worth_storing, self.codec = None, lambda: False, Codec(self.codec.program)

    async def _put(self, mode: Mode, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        layout = self.codec.program.layout
        parent, known = self._head or (None, EMPTY)
        if parent and parent.id != config["configurable"].get("checkpoint_id"):
            parent, known = None, EMPTY
        values = checkpoint["channel_values"].get(STATE, EMPTY)
        plain = dump_values(layout, values, known, parent.plain if parent else {})
        lender = self.inner.lender_for(config["configurable"]["checkpoint_ns"])
        base = None if self.inner.shallow else parent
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
        metadata = marked(metadata, link) if self.inner.prunes else metadata
        result = await self.forward(mode, "put", config, stored, metadata, new_versions)
        self._advance(config, Head(link, values))
        if self.recent:
            self.recent.keep(str(config["configurable"]["thread_id"]), record, link)
        for superseded in [at for at in list(self._held) if at < link.id]:
            del self._held[superseded]
        while pending := self._next_due(link.id):
            await self._put_writes(mode, pending)
        return result

    def _advance(self, config: Any, head: Head) -> None:
        self._head, self._stored_in = head, config["configurable"].get("checkpoint_ns", "")
        self._links = (*self._links[-7:], head.link)
        self.inner.heads[self._stored_in] = head.link

    def _next_due(self, stored: str) -> _Writes | None:
        with self._ordering:
            for at, pending in enumerate(self._ahead):
                if pending.checkpoint <= stored:
                    return self._ahead.pop(at)
            self._stored = stored
        return None

    async def _put_writes(self, mode: Mode, pending: _Writes) -> None:
        link = next((link for link in self._links if link.id == pending.checkpoint), None)
        with self.inner.noting_failure():  # LangGraph would report it only when the run ends.
            writes = [(channel, self.codec.dump(channel, value, link)) for channel, value in pending.writes]
            await self.forward(mode, "put_writes", *pending._replace(writes=writes))

    async def _open(self, mode: Mode, saved: CheckpointTuple | None, *, forks: bool) -> CheckpointTuple | None:
        found, head = Opened(), None
        if saved is not None:
            thread = str(saved.config["configurable"]["thread_id"])
            with self.inner.noting_failure():
                known = self.recent.link_of(thread, saved) if self.recent and self.on_open else None
                reader = Reader(self.inner)
                link = await (reader.still_rooted(mode, saved, known) if known else reader.link(mode, saved))
                saved, head, found = await read_to_continue(
                    mode, self.inner, self.codec, saved, link, runs=bool(self.on_open), forks=forks
                )
        if self.opened is None:
            self.opened, self._stored = found, saved.checkpoint["id"] if saved else ""
            if saved and head:
                self._advance(saved.config, head)
            if self.on_open and (answers := self.on_open(found)) and saved:
                self._answers = _Writes(saved.config, [(RESUME, answers)], ANSWERS, "")
                await self._put_writes(mode, self._answers)
        return saved

    def _is_own(self, config: Any) -> bool:
        namespace = config["configurable"].get("checkpoint_ns") or "" if config else ""
        return namespace == self._namespace or recast_checkpoint_ns(namespace) == self._namespace

    def _unused_version(self, versions: dict[str, Any]) -> Any:
        version = self.get_next_version(max(versions.values(), default=None), None)
        return version if isinstance(version, str) else version - random.uniform(0.1, 0.9)
