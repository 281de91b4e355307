"""Running an agent on a thread, and reading the thread back."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command

from schemakit.agent.build.assembly import Assembly
from schemakit.agent.result import Snapshot, with_state_from
from schemakit.agent.runtime.pauses import as_pause, owed_usage
from schemakit.agent.runtime.run import AgentRun, new_run
from schemakit.agent.runtime.tokens import Tokens
from schemakit.context import current_config
from schemakit.errors import StoredStateError, UpdateError
from schemakit.events import Custom, Event, Pause
from schemakit.graph import Opened
from schemakit.modes import Mode
from schemakit.schema.layout import Values
from schemakit.storage.backends.store import Store, thread_key

RESUME = object()
"""Stands for the input of a resume."""


@contextmanager
def started(
    root: Assembly,
    store: Store,
    input: object,
    thread: str | None,
    config: RunnableConfig | None,
    *,
    streams: bool = False,
    checkpoint: object = None,
    answers: Mapping[str, object] | None = None,
) -> Iterator[tuple[AgentRun, str, Values]]:
    """Gives the run, its thread's id and the graph's arguments.

    Inside a tool or node that can pause, a run that names no thread is a child, stored on its caller's.
    """
    graph, is_new = root.graph, thread is None and input is not None and input is not RESUME
    if is_new and checkpoint is None and not answers and (config or current_config()):
        around = graph.surroundings(graph.merged(config))
        is_over = around.task and around.task.ended and around.task.open_calls.closed_by is None
        if around.in_task and around.saver and not is_over:
            run = new_run(root, around.task)
            run.keeps_input = False
            if streams:
                run.stream_to_caller()
            # A child that has ended must be found so, if its caller pauses later.
            call = {"input": input, "config": config, "run": run, "durability": "sync"}
            yield run, str(around.configurable.get("thread_id")), call
            return
    run = new_run(root)
    run.streams = streams
    with _on_thread(run, store, input, thread, config, checkpoint=checkpoint, answers=answers) as (name, call):
        yield run, name, call


@contextmanager
def _on_thread(
    run: AgentRun,
    store: Store,
    input: object,
    thread: str | None,
    config: RunnableConfig | None,
    *,
    checkpoint: object = None,
    answers: Mapping[str, object] | None = None,
) -> Iterator[tuple[str, Values]]:
    """Gives the thread's id and the graph's arguments. Afterwards it removes a thread that nobody could ask for."""
    graph = run.assembly.graph
    if thread is None and not (around := graph.surroundings(config)).in_task:
        thread = around.configurable.get("thread_id")
    if input is RESUME or (run.streams and input is None and checkpoint is None and thread is not None):
        if thread is None:
            raise UpdateError("resume() needs the id of a thread: result.thread.")
        if not isinstance(answers, Mapping | None) or not all(isinstance(key, str) for key in answers or ()):
            raise UpdateError("answers go to pauses by their ids: resume(thread, {pause.id: answer}).")
        run.answers, input = answers or {}, Command(resume=dict(answers or {}))
    elif answers:
        raise UpdateError("answers resume a thread, so they take thread= and no input.")
    elif checkpoint is not None and thread is None:
        raise UpdateError("checkpoint= forks a thread, so it needs thread= too.")
    elif checkpoint is None and input is None:
        raise UpdateError("run() needs an input. To continue a thread, call resume(thread).")
    run.keeps_input, run.is_scratch = False, thread is None and graph.checkpointer is None
    thread = str(uuid4() if thread is None else thread)
    config = graph.on_thread(store, thread_key(thread), config)
    if checkpoint is not None:
        config["configurable"].update(checkpoint_ns="", checkpoint_id=getattr(checkpoint, "checkpoint", checkpoint))
        run.answers = {}
    is_kept = not run.is_scratch
    try:
        yield thread, {"input": input, "config": config, "run": run, "durability": None if is_kept else "exit"}
        is_kept |= bool(run.paused)
    finally:
        if not is_kept:  # Children store their checkpoints, whatever becomes of the run.
            store.delete_thread(thread)


def events_in(chunk: tuple[object, object], run: AgentRun) -> Iterable[Event]:
    _, data = chunk
    return data.events() if isinstance(data, Tokens) else [data if isinstance(data, Event) else Custom(run.path, data)]


async def state_of(mode: Mode, assembly: Assembly, store: Store, thread: str, child: object, key: object) -> Any:
    graph: Any = assembly.graph
    graph, config = await graph.locate(mode, graph.on_thread(store, thread_key(thread)), child, key)
    reader = graph.reader(config)
    if (values := await graph.values_at(mode, config, reader=reader)) is None:
        raise _no_thread(thread)
    return graph.definition.state_of(values, owed_usage(reader.opened).values())


async def pending_of(mode: Mode, assembly: Assembly, store: Store, thread: str) -> list[Pause]:
    config = assembly.graph.on_thread(store, thread_key(thread))
    snapshot = await mode.method(assembly.graph, "get_state", config)
    waiting = {pause.id: pause for pause in (await _opened(mode, assembly, config, thread)).unanswered}
    return [as_pause(waiting[each.id], assembly.name) for each in snapshot.interrupts if each.id in waiting]


async def edit(mode: Mode, assembly: Assembly, store: Store, thread: str, values: Mapping[str, object]) -> None:
    if not isinstance(values, Mapping):
        raise UpdateError(f"update_state takes a dict of fields, not a {type(values).__name__}.")
    config = assembly.graph.on_thread(store, thread_key(thread))
    await _opened(mode, assembly, config, thread)
    await mode.method(assembly.graph, "update_state", config, values)


async def _opened(mode: Mode, assembly: Assembly, config: RunnableConfig, thread: str) -> Opened:
    saver = assembly.graph.reader(config)
    if await saver.on_get_tuple(mode, config) is None or saver.opened is None:
        raise _no_thread(thread)
    return saver.opened


def _no_thread(thread: str) -> StoredStateError:
    return StoredStateError(f"there is no thread {thread!r}. Start it with run(input, thread={thread!r}).")


async def history_of(
    mode: Mode, assembly: Assembly, store: Store, thread: str, limit: int | None, before: object
) -> list[Snapshot[Any]]:
    if limit is not None and (type(limit) is not int or limit < 0):
        raise UpdateError(f"limit= takes a whole number from 0, or None for all, not {limit!r}.")
    if not isinstance(before := getattr(before, "checkpoint", before), str | None):
        raise UpdateError(f"before= takes a snapshot or its checkpoint, not a {type(before).__name__}.")
    graph: Any = assembly.graph
    config = graph.on_thread(store, thread_key(thread), {"configurable": {"checkpoint_ns": ""}})

    def state(values: Callable[[], Values]) -> Any:
        return graph.definition.state_of(values())

    snapshots = []
    for saved, values, due, pauses, parent in await graph.steps(mode, config, limit, before):
        at, pending = saved.checkpoint, [as_pause(pause, assembly.name) for pause in pauses]
        snapshot = Snapshot(at["id"], None, saved.metadata.get("step", 0), at["ts"], tuple(due), pending, parent)
        snapshots.append(with_state_from(partial(state, values), snapshot))
    return snapshots
