"""Where a keyed child's memory is stored.

The parent's state holds a pointer to each keyed child's latest checkpoint. The pointer is written with the parent's
step, so a fork of the parent sees the memory as it was then. A child's checkpoints carry a receipt for the call that
made them, so a call that is run again resumes its own work, and never takes its input twice.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from schemakit.graph.upstream import without_task_ids
from schemakit.modes import Mode
from schemakit.schema.layout import MEMORY, Values
from schemakit.storage.backends.store import digest
from schemakit.storage.format.records import listed
from schemakit.storage.run_storage import OpenMemory, RunStorage

RECEIPT = "schemakit_receipt"


def slot_of(child: str, key: str) -> str:
    return f"{len(child)}:{child}:{key}"


def parts_of(slot: str) -> tuple[str, str]:
    length, _, rest = slot.partition(":")
    return rest[: int(length)], rest[int(length) + 1 :]


def pointer_in(values: Values, child: str, key: str) -> tuple[str, str] | None:
    """The namespace and checkpoint of a keyed child's memory."""
    found: tuple[str, str] | None = (values.get(MEMORY.name) or {}).get(slot_of(child, key))
    return found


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
        latest = saved = await mode.method(saver, "get_tuple", {"configurable": self.where})
        if latest is None or latest.checkpoint["id"] == self.start:
            return OpenMemory(latest, None)
        while saved and saved.parent_config and saved.metadata.get("source") == "update":  # An edit has no receipt.
            saved = await mode.method(saver, "get_tuple", saved.parent_config)
        if saved and saved.metadata.get(RECEIPT) == self.receipt:
            return OpenMemory(latest, latest.checkpoint["id"])
        found = await listed(mode, saver, {"configurable": self.where}, filter={RECEIPT: self.receipt}, limit=1)
        return OpenMemory(latest, found[0].checkpoint["id"] if found else None)

    def goes_on_from(self, memory: OpenMemory) -> str | None:
        """The checkpoint to open. None stands for the latest, since LangGraph forks from one that is named."""
        at = memory.reached or self.start
        return None if memory.latest and memory.latest.checkpoint["id"] == at else at
