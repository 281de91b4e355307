"""Editing a keyed child's memory, and moving the pointers that lead to it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.base.id import uuid6
from langgraph.constants import START
from langgraph.types import StateUpdate

from schemakit.errors import StoredStateError, UpdateError
from schemakit.graph.checkpoints.memory import forwarding, parts_of, slot_of
from schemakit.graph.checkpoints.reader import due_nodes
from schemakit.graph.checkpoints.saver import ThreadSaver
from schemakit.graph.definition import Graph
from schemakit.graph.snapshots import StoredGraph, pointer_to
from schemakit.modes import Mode
from schemakit.schema.layout import MEMORY, Values
from schemakit.storage.format.records import STATE
from schemakit.writes.draft import INPUT, Draft

Supersteps = Sequence[Sequence[StateUpdate]]


class _Holder(NamedTuple):
    """A graph at the checkpoint whose state holds a pointer."""

    graph: StoredGraph
    saver: ThreadSaver
    saved: CheckpointTuple
    values: Values
    is_live: bool
    """Whether its step will go on, and so must keep its checkpoint, from which tasks and pauses have their ids."""


class MemoryEdit:
    """A way down from a thread to one memory. The caller holds the thread."""

    def __init__(self, mode: Mode, root: StoredGraph, config: RunnableConfig, saver: ThreadSaver) -> None:
        self.mode, self.root, self.saver = mode, root, saver
        self.graph: Graph = root
        self.where: Values = {"checkpoint_ns": "", "checkpoint_id": None} | config["configurable"]
        self.where["thread_id"] = str(self.where["thread_id"])
        self._pointers: list[tuple[_Holder, str, tuple[str, str]]] = []
        """Those that must move, outermost first."""

    async def descend(self, child: object, key: object) -> None:
        if (holder := await self._holder(child)) is None:
            raise StoredStateError(f"there is no thread {self.where['thread_id']!r}, and so no memory to edit.")
        name, graph = self.root.child_of(holder.graph, holder.values, child, key)
        pointer = pointer_to(holder.values, self.where["thread_id"], name, key)
        await self._enter(holder, slot_of(name, "" if key is None else str(key)), pointer, graph)

    async def descend_to(self, namespace: str, checkpoint: str | None) -> bool:
        """Follow the pointers to a namespace. False if none leads there."""
        while self.where["checkpoint_ns"] != namespace:
            holder = await self._holder(namespace) if isinstance(self.graph, StoredGraph) else None
            slots = (holder and holder.values.get(MEMORY.name)) or {}
            found = (at for at, to in slots.items() if parts_of(at)[0] and f"{namespace}|".startswith(f"{to[0]}|"))
            if holder is None or (slot := next(found, None)) is None:
                return False
            pointer = pointer_to(holder.values, self.where["thread_id"], *parts_of(slot))
            await self._enter(holder, slot, pointer, self.root.reader_of(holder.graph, parts_of(slot)[0]))
        if checkpoint and checkpoint != pointer[1]:
            self.where["checkpoint_id"] = checkpoint
            if checkpoint < pointer[1] and not self._pointers:
                self._pointers.append((holder, slot, pointer))  # type: ignore[arg-type]
        return True

    async def apply(self, supersteps: Supersteps) -> tuple[RunnableConfig, str | None]:
        """Gives the memory's new config, and the thread's checkpoint if it has a new one. The last write commits."""
        config = self.root.with_saver({"configurable": self.where}, self.saver)
        edited = (await self.mode.method(self.graph, "bulk_update_state", config, supersteps))["configurable"]
        moved_to: str | None = edited["checkpoint_id"]
        for holder, slot, pointer in reversed(self._pointers):
            moved_to = moved_to and await self._move(holder, slot, pointer, moved_to)
        kept = {name: edited[name] for name in ("thread_id", "checkpoint_ns", "checkpoint_id")}
        return {"configurable": kept}, moved_to if self._pointers else None

    async def _holder(self, child: object) -> _Holder | None:
        if child is None or not isinstance(graph := self.graph, StoredGraph):
            raise UpdateError("key= names a child's memory, so it needs child= too, of a schemakit graph.")
        config = graph.with_saver({"configurable": self.where}, self.saver)
        saver, latest = graph.reader(config), await self._latest(self.where["checkpoint_ns"])
        if (saved := await saver.on_get_tuple(self.mode, {"configurable": self.where})) is None or latest is None:
            return None
        is_latest, channels = saved.checkpoint["id"] == latest.checkpoint["id"], saved.checkpoint["channel_values"]
        is_due = START in channels or due_nodes([*channels.items(), *(w[1:] for w in saved.pending_writes or ())])
        values = await graph.values_at(self.mode, config, unfinished=is_latest)
        return _Holder(graph, saver, saved, values or {}, is_latest and bool(is_due))

    async def _enter(self, holder: _Holder, slot: str, pointer: tuple[str, str], graph: Graph) -> None:
        """A call that the holder's step has begun goes on from its latest checkpoint, so the edit belongs there."""
        (namespace, checkpoint), outer = pointer, self.where["checkpoint_ns"]
        latest = await self._latest(namespace) if holder.is_live else None
        called_at = latest and latest.metadata.get("parents", {}).get(outer)
        if latest and latest.checkpoint["id"] != checkpoint and called_at == holder.saved.checkpoint["id"]:
            checkpoint, self._pointers = latest.checkpoint["id"], []
        else:
            self._pointers.append((holder, slot, pointer))
        self.graph, self.where = graph, self.where | {"checkpoint_ns": namespace, "checkpoint_id": checkpoint}

    async def _latest(self, namespace: str) -> CheckpointTuple | None:
        where = {"thread_id": self.where["thread_id"], "checkpoint_ns": namespace}
        saved: CheckpointTuple | None = await self.mode.method(self.saver.storage, "get_tuple", {"configurable": where})
        return saved

    async def _move(self, holder: _Holder, slot: str, pointer: tuple[str, str], to: str) -> str | None:
        """Gives the holder's new checkpoint. A live one keeps its own, beside which the write waits as input does."""
        graph, saver, saved = holder.graph, holder.saver, holder.saved
        assert saver.opened
        draft, moves = Draft(graph.definition.layout, saver.opened.values, INPUT, None), {slot: (pointer[0], to)}
        if holder.is_live and any(MEMORY.name in {c.spec.name for c in b.changes} for b in saver.opened.finished):
            moves |= forwarding(pointer, to)
        draft.record(**{MEMORY.name: moves})
        if holder.is_live:
            await saver.on_put_writes(self.mode, saved.config, *graph.with_input(saved, (STATE, draft.batch())), "")
            return None
        step, channels = saved.metadata.get("step", -1) + 1, saved.checkpoint["channel_values"] | {STATE: draft.values}
        new = {"id": str(uuid6(clock_seq=step)), "ts": datetime.now(UTC).isoformat(), "channel_values": channels}
        metadata = {"source": "update", "step": step, "parents": saved.metadata.get("parents", {})}
        await saver.on_put(self.mode, saved.config, {**saved.checkpoint, **new}, metadata, {})
        return str(new["id"])
