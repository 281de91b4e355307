"""Finding and compacting threads in memory."""

from __future__ import annotations

import threading
from bisect import bisect_left, insort
from collections.abc import AsyncGenerator, Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver

from schemakit.modes import Mode
from schemakit.storage.backends.catalog import ADDED, Catalog, Labels, Latest, Search, Survivor, labels_in

_BATCH = 256


class SaverCatalog(Catalog):
    """The threads of one of LangGraph's savers in memory, which anyone may write to."""

    def __init__(self, saver: BaseCheckpointSaver[Any], memory: InMemorySaver) -> None:
        super().__init__(saver)
        self._memory = memory

    async def labels(self, mode: Mode, threads: Sequence[str]) -> dict[str, Labels]:
        return {thread: _labels_of(self._memory, thread) for thread in threads}

    async def replace(self, mode: Mode, thread: str, survivors: Sequence[Survivor]) -> None:
        saver, staged = self._memory, _staged(self._memory, thread, survivors)
        saver.blobs.update(staged.blobs)
        saver.writes.update(staged.writes)
        saver.storage[thread] = staged.storage[thread]
        for old, new in ((saver.blobs, staged.blobs), (saver.writes, staged.writes)):
            _drop_others(old, new, thread)

    async def _latest(self, mode: Mode) -> dict[str, str]:
        return {str(each): at for each in list(self._memory.storage) if (at := _latest_in(self._memory, each))}


class _Entry(NamedTuple):
    """One thread as it was when it was last indexed."""

    latest: Latest
    labels: Labels
    terms: set[Hashable]
    """What it is found by: each label, each channel with a pending write, and None."""


class ThreadIndex:
    """The order of a store's threads, each of which has a saver. It catches up when it is searched, not in a turn."""

    def __init__(self, savers: dict[str, InMemorySaver], busy: Container[str]) -> None:
        self.savers, self._busy = savers, busy
        self.entries: dict[str, _Entry] = {}
        self._changed: set[str] = set()
        self._sorted: dict[Hashable, list[Latest]] = {}
        self._guard = threading.RLock()

    def note(self, thread: str) -> None:
        """The thread is about to change, or has been deleted."""
        if thread in self.savers or thread in self.entries:
            self._changed.add(thread)
        else:
            self._changed.discard(thread)

    def catch_up(self) -> None:
        with self._guard:
            for thread in list(self._changed):
                self._changed.discard(thread)
                if thread in self._busy:
                    self._changed.add(thread)
                self._enter(thread)

    def before(self, bound: Latest | None, terms: Sequence[Hashable]) -> list[Latest]:
        """The next few threads that have the rarest of the terms, newest first."""
        with self._guard:
            found = min((self._sorted.get(term, []) for term in terms), key=len)
            end = len(found) if bound is None else bisect_left(found, bound)
            return found[max(0, end - _BATCH) : end][::-1]

    def _enter(self, thread: str) -> None:
        if old := self.entries.get(thread):
            for term in old.terms:
                del self._sorted[term][bisect_left(self._sorted[term], old.latest)]
                if not self._sorted[term]:
                    del self._sorted[term]
        if (saver := self.savers.get(thread)) and (at := _latest_in(saver, thread)):
            labels, writes = _labels_of(saver, thread), list(saver.writes.get((thread, "", at), {}).values())
            terms: set[Hashable] = {None, *labels.items(), *(write[1] for write in writes)}
            entry = self.entries[thread] = _Entry(Latest(at, thread), labels, terms)
            for term in terms:
                insort(self._sorted.setdefault(term, []), entry.latest)
        else:
            self.entries.pop(thread, None)


class MemoryCatalog(Catalog):
    """The threads of a store in memory, which nothing else writes to."""

    def __init__(self, saver: BaseCheckpointSaver[Any], threads: ThreadIndex) -> None:
        super().__init__(saver)
        self._threads = threads

    async def search(self, mode: Mode, search: Search) -> AsyncGenerator[list[Latest]]:
        self._threads.catch_up()
        bound = None if search.before is None else Latest(search.before, "")
        while batch := self._threads.before(bound, [search.channel, *search.labels.items()]):
            yield batch
            bound = batch[-1]

    async def labels(self, mode: Mode, threads: Sequence[str]) -> dict[str, Labels]:
        return {each: dict(entry.labels) if (entry := self._threads.entries.get(each)) else {} for each in threads}

    async def replace(self, mode: Mode, thread: str, survivors: Sequence[Survivor]) -> None:
        self._threads.savers[thread] = _staged(self._threads.savers[thread], thread, survivors)


def _checkpoints(saver: InMemorySaver, thread: str) -> dict[str, Any]:
    """A copy, since a run may be adding to them."""
    return dict(saver.storage.get(thread, {}).get("", {}))


def _latest_in(saver: InMemorySaver, thread: str) -> str | None:
    return max(_checkpoints(saver, thread), default=None)


def _labels_of(saver: InMemorySaver, thread: str) -> Labels:
    return labels_in(saver.serde.loads_typed(row[1]) for _, row in sorted(_checkpoints(saver, thread).items()))


def _staged(saver: InMemorySaver, thread: str, survivors: Sequence[Survivor]) -> InMemorySaver:
    """A new saver with just the survivors."""
    staged = InMemorySaver(serde=saver.serde)
    for each in survivors:
        staged.put(each.config(thread), each.checkpoint, each.metadata, each.checkpoint["channel_versions"])
        at = (thread, each.namespace, each.checkpoint["id"])
        staged.writes[at] = {
            key: (task, channel, new, path)
            for key, (task, channel, value, path) in saver.writes.get(at, {}).items()
            if (new := each.rewritten(saver.serde, channel, value))
        }
        staged.put_writes(each.own_config(thread), each.added, ADDED)
    return staged


def _drop_others(rows: dict[Any, Any], kept: Mapping[Any, object], thread: str) -> None:
    for key in [key for key in list(rows) if key[0] == thread and key not in kept]:
        del rows[key]
