"""Running an agent on a thread, and reading the thread back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Self
from uuid import uuid4

from langchain_core.runnables import RunnableConfig
from langgraph.constants import START
from langgraph.types import Command

from schemakit.agent.build.assembly import Assembly
from schemakit.agent.events import Custom, Event
from schemakit.agent.result import Result, Snapshot
from schemakit.agent.runtime.approval import as_pause
from schemakit.agent.runtime.run import Frame, run_usage
from schemakit.agent.runtime.tokens import Mark, Tokens, reader_keeps_up
from schemakit.agent.tools.subagent import pauses_of
from schemakit.errors import StoredStateError, UpdateError, suggest
from schemakit.graph.caller import Caller
from schemakit.graph.checkpoints.codec import Codec, opened
from schemakit.graph.checkpoints.saver import ThreadSaver
from schemakit.graph.children.call import parts_of, pointer_in
from schemakit.graph.children.subgraphs import exhaust
from schemakit.graph.upstream import CHECKPOINTER, TASK_ID, TASKS, TRIGGER
from schemakit.modes import Mode
from schemakit.schema.layout import MEMORY, Values
from schemakit.storage.backends.store import thread_key
from schemakit.storage.format.records import STATE, listed
from schemakit.writes.step import combine

if TYPE_CHECKING:
    from schemakit.agent.base import BaseAgent


class Invocation:
    """One call of `run`, `resume` or `stream`. As a context, it removes a thread that nobody could ask for again."""

    def __init__(
        self,
        agent: BaseAgent[Any, Any],
        thread: Any,
        context: Any,
        config: RunnableConfig | None,
        *,
        streams: bool = False,
    ) -> None:
        self.assembly, self._store = agent._root, agent._store
        given = (config or {}).get("configurable", {})
        if TASK_ID in given:  # The config of a node or tool, passed on for its callbacks. This run is its own root.
            given = {}
        thread = given.get("thread_id") if thread is None else thread
        self.named = thread is not None
        self.thread = str(thread if self.named else uuid4())
        self.input: Any = None
        frame = Frame(self.assembly, agent.name, streams=streams)
        self.caller = Caller(direct=True, may_hop=True, frame=frame)
        if streams:
            self.caller.goes_on = partial(reader_keeps_up, frame)
        self.options: dict[str, Any] = {"context": context, "caller": self.caller}
        self.configurable = {**given, "thread_id": thread_key(self.thread), CHECKPOINTER: agent._store}
        self.config: RunnableConfig = {**(config or {}), "configurable": self.configurable}
        self._disposable = not self.named and not agent._has_checkpointer
        if self._disposable:
            self.caller.scratch, self.options["durability"] = True, "exit"

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        if self._disposable:  # Children store their checkpoints, whatever becomes of the run.
            self._store.delete_thread(self.thread)

    def starting(self, input: Any, checkpoint: Any) -> Self:
        if checkpoint is not None:
            if not self.named:
                raise UpdateError("checkpoint= forks a thread, so it needs thread= too.")
            self.configurable.update(checkpoint_ns="", checkpoint_id=getattr(checkpoint, "checkpoint", checkpoint))
            self.caller.answers = {}
        elif input is None:
            raise UpdateError("run() needs an input. To continue a thread, call resume(thread).")
        self.input = input
        return self

    def resuming(self, answers: Mapping[str, Any] | None) -> Self:
        if not self.named:
            raise UpdateError("resume() needs the id of a thread: result.thread.")
        if not isinstance(answers, Mapping | None) or not all(isinstance(key, str) for key in answers or ()):
            raise UpdateError("answers go to pauses by their ids: resume(thread, {pause.id: answer}).")
        self.caller.answers = answers or {}
        self.input = Command(resume=dict(answers or {}))
        return self

    def either(self, input: Any, checkpoint: Any, answers: Mapping[str, Any] | None) -> Self:
        if input is None and checkpoint is None and self.named:
            return self.resuming(answers)
        if answers:
            raise UpdateError("answers resume a thread, so they take thread= and no input.")
        return self.starting(input, checkpoint)

    async def result(self, mode: Mode) -> Result[Any, Any]:
        with self:
            await exhaust(mode, self.assembly.graph, self.input, self.config, **self.options)
            return self._result()

    def chunks(self, stream: Callable[..., Any]) -> Any:
        return stream(self.input, self.config, stream_mode="custom", subgraphs=True, **self.options)

    def events(self, chunk: tuple[Any, Any]) -> Iterable[Event]:
        _, data = chunk
        if isinstance(data, Tokens | Mark):
            return data.events()
        return [data if isinstance(data, Event) else Custom((self.assembly.name,), data)]

    def ending(self) -> list[Any]:
        result = self._result()
        return [*result.pending, result]

    def _result(self) -> Result[Any, Any]:
        result = result_of(self.assembly, self.caller, self.thread)
        self._disposable &= not result.pending
        return result


def result_of(assembly: Assembly, caller: Caller, thread: str) -> Result[Any, Any]:
    assert caller.run is not None
    values = caller.run.values
    pending = [as_pause(pause, assembly.name) for pause in pauses_of(caller.run)]
    reason = "paused" if pending else values["stop_reason"] or "completed"
    usage = sum(caller.frame.paused.values(), run_usage(values))
    return Result(_state(assembly, values), reason, usage, thread, pending)


async def state_of(mode: Mode, agent: BaseAgent[Any, Any], thread: str, child: Any, key: Any) -> Any:
    assembly = agent._root
    values = await _read(mode, agent, assembly, thread, "", None)
    if child is None and key is not None:
        raise UpdateError("key= reads a child's memory, so it needs child= too.")
    for name, each in zip_longest(_several(child), _several(key)):
        if name not in assembly.children:
            raise StoredStateError(f"{assembly.name!r} has no child {name!r}. {suggest(name, assembly.children)}")
        if (pointer := pointer_in(values, name, "" if each is None else str(each))) is None:
            keys = [found for owner, found in map(parts_of, values.get(MEMORY.name) or ()) if owner == name and found]
            if keys and each is None:
                raise UpdateError(f"{name!r} has a memory for each key, so reading one needs key=.")
            advice = "A child has one once a call of it has ended, if its parent has the Keys plugin."
            raise StoredStateError(
                f"thread {thread!r} has no memory of {name!r} for the key {each!r}. "
                + (suggest(str(each), keys) if keys else advice)
            )
        assembly = assembly.children[name].assembly
        values = await _read(mode, agent, assembly, thread, *pointer)
    return _state(assembly, values)


async def history_of(mode: Mode, agent: BaseAgent[Any, Any], thread: str) -> list[Snapshot[Any]]:
    assembly = agent._root
    found = await listed(mode, _saver(agent, assembly, thread, ""), _where(thread, ""))
    snapshots = []
    for saved in found:
        channels = saved.checkpoint["channel_values"]
        waiting = [
            place[0] if place else name.removeprefix(TRIGGER)  # See graph/hops.py.
            for name, place in channels.items()
            if name.startswith(TRIGGER)
        ]
        waiting += [send.node for send in channels.get(TASKS, ())]
        if START not in channels:  # A checkpoint that holds a run's input repeats the state before it.
            step, state = saved.metadata.get("step", 0), _state(assembly, channels[STATE])
            snapshots.append(Snapshot(saved.checkpoint["id"], state, step, saved.checkpoint["ts"], tuple(waiting)))
    if snapshots and snapshots[0].checkpoint == found[0].checkpoint["id"]:
        pauses = opened(assembly.graph.program, found[0])[1].pauses
        snapshots[0].pending.extend(as_pause(pause, assembly.name) for pause in pauses)
    return snapshots


async def _read(
    mode: Mode, agent: BaseAgent[Any, Any], assembly: Assembly, thread: str, namespace: str, checkpoint: str | None
) -> Values:
    saver = _saver(agent, assembly, thread, namespace)
    saved = await mode.method(saver, "get_tuple", _where(thread, namespace, checkpoint_id=checkpoint))
    if saved is None or saver.opened is None:
        raise StoredStateError(f"there is no thread {thread!r}. Start it with run(input, thread={thread!r}).")
    waiting = saver.opened.finished or list(filter(None, [saved.checkpoint["channel_values"].get(START)]))
    program = assembly.graph.program
    return combine(program.layout, saver.opened.values, waiting, program.salvage) if waiting else saver.opened.values


def _saver(agent: BaseAgent[Any, Any], assembly: Assembly, thread: str, namespace: str) -> ThreadSaver:
    return ThreadSaver(agent._store.for_thread(thread_key(thread)), Codec(assembly.graph.program), namespace)


def _where(thread: str, namespace: str, **more: Any) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_key(thread), "checkpoint_ns": namespace, **more}}


def _state(assembly: Assembly, values: Values) -> Any:
    return assembly.layout.state(values, dict.fromkeys(assembly.layout.live) | assembly.supplied)


def _several(names: Any) -> Sequence[Any]:
    return () if names is None else names if isinstance(names, list | tuple) else (names,)
