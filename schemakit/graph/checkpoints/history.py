"""One page of a thread's history, in which the checkpoints that hold a run's input do not count."""

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import START

from schemakit.errors import StoredStateError
from schemakit.graph.checkpoints.saver import ThreadSaver
from schemakit.modes import Mode
from schemakit.storage.format.records import listed


async def history_page(
    mode: Mode, saver: ThreadSaver, config: RunnableConfig, limit: int | None, before: str | None
) -> list[tuple[CheckpointTuple, str | None]]:
    """Checkpoints, newest first, each with the id of its nearest ancestor that counts."""
    where = {key: config["configurable"][key] for key in ("thread_id", "checkpoint_ns")}
    found: dict[str, CheckpointTuple] = {}

    async def stored(checkpoint: str) -> CheckpointTuple | None:
        at = {"configurable": where | {"checkpoint_id": checkpoint}}
        return found.get(checkpoint) or await mode.method(saver.storage, "get_tuple", at)

    async def parent_of(saved: CheckpointTuple) -> str | None:
        if not (saved.parent_config and (parent := await stored(saved.parent_config["configurable"]["checkpoint_id"]))):
            return None
        return await parent_of(parent) if _is_input(parent) else parent.checkpoint["id"]

    if before is not None and not (before and await stored(before)):
        raise StoredStateError(f"thread {where['thread_id']!r} has no checkpoint {before!r} to go on before.")
    wanted = limit
    while wanted != 0:
        bound = {"configurable": where | {"checkpoint_id": before}} if before else None
        some = await listed(mode, saver, config, limit=wanted, before=bound)
        found |= {saved.checkpoint["id"]: saved for saved in some}
        if wanted is None or len(some) < wanted:
            break
        wanted, before = sum(map(_is_input, some)), some[-1].checkpoint["id"]
    return [(saved, await parent_of(saved)) for saved in found.values()]


def _is_input(saved: CheckpointTuple) -> bool:
    return START in saved.checkpoint["channel_values"]
