"""A thread's state as a chain of records, one in each checkpoint. Nothing here needs the user's classes.

A record patches the state of its `base` checkpoint. That is the parent, except for every `SPAN`th record, which
patches the previous such record, so that a reader crosses `SPAN` steps at a time. Each value is thus stored twice.
A child's first state may take a loan: it patches fields of its parent graph's state, such as the conversation.
A keyed child may take one at the start of each call, or else every key would hold a copy of the fields that it shares.
"""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.constants import START

from schemakit.errors import StoredStateError
from schemakit.modes import Mode
from schemakit.schema.codec.containers import pack, unpack
from schemakit.storage.format.compact import expanded
from schemakit.storage.format.damage import gone, overwritten, refusing_damage
from schemakit.storage.format.patches import Patch, diff, diff_dicts, patched

STATE = "__state__"
"""The one channel that holds a state."""

APART = "field:"
"""The start of the name of a channel that holds one field of a whole record."""

FORMAT = 2
"""The latest format. A record has the earliest that can hold it, so that older workers read what they can."""

SPAN = 64
_LARGE_RECORD = 4096
"""A span of smaller records is read quickly, whatever they have overwritten."""
_WASTE = 4
_WORTH_A_LOAN = 256
_WORTH_A_LASTING_LOAN = 4096
"""The bytes that a loan must save. Each later call of a keyed child pays for one, by reading the lender."""
_REMEMBERED_LINKS = 3 * SPAN
_PARTS = {"id", "ts", "channel_values", "channel_versions", "versions_seen"}

Plain = dict[str, Any]
Earlier = Callable[[Mode, CheckpointTuple, int, int], Awaitable[list[CheckpointTuple] | None]]
"""Fetches so many checkpoints before one, so far apart, without their writes. None if it has no quick way to."""


class Converted(NamedTuple):
    """A value that a write gives a field, with its plain form and the patch that leads to that."""

    value: object
    plain: Any
    patch: Patch | None


@dataclass(frozen=True, slots=True)
class Link:
    """The state at one checkpoint, and what the next record needs to know."""

    id: str
    version: int
    plain: Plain
    lent: Plain = field(default_factory=dict)
    """The lender's state, if the record has a loan."""
    anchor: Link | None = None
    """The latest record that starts a span, or None if this is one."""
    offset: int = 0
    """How many records this is past its anchor."""
    weight: int = 0
    """The bytes of the anchors that a reader crosses to get here."""
    limit: int = 0
    """The weight at which to see whether storing the whole state would be much shorter."""
    records: tuple[tuple[str, bytes], ...] = ()
    """The id and the record of each checkpoint of the chain that a reader crosses, and last of this one."""
    converted: dict[str, Converted] = field(default_factory=dict, compare=False)
    """By field, what the writes beside this checkpoint have worked out, and the next record need not."""

    def take_patches(self, plain: Plain) -> dict[str, Patch | None]:
        """Those that lead to fields of the next state. They are then forgotten, since an anchor outlives its step."""
        converted = self.converted.copy()
        self.converted.clear()
        return {name: each.patch for name, each in converted.items() if name in plain and plain[name] is each.plain}


class Lender(NamedTuple):
    """The graph that a child runs in, at a checkpoint that is stored."""

    namespace: str
    link: Link
    to_memory: bool = False
    """Whether the child outlives the call."""
    at_input: bool = False
    """Whether the child has just been called."""


def as_patch(plain: Plain) -> dict[str, Any]:
    """A whole state, as part of a record. It has no weight, so a chain from it is weighed when its first span ends."""
    return {"patch": ["set", plain], "weight": 0, "limit": 0}


def format_of(record: dict[str, Any]) -> int:
    """The earliest format that has all that the record uses."""
    return 2 if "state" in record else 1


def next_record(
    parent: Link | None, checkpoint_id: str, version: int, plain: Plain, lender: Lender | None = None
) -> tuple[bytes, Link]:
    base = parent if parent is None or parent.offset + 1 < SPAN else parent.anchor
    record: dict[str, Any] = {"version": version}
    if base and list(base.plain) != list(plain)[: len(base.plain)]:  # The order of fields is not worth storing.
        plain = {name: plain[name] for name in base.plain if name in plain} | plain
    own, lent = plain, {}
    if lender and (borrowed := _borrowed(lender, base, plain, ends_span=base is not parent)) is not None:
        record["loan"] = [lender.namespace, lender.link.id, borrowed]
        own, lent = plain | dict.fromkeys(borrowed), lender.link.plain
    known = parent.take_patches(own) if parent else {}
    if base is None:
        size = len(pack(plain))
        record |= {"patch": ["set", own], "weight": size, "limit": 2 * size}
    elif base is parent:
        record |= {"base": base.id, "offset": base.offset + 1, "patch": diff_dicts(base.plain, own, known)}
    else:
        patch = diff(base.plain, own)
        record |= {"base": base.id, "patch": patch, "weight": base.weight + len(pack(patch)), "limit": base.limit}
        if record["weight"] > base.limit:
            record["limit"] = 2 * record["weight"]
            if 2 * len(pack(plain)) < record["weight"]:  # Most of the chain has been overwritten since.
                return next_record(None, checkpoint_id, version, plain)
    packed = pack({"format": format_of(record), **record})
    if base and "offset" in record and _is_mostly_overwritten(base, len(packed), plain):
        return next_record(None, checkpoint_id, version, plain)
    return packed, _link(checkpoint_id, packed, record, plain, base, lent)


