"""The checkpoints that a thread's next run can reach: its latest, its children's memories, and calls in progress."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from schemakit.graph.checkpoints.memory import RECEIPT, parts_of, pointer_in, without_labels
from schemakit.graph.checkpoints.reader import stored_batches
from schemakit.modes import Mode
from schemakit.schema.codec.containers import unpack
from schemakit.schema.layout import MEMORY
from schemakit.storage.format.damage import refusing_damage
from schemakit.storage.format.records import Link, RecordReader, listed
from schemakit.storage.format.writes import unpatched


@dataclass(frozen=True)
class Reached:
    """A checkpoint that a run can reach."""

    saved: CheckpointTuple
    link: Link | None
    """None if plain LangGraph wrote it."""
    caller: Reached | None
    child: str | None
    """The name under which its caller has filed it, if it is a memory that a pointer leads to."""

    @property
    def namespace(self) -> str:
        return namespace_of(self.saved)


class CheckpointTree:
    """All the checkpoints of one thread."""

    def __init__(self, saver: BaseCheckpointSaver[Any], found: list[CheckpointTuple]) -> None:
        self.saver, self.reader = saver, RecordReader(saver, found)
        self._by_id = {_id_of(saved): saved for saved in sorted(found, key=_id_of)}
        self.namespaces: dict[str, list[CheckpointTuple]] = defaultdict(list)
        """Oldest first."""
        self._calls: dict[str | None, dict[tuple[str, object], CheckpointTuple]] = defaultdict(dict)
        """For each checkpoint, the latest one of each call that its tasks made."""
        for saved in self._by_id.values():
            self.namespaces[namespace := namespace_of(saved)].append(saved)
            self._calls[self.called_at(saved)][namespace, self.origin_of(saved).metadata.get(RECEIPT)] = saved

    @classmethod
    async def of(cls, mode: Mode, saver: BaseCheckpointSaver[Any], thread: str) -> CheckpointTree:
        return cls(saver, await listed(mode, saver, {"configurable": {"thread_id": thread}}))

    def origin_of(self, saved: CheckpointTuple) -> CheckpointTuple:
        """The nearest checkpoint that a run made. An edit does not say which call it belongs to."""
        while saved.metadata.get("source") == "update" and (parent := self._parent_of(saved)):
            saved = parent
        return saved

    def steps_to(self, saved: CheckpointTuple) -> Iterator[tuple[CheckpointTuple, CheckpointTuple]]:
        """The checkpoints before and after each step that led to this one, newest first."""
        while parent := self._parent_of(saved):
            yield parent, saved
            saved = parent

    def called_at(self, saved: CheckpointTuple) -> str | None:
        """The checkpoint of the graph whose task made this one."""
        parents = self.origin_of(saved).metadata.get("parents") or {}
        return parents[max(parents, key=len)] if parents else None

    async def reachable(self, mode: Mode) -> list[Reached]:
        """Each after its caller. Empty if there is no such thread."""
        reached: dict[str, Reached] = {}

        async def visit(saved: CheckpointTuple, caller: Reached | None, child: str | None = None) -> None:
            if (at := _id_of(saved)) in reached:
                return
            reached[at] = own = Reached(saved, await self.reader.link(mode, saved), caller, child)
            with refusing_damage(at):
                memories = list(_memories(own))
            for name, pointed in memories:
                if pointed in self._by_id:  # On a bare saver it may have expired.
                    await visit(self._by_id[pointed], own, name)
            for call in self._calls.get(at, {}).values():
                await visit(call, own)

        if root := self.namespaces.get(""):
            await visit(root[-1], None)
            for namespace in sorted(filter(is_lasting, self.namespaces), key=len):
                outer = [each for each in reached.values() if namespace.startswith(f"{each.namespace}|")]
                caller = max(outer, key=lambda each: len(each.namespace), default=reached[_id_of(root[-1])])
                await visit(self.namespaces[namespace][-1], caller)
        return list(reached.values())

    def _parent_of(self, saved: CheckpointTuple) -> CheckpointTuple | None:
        parent = self._by_id.get(saved.parent_config["configurable"]["checkpoint_id"]) if saved.parent_config else None
        return parent if parent and _id_of(parent) < _id_of(saved) else None


def is_lasting(namespace: str) -> bool:
    """Whether it is that of a child with `checkpointer=True`, which goes on from its latest checkpoint."""
    last = re.sub(r"\|\d+$", "", namespace).rpartition("|")[2]
    return bool(namespace) and ":" not in namespace and without_labels(f"|{last}") != ""


def namespace_of(saved: CheckpointTuple) -> str:
    return str(saved.config["configurable"].get("checkpoint_ns", ""))


def _id_of(saved: CheckpointTuple) -> str:
    return str(saved.config["configurable"]["checkpoint_id"])


def _memories(holder: Reached) -> Iterator[tuple[str, str]]:
    """Each child's name and checkpoint, before each finished task and after it, since such a task may run again."""
    if holder.link is None:
        return
    slots, written = dict(holder.link.plain.get(MEMORY.name) or {}), []
    for batch, is_input in stored_batches(holder.saved):
        for write in unpack(batch)[2]:
            if write[0] == MEMORY.name:
                moved = unpatched(write, holder.link.plain or holder.link.lent)[2]
                slots.update(moved) if is_input else written.append(moved)
    for moved in ({}, *written):
        slots |= moved
        for child, key in map(parts_of, moved or slots):
            if child and (pointer := pointer_in({MEMORY.name: slots}, child, key)):
                yield child, pointer[1]
