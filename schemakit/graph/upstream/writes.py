"""LangGraph's channels and pending writes."""

from collections.abc import Iterable, Mapping
from typing import Any

from langgraph._internal import _constants as keys
from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel, LastValue
from langgraph.checkpoint.base import CheckpointTuple, PendingWrite
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.errors import _mark_invalid_resume
from langgraph.pregel._messages import ensure_message_ids
from langgraph.pregel._task_status import read_task_statuses
from langgraph.types import Interrupt, PregelTask, Send

Write = tuple[str, Any]


def with_message_ids(name: str, channel: object, value: object, held: object, run_id: Any) -> object:
    """A write with the ids that LangGraph gives its messages. Those in a run's input come from its `run_id`, if any."""
    writes, saved = [(name, value)], {name: LastValue[object](object).from_checkpoint(held)} if run_id else None
    ensure_message_ids({name: channel}, writes, input_run_id=run_id, saved=saved)
    return writes[0][1]


def keep_the_pause(refusal: Exception) -> None:
    """Mark an error as the refusal of an answer, which LangGraph then does not store."""
    _mark_invalid_resume(refusal)


def node_started_by(channel: str, value: object = None) -> str | None:
    """The node that a channel with this value starts, if it is an edge's or a complete join's."""
    if channel.startswith("join:") and isinstance(value, set):
        _, sources, node = channel.split(":")
        return node if value == set(sources.split("+")) else None
    return channel.removeprefix("branch:to:") if channel.startswith("branch:to:") else None


def was_triggered(stored_path: str) -> bool:
    """Whether an edge started the task, and not a `Send`."""
    return stored_path.startswith(f"~{keys.PULL}")


def is_from_input(write: PendingWrite) -> bool:
    """Whether a `Command` that was given as input made the write, and not a task."""
    return write[0] == keys.NULL_TASK_ID


def pauses_in(writes: Iterable[PendingWrite]) -> list[Interrupt]:
    return [pause for status in read_task_statuses(writes).values() for pause in status.pending_interrupts]


def finished_in(writes: Iterable[PendingWrite]) -> set[str]:
    return {task for task, status in read_task_statuses(writes).items() if status.finished}


def send_of(task: PregelTask, saved: CheckpointTuple) -> Send | None:
    return saved.checkpoint["channel_values"][keys.TASKS][task.path[1]] if task.path[0] == keys.PUSH else None


def stored_values(channels: Mapping[str, BaseChannel[object, object, object]]) -> dict[str, object]:
    return {name: value for name, channel in channels.items() if (value := channel.checkpoint()) is not MISSING}


def delta_value(stored: object) -> Any:
    """What a channel holds, whether or not it is a `DeltaChannel`'s snapshot."""
    return stored.value if isinstance(stored, _DeltaSnapshot) else stored
