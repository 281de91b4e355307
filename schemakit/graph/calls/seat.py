"""Seating a child: giving one call of a graph its namespace, and lasting memory if it has a key."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.types import Command

from schemakit.errors import UpdateError
from schemakit.graph.calls.fingerprint import fingerprint
from schemakit.graph.calls.names import name_for_call
from schemakit.graph.calls.places import Places
from schemakit.graph.checkpoints.memory import RECEIPT, Visit, label, slot_of, stamp_of
from schemakit.graph.definition import Graph, GraphDefinition
from schemakit.graph.execution.open_calls import OpenCall, OpenCalls
from schemakit.graph.execution.task import Caller, Task
from schemakit.modes import Mode, drive
from schemakit.schema.layout import MEMORY
from schemakit.storage.backends.store import digest
from schemakit.storage.run_storage import OpenMemory, RunStorage


class Seat(ExitStack):
    """One call of a child, from before it starts until it has stored its last checkpoint."""

    def __init__(self, mode: Mode) -> None:
        super().__init__()
        self.mode, self.call = mode, OpenCall()
        self._among: OpenCalls | None = None
        self._in_plain: Places | None = None
        """Set if no run of schemakit's lies above, to keep the thread's answers."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *raised: Any) -> None:
        try:
            super().__exit__(*raised)
        finally:
            if self._among:
                await self._among.end(self.mode, self.call, raised[1])
            if self._in_plain and self.call.has_paused:
                await self._in_plain.leave_answers()

    def __exit__(self, *raised: Any) -> None:
        drive(self.__aexit__(*raised))

    async def take(
        self,
        task: Task,
        config: RunnableConfig,
        *,
        name: str,
        key: str | None,
        call: object = None,
        lasts: bool = False,
        given: str | None = "",
    ) -> RunnableConfig:
        """The child's config. A child that `lasts` has `checkpointer=True`.

        With no key, a task's calls are told apart by `call`, or else by the fingerprint of what they are `given`.
        That is empty for a task's only call, and None for an input that has no fingerprint.
        """
        here: str = config["configurable"]["checkpoint_ns"]
        where: dict[str, object] = {"checkpoint_ns": here, **stamp_of(None)}
        number, resuming, storage = 0, None, task.run.saver and task.run.saver.storage
        if storage:
            self._join(task.open_calls)
        if key is not None:
            self.enter_context(_claimed(task, name, key))
        if storage and key is not None:
            visit = Visit.of(task.draft.values, task.run.thread, here, name, key)
            memory, namespace = await visit.progress(self.mode, storage), visit.where["checkpoint_ns"]
            self.enter_context(_remembered(task, storage, slot_of(name, key), namespace, memory))
            where |= {**visit.where, "checkpoint_id": visit.goes_on_from(memory), RECEIPT: visit.receipt}
            resuming = memory.reached is not None
        elif call is not None:
            where["checkpoint_ns"] = f"{here}|{label(name, call, _occurrence(task, name, call))}"
        elif storage:
            places = Places(self.mode, Caller.of(task), lasts)
            number, began_with, resuming, at = await (places.only() if given == "" else places.take(given))
            where |= stamp_of(task.id, began_with or given or "") if lasts or given else {}
            where |= {"checkpoint_id": at} if at else {}
            if given and resuming and not lasts and task.run.durability == "exit":  # The task may pause once more.
                config = task.context.storing_each_step(config)
        self.enter_context(_addressed_to(here, where["checkpoint_ns"]))
        return task.context.for_child(config, where, resuming=resuming, number=number)

    async def take_unasked(
        self,
        task: Task,
        config: RunnableConfig,
        graph: Graph,
        own: GraphDefinition,
        input: object,
        key: str | None,
    ) -> RunnableConfig:
        """For a graph that the task's own code invokes. It has the memory of the `key`, if there is one."""
        lasts = graph.checkpointer is True
        if key is not None and not await Places(self.mode, Caller.of(task), lasts).predates_keys():
            return await self.take(task, config, name=name_for_call(task, graph, key), key=key)
        given = _given(graph, own, input)
        return await self.take(task, config, name=str(graph.name), key=None, lasts=lasts, given=given)

    async def take_in_plain(
        self, config: RunnableConfig, graph: Graph, own: GraphDefinition, input: object
    ) -> RunnableConfig:
        """For a graph that a task of a plain LangGraph graph runs."""
        caller = Caller.plain(config)
        self._join(caller.open_calls)
        given = None if graph.checkpointer is True else _given(graph, own, input)
        place = await (places := Places(self.mode, caller, lasts=False)).take(given)
        if Task.current(config) is None:
            self._in_plain = places
        stamp = stamp_of(caller.context.id, place.given or given) if given else stamp_of(None)
        return caller.context.for_child(config, stamp, resuming=place.resuming, number=place.number)

    def _join(self, calls: OpenCalls) -> None:
        calls.begin(self.call)
        self._among = calls


def _given(graph: Graph, own: GraphDefinition, input: object) -> str | None:
    if input is None or isinstance(input, Command):
        return None
    return fingerprint((graph.name, sorted(own.nodes)), input, own.layout.live)


@contextmanager
def _addressed_to(caller: str, child: object) -> Iterator[None]:
    """LangGraph addresses a command for the parent by the child's namespace, which is not its caller's."""
    try:
        yield
    except ParentCommand as raised:
        if raised.args[0].graph == child:
            raised.args = (replace(raised.args[0], graph=caller),)
        raise


@contextmanager
def _remembered(task: Task, storage: RunStorage, slot: str, namespace: str, memory: OpenMemory) -> Iterator[None]:
    """Move the memory's pointer when the call ends."""
    storage.memories[namespace], has_ended = memory, False
    try:
        yield
        has_ended = True
    except (Exception, GeneratorExit) as error:
        # A pause is not the end of a call. A failure is, if the caller catches it, and so is leaving its stream.
        has_ended = isinstance(error, ParentCommand) or not isinstance(error, GraphBubbleUp)
        raise
    finally:
        if storage.memories.get(namespace) is memory:  # After a timeout, a retry may have taken its place.
            del storage.memories[namespace]
        if has_ended and memory.reached and not task.ended:
            with task.lock:
                task.draft.record(**{MEMORY.name: {slot: (namespace, memory.reached)}})


@contextmanager
def _claimed(task: Task, child: str, key: str) -> Iterator[None]:
    """One task of a step may use a memory, and for one call at a time."""
    slot = slot_of(child, key)
    with task.lock:
        if task.step.memories.setdefault(slot, task.id) != task.id or slot in task.memories_in_use:
            raise UpdateError(
                f"{child!r} was called twice in one step with the key {key!r}, so both calls would write one memory. "
                "Make the calls one after the other, or compile a child that needs no memory with checkpointer=False."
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
