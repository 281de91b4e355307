"""What a saver cannot do for itself: find threads by recency, and replace a thread's checkpoints in one step."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, Checkpoint, CheckpointMetadata
from langgraph.checkpoint.serde.base import SerializerProtocol

from schemakit.errors import StoredStateError
from schemakit.modes import Mode
from schemakit.storage.format.records import listed

Label = str | int | float | bool
Labels = dict[str, Label]
"""What a thread's runs had in `config["metadata"]`."""

DROPPED: Any = object()
"""Stands for a write or an item that is to go."""

ADDED = "00000000-0000-0000-0000-0000000000de"
"""The task of the writes that a survivor gains."""

_BOOKKEEPING = ("source", "step", "ls_integration")


class Latest(NamedTuple):
    """A thread's latest checkpoint. Threads sort by it."""

    checkpoint: str
    thread: str


@dataclass(frozen=True)
class Search:
    """The threads that are wanted."""

    before: str | None = None
    """An id that the latest checkpoint's must sort before."""
    labels: Labels = field(default_factory=dict)
    channel: str | None = None
    """One to which the latest checkpoint must have a pending write."""


class Survivor(NamedTuple):
    """A checkpoint as it is to be stored once all the others are gone."""

    namespace: str
    checkpoint: Checkpoint
    metadata: CheckpointMetadata
    revise: Callable[[str, Any], Any]
    """Given a pending write's channel and value, gives its new value or `DROPPED`."""
    parent: str | None = None
    added: Sequence[tuple[str, Any]] = ()
    """New pending writes, in their order."""

    def config(self, thread: str) -> RunnableConfig:
        """What to `put` it with."""
        return _config(thread, self.namespace, self.parent)

    def own_config(self, thread: str) -> RunnableConfig:
        return _config(thread, self.namespace, self.checkpoint["id"])

    def rewritten(self, serde: SerializerProtocol, channel: str, stored: tuple[str, bytes]) -> tuple[str, bytes] | None:
        """What becomes of one of its pending writes, as the saver has it."""
        new = self.revise(channel, old := serde.loads_typed(stored))
        return stored if new is old else None if new is DROPPED else serde.dumps_typed(new)


class Entry(NamedTuple):
    """A checkpoint with all its pending writes, each as its task, channel and value."""

    namespace: str
    parent: str | None
    checkpoint: Checkpoint
    metadata: CheckpointMetadata
    writes: Sequence[Sequence[Any]]


class Catalog:
    """The threads of one saver. This base class knows only the saver's public methods, and so reads it whole."""

    def __init__(self, saver: BaseCheckpointSaver[Any]) -> None:
        self.saver = saver

    async def index(self, mode: Mode, search: Search) -> None:
        """Make what speeds the search up, if the database allows it."""

    async def search(self, mode: Mode, search: Search) -> AsyncGenerator[list[Latest]]:
        """Batches of threads, newest first. Some may lack the labels or the write, but none that has them is missed."""
        found = sorted((Latest(at, thread) for thread, at in (await self._latest(mode)).items()), reverse=True)
        yield [each for each in found if search.before is None or each.checkpoint < search.before]

    async def labels(self, mode: Mode, threads: Sequence[str]) -> dict[str, Labels]:
        labels = {}
        for thread in threads:
            found = await listed(mode, self.saver, {"configurable": {"thread_id": thread, "checkpoint_ns": ""}})
            labels[thread] = labels_in(each.metadata for each in sorted(found, key=lambda it: it.checkpoint["id"]))
        return labels

    async def last_written(self, mode: Mode, thread: str) -> str | None:
        """The id of the latest checkpoint of the thread or any of its children."""
        found = await listed(mode, self.saver, {"configurable": {"thread_id": thread}})
        return max((saved.checkpoint["id"] for saved in found), default=None)

    async def replace(self, mode: Mode, thread: str, survivors: Sequence[Survivor]) -> None:
        """Leave the thread with these checkpoints and their writes. The caller holds its lock.

        A subclass does so in one step, or not at all. This serves a database that would not outlive a kill anyway.
        """
        await rewrite(mode, self.saver, thread, await self._rows(mode, thread, survivors))

    async def scrub(self, mode: Mode) -> None:
        """Clear what has been deleted out of the database's files, where a client can."""

    async def _rows(self, mode: Mode, thread: str, survivors: Sequence[Survivor]) -> list[Entry]:
        rows = []
        for each in survivors:
            saved = await mode.method(self.saver, "get_tuple", each.own_config(thread))
            revised = [(task, to, each.revise(to, value)) for task, to, value in (saved and saved.pending_writes) or ()]
            writes = [write for write in revised if write[2] is not DROPPED] + [(ADDED, *write) for write in each.added]
            if each.parent and any(channel not in WRITES_IDX_MAP for _, channel, _ in writes):
                raise StoredStateError(
                    f"thread {thread!r} has a DeltaChannel and an unfinished step, and this saver does not tell in "
                    "which order that step's writes are to be replayed. Compact it once the step has ended."
                )
            rows.append(Entry(each.namespace, each.parent, each.checkpoint, each.metadata, writes))
        return rows

    async def _latest(self, mode: Mode) -> dict[str, str]:
        latest: dict[str, str] = {}
        for saved in await listed(mode, self.saver, None):
            if not (where := saved.config["configurable"]).get("checkpoint_ns"):
                thread = str(where["thread_id"])
                latest[thread] = max(latest.get(thread, ""), where["checkpoint_id"])
        return latest


async def rewrite(mode: Mode, saver: BaseCheckpointSaver[Any], thread: str, rows: Sequence[Entry]) -> None:
    await mode.method(saver, "delete_thread", thread)
    await store_rows(mode, saver, thread, rows)


async def store_rows(mode: Mode, saver: BaseCheckpointSaver[Any], thread: str, rows: Sequence[Entry]) -> None:
    """A saver numbers a task's writes by their positions, apart from its pauses, answers and errors."""
    for namespace, parent, checkpoint, metadata, writes in rows:
        config = _config(thread, namespace, parent)
        await mode.method(saver, "put", config, checkpoint, metadata, checkpoint["channel_versions"])
        calls: dict[tuple[str, bool], list[tuple[str, Any]]] = {}
        for task, channel, value in writes:
            calls.setdefault((task, channel in WRITES_IDX_MAP), []).append((channel, value))
        for (task, _), some in calls.items():
            await mode.method(saver, "put_writes", _config(thread, namespace, checkpoint["id"]), some, task)


def _config(thread: str, namespace: str, checkpoint: str | None) -> RunnableConfig:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": checkpoint}}


def labels_in(oldest_first: Iterable[Mapping[str, object]]) -> Labels:
    """The latest value for each key in the metadata of a thread's checkpoints, apart from the libraries' own."""
    merged = {key: value for metadata in oldest_first for key, value in metadata.items()}
    return {
        key: value
        for key, value in merged.items()
        if isinstance(value, Label) and key not in _BOOKKEEPING and not key.startswith("schemakit_")
    }
