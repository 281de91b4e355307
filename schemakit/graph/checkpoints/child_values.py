"""The checkpoints of a plain LangGraph child, which pass through its parent's saver and lose their live values."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from schemakit.writes.live_marks import LiveMarks

_MARKS = "__schemakit_live__"
_AS_THEY_ARE = (INTERRUPT, "messages")
"""Savers and readers look into these by themselves."""


def checkpoint_to_store(checkpoint: Checkpoint, marks: LiveMarks) -> Checkpoint:
    values = {name: _to_store(name, value, marks) for name, value in checkpoint["channel_values"].items()}
    return {**checkpoint, "channel_values": values}


def writes_to_store(
    writes: Iterable[tuple[str, object]], marks: LiveMarks, mask: Callable[[str], str]
) -> list[tuple[str, object]]:
    return [
        (name, _error_to_store(value, mask) if name == ERROR else _to_store(name, value, marks))
        for name, value in writes
    ]


def as_child_stored(saved: CheckpointTuple, marks: LiveMarks) -> CheckpointTuple:
    """A stored checkpoint with this run's live values in the places that were marked."""
    values = {name: _loaded(value, marks) for name, value in saved.checkpoint["channel_values"].items()}
    writes = saved.pending_writes and [(*write[:2], _loaded(write[2], marks)) for write in saved.pending_writes]
    return saved._replace(checkpoint={**saved.checkpoint, "channel_values": values}, pending_writes=writes)


def as_child_wrote(histories: Mapping[str, Mapping[str, Any]], marks: LiveMarks) -> dict[str, dict[str, Any]]:
    """The same for the histories of a child's `DeltaChannel`s."""
    return {
        name: {part: _loaded(value, marks) for part, value in history.items()}
        | {"writes": [(*write[:2], _loaded(write[2], marks)) for write in history["writes"]]}
        for name, history in histories.items()
    }


def _to_store(channel: str, value: object, marks: LiveMarks) -> object:
    if (marks or marks.live is None) and channel not in _AS_THEY_ARE:
        kept: Any
        kept, found = marks.taken({channel: value})
        if found:
            return {_MARKS: [[place[1:], source] for place, source in found], "value": kept[channel]}
    return {_MARKS: [], "value": value} if _is_marked(value) else value


def _error_to_store(error: object, mask: Callable[[str], str]) -> object:
    return error if (masked := mask(text := repr(error))) == text else masked


def _loaded(stored: Any, marks: LiveMarks) -> object:
    return marks.restored(stored["value"], stored[_MARKS]) if _is_marked(stored) else stored


def _is_marked(value: object) -> bool:
    return isinstance(value, dict) and _MARKS in value
