"""The state that a child started from, kept beside the checkpoint at which it stops.

Migrating the child's writes for its parent takes that state, and its own checkpoint may expire, be compacted away or
never be stored.
"""

from collections.abc import Mapping
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.layout import OUTBOX
from schemakit.storage.format.damage import refusing_damage
from schemakit.storage.format.patches import diff, patched
from schemakit.storage.format.records import Link

CALLED_WITH = "__called_with__"
"""The channel of the pending write. It is under `CALL_TASK`, which is no task, so LangGraph ignores it."""

CALL_TASK = "00000000-0000-0000-0000-0000000000c5"


def is_start(state: Mapping[str, Any]) -> bool:
    """Whether this is the state of a child that has nothing to hand up yet."""
    return len(state.get(OUTBOX.name) or ()) == 1


def start_note(start: Link, link: Link) -> bytes:
    return pack([start.version, diff(link.plain, start.plain)])


def noted_start(saved: CheckpointTuple, link: Link) -> Link | None:
    """`saved` is the link's checkpoint, as it is stored."""
    for _, channel, note in saved.pending_writes or ():
        if channel == CALLED_WITH:
            with refusing_damage(link.id):
                version, patch = unpack(note)
                return Link("", version, patched(link.plain, patch))
    return None
