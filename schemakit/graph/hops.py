"""Going on to the next node within one LangGraph task, in a run whose steps nobody could see.

A hop leaves the channels as the end of a step would, except that the task's own trigger stays set. It holds the node
that is now running and the number of hops, so if that node pauses, a resume starts the same task and finds it there.
"""

from __future__ import annotations

from langchain_core.runnables import RunnableConfig

from schemakit.graph.storage.log import STATE
from schemakit.graph.task import Task
from schemakit.graph.upstream import RUNTIME, TRIGGER, is_untouched

Place = tuple[str, int]


def place_of(task: Task) -> Place | None:
    """Where the task has hopped to, if anywhere."""
    if task.parts.was_sent or not task.program.runs_alone:
        return None
    place: Place | None = task.parts.channels[TRIGGER + task.parts.node].get()
    return place


def hop(task: Task) -> Place | None:
    """Apply the writes of the node that has finished, if the task can go on to the next one itself."""
    run, parts = task.run, task.parts
    *changes, (trigger, _) = parts.writes or [("", None)]
    if parts.was_sent or not trigger.startswith(TRIGGER) or any(channel != STATE for channel, _ in changes):
        return None
    if task.has_child or not is_untouched(task.configurable):  # Their checkpoints are filed under the task.
        return None
    node, hops = place_of(task) or (parts.node, 0)
    to, entry = trigger.removeprefix(TRIGGER), task.program.entry
    if not run.caller.wants_output and (to != entry or node == entry):  # A stream's reader may stop it before a call.
        return None
    parts.channels[STATE].update([batch for _, batch in changes])
    parts.channels[TRIGGER + parts.node].update([place := (to, hops + 1)])
    parts.writes.clear()
    run.hopped()
    return place


def config_at(place: Place, config: RunnableConfig) -> RunnableConfig:
    """The node's own name, and a task id of its own, which a tool may use to make its call idempotent."""
    (node, hops), runtime = place, config["configurable"][RUNTIME]
    runtime = runtime.patch_execution_info(task_id=f"{runtime.execution_info.task_id}-{hops}")
    metadata, configurable = config["metadata"] | {"langgraph_node": node}, config["configurable"] | {RUNTIME: runtime}
    return {**config, "run_name": node, "metadata": metadata, "configurable": configurable}
