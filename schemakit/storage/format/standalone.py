"""Checkpoints that depend on no other, for a database from which anyone may delete old ones.

The record holds the whole state. Many savers keep one value for each version of a channel, so there a large field gets
a channel of its own, whose version moves only when the field changes.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from langgraph.checkpoint.base import ChannelVersions

from schemakit.schema.codec.containers import pack
from schemakit.schema.layout import OUTBOX
from schemakit.storage.format.compact import shortened
from schemakit.storage.format.marks import DEFAULTS
from schemakit.storage.format.records import APART, Link, Plain, as_patch, format_of

_ROOM = 24
"""The bytes for each field that may stay in the record. A channel of its own costs about that much in a checkpoint."""
_ROOM_FOR_DEFAULTS = 32
"""They seldom change, so their channel is seldom stored again."""


class Standalone(NamedTuple):
    """A whole state, ready to be stored."""

    record: bytes
    apart: dict[str, bytes]
    """The packed fields that the record leaves out, by their channels."""
    link: Link


def standalone_record(checkpoint_id: str, version: int, plain: Plain, *, splits: bool) -> Standalone:
    """Unless the saver `splits` it by channel, a state that the short form would do little for stays in format 1."""
    apart: dict[str, bytes] = {}
    if splits or plain.get(DEFAULTS) or plain.get(OUTBOX.name):
        short = shortened(plain)
        apart = _largest(short) if splits else {}
        record = {"version": version, "state": {name: item for name, item in short.items() if name not in apart}}
    else:
        record = {"version": version, **as_patch(plain)}
    channels = {APART + name: data for name, data in apart.items()}
    return Standalone(pack({"format": format_of(record), **record}), channels, Link(checkpoint_id, version, plain))


def _largest(state: Plain) -> dict[str, bytes]:
    """The packed fields for which the record has no room."""
    packed = {name: pack(item) for name, item in state.items()}
    names = sorted(packed, key=lambda name: len(packed[name]))
    sizes = accumulate(len(packed[name]) for name in names)
    apart = [name for name, size in zip(names, sizes, strict=True) if size > _ROOM * len(names)]
    apart += [DEFAULTS] if len(packed.get(DEFAULTS, b"")) > _ROOM_FOR_DEFAULTS else ()
    return {name: packed[name] for name in apart}


class Apart(NamedTuple):
    """The fields that one checkpoint has in channels of their own."""

    values: Mapping[str, object] = {}
    versions: ChannelVersions = {}

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> "Apart":
        values = {name: value for name, value in checkpoint["channel_values"].items() if name.startswith(APART)}
        return cls(values, {name: checkpoint["channel_versions"][name] for name in values})

    def unchanged(self, values: Mapping[str, bytes]) -> ChannelVersions:
        """The versions that the next checkpoint can use again."""
        return {name: version for name, version in self.versions.items() if self.values[name] == values.get(name)}
