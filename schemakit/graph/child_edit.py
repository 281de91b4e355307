"""Running a thread from the edit of a paused child."""

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.types import Command

from schemakit.errors import UpdateError
from schemakit.graph.checkpoints.reader import command_writes_at
from schemakit.graph.snapshots import StoredGraph
from schemakit.modes import Mode

_LATEST: dict[str, object] = {"checkpoint_ns": "", "checkpoint_id": None, "checkpoint_map": {}}
"""It goes before any checkpoint that the graph's own config names."""


async def continues_thread(mode: Mode, graph: StoredGraph, input: object, config: RunnableConfig) -> bool:
    """Whether a run would fork at the edit of a child that is stored under a task's id, and must go on instead.

    A fork gives the task a new id, and the child would start anew without the edit.
    """
    if not (input is None or (isinstance(input, Command) and input.resume is None)):
        return False
    where = config["configurable"]
    child, points = where.get("checkpoint_ns") or "", where.get("checkpoint_map") or {}
    saver = graph.given_saver(config) if child in points and any(":" in each for each in points) else None
    if not isinstance(saver, BaseCheckpointSaver):
        return False

    async def read(namespace: str, **point: str) -> CheckpointTuple | None:
        asked = {"thread_id": str(where.get("thread_id")), "checkpoint_ns": namespace, **point}
        return await mode.method(saver, "get_tuple", {"configurable": asked})  # type: ignore[no-any-return]

    edit = await read(child, checkpoint_id=points[child])
    if edit is None or not (edit.metadata.get("source") == "update" or command_writes_at(edit)):
        return False
    for namespace, checkpoint_id in points.items():
        if (latest := await read(namespace)) and latest.checkpoint["id"] != checkpoint_id:
            raise UpdateError(
                f"the thread has moved on from this edit of {child.partition(':')[0]!r}, and a fork would start that "
                "child anew without it. Compile the child with checkpointer=True, or answer its pause with "
                "Command(resume=...) and this config."
            )
    return True


def at_latest(config: RunnableConfig) -> RunnableConfig:
    """The config of the same thread, with no checkpoint named."""
    return {**config, "configurable": {**config.get("configurable", {}), **_LATEST}}
