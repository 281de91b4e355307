"""The `DeltaChannel`s of plain LangGraph, whose value is a seed and the writes at earlier checkpoints.

Only the user's reducer can join those, so they move, in their order, to one checkpoint before the one that stays.
"""

from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, DeltaChannelHistory
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite

from schemakit.errors import StoredStateError
from schemakit.graph.checkpoints.foreign import unwrapped_values
from schemakit.graph.threads.erasures import Erasures
from schemakit.graph.threads.stored_values import fields_of, said_in, saying
from schemakit.graph.threads.tree import namespace_of
from schemakit.modes import Mode
from schemakit.storage.backends.catalog import DROPPED, Survivor
from schemakit.storage.format.metadata import DELTA_COUNTERS

Deltas = dict[str, list[Any]]
"""For each channel, what its reducer is given: first its seed as an `Overwrite`, if it has one."""


async def deltas_at(mode: Mode, saver: BaseCheckpointSaver[Any], saved: CheckpointTuple) -> Deltas:
    """Each without the messages that a later write removes or replaces."""
    values, counted = saved.checkpoint["channel_values"], saved.metadata.get(DELTA_COUNTERS) or ()
    if kept_apart := [name for name, value in values.items() if hasattr(value, "transcript_id")]:
        raise StoredStateError(
            f"plain LangGraph stored {kept_apart[0]!r} of thread {saved.config['configurable']['thread_id']!r} as a "
            "transcript beside its checkpoints, which cannot be rewritten."
        )
    empty = [name for name in saved.checkpoint["channel_versions"] if name not in values and is_field(name)]
    found: Mapping[str, DeltaChannelHistory] = {}
    if empty:
        found = await mode.method(saver, "get_delta_channel_history", config=saved.config, channels=empty)
    deltas, seeds = {}, unwrapped_values({name: history.get("seed") for name, history in found.items()})
    for name, history in found.items():
        seed = history.get("seed")
        if name in counted or seed is None or seeds[name] is not seed:  # Otherwise a step has cleared it.
            writes = [value for _, _, value in history["writes"]]
            deltas[name] = _standing(writes if seed is None else [Overwrite(seeds[name]), *writes])
    return {name: writes for name, writes in deltas.items() if writes}


def is_field(channel: str) -> bool:
    return ":" not in channel and (channel == "__root__" or not channel.startswith("__"))


def contents(deltas: Deltas) -> list[Any]:
    return [write.value if isinstance(write, Overwrite) else write for writes in deltas.values() for write in writes]


def base_for(saved: CheckpointTuple, metadata: Any, deltas: Deltas, above: Erasures) -> Survivor:
    """The parent of a checkpoint, with nothing but what its channels replay."""
    assert saved.parent_config
    at = saved.parent_config["configurable"]["checkpoint_id"]
    checkpoint: Any = {**saved.checkpoint, "id": at, "channel_values": {}, "channel_versions": {}, "versions_seen": {}}
    metadata = {**metadata, "source": "loop", "step": metadata.get("step", 0) - 1}
    writes = [(name, _each(above.without_copies, write)) for name, some in deltas.items() for write in some]
    return Survivor(namespace_of(saved), checkpoint, metadata, lambda channel, value: DROPPED, added=writes)


def _standing(writes: list[Any]) -> list[Any]:
    """A message that a later write supersedes keeps its place and its id, so any reducer gives what it gave."""
    start = max((at for at, write in enumerate(writes) if isinstance(write, Overwrite)), default=0)
    later: dict[str, Any] = {}

    def superseded(value: Any) -> Any:
        if isinstance(value, RemoveMessage):
            later[str(value.id)] = None
        elif fields := fields_of(value):
            said = later.setdefault(fields["id"], None if REMOVE_ALL_MESSAGES in later else said_in(fields))
            return value if said == said_in(fields) else saying(value, {})
        elif type(value) is list:
            return [superseded(item) for item in reversed(value)][::-1]
        return value

    return [_each(superseded, write) for write in reversed(writes[start:])][::-1]


def _each(convert: Callable[[Any], Any], write: Any) -> Any:
    return Overwrite(convert(write.value)) if isinstance(write, Overwrite) else convert(write)
