"""How threads stand, newest first."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime
from math import isfinite

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT
from langgraph.constants import START

from schemakit.errors import StoredStateError, UpdateError
from schemakit.graph.checkpoints.reader import due_nodes, pauses_at
from schemakit.modes import Mode
from schemakit.storage.backends.catalog import Catalog, Label, Labels, Latest, Search
from schemakit.storage.backends.store import listed_id
from schemakit.storage.clock import first_id_at, time_of
from schemakit.storage.format.damage import as_read_error
from schemakit.storage.format.records import RecordReader

_WRITTEN_BY = {"paused": INTERRUPT, "failed": ERROR}
_CHUNK = 100
_RETRY = ["retry"]
"""What is due after a team has ended on a member's error, for a resume to start with."""


@dataclass(frozen=True)
class ThreadInfo:
    """A thread, as `Threads.list` gives it."""

    thread: str
    """The thread's id."""
    status: str
    """The last run's stop reason, or "paused", "failed", "unfinished" (running, or killed) or "unreadable"."""
    updated_at: datetime
    """When its latest step was stored, in UTC."""
    metadata: Labels
    """What its runs had in `config["metadata"]`. For each key, the latest value."""


@dataclass(frozen=True)
class Filters:
    """The arguments of a list, checked."""

    status: str | None = None
    metadata: Mapping[str, Label] | None = None
    before: datetime | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.status, str | None):
            raise UpdateError(f"status= takes one status, such as 'paused', not {self.status!r}.")
        if not isinstance(self.before, datetime | None):
            raise UpdateError(f"before= takes a datetime, such as a thread's updated_at, not {self.before!r}.")
        if self.limit is not None and (type(self.limit) is not int or self.limit < 0):
            raise UpdateError(f"limit= takes a whole number from 0, or None for all, not {self.limit!r}.")
        if not isinstance(self.metadata, Mapping | None):
            raise UpdateError(f"metadata= takes a dict, as in {{'user': 'ann'}}, not {self.metadata!r}.")
        for key, value in (self.metadata or {}).items():
            is_number = isinstance(value, int) or (isinstance(value, float) and isfinite(value))
            if not isinstance(key, str) or not (is_number or isinstance(value, str)):
                raise UpdateError(
                    f"no thread can have {key!r}: {value!r}, since only text, numbers and booleans in a run's "
                    "metadata are stored, under keys of text."
                )

    @property
    def search(self) -> Search:
        labels = {_as_stored(k): _as_stored(v) if isinstance(v, str) else v for k, v in (self.metadata or {}).items()}
        before = first_id_at(self.before) if self.before else None
        return Search(before, labels, _WRITTEN_BY.get(self.status or ""))


async def page(mode: Mode, catalog: Catalog, filters: Filters) -> list[ThreadInfo]:
    found: list[ThreadInfo] = []
    if filters.limit == 0:
        return found
    async with aclosing(_labelled(mode, catalog, filters.search, min(filters.limit or _CHUNK, _CHUNK))) as threads:
        async for latest, labels in threads:
            if (status := await _status(mode, catalog, latest)) and filters.status in (None, status):
                found.append(ThreadInfo(listed_id(latest.thread), status, time_of(latest.checkpoint), labels))
                if len(found) == filters.limit:
                    break
    return found


async def matching(mode: Mode, catalog: Catalog, search: Search) -> list[str]:
    """The stored ids of all the threads that a search finds, with none of them read."""
    if search.labels:
        return [latest.thread async for latest, _ in _labelled(mode, catalog, search, _CHUNK)]
    return [latest.thread async for batch in catalog.search(mode, search) for latest in batch]


def due_at(saved: CheckpointTuple) -> list[str]:
    """The nodes that were to run next."""
    channels = saved.checkpoint["channel_values"]
    return [START] if START in channels else due_nodes(channels.items())


def status_at(saved: CheckpointTuple, state: Mapping[str, object]) -> str:
    reason = state.get("stop_reason")
    if reason == "child_failed" and due_at(saved) == _RETRY:
        return "child_failed"
    return _unfinished(saved) or (reason if reason and isinstance(reason, str) else "completed")


def _unfinished(saved: CheckpointTuple) -> str | None:
    if pauses_at(saved):
        return "paused"
    if not due_at(saved):
        return None
    return "failed" if any(channel == ERROR for _, channel, _ in saved.pending_writes or ()) else "unfinished"


async def _labelled(mode: Mode, catalog: Catalog, search: Search, chunk: int) -> AsyncGenerator[tuple[Latest, Labels]]:
    async with aclosing(catalog.search(mode, search)) as batches:
        async for batch in batches:
            for start in range(0, len(batch), chunk):
                some = batch[start : start + chunk]
                labels = await catalog.labels(mode, [latest.thread for latest in some])
                for latest in some:
                    if all(_is_same(value, labels[latest.thread].get(key)) for key, value in search.labels.items()):
                        yield latest, labels[latest.thread]


async def _status(mode: Mode, catalog: Catalog, latest: Latest) -> str | None:
    """None if the thread has been deleted since it was found. One that cannot be read does not hide the others."""
    config = {"configurable": {"thread_id": latest.thread, "checkpoint_ns": ""}}
    for _ in range(2):  # A compaction may take a record's base away between two reads.
        try:
            if (saved := await mode.method(catalog.saver, "get_tuple", config)) is None:
                return None
            needs_state = not _unfinished(saved) or due_at(saved) == _RETRY
            link = await RecordReader(catalog.saver).link(mode, saved) if needs_state else None
            return status_at(saved, link.plain if link else {})
        except Exception as error:
            if not isinstance(as_read_error(error, latest.thread), StoredStateError):
                raise
    return "unreadable"


def _is_same(wanted: Label, found: Label | None) -> bool:
    """As in JSON, true is not 1."""
    return wanted == found and isinstance(wanted, bool) == isinstance(found, bool)


def _as_stored(text: str) -> str:
    return text.replace("\0", "").encode(errors="ignore").decode()
