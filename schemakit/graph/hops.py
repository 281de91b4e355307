"""Going on to the next node within one LangGraph task, in a run whose steps nobody could see.

A hop leaves the channels as the end of a step would, except that the task's own trigger stays set. It holds the node
that is now running and the number of hops, so if that node pauses, a resume starts the same task and finds it there.
"""

from __future__ import annotations

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.constants import START

from schemakit.graph.execution.task import Task
from schemakit.graph.upstream import RUNTIME, TRIGGER, has_numbered_work
from schemakit.modes import Mode
from schemakit.storage.format.records import STATE

Place = tuple[str, int]


def hides_steps(graph: Any, config: RunnableConfig, options: dict[str, Any], parents_stream: Any) -> bool:
    """Whether nothing about a call depends on its steps. Callbacks can also come from elsewhere, so tasks look too."""
    if getattr(callbacks := config.get("callbacks"), "handlers", callbacks):
        return False
    if config["recursion_limit"] != graph.program.step_limit or graph.step_timeout or graph.program.layout.managed:
        return False
    if graph.interrupt_before_nodes or graph.interrupt_after_nodes or graph.debug:
        return False
    if any(map(options.get, ("interrupt_before", "interrupt_after", "debug", "print_mode"))):
        return False
    return parents_stream is None or parents_stream.modes <= {"custom"}


def place_of(task: Task) -> Place | None:
    """Where the task has hopped to, if anywhere."""
    if task.parts.was_sent or not task.program.runs_alone or task.parts.node == START:
        return None
    place: Place | None = task.parts.channels[TRIGGER + task.parts.node].get()
    return place


async def hop(mode: Mode, task: Task) -> Place | None:
    """Apply the writes of the node that has finished, if they start one other node and the task can go on to it."""
    parts, control = task.parts, task.configurable[RUNTIME].control
    routes = [channel for channel, _ in parts.writes if channel != STATE]
    if parts.was_sent or len(routes) != 1 or not routes[0].startswith(TRIGGER):
        return None
    if control.drain_requested or has_numbered_work(task.configurable):  # A resume would number it from 0 again.
        return None
    if (goes_on := task.run.caller.goes_on) and not await goes_on(mode):
        return None
    _, hops = place_of(task) or ("", 0)
    place = routes[0].removeprefix(TRIGGER), hops + 1
    parts.channels[STATE].update([batch for channel, batch in parts.writes if channel == STATE])
    parts.channels[TRIGGER + parts.node].update([place])
    parts.writes.clear()
    task.run.hopped()
    return place


def config_at(place: Place, task: Task, config: RunnableConfig) -> RunnableConfig:
    """Gives the node a task id and a namespace of its own, as a step would. Its subgraphs are filed under those."""
    node, task_id = place[0], f"{task.id}-{place[1]}"
    namespace = f"{task.namespace}|{node}:{task_id}".removeprefix("|")
    runtime = config["configurable"][RUNTIME].patch_execution_info(task_id=task_id, checkpoint_ns=namespace)
    return {
        **config,
        "run_name": node,
        "metadata": config["metadata"] | {"langgraph_node": node, "langgraph_checkpoint_ns": namespace},
        "configurable": config["configurable"] | {RUNTIME: runtime, "checkpoint_ns": namespace},
    }
