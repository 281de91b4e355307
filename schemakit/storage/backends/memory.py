"""Threads in the memory of one process."""

from __future__ import annotations

from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver

from schemakit.modes import Mode
from schemakit.storage.backends.catalog import Catalog
from schemakit.storage.backends.hold import Hold
from schemakit.storage.backends.memory_catalog import MemoryCatalog, ThreadIndex
from schemakit.storage.backends.recent import Gap
from schemakit.storage.backends.store import Store, storable_id


class MemoryStore(Store):
    """Threads that last as long as the process. Each has a saver of its own, so that dropping one costs nothing."""

    def __init__(self) -> None:
        super().__init__(InMemorySaver())
        self._threads: dict[str, InMemorySaver] = {}
        self._index = ThreadIndex(self._threads, self._busy)

    async def catalog(self, mode: Mode) -> Catalog:
        return MemoryCatalog(self, self._index)

    def delete_thread(self, thread_id: str) -> None:
        self.recent.forget(str(thread_id))
        self._threads.pop(thread := storable_id(str(thread_id)), None)
        self._index.note(thread)

    async def adelete_thread(self, thread_id: str) -> None:
        self.delete_thread(thread_id)

    def _saver_for(self, thread: str) -> BaseCheckpointSaver[Any]:
        return self._threads.get(thread) or InMemorySaver()

    async def _fill(self, mode: Mode, gap: Gap) -> list[CheckpointTuple]:
        """Nobody else can reach these savers."""
        return []

    def _lock(self, thread: str, hold: Hold) -> None:
        def drop_if_empty() -> None:
            saver = self._threads.get(thread)
            if saver and not any(saved for spaces in saver.storage.values() for saved in spaces.values()):
                self.delete_thread(thread)

        hold.on_release(drop_if_empty)
        if thread not in self._threads:
            self._threads.setdefault(thread, InMemorySaver())
        self._index.note(thread)
