"""Reading the children of a hand-built graph, whose keyed namespaces LangGraph does not know of."""

from __future__ import annotations

from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import PregelTask, StateSnapshot

from schemakit.errors import StoredStateError, UpdateError, suggest
from schemakit.graph.children.call import Visit, name_of, pointer_in, without_labels
from schemakit.graph.sends import Envelope, checked_key
from schemakit.graph.streams import shown
from schemakit.graph.upstream import CHECKPOINTER, PUSH, TASKS, ensure_config, read_task_statuses
from schemakit.modes import Mode
from schemakit.storage.format.records import STATE

if TYPE_CHECKING:
    from schemakit.graph.compiled import CompiledGraph


async def with_tasks_shown(
    mode: Mode, graph: CompiledGraph, snapshot: StateSnapshot, saved: CheckpointTuple, saver: Any, recurse: bool
) -> StateSnapshot:
    """Each task's result as a dict of fields, and its `state` where a keyed child keeps it."""
    tasks, statuses = [], read_task_statuses(saved.pending_writes or [])
    for task in snapshot.tasks:
        if task.id in statuses and statuses[task.id].finished:
            task = task._replace(result=shown(task.result) or {})
        if task.state and (visit := _visit(graph, task, saved)):
            task = task._replace(state={"configurable": visit.where})
            if recurse:
                at = visit.goes_on_from(await visit.progress(mode, saver.inner))
                where = visit.where | ({"checkpoint_id": at} if at else {})
                task = task._replace(state=await _read(mode, graph.nodes[task.name].subgraphs[0], where, saver))
        tasks.append(task)
    return snapshot._replace(tasks=tuple(tasks))


def _visit(graph: CompiledGraph, task: PregelTask, saved: CheckpointTuple) -> Visit | None:
    channels, where = saved.checkpoint["channel_values"], saved.config["configurable"]
    node = graph.program.subgraphs.get(task.name)
    sent = channels[TASKS][task.path[1]].arg if task.path[0] == PUSH else None
    if not (key := (node and node.key) or (isinstance(sent, Envelope) and sent.key)):
        return None
    child = task.name if node else name_of(graph.nodes[task.name].subgraphs[0])
    namespace = "|".join(filter(None, [where.get("checkpoint_ns"), f"{task.name}:{task.id}"]))
    return Visit.of(channels[STATE], where["thread_id"], namespace, child, key)


async def memory_of(mode: Mode, root: CompiledGraph, config: RunnableConfig, children: Any, keys: Any) -> StateSnapshot:
    """Follow the pointers down from the checkpoint that `config` names."""
    config = ensure_config(root.config, config)
    if (saver := root.saver_for(root.given_saver(config), config)) is None:
        raise StoredStateError("the graph has no checkpointer, so its children have no lasting memory.")
    graph: Any = root
    thread = str(config["configurable"]["thread_id"])
    config = {"configurable": config["configurable"] | {"thread_id": thread}}
    for child, key in zip_longest(_several(children), _several(keys)):
        if child is None or not hasattr(graph, "program"):
            raise UpdateError("key= reads a child's memory, so each key needs a child= of a schemakit graph.")
        saved = await mode.method(graph.saver_for(saver, config), "get_tuple", config)
        name, graph = _find(graph, child)
        pointer = pointer_in(saved.checkpoint["channel_values"][STATE], name, checked_key(key)) if saved else None
        if pointer is None:
            raise StoredStateError(
                f"thread {thread!r} has no memory of {name!r} for the key {key!r}. "
                "A child has one once the step that called it has ended."
            )
        where = {"thread_id": thread, "checkpoint_ns": pointer[0], "checkpoint_id": pointer[1]}
        config = {"configurable": {**where, CHECKPOINTER: saver}}
    return await _read(mode, graph, config["configurable"], saver)


async def _read(mode: Mode, child: Any, where: dict[str, Any], saver: Any) -> StateSnapshot:
    config = {"configurable": {**where, CHECKPOINTER: saver}}
    snapshot: StateSnapshot = await mode.method(child, "get_state", config, subgraphs=True)
    snapshot.config["configurable"].pop(CHECKPOINTER, None)  # A saver may give back the config that it was given.
    return snapshot


def _find(parent: CompiledGraph, child: Any) -> tuple[str, Any]:
    """The name under which a child's memories are filed, and the graph that can read them."""
    if not isinstance(child, str):
        graph = parent.program.graph_of(child)
        return name_of(graph), graph
    found: list[Any] = [graph for node in parent.nodes.values() for graph in node.subgraphs]
    called = {graph.name: (name_of(graph), graph) for graph in found}
    known = called | {name: (name, node.graph) for name, node in parent.program.subgraphs.items()}
    if child not in known:
        raise StoredStateError(
            f"{parent.name!r} has no child {child!r}. {suggest(child, known)} "
            "For a child that a node calls through keyed(), pass the graph or agent itself."
        )
    return known[child]


async def refuse_edit_of_memory(mode: Mode, graph: CompiledGraph, config: RunnableConfig) -> None:
    """The parent's pointer would stay where it is, and the edit would never be seen."""
    namespace = config.get("configurable", {}).get("checkpoint_ns") or ""
    if namespace != without_labels(namespace) and not (await mode.method(graph, "get_state", config)).tasks:
        raise UpdateError("a keyed child can be edited only while it is paused. To change its memory, call it.")


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]
