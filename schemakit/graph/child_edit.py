"""Running a thread from the edit of a paused child."""

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from schemakit.errors import UpdateError
from schemakit.graph.snapshots import StoredGraph
from schemakit.modes import Mode

_POINT = ("checkpoint_ns", "checkpoint_id", "checkpoint_map")


async def continues_thread(mode: Mode, graph: StoredGraph, config: RunnableConfig) -> bool:
    """Whether a run with no input names the edit of a child that is stored under its task, and so must not fork.

    A fork gives the task a new id, and the child would start anew without the edit.
    """
    where = config["configurable"]
    child, points = where.get("checkpoint_ns") or "", where.get("checkpoint_map") or {}
    if not (":" in child and child in points and isinstance(saver := graph.given_saver(config), BaseCheckpointSaver)):
        return False

    async def read(namespace: str, **point: str) -> CheckpointTuple | None:
        asked = {"thread_id": str(where.get("thread_id")), "checkpoint_ns": namespace, **point}
        return await mode.method(saver, "get_tuple", {"configurable": asked})  # type: ignore[no-any-return]

    edit = await read(child, checkpoint_id=points[child])
    if edit is None or edit.metadata.get("source") != "update":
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
    where = config.get("configurable", {})
    return {**config, "configurable": {name: each for name, each in where.items() if name not in _POINT}}
