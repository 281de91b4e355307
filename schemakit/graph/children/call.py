"""Running a graph inside a task: in a namespace of its own, with lasting memory if it has a key.

The parent's state holds a pointer to each keyed child's latest checkpoint. The pointer is written with the parent's
step, so a fork of the parent sees the memory as it was then. A child's checkpoints carry a receipt for the call that
made them, so a call that is run again resumes its own work, and never takes its input twice.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.types import Command

from schemakit.errors import UpdateError
from schemakit.graph.execution.task import Task
from schemakit.graph.upstream import child_keys, recast_checkpoint_ns
from schemakit.modes import Mode
from schemakit.schema.layout import MEMORY, Values
from schemakit.storage.access import Memory
from schemakit.storage.backends.store import digest
from schemakit.storage.format.records import listed

RECEIPT = "schemakit_receipt"
DEFAULT_NAMES = ("LangGraph", "agent", "team")


def slot_of(child: str, key: str) -> str:
    return f"{len(child)}:{child}:{key}"


def parts_of(slot: str) -> tuple[str, str]:
    length, _, rest = slot.partition(":")
    return rest[: int(length)], rest[int(length) + 1 :]


def pointer_in(values: Values, child: str, key: str) -> tuple[str, str] | None:
    """The namespace and checkpoint of a keyed child's memory."""
    found: tuple[str, str] | None = (values.get(MEMORY.name) or {}).get(slot_of(child, key))
    return found


def name_of(graph: Any) -> str:
    """The name under which `keyed` files a graph's memories. It is the same in every process.

    A graph that was given none is known by its state's name, its nodes and their functions, but not by its fields.
    """
    name: str = graph.name
    if name not in DEFAULT_NAMES:
        return name
    state = getattr(getattr(graph, "builder", None), "state_schema", None)
    functions = {node: getattr(each.bound, "func", None) for node, each in graph.nodes.items()}
    nodes = sorted((node, getattr(function, "__name__", "")) for node, function in functions.items())
    return f"{name}-{digest(getattr(state, '__name__', ''), nodes)[:8]}"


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
        minted = f"{recast_checkpoint_ns(task_namespace)}|{_label(child, task_namespace, key)}"
        namespace, start = pointer_in(values, child, key) or (minted, None)
        return cls(
            {"thread_id": str(thread), "checkpoint_ns": namespace}, start, digest(task_namespace, child, key, start)
        )

    async def progress(self, mode: Mode, saver: Any) -> Memory:
        """What an earlier try at this call has stored, if anything."""
        latest = saved = await mode.method(saver, "get_tuple", {"configurable": self.where})
        if latest is None or latest.checkpoint["id"] == self.start:
            return Memory(latest, None)
        while saved and saved.parent_config and saved.metadata.get("source") == "update":  # An edit has no receipt.
            saved = await mode.method(saver, "get_tuple", saved.parent_config)
        if saved and saved.metadata.get(RECEIPT) == self.receipt:
            return Memory(latest, latest.checkpoint["id"])
        found = await listed(mode, saver, {"configurable": self.where}, filter={RECEIPT: self.receipt}, limit=1)
        return Memory(latest, found[0].checkpoint["id"] if found else None)

    def goes_on_from(self, memory: Memory) -> str | None:
        """The checkpoint to open. None stands for the latest, since LangGraph forks from one that is named."""
        at = memory.reached or self.start
        return None if memory.latest and memory.latest.checkpoint["id"] == at else at


@asynccontextmanager
async def seated(
    mode: Mode, task: Task, config: RunnableConfig, child: str, key: str | None, call: object = None
) -> AsyncIterator[RunnableConfig]:
    """The config for one call of a child. With no key, `call` tells apart the children that one task runs."""
    configurable = config["configurable"]
    here: str = configurable["checkpoint_ns"]
    saver = task.run.saver
    with _claimed(task, child, key):
        if key is None or saver is None:
            namespace = here if call is None else f"{here}|{_label(child, call, _occurrence(task, child, call))}"
            with _addressed_to(here, namespace):
                yield _config(config, {"checkpoint_ns": namespace, **child_keys(configurable, resuming=None)})
            return
        visit = Visit.of(task.draft.values, configurable["thread_id"], here, child, key)
        namespace = visit.where["checkpoint_ns"]
        memory = saver.inner.memories[namespace] = await visit.progress(mode, saver.inner)
        keys = {**visit.where, "checkpoint_id": visit.goes_on_from(memory), RECEIPT: visit.receipt}
        try:
            with _addressed_to(here, namespace):
                yield _config(config, keys | child_keys(configurable, resuming=memory.reached is not None))
        except Exception as error:
            # A pause is not the end of a call. A failure is, if the caller catches it.
            if isinstance(error, ParentCommand) or not isinstance(error, GraphBubbleUp):
                _move_pointer(task, slot_of(child, key), namespace, memory.reached)
            raise
        finally:
            saver.inner.memories.pop(namespace, None)
        _move_pointer(task, slot_of(child, key), namespace, memory.reached)


def _move_pointer(task: Task, slot: str, namespace: str, checkpoint: str | None) -> None:
    if checkpoint:
        with task.lock:
            task.draft.record(**{MEMORY.name: {slot: (namespace, checkpoint)}})


@contextmanager
def _claimed(task: Task, child: str, key: str | None) -> Iterator[None]:
    """One task of a step may use a memory, and for one call at a time."""
    if key is None:
        yield
        return
    slot, claims, call = slot_of(child, key), task.step.claims, object()
    if claims.setdefault(slot, task.id) != task.id or claims.setdefault(f"in use {slot}", call) is not call:
        raise UpdateError(
            f"{child!r} was called twice in one step with the key {key!r}, so both calls would write one memory. "
            "Make the calls one after the other."
        )
    try:
        yield
    finally:
        del claims[f"in use {slot}"]


@contextmanager
def _addressed_to(task_namespace: str, child_namespace: str) -> Iterator[None]:
    """LangGraph addresses a child's `Command.PARENT` by the child's namespace, which need not be its caller's."""
    try:
        yield
    except ParentCommand as raised:
        command: Command[Any] = raised.args[0]
        if command.graph == child_namespace:
            raised.args = (replace(command, graph=task_namespace),)
        raise


def _occurrence(task: Task, child: str, call: object) -> int:
    with task.lock:
        task.calls = task.calls or Counter()
        task.calls[digest(child, call)] += 1
        return task.calls[digest(child, call)]


def _label(child: str, *identity: object) -> str:
    """A part of a namespace. It has no ':', which LangGraph reads as the mark of a task that is over."""
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', child)[:32]}~{digest(child, *identity)}"


def _config(config: RunnableConfig, keys: dict[str, Any]) -> RunnableConfig:
    return {**config, "configurable": config["configurable"] | keys}
