"""Compacting on a saver that offers no transaction.

What is to stay is first stored under another thread id, in one checkpoint: the journal. While that exists it stands for
the thread, and whoever next writes to the thread finishes the job. So a kill at any point loses nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver

from schemakit.errors import SchemaError
from schemakit.modes import Mode
from schemakit.storage.backends.bridge import Bridge
from schemakit.storage.backends.catalog import Catalog, Entry, Survivor, rewrite, store_rows
from schemakit.storage.backends.store import SAVES, Store, digest
from schemakit.storage.format.records import listed

_JOURNAL = "00000000-c0de-"
"""The start of a journal's thread id. That is a UUID, since some savers take no other."""


class JournalStore(Store):
    """Threads on a saver of which only the public methods are known."""

    async def catalog(self, mode: Mode) -> Catalog:
        return _JournalCatalog(self, Bridge(self.inner))

    def _saver_for(self, thread: str) -> BaseCheckpointSaver[Any]:
        return _Journaled(self.inner, thread)


class _Journaled(Bridge):
    """One thread, for one run or read. It looks for a journal once."""

    def __init__(self, inner: BaseCheckpointSaver[Any], thread: str) -> None:
        super().__init__(inner)
        self._thread = thread
        self._rows: list[Entry] | None = None

    async def forward(self, mode: Mode, name: str, /, *args: Any, **kwargs: Any) -> Any:
        saver = Bridge(self.inner)
        if self._rows is None:
            self._rows = await _journal_of(mode, saver, self._thread)
        if self._rows and name in (*SAVES, "prune"):
            await _finish(mode, saver, self._thread, self._rows)
            self._rows = []
        if not self._rows or await _is_overtaken(mode, saver, self._thread, self._rows):
            return await super().forward(mode, name, *args, **kwargs)
        await store_rows(mode, staged := InMemorySaver(serde=self.serde), self._thread, self._rows)
        return await Bridge(staged).forward(mode, name, *args, **kwargs)


class _JournalCatalog(Catalog):
    """The threads of a `JournalStore`, given its saver as that is."""

    def __init__(self, store: Store, saver: Bridge) -> None:
        super().__init__(store)
        self._bare = saver

    async def replace(self, mode: Mode, thread: str, survivors: Sequence[Survivor]) -> None:
        rows, saver = await self._rows(mode, thread, survivors), self._bare
        if earlier := await _journal_of(mode, saver, thread):
            await _finish(mode, saver, thread, earlier)
        try:
            await mode.method(saver, "delete_thread", _place(thread)["configurable"]["thread_id"])
        except NotImplementedError:
            raise SchemaError("compact needs a saver that can delete a thread, and this one cannot.") from None
        kind, data = saver.serde.dumps_typed([list(row) for row in rows])
        values = {"thread": thread, "kind": kind, "rows": data}
        versions = dict.fromkeys(values, saver.get_next_version(None, None))
        journal: Any = empty_checkpoint() | {"channel_values": values, "channel_versions": versions}
        await mode.method(saver, "put", _place(thread), journal, {"source": "update", "step": 0}, versions)
        if not (stored := await _journal_of(mode, saver, thread)):
            raise SchemaError("compact needs a saver that gives back what it has just stored, and this one does not.")
        await _finish(mode, saver, thread, stored)

    async def _latest(self, mode: Mode) -> dict[str, str]:
        latest = await super()._latest(mode)
        for journal in [each for each in latest if each.startswith(_JOURNAL)]:
            found = await listed(mode, self._bare, {"configurable": {"thread_id": journal}})
            if found and "rows" in (values := found[0].checkpoint["channel_values"]):
                del latest[journal]
                thread = values["thread"]
                latest[thread] = max(latest.get(thread, ""), _latest_in(_entries(self._bare, values)))
        return latest


def _place(thread: str) -> RunnableConfig:
    journal = UUID(_JOURNAL + digest(thread)[:20])
    return {"configurable": {"thread_id": str(journal), "checkpoint_ns": ""}}


async def _journal_of(mode: Mode, saver: Bridge, thread: str) -> list[Entry]:
    saved = await mode.method(saver, "get_tuple", _place(thread))
    if saved is None or "rows" not in (values := saved.checkpoint["channel_values"]):
        return []
    return _entries(saver, values)


def _entries(saver: Bridge, values: dict[str, Any]) -> list[Entry]:
    return [Entry(*row) for row in saver.serde.loads_typed((values["kind"], values["rows"]))]


def _latest_in(rows: list[Entry]) -> str:
    return max(row.checkpoint["id"] for row in rows if not row.namespace)


async def _is_overtaken(mode: Mode, saver: Bridge, thread: str, rows: list[Entry]) -> bool:
    """Whether a program that knows of no journals has gone on with the thread since."""
    saved = await mode.method(saver, "get_tuple", {"configurable": {"thread_id": thread, "checkpoint_ns": ""}})
    return saved is not None and saved.checkpoint["id"] > _latest_in(rows)


async def _finish(mode: Mode, saver: Bridge, thread: str, rows: list[Entry]) -> None:
    if not await _is_overtaken(mode, saver, thread, rows):
        await rewrite(mode, saver, thread, rows)
    await mode.method(saver, "delete_thread", _place(thread)["configurable"]["thread_id"])
