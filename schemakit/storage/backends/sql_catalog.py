"""The searches that SQLite and PostgreSQL share.

They use only the saver's own tables, and indexes on them. So whatever has written a thread, it is found, a save has no
further statement to send, and a role that may not make the indexes gets the same answers.
"""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any

from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from schemakit.modes import Mode
from schemakit.storage.backends.catalog import Catalog, Label, Labels, Latest, Search, labels_in

Row = tuple[Any, ...]

_FEW = 2000
"""Up to so many checkpoints with a label are sorted. With more, it is quicker to meet them among the latest."""
_BATCH, _LARGEST_BATCH = 512, 131072
_ROOT = "checkpoint_ns = ''"
_STOPPED = f"channel IN ('{INTERRUPT}', '{ERROR}')"
_OWN = f"FROM checkpoints WHERE thread_id = c.thread_id AND {_ROOT}"
_LATEST = f"(SELECT max(checkpoint_id) {_OWN})"


class SqlCatalog(Catalog):
    """The threads in the tables of one of LangGraph's SQL savers."""

    writes: str
    """The table of pending writes."""
    metadata: str
    """The expression for a checkpoint's metadata as JSON text or its bytes."""

    async def rows(self, mode: Mode, query: str, values: Sequence[object] = ()) -> list[Row]:
        """The query has a `?` for each value."""
        raise NotImplementedError

    def has_label(self, key: str, value: Label) -> tuple[str, str] | None:
        """A condition on a checkpoint, with the value for its `?`. None if SQL cannot say it."""
        raise NotImplementedError

    def indexes(self, search: Search) -> dict[str, str]:
        """The definitions of those that the search uses, by name."""
        order = f"(checkpoint_id, thread_id) WHERE {_ROOT}"
        stopped = {"schemakit_stopped": f"{self.writes} {order} AND {_STOPPED}"} if search.channel else {}
        return {"schemakit_latest": f"checkpoints {order}", **stopped}

    async def search(self, mode: Mode, search: Search) -> AsyncGenerator[list[Latest]]:
        labels = list(filter(None, (self.has_label(*label) for label in search.labels.items())))
        for condition, value in labels:
            some = f"SELECT thread_id FROM checkpoints WHERE {_ROOT} AND {condition} LIMIT {_FEW}"
            counted = f"SELECT thread_id, count(*) AS n FROM ({some}) s GROUP BY thread_id"
            rows = await self.rows(mode, f"SELECT {_LATEST}, thread_id, n FROM ({counted}) c", [value])
            if sum(count for *_, count in rows) < _FEW:
                found = sorted((Latest(at, thread) for at, thread, _ in rows), reverse=True)
                yield [each for each in found if search.before is None or each.checkpoint < search.before]
                return
        source, stopped = (self.writes, f"AND {_STOPPED}") if search.channel else ("checkpoints", "")
        fits = [f"checkpoint_id = {_LATEST}", *(f"EXISTS (SELECT 1 {_OWN} AND {each})" for each, _ in labels)]
        order, size = "ORDER BY checkpoint_id DESC, thread_id DESC", _BATCH
        after: Row = () if search.before is None else (search.before, "")
        while True:
            # The inner limit leaves a planner no choice but the index, whatever it believes of the conditions.
            older = "AND (checkpoint_id, thread_id) < (?, ?)" if after else ""
            some = f"SELECT checkpoint_id, thread_id FROM {source} WHERE {_ROOT} {stopped} {older} {order} LIMIT {size}"
            query = f"SELECT checkpoint_id, thread_id, {' AND '.join(fits)} FROM ({some}) c {order}"
            rows = await self.rows(mode, query, [*(value for _, value in labels), *after])
            yield list(dict.fromkeys(Latest(at, thread) for at, thread, is_wanted in rows if is_wanted))
            if len(rows) < size:
                return
            after, size = rows[-1][:2], min(4 * size, _LARGEST_BATCH)

    async def labels(self, mode: Mode, threads: Sequence[str]) -> dict[str, Labels]:
        found: dict[str, list[dict[str, object]]] = {thread: [] for thread in threads}
        among = f"thread_id IN ({', '.join('?' * len(threads))}) AND {_ROOT}"
        query = f"SELECT thread_id, {self.metadata} FROM checkpoints WHERE {among} ORDER BY thread_id, checkpoint_id"
        for thread, text in await self.rows(mode, query, threads):
            with suppress(ValueError, TypeError):  # Reading the thread names the damage.
                found[thread].append(dict(json.loads(text)))
        return {thread: labels_in(metadata) for thread, metadata in found.items()}

    async def last_written(self, mode: Mode, thread: str) -> str | None:
        rows = await self.rows(mode, "SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = ?", [thread])
        latest: str | None = rows[0][0]
        return latest
