"""Opening a thread that plain LangGraph wrote. It has a channel for each field."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory, PendingWrite
from langgraph.constants import START
from langgraph.types import Overwrite
from pydantic import ValidationError

from schemakit.errors import StoredStateError, UpdateError
from schemakit.graph.definition import GraphDefinition
from schemakit.graph.upstream import delta_value, is_from_input
from schemakit.modes import Mode
from schemakit.schema.codec.anything import ANY, simplified
from schemakit.schema.codec.base import Misfit
from schemakit.schema.layout import Layout, Values
from schemakit.schema.markers import RUNTIME
from schemakit.schema.reducers import as_messages, empty_of, messages
from schemakit.storage.format.metadata import DELTA_COUNTERS
from schemakit.storage.format.records import STATE, Link
from schemakit.storage.format.values import load_values
from schemakit.storage.run_storage import RunStorage
from schemakit.writes.draft import EMPTY, INPUT, Batch, Draft
from schemakit.writes.updates import as_update


async def moved_in(
    mode: Mode, saver: RunStorage, definition: GraphDefinition, saved: CheckpointTuple
) -> CheckpointTuple:
    """The checkpoint as if this graph had written it. The fields count as version 1."""
    layout, renamed, checkpoint = definition.layout, definition.foreign_fields, saved.checkpoint
    held = checkpoint["channel_values"]
    names = [name for name in checkpoint["channel_versions"] if _is_field(name)]
    found = {name: delta_value(held[name]) for name in names if name in held}
    # A channel with no value may also be one that is cleared after a step, or is never stored.
    counted = saved.metadata.get(DELTA_COUNTERS) or ()
    reduced = {name for name, spec in layout.held.items() if spec.reducer and spec.lifetime == "thread"}
    if deltas := [name for name in names if name not in held and (name in counted or name in reduced)]:
        histories = await mode.method(saver, "get_delta_channel_history", config=saved.config, channels=deltas)
        found |= {name: _replayed(layout, name, h) for name, h in histories.items() if h["writes"] or "seed" in h}
    plain = {}
    for name, value in found.items():
        field = name if name in layout.fields else renamed.get(name, name)
        if field and (field in layout.held or not (field in layout.live or field in renamed.values())):
            plain[field] = _plain(layout, field, value)
    values = load_values(layout, Link(checkpoint["id"], 1, plain))[0] or EMPTY

    channels = {name: value for name, value in held.items() if not _is_field(name)} | {STATE: values}
    if START in channels:
        channels[START] = _batch(layout, values, INPUT, as_update(channels[START], INPUT))
    versions = {name: version for name, version in checkpoint["channel_versions"].items() if not _is_field(name)}
    versions[STATE] = max(checkpoint["channel_versions"].values(), default=saver.get_next_version(None, None))
    converted: Any = {**checkpoint, "channel_values": channels, "channel_versions": versions}
    return saved._replace(checkpoint=converted, pending_writes=_pending(definition, values, saved.pending_writes or []))


def _is_field(channel: str) -> bool:
    return ":" not in channel and not channel.startswith("__")


def unwrapped_values(stored: Mapping[str, object]) -> dict[str, Any]:
    """What each channel holds, whether or not a `DeltaChannel` stored it."""
    return {name: delta_value(value) for name, value in stored.items()}


def _replayed(layout: Layout, name: str, history: DeltaChannelHistory) -> object:
    if (spec := layout.held.get(name)) is None or spec.reducer is None:
        if not history["writes"]:
            return delta_value(history["seed"])
        raise StoredStateError(
            f"the thread holds {name!r} as a DeltaChannel's writes, which only a reducer can join. "
            f"Declare the field on {layout.name}, with its reducer."
        )
    value = delta_value(history["seed"]) if "seed" in history else empty_of(spec.annotation)
    for _, _, written in history["writes"]:
        if isinstance(written, Overwrite):
            value = as_messages(written.value) if spec.reducer is messages else written.value
        else:
            value = spec.reducer(value, as_messages(written) if spec.reducer is messages else written)
    return value


def _plain(layout: Layout, name: str, value: object) -> object:
    spec = layout.held.get(name)
    try:
        if spec is not None:
            with suppress(Misfit):
                return spec.shape.dump(as_messages(value) if spec.reducer is messages else value)
            with suppress(ValidationError):  # LangGraph stores a write as it was given, so a model may be a dict.
                return spec.shape.dump(spec.validate_items(value, {}))
        return ANY.dump(simplified(value))
    except Misfit as misfit:
        raise StoredStateError(
            f"the thread holds a value that {layout.name} cannot store: {misfit.at(name)}."
        ) from None


def _pending(definition: GraphDefinition, values: Values, writes: list[PendingWrite]) -> list[PendingWrite]:
    layout, kept = definition.layout, [write for write in writes if not _is_field(write[1])]
    updates: dict[tuple[str, str], list[Values]] = defaultdict(list)
    for write in writes:
        task, channel, value = write
        if _is_field(channel) and (channel in layout.held or channel not in definition.foreign_fields):
            updates[task, INPUT if is_from_input(write) else "a task"].append({channel: value})
    for (task, author), each in updates.items():
        try:
            kept.append((task, STATE, _batch(layout, values, author, *each)))
        except StoredStateError:  # The task runs again, and its write then meets the gate.
            kept = [write for write in kept if write[0] != task]
    return kept


def _batch(layout: Layout, values: Values, author: str, *updates: Mapping[str, object]) -> Batch:
    draft = Draft(layout, values, author)
    try:
        for update in updates:
            draft.write({name: value for name, value in update.items() if name not in layout.live}, owner=RUNTIME)
        return draft.batch()
    except UpdateError as error:
        raise StoredStateError(f"the thread holds a write that does not fit: {error}") from None
