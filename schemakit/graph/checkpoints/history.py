"""A thread's past checkpoints. They are fetched at once, and each state is built when someone reads it.

The states of a growing thread add up to the square of its length, and its records only to its length.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import START

from schemakit.errors import StoredStateError
from schemakit.graph.checkpoints.codec import Codec
from schemakit.graph.checkpoints.reader import as_typed, read_foreign
from schemakit.modes import SYNC, Mode, drive
from schemakit.schema.codec.objects import keeping
from schemakit.schema.layout import Values
from schemakit.storage.format.damage import refusing_damage
from schemakit.storage.format.metadata import unmarked
from schemakit.storage.format.records import RecordReader, listed
from schemakit.storage.format.values import LoadedFields
from schemakit.storage.run_storage import RunStorage


class Unopened(CheckpointTuple):
    """A checkpoint without its channels and writes."""

    stored: CheckpointTuple
    open: Callable[[], CheckpointTuple]
    """Gives all of it, typed. It does no I/O."""


class History:
    """Some checkpoints of one namespace. The states that are read from them share what has not changed."""

    def __init__(
        self, storage: RunStorage, codec: Codec, found: list[CheckpointTuple], *, is_later: bool = False
    ) -> None:
        """A page that `is_later` opens none of its checkpoints, since the first page has."""
        self._storage, self._codec, self._serde = storage, codec, storage.serde
        self._records, self._loaded = RecordReader(storage, found), LoadedFields()
        self._lock = threading.RLock()
        self._has_opened = is_later

    async def entry(self, mode: Mode, saved: CheckpointTuple) -> CheckpointTuple:
        """The first is opened now, so that a thread which does not fit is refused here. Later ones are `Unopened`."""
        if not await self._records.fetch_chain(mode, saved):
            with keeping(self._serde):
                return await read_foreign(mode, self._storage, self._codec, saved)
        if not self._has_opened:
            self._has_opened = True
            return self._open(saved)
        empty: Any = {**saved.checkpoint, "channel_values": {}, "channel_versions": {}, "versions_seen": {}}
        entry = Unopened(saved.config, empty, unmarked(saved.metadata), saved.parent_config, [])
        entry.stored, entry.open = saved, partial(self._open, saved)
        return entry

    def _open(self, saved: CheckpointTuple) -> CheckpointTuple:
        with self._lock, keeping(self._serde):
            link = drive(self._records.link(SYNC, saved))
            assert link is not None
            return as_typed(self._codec, saved, link, self._loaded)[0]


class Step(NamedTuple):
    """One checkpoint of a page."""

    saved: CheckpointTuple
    parent: str | None
    """The id of its nearest ancestor that counts."""
    is_latest: bool


async def matching(mode: Mode, storage: RunStorage, config: RunnableConfig, options: Values) -> list[CheckpointTuple]:
    """What a saver's `list` gives, as it is stored."""
    wanted = dict(options.get("filter") or {})
    if wanted.pop("source", None) != "loop":
        return await listed(mode, storage, config, **options)
    found = await listed(mode, storage, config, **options | {"filter": wanted, "limit": None})
    return [saved for saved in found if unmarked(saved.metadata).get("source") == "loop"][: options.get("limit")]


async def history_page(
    mode: Mode, storage: RunStorage, codec: Codec, config: RunnableConfig, limit: int | None, before: str | None
) -> list[Step]:
    """Newest first. A checkpoint that holds a run's input repeats the state before it, and does not count."""
    where = {key: config["configurable"][key] for key in ("thread_id", "checkpoint_ns")}
    found: dict[str, CheckpointTuple] = {}

    async def stored(checkpoint: str) -> CheckpointTuple | None:
        at = {"configurable": where | {"checkpoint_id": checkpoint}}
        return found.get(checkpoint) or await mode.method(storage, "get_tuple", at)

    async def parent_of(saved: CheckpointTuple) -> str | None:
        if not (saved.parent_config and (parent := await stored(saved.parent_config["configurable"]["checkpoint_id"]))):
            return None
        return await parent_of(parent) if _is_input(parent) else parent.checkpoint["id"]

    if before is not None and not (before and await stored(before)):
        raise StoredStateError(f"thread {where['thread_id']!r} has no checkpoint {before!r} to go on before.")
    wanted, is_first_page = limit, before is None
    while wanted != 0:
        bound = {"configurable": where | {"checkpoint_id": before}} if before else None
        some = await listed(mode, storage, config, limit=wanted, before=bound)
        found |= {saved.config["configurable"]["checkpoint_id"]: saved for saved in some}
        if wanted is None or len(some) < wanted:
            break
        wanted, before = sum(map(_is_input, some)), some[-1].checkpoint["id"]
    history = History(storage, codec, list(found.values()), is_later=not is_first_page)
    return [
        Step(await history.entry(mode, saved), await parent_of(saved), is_first_page and not at)
        for at, saved in enumerate(found.values())
        if not _is_input(saved)
    ]


def _is_input(saved: CheckpointTuple) -> bool:
    with refusing_damage(saved.config["configurable"]["checkpoint_id"]):
        return START in saved.checkpoint["channel_values"]
