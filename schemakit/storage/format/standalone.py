"""Checkpoints that depend on no other, for a database from which anyone may delete old ones.

The record holds the whole state. Many savers keep one value for each version of a channel, so there a large field gets
a channel of its own, whose version moves only when the field changes.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from langgraph.checkpoint.base import ChannelVersions

from schemakit.schema.codec.containers import pack
from schemakit.schema.layout import OUTBOX
from schemakit.storage.format.outbox import folded
from schemakit.storage.format.records import APART, Link, Plain, format_of

_ROOM = 32
"""The bytes for each field that may stay in the record. A channel of its own costs about that much in a checkpoint."""


class Standalone(NamedTuple):
    """A whole state, ready to be stored."""

    record: bytes
    apart: dict[str, bytes]
    """The packed fields that the record leaves out, by their channels."""
    link: Link


def standalone_record(checkpoint_id: str, version: int, plain: Plain, *, splits: bool) -> Standalone:
    own, apart, size = plain, {}, 0
    # With no weight, a chain that goes on from here weighs the state when its first span ends.
    record: dict[str, Any] = {"version": version, "weight": 0, "limit": 0}
    if len(plain.get(OUTBOX.name) or ()) > 1:
        own, record["outbox"] = plain | {OUTBOX.name: folded(plain)}, True
    if splits:
        packed = {name: pack(item) for name, item in own.items()}
        for name in sorted(packed, key=lambda name: len(packed[name])):
            if (size := size + len(packed[name])) > _ROOM * len(packed):
                apart[name] = packed[name]
        own = {name: item for name, item in own.items() if name not in apart}
    record["patch"] = ["set", own]
    if apart:
        record["apart"] = list(apart)
    channels = {APART + name: data for name, data in apart.items()}
    return Standalone(pack({"format": format_of(record), **record}), channels, Link(checkpoint_id, version, plain))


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
