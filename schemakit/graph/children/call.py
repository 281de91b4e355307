"""Calling a graph from a task: in a namespace of its own, and with lasting memory if it has a key."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.errors import GraphBubbleUp, ParentCommand

from schemakit.errors import UpdateError
from schemakit.graph.checkpoints.memory import RECEIPT, Visit, label, slot_of
from schemakit.graph.execution.task import Task
from schemakit.modes import Mode
from schemakit.schema.layout import MEMORY
from schemakit.storage.backends.store import digest


async def call_child(
    mode: Mode,
    task: Task,
    config: RunnableConfig,
    graph: Runnable[Any, Any],
    input: object,
    *,
    name: str,
    key: str | None,
    call: object = None,
    **options: object,
) -> object:
    """Invoke a child with these `options`. With no key, `call` tells apart the children that one task runs."""
    here: str = config["configurable"]["checkpoint_ns"]

    async def invoke(where: dict[str, str | None], resuming: bool | None) -> object:
        try:
            own = task.context.for_child(config, where, resuming=resuming)
            return await mode.method(graph, "invoke", input, own, **options)
        except ParentCommand as raised:  # LangGraph addresses it by the child's namespace, which is not its caller's.
            if raised.args[0].graph == where["checkpoint_ns"]:
                raised.args = (replace(raised.args[0], graph=here),)
            raise

    with _claimed(task, name, key):
        if key is None or task.run.saver is None:
            namespace = here if call is None else f"{here}|{label(name, call, _occurrence(task, name, call))}"
            return await invoke({"checkpoint_ns": namespace}, None)
        storage, visit = task.run.saver.storage, Visit.of(task.draft.values, task.run.thread, here, name, key)
        namespace, has_ended = visit.where["checkpoint_ns"], False
        memory = storage.memories[namespace] = await visit.progress(mode, storage)
        try:
            where = {**visit.where, "checkpoint_id": visit.goes_on_from(memory), RECEIPT: visit.receipt}
            output, has_ended = await invoke(where, memory.reached is not None), True
        except Exception as error:
            # A pause is not the end of a call. A failure is, if the caller catches it.
            has_ended = isinstance(error, ParentCommand) or not isinstance(error, GraphBubbleUp)
            raise
        finally:
            if storage.memories.get(namespace) is memory:  # After a timeout, a retry may have taken its place.
                del storage.memories[namespace]
            if has_ended and memory.reached:
                with task.lock:
                    task.draft.record(**{MEMORY.name: {slot_of(name, key): (namespace, memory.reached)}})
        return output


@contextmanager
def _claimed(task: Task, child: str, key: str | None) -> Iterator[None]:
    """One task of a step may use a memory, and for one call at a time."""
    if key is None:
        yield
        return
    slot = slot_of(child, key)
    with task.lock:
        if task.step.memories.setdefault(slot, task.id) != task.id or slot in task.memories_in_use:
            raise UpdateError(
                f"{child!r} was called twice in one step with the key {key!r}, so both calls would write one memory. "
                "Make the calls one after the other."
            )
        task.memories_in_use.add(slot)
    try:
        yield
    finally:
        task.memories_in_use.remove(slot)


def _occurrence(task: Task, child: str, call: object) -> int:
    with task.lock:
        task.calls[digest(child, call)] += 1
        return task.calls[digest(child, call)]
