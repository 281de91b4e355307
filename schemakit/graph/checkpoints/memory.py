"""Where a keyed child's memory is stored.

The parent's state holds a pointer to each keyed child's latest checkpoint. The pointer is written with the parent's
step, so a fork of the parent sees the memory as it was then. A child's checkpoints carry a receipt for the call that
made them, so a call that is run again resumes its own work, and never takes its input twice.
"""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointMetadata, CheckpointTuple

from schemakit.graph.upstream import STAMP, without_task_ids
from schemakit.modes import Mode
from schemakit.schema.layout import MEMORY, Values
from schemakit.storage.backends.store import digest
from schemakit.storage.format.records import listed
from schemakit.storage.run_storage import OpenMemory, RunStorage

RECEIPT = "schemakit_receipt"
GIVEN = "schemakit_given"
"""Beside an unkeyed call's receipt, the fingerprint of its input."""
DELIVERY = "schemakit_command"
"""For a run that has an id, the fingerprint of that and its input."""


def stamped(metadata: CheckpointMetadata, config: RunnableConfig) -> CheckpointMetadata:
    """With an unkeyed call's receipt and fingerprint, which its config holds under `STAMP`."""
    stamp = config["configurable"].get(STAMP)
    return cast(CheckpointMetadata, {**metadata, RECEIPT: stamp[0], GIVEN: stamp[1]}) if stamp else metadata


def unstamped(metadata: CheckpointMetadata) -> CheckpointMetadata:
    hidden = (RECEIPT, GIVEN, DELIVERY) if GIVEN in metadata else (DELIVERY,)
    return cast(CheckpointMetadata, {key: value for key, value in metadata.items() if key not in hidden})


async def before_edits(
    mode: Mode, saver: RunStorage, saved: CheckpointTuple, sources: Container[object] = ("update",)
) -> CheckpointTuple:
    """The nearest checkpoint that has none of these `sources`, and so one that a run made. An edit has no receipt."""
    while saved.parent_config and saved.metadata.get("source") in sources:
        if (parent := await mode.method(saver, "get_tuple", saved.parent_config)) is None:
            break
        saved = parent
    return saved


def slot_of(child: str, key: str) -> str:
    return f"{len(child)}:{child}:{key}"


def parts_of(slot: str) -> tuple[str, str]:
    length, _, rest = slot.partition(":")
    return rest[: int(length)], rest[int(length) + 1 :]


def pointer_in(values: Values, child: str, key: str) -> tuple[str, str] | None:
    """The namespace and checkpoint of a keyed child's memory."""
    slots: dict[str, tuple[str, str]] = values.get(MEMORY.name) or {}
    found = slots.get(slot_of(child, key))
    while found and (edited := slots.get(slot_of("", found[1]))):
        found = edited
    return found


def stamp_of(receipt: str | None, given: str = "") -> Values:
    """What a child's config needs for `stamped`. With no receipt, it keeps the child from inheriting one."""
    return {STAMP: receipt and (receipt, given)}


def forwarding(pointer: tuple[str, str], edited: str) -> dict[str, tuple[str, str]]:
    """A slot of no child that leads from a checkpoint to its edit, for a pointer that a finished task will write."""
    return {slot_of("", pointer[1]): (pointer[0], edited)}


def caller_of(values: Values, child: str, key: str) -> str:
    """The node that first called a child with a key."""
    namespace, _ = values[MEMORY.name][slot_of(child, key)]
    return str(namespace.split("|")[-2])


def label(child: str, *identity: object) -> str:
    """A part of a namespace. It has no ':', which LangGraph reads as the mark of a task that is over."""
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', child)[:32]}~{digest(child, *identity)}"


def without_labels(namespace: str) -> str:
    """A namespace with only the parts that name nodes."""
    return re.sub(r"\|[\w-]+~[0-9a-f]{8,}(?=\||$)", "", namespace)


@dataclass(frozen=True)
class Visit:
    """One task's call of a keyed child."""

    where: dict[str, str]
    start: str | None
    """The checkpoint that the call starts from, if the child has been called before."""
    receipt: str

    @classmethod
    def of(cls, values: Values, thread: object, task_namespace: str, child: str, key: str) -> Visit:
        minted = f"{without_task_ids(task_namespace)}|{label(child, task_namespace, key)}"
        namespace, start = pointer_in(values, child, key) or (minted, None)
        return cls(
            {"thread_id": str(thread), "checkpoint_ns": namespace}, start, digest(task_namespace, child, key, start)
        )

    async def progress(self, mode: Mode, saver: RunStorage) -> OpenMemory:
        """What an earlier try at this call has stored, if anything."""
        latest = await mode.method(saver, "get_tuple", {"configurable": self.where})
        if latest is None or latest.checkpoint["id"] == self.start:
            return OpenMemory(latest, None)
        if (await before_edits(mode, saver, latest)).metadata.get(RECEIPT) == self.receipt:
            return OpenMemory(latest, latest.checkpoint["id"])
        found = await listed(mode, saver, {"configurable": self.where}, filter={RECEIPT: self.receipt}, limit=1)
        return OpenMemory(latest, found[0].checkpoint["id"] if found else None)

    def goes_on_from(self, memory: OpenMemory) -> str | None:
        """The checkpoint to open. None stands for the latest, since LangGraph forks from one that is named."""
        at = memory.reached or self.start
        return None if memory.latest and memory.latest.checkpoint["id"] == at else at