def _is_mostly_overwritten(base: Link, added: int, plain: Plain) -> bool:
    """Whether a reader would cross several times the state's bytes. It is weighed each time that the chain doubles."""
    if added < _LARGE_RECORD:
        return False
    crossed = sum(len(packed) for _, packed in base.records)
    return (crossed + added).bit_length() > crossed.bit_length() and _WASTE * len(pack(plain)) < crossed + added


def _borrowed(lender: Lender, base: Link | None, plain: Plain, *, ends_span: bool) -> dict[str, Patch | None] | None:
    """The fields that are much shorter as patches on the lender's than on the base's. None for no loan."""
    old, lent = base.plain if base else {}, lender.link.plain
    if old and not (lender.to_memory and (lender.at_input or ends_span)):
        return None
    worth, borrowed = _WORTH_A_LASTING_LOAN if lender.to_memory else _WORTH_A_LOAN, {}
    for name in (name for name in plain if name in lent):
        room = len(pack(diff(old.get(name), plain[name]))) - worth
        if room > 0 and len(pack(patch := diff(lent[name], plain[name]))) < room:
            borrowed[name] = patch
    return borrowed if borrowed or not (plain or lender.to_memory) else None


def _link(id: str, packed: bytes, record: dict[str, Any], plain: Plain, base: Link | None, lent: Plain) -> Link:
    version, records = record["version"], (*(base.records if base else ()), (id, packed))
    if type(version) is not int or type(plain) is not dict:
        raise TypeError("the record holds no state")
    if base and "offset" in record:
        return Link(id, version, plain, lent, base.anchor or base, record["offset"], records=records)
    return Link(id, version, plain, lent, weight=record["weight"], limit=record["limit"], records=records)


def packed_in(saved: CheckpointTuple) -> Any:
    """None for a checkpoint that another library wrote."""
    with refusing_damage(saved.config["configurable"]["checkpoint_id"]):
        checkpoint = saved.checkpoint
        if not checkpoint.keys() >= _PARTS or checkpoint["id"] != saved.config["configurable"]["checkpoint_id"]:
            raise ValueError("the row holds no checkpoint, or another's")
        data = checkpoint["channel_values"].get(STATE)
        if data is None and STATE in checkpoint["channel_versions"]:
            if not isinstance(checkpoint["channel_values"].get(START, b""), bytes | str) and saved.parent_config:
                raise overwritten(checkpoint["id"], saved.parent_config["configurable"]["checkpoint_id"])
            raise LookupError("the checkpoint has lost its record")
        return b64decode(data, validate=True) if isinstance(data, str) else data


def record_in(saved: CheckpointTuple) -> dict[str, Any] | None:
    """None for a checkpoint that another library wrote."""
    if (data := packed_in(saved)) is None:
        return None
    with refusing_damage(saved.checkpoint["id"]):
        record: dict[str, Any] = unpack(data)
        if record["format"] > FORMAT:
            raise StoredStateError(
                f"the thread is stored in format {record['format']}, and this schemakit reads {FORMAT}. Upgrade it."
            )
        if "state" in record:
            values, versions = saved.checkpoint["channel_values"], saved.checkpoint["channel_versions"]
            apart = {name.removeprefix(APART): unpack(values[name]) for name in versions if name.startswith(APART)}
            record |= as_patch(expanded(record["state"] | apart))
    return record


