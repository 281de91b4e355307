"""Preparing a thread for the loss of its old checkpoints."""

from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from schemakit.modes import Mode
from schemakit.storage.format.metadata import unmarked
from schemakit.storage.format.records import STATE, RecordReader, listed, record_in
from schemakit.storage.format.standalone import standalone_record


async def detach_latest(mode: Mode, saver: BaseCheckpointSaver[Any], thread: str) -> None:
    """Store the latest checkpoint of each namespace again, as a whole record. The caller holds the thread's lock."""
    found = await listed(mode, saver, {"configurable": {"thread_id": thread}})
    oldest_first = sorted(found, key=lambda saved: saved.checkpoint["id"])
    reader = RecordReader(saver, found)
    for saved in {saved.config["configurable"]["checkpoint_ns"]: saved for saved in oldest_first}.values():
        await detach(mode, saver, reader, saved)


async def detach(mode: Mode, saver: BaseCheckpointSaver[Any], reader: RecordReader, saved: CheckpointTuple) -> None:
    """Store a checkpoint again, so that it needs no other. It keeps its id and its pending writes."""
    record, link = record_in(saved), await reader.link(mode, saved)
    # A child that has no state yet keeps its loan, which its input needs. The lender is its parent's latest.
    if not (record and link and link.plain and record.keys() & {"base", "loan"}):
        return
    checkpoint, where = saved.checkpoint, saved.config["configurable"]
    whole = standalone_record(link.id, link.version, link.plain, splits=False).record
    versions = {STATE: saver.get_next_version(max(checkpoint["channel_versions"].values()), None)}
    stored = checkpoint | {
        "channel_values": checkpoint["channel_values"] | {STATE: whole},
        "channel_versions": checkpoint["channel_versions"] | versions,
    }
    parent = saved.parent_config or {"configurable": where | {"checkpoint_id": None}}
    await mode.method(saver, "put", parent, stored, unmarked(saved.metadata), versions)
