"""A thread's state as a chain of records, one in each checkpoint. Nothing here needs the user's classes.

A record patches the state of its `base` checkpoint. That is the parent, except for every `SPAN`th record, which
patches the previous such record, so that a reader crosses `SPAN` steps at a time. Each value is thus stored twice.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from schemakit.errors import StoredStateError
from schemakit.graph.storage.patches import diff, patched
from schemakit.modes import Mode
from schemakit.schema.plain.containers import pack, unpack

STATE = "__state__"
"""The one channel that holds a state."""

FORMAT = 1
SPAN = 64

Plain = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Link:
    """The state at one checkpoint, and what the next record needs to know."""

    id: str
    version: int
    plain: Plain
    anchor: Link | None = None
    """The latest record that starts a span, or None if this is one."""
    offset: int = 0
    """How many records this is past its anchor."""
    weight: int = 0
    """The bytes of the anchors that a reader crosses to get here."""
    limit: int = 0
    """The weight at which to see whether storing the whole state would be much shorter."""


def next_record(parent: Link | None, checkpoint_id: str, version: int, plain: Plain) -> tuple[bytes, Link]:
    record: dict[str, Any] = {"format": FORMAT, "version": version}
    if parent and parent.offset + 1 < SPAN:
        record |= {"base": parent.id, "offset": parent.offset + 1, "patch": diff(parent.plain, plain)}
    elif parent and (anchor := parent.anchor or parent):
        patch = diff(anchor.plain, plain)
        record |= {"base": anchor.id, "patch": patch, "weight": anchor.weight + len(pack(patch)), "limit": anchor.limit}
        if record["weight"] > anchor.limit:
            record["limit"] = 2 * record["weight"]
            if 2 * len(pack(plain)) < record["weight"]:  # Most of the chain has been overwritten since.
                return next_record(None, checkpoint_id, version, plain)
    else:
        size = len(pack(plain))
        record |= {"patch": ["set", plain], "weight": size, "limit": 2 * size}
    return pack(record), _link(checkpoint_id, record, plain, parent)


def _link(checkpoint_id: str, record: dict[str, Any], plain: Plain, base: Link | None) -> Link:
    if base and "offset" in record:
        return Link(checkpoint_id, record["version"], plain, base.anchor or base, record["offset"])
    return Link(checkpoint_id, record["version"], plain, weight=record["weight"], limit=record["limit"])


def record_in(saved: CheckpointTuple) -> dict[str, Any] | None:
    """None for a checkpoint that another library wrote."""
    data = saved.checkpoint["channel_values"].get(STATE)
    if data is None:
        return None
    try:
        record: dict[str, Any] = unpack(data)
        found = record["format"]
    except (ValueError, TypeError, KeyError):
        raise StoredStateError(f"checkpoint {saved.checkpoint['id']} is damaged. Restore it from a backup.") from None
    if found > FORMAT:
        raise StoredStateError(
            f"the thread is stored in format {found}, and this schemakit reads {FORMAT}. Upgrade it."
        )
    return record


class Reader:
    """Reads states out of one namespace of one thread, and remembers the records that it has seen."""

    def __init__(self, saver: BaseCheckpointSaver[Any], known: list[CheckpointTuple] | None = None) -> None:
        self._saver = saver
        self._saved = {saved.checkpoint["id"]: saved for saved in known or ()}
        self._links: dict[str, Link] = {}
        self._remember = known is not None

    async def link(self, mode: Mode, saved: CheckpointTuple) -> Link | None:
        chain: list[tuple[str, dict[str, Any]]] = []
        link = self._links.get(saved.checkpoint["id"])
        while link is None:
            if (record := record_in(saved)) is None:
                return None
            chain.append((saved.checkpoint["id"], record))
            if "base" not in record:
                break
            if (link := self._links.get(record["base"])) is None:
                saved = await self._base_of(mode, saved, record)
        for checkpoint_id, record in reversed(chain):
            link = _link(checkpoint_id, record, patched(link.plain if link else None, record["patch"]), link)
            if self._remember:
                self._links[checkpoint_id] = link
        return link

    async def _base_of(self, mode: Mode, saved: CheckpointTuple, record: dict[str, Any]) -> CheckpointTuple:
        where = {key: saved.config["configurable"][key] for key in ("thread_id", "checkpoint_ns")}
        base = record["base"]
        if base not in self._saved and record.get("offset", 0) > 2:
            found = await listed(
                mode, self._saver, {"configurable": where}, before=saved.config, limit=record["offset"]
            )
            self._saved |= {each.checkpoint["id"]: each for each in found}
        found_base: CheckpointTuple | None = self._saved.get(base) or await mode.method(
            self._saver, "get_tuple", {"configurable": {**where, "checkpoint_id": base}}
        )
        if found_base is None or STATE not in found_base.checkpoint["channel_values"]:
            raise StoredStateError(
                f"checkpoint {base} of thread {where['thread_id']!r} is gone, and later ones store only what changed "
                "since. Restore it from a backup; delete threads whole, never single checkpoints."
            )
        return found_base


async def listed(mode: Mode, saver: BaseCheckpointSaver[Any], config: Any, **options: Any) -> list[CheckpointTuple]:
    if mode.is_async:
        return [saved async for saved in saver.alist(config, **options)]
    return list(saver.list(config, **options))