class RecordReader:
    """Reads states out of one namespace of one thread, and remembers the records that it has seen."""

    def __init__(
        self,
        saver: BaseCheckpointSaver[Any],
        known: list[CheckpointTuple] | None = None,
        earlier: Earlier | None = None,
    ) -> None:
        self._saver, self._earlier = saver, earlier
        self._saved = {_id_of(saved): saved for saved in known or ()}
        self._links: dict[str, Link] = {}
        """The latest few that were built, since each has its own copy of every list that has grown."""
        self._records: dict[str, dict[str, Any]] = {}
        """Unpacked once, so that the states which are built from them share their items."""
        self._fetched: set[str] = set()
        self._remember = known is not None
        self._anchors_at_once = 1

    def start_from(self, link: Link, later: list[CheckpointTuple]) -> None:
        """Follow a chain no further back than to a state that is known to be stored."""
        self._links |= {each.id: each for each in (link, link.anchor) if each}
        self._saved |= {_id_of(each): each for each in later}

    async def fetch_chain(self, mode: Mode, saved: CheckpointTuple) -> bool:
        """Fetch all that `link` will need. False for a checkpoint that another library wrote."""
        if _id_of(saved) in self._fetched:
            return True
        chain = await self._chain(mode, saved, self._fetched)
        self._fetched.update(chain)
        for _, record in chain.values():
            if "loan" in record:
                await self.fetch_chain(mode, await self._fetch(mode, saved, record["loan"][1], record["loan"][0]))
        return bool(chain)

    async def link(self, mode: Mode, saved: CheckpointTuple) -> Link | None:
        if link := self._links.get(_id_of(saved)):
            return link
        if chain := await self._chain(mode, saved, self._links):
            link = self._links.get(next(reversed(chain.values()))[1].get("base", ""))
        for checkpoint_id, (packed, record) in reversed(chain.items()):
            lent, borrowed = {}, {}
            if "loan" in record:
                namespace, lender_id, borrowed = record["loan"]
                lender = await self.link(mode, await self._fetch(mode, saved, lender_id, namespace))
                lent = lender.plain if lender else {}
            with refusing_damage(checkpoint_id):
                plain = patched(link.plain if link else None, record["patch"])
                if borrowed:
                    plain = plain | {name: patched(lent[name], patch) for name, patch in borrowed.items()}
                link = _link(checkpoint_id, packed, record, plain, link, lent)
            if self._remember:
                self._links[checkpoint_id] = link
                if len(self._links) > _REMEMBERED_LINKS:
                    del self._links[next(iter(self._links))]
        return link

    async def _chain(
        self, mode: Mode, saved: CheckpointTuple, known: Container[str]
    ) -> dict[str, tuple[bytes, dict[str, Any]]]:
        """The records back to a whole one, or to one whose base is `known`. Empty if the checkpoint has none."""
        chain: dict[str, tuple[bytes, dict[str, Any]]] = {}
        while record := self._records.get(at := _id_of(saved)) or record_in(saved):
            chain[at] = packed_in(saved), record
            if "state" not in record:  # One that stands alone shares nothing.
                self._records[at] = record
            with refusing_damage(at):
                if "base" not in record or record["base"] in known:
                    return chain
                if record["base"] in chain:
                    raise ValueError("the record is its own base")
            saved = await self._base_of(mode, saved, record)
        if chain:
            raise gone(at, saved.config["configurable"]["thread_id"])
        return chain

    async def _base_of(self, mode: Mode, saved: CheckpointTuple, record: dict[str, Any]) -> CheckpointTuple:
        where = {key: saved.config["configurable"][key] for key in ("thread_id", "checkpoint_ns")}
        if record["base"] not in self._saved and (offset := record.get("offset", 0)) > 2:
            if (found := self._earlier and await self._earlier(mode, saved, offset, 1)) is None:
                found = await listed(mode, self._saver, {"configurable": where}, before=saved.config, limit=offset)
            self._saved |= {_id_of(each): each for each in found}
        elif record["base"] not in self._saved and "offset" not in record and self._earlier:
            self._anchors_at_once *= 8  # In a thread without forks, every `SPAN`th checkpoint is an anchor's base.
            found = await self._earlier(mode, saved, self._anchors_at_once, SPAN)
            self._saved |= {_id_of(each): each for each in found or ()}
            if record["base"] not in self._saved:  # Forks may spoil the next guess too.
                self._earlier = None
        return await self._fetch(mode, saved, record["base"], where["checkpoint_ns"])

    async def _fetch(self, mode: Mode, beside: CheckpointTuple, checkpoint_id: str, namespace: str) -> CheckpointTuple:
        thread = beside.config["configurable"]["thread_id"]
        config = {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}}
        found = self._saved.get(checkpoint_id) or await mode.method(self._saver, "get_tuple", config)
        if found is None:
            raise gone(checkpoint_id, thread)
        self._saved[checkpoint_id] = found
        return found


def _id_of(saved: CheckpointTuple) -> str:
    return str(saved.config["configurable"]["checkpoint_id"])


async def listed(mode: Mode, saver: BaseCheckpointSaver[Any], config: Any, **options: Any) -> list[CheckpointTuple]:
    if mode.is_async:
        return [saved async for saved in saver.alist(config, **options)]
    return list(saver.list(config, **options))
