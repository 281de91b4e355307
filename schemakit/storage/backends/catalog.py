"""What a saver cannot do for itself: find threads by recency, and replace a thread's checkpoints in one step."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointMetadata
from langgraph.checkpoint.serde.base import SerializerProtocol

from schemakit.errors import SchemaError
from schemakit.modes import Mode
from schemakit.storage.format.records import listed

Label = str | int | float | bool
Labels = dict[str, Label]
"""What a thread's runs had in `config["metadata"]`."""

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
    revised: Mapping[bytes, bytes | None]
    """The new value for each of its pending writes that changes, by the old one. None drops the write."""

    def config(self, thread: str) -> RunnableConfig:
        return {"configurable": {"thread_id": thread, "checkpoint_ns": self.namespace}}

    def rewritten(self, serde: SerializerProtocol, stored: tuple[str, bytes]) -> tuple[str, bytes] | None:
        """What becomes of one of its pending writes, as the saver has it."""
        if not self.revised or not isinstance(old := serde.loads_typed(stored), bytes) or old not in self.revised:
            return stored
        return None if (new := self.revised[old]) is None else serde.dumps_typed(new)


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
        """Leave the thread with these checkpoints and their writes, or else as it was. The caller holds its lock."""
        raise SchemaError(
            "compact needs threads in memory, in a SQLite file or in PostgreSQL, and cannot replace a thread's "
            "checkpoints in one step on this saver."
        )

    async def scrub(self, mode: Mode) -> None:
        """Clear what has been deleted out of the database's files, where a client can."""

    async def _latest(self, mode: Mode) -> dict[str, str]:
        latest: dict[str, str] = {}
        for saved in await listed(mode, self.saver, None):
            if not (where := saved.config["configurable"]).get("checkpoint_ns"):
                thread = str(where["thread_id"])
                latest[thread] = max(latest.get(thread, ""), where["checkpoint_id"])
        return latest


def labels_in(oldest_first: Iterable[Mapping[str, object]]) -> Labels:
    """The latest value for each key in the metadata of a thread's checkpoints, apart from the libraries' own."""
    merged = {key: value for metadata in oldest_first for key, value in metadata.items()}
    return {
        key: value
        for key, value in merged.items()
        if isinstance(value, Label) and key not in _BOOKKEEPING and not key.startswith("schemakit_")
    }
