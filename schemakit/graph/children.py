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
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.types import Command

from schemakit.errors import UpdateError
from schemakit.graph.storage.log import listed
from schemakit.graph.storage.stores import digest
from schemakit.graph.task import Task
from schemakit.graph.upstream import child_keys, recast_checkpoint_ns
from schemakit.modes import Mode
from schemakit.schema.layout import MEMORY, Values

RECEIPT = "schemakit_receipt"


@dataclass(frozen=True)
class Seat:
    """Where a child runs."""

    config: RunnableConfig
    memory: RunnableConfig | None = None
    """The checkpoint that this call starts from, if the child has been called before."""


def slot_of(child: str, key: str) -> str:
    return f"{len(child)}:{child}:{key}"


def parts_of(slot: str) -> tuple[str, str]:
    length, _, rest = slot.partition(":")
    return rest[: int(length)], rest[int(length) + 1 :]


def pointer_in(values: Values, child: str, key: str) -> tuple[str, str] | None:
    """The namespace and checkpoint of a keyed child's memory."""
    found: tuple[str, str] | None = (values.get(MEMORY.name) or {}).get(slot_of(child, key))
    return found


@asynccontextmanager
async def seated(
    mode: Mode, task: Task, config: RunnableConfig, child: str, key: str | None, call: object = None
) -> AsyncIterator[Seat]:
    """Seat a child for one call. With no key, `call` tells apart the children that one task runs."""
    configurable = config["configurable"]
    here: str = configurable["checkpoint_ns"]
    saver = task.run.saver
    if key is None or saver is None:
        with _claimed(task, child, key):
            namespace = here if call is None else f"{here}|{_label(child, call, _occurrence(task, child, call))}"
            with _addressed_to(here, namespace):
                yield Seat(_config(config, {"checkpoint_ns": namespace, **child_keys(configurable, resuming=None)}))
        return
    with _claimed(task, child, key):
        pointer = pointer_in(task.draft.values, child, key)
        namespace, start = pointer or (f"{recast_checkpoint_ns(here)}|{_label(child, here, key)}", None)
        where = {"thread_id": str(configurable["thread_id"]), "checkpoint_ns": namespace}
        receipt = digest(here, child, key, start)
        begun, latest = await _with_receipt(mode, saver.raw, where, receipt, start)
        at = begun or start
        keys = {**where, "checkpoint_id": None if at == latest else at, RECEIPT: receipt}
        memory: Any = start and {"configurable": {**where, "checkpoint_id": start}}
        try:
            with _addressed_to(here, namespace):
                yield Seat(_config(config, keys | child_keys(configurable, resuming=begun is not None)), memory)
        except BaseException as error:
            if isinstance(error, ParentCommand) or (
                not isinstance(error, GraphBubbleUp) and isinstance(error, Exception)
            ):
                await _move_pointer(mode, task, slot_of(child, key), where, receipt)
            raise
        await _move_pointer(mode, task, slot_of(child, key), where, receipt)


async def _move_pointer(mode: Mode, task: Task, slot: str, where: dict[str, str], receipt: str) -> None:
    assert task.run.saver is not None
    if end := (await _with_receipt(mode, task.run.saver.raw, where, receipt, None))[0]:
        with task.lock:
            task.draft.record(**{MEMORY.name: {slot: (where["checkpoint_ns"], end)}})


async def _with_receipt(
    mode: Mode, saver: Any, where: dict[str, str], receipt: str, start: str | None
) -> tuple[str | None, str | None]:
    """The latest checkpoint of this call, and the latest of the namespace."""
    latest: CheckpointTuple | None = await mode.method(saver, "get_tuple", {"configurable": where})
    if latest is None:
        return None, None
    latest_id = latest.checkpoint["id"]
    if latest_id == start or latest.metadata.get(RECEIPT) == receipt:
        return None if latest_id == start else latest_id, latest_id
    found = await listed(mode, saver, {"configurable": where}, filter={RECEIPT: receipt}, limit=1)
    return found[0].checkpoint["id"] if found else None, latest_id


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
