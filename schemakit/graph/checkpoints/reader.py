"""Reading stored checkpoints as today's graph sees them: typed, migrated, or moved in from another library."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import CheckpointTuple, PendingWrite
from langgraph.checkpoint.serde.types import RESUME, TASKS
from langgraph.constants import END
from langgraph.types import Interrupt, Send

from schemakit.errors import StoredStateError, UpdateError, quoted
from schemakit.graph.checkpoints.answers import answers_at, left_over_at
from schemakit.graph.checkpoints.codec import Codec
from schemakit.graph.checkpoints.foreign import moved_in
from schemakit.graph.definition import GraphDefinition, Opened
from schemakit.graph.upstream import NO_TASK, finished_in, is_from_input, node_started_by, pauses_in
from schemakit.modes import Mode
from schemakit.schema.changes import DEFERRED, Change
from schemakit.schema.codec.containers import unpack
from schemakit.schema.layout import OUTBOX, Values
from schemakit.storage.format.call_start import is_start, noted_start
from schemakit.storage.format.damage import refusing_damage
from schemakit.storage.format.metadata import unmarked
from schemakit.storage.format.payloads import MARK
from schemakit.storage.format.records import APART, STATE, Link, RecordReader, listed
from schemakit.storage.format.standalone import Apart
from schemakit.storage.format.steps import Restated, restated
from schemakit.storage.format.values import LoadedFields, lacking, load_values
from schemakit.storage.format.writes import is_lost, migrated_outbox, needs_start
from schemakit.storage.run_storage import RunStorage
from schemakit.writes.draft import EMPTY, Batch
from schemakit.writes.step import combine


class Head(NamedTuple):
    """The latest state that is stored."""

    link: Link
    known: Values
    """The values whose stored form is the link's, and so need not be converted again."""
    filled: Values
    """The defaults of the fields that the link lacks."""
    apart: Apart


async def read_to_continue(
    mode: Mode, saver: RunStorage, codec: Codec, saved: CheckpointTuple, link: Link | None, *, runs: bool, forks: bool
) -> tuple[CheckpointTuple, Head | None, Opened]:
    definition, layout = codec.definition, codec.definition.layout
    with refusing_damage(saved.checkpoint["id"]):
        if runs and "step" not in saved.metadata:  # SQLite's saver reads lost metadata as empty.
            raise KeyError("step")
    noted = noted_start(saved, link) if link and link.version != layout.version else None
    saved, head = as_typed(codec, saved, link) if link else (await read_foreign(mode, saver, codec, saved), None)
    finished = [] if forks else [write[1:] for write in saved.pending_writes or ()]  # A fork runs its tasks again.
    waiting = set(due_nodes([*saved.checkpoint["channel_values"].items(), *finished]))
    if gone := sorted(waiting - definition.nodes - {END}):
        raise StoredStateError(
            f"the thread is paused at {quoted(gone)}, which the graph no longer has. "
            "Keep a node of that name until such threads have finished."
        )
    if link and link.version != layout.version and link.plain.get(OUTBOX.name):
        start = (noted or await _start_of_call(mode, saver, saved)) if needs_start(layout, link) else None
        outbox = saved.checkpoint["channel_values"][STATE][OUTBOX.name] = migrated_outbox(layout, link, start)
        if waiting and is_lost(outbox):
            raise StoredStateError(
                f"a child that is unfinished has writes for its parent at version {link.version}, and migrating them "
                "needs the checkpoint that it started from, which is not stored. Finish the run under that version."
            )
        saved = saved._replace(pending_writes=list(_with_edits_added(outbox, saved.pending_writes or ())))
    saved, found = opened(definition, saved)
    awaits_input = runs and not waiting
    new = lacking(layout, head.link, found.values) if head and not awaits_input else ()
    if missing := [name for name in new if name in definition.demanded]:
        raise StoredStateError(
            f"the thread has no value for {quoted(missing)}, which {layout.name} requires. "
            "Give the field a default, or raise the version and add a @migration that sets it."
        )
    return saved, head, found


def _with_edits_added(outbox: list[Any], writes: Iterable[PendingWrite]) -> Iterator[PendingWrite]:
    """An edit of a paused child holds the whole outbox as it was. It gets the migrated one, with its own writes."""
    for write in writes:
        task, channel, batch = write
        if channel == STATE and is_from_input(write) and any(change.spec is OUTBOX for change in batch.changes):
            own = [change for change in batch.changes if change.spec is not OUTBOX]
            outbox = [*outbox, *(change for change in own if change.spec.name in outbox[0] and change.spec.stored)]
            write = task, channel, Batch(batch.author, [*own, Change(OUTBOX, "set", outbox, DEFERRED)])
        yield write


async def _start_of_call(mode: Mode, saver: RunStorage, saved: CheckpointTuple) -> Link | None:
    """The latest state of a child in which it had nothing to hand up, if that is still stored."""
    where = {key: saved.config["configurable"][key] for key in ("thread_id", "checkpoint_ns")}
    found = await listed(mode, saver, {"configurable": where})
    by_id, reader = {each.checkpoint["id"]: each for each in found}, RecordReader(saver, found)
    while saved.parent_config and saved.parent_config["configurable"]["checkpoint_id"] in by_id:
        step = saved.metadata.get("step")
        saved = by_id[saved.parent_config["configurable"]["checkpoint_id"]]
        if step != saved.metadata.get("step", 0) + 1:  # The steps between were not stored.
            break
        if (link := await reader.link(mode, saved)) and is_start(link.plain):
            return link
    return None


def restated_step(codec: Codec, saved: CheckpointTuple, link: Link) -> Restated | None:
    """The finished writes at a stored checkpoint, with their outcomes. None if the step would be refused."""
    layout, pending = codec.definition.layout, saved.pending_writes or []
    batches = [value for _, channel, value in codec.load_pending(pending, link) if channel == STATE]
    stored = [value for _, channel, value in pending if channel == STATE]
    return restated(layout, link, stored, [(batch.author, batch.changes) for batch in batches])


def stored_batches(saved: CheckpointTuple) -> list[tuple[bytes, bool]]:
    """The packed writes to the state that wait at a checkpoint, each with whether it is input and no task's."""
    return [(write[2], is_from_input(write)) for write in saved.pending_writes or () if write[1] == STATE]


def due_nodes(channels: Iterable[tuple[str, Any]]) -> list[str]:
    """The nodes that these channels' values, or writes to them, will start. A `Send` may be in its stored form."""
    nodes, sends = [], []
    for channel, value in channels:
        if channel == TASKS:
            sends += value if isinstance(value, list) else [value]
        elif node := node_started_by(channel, value):
            nodes.append(node)
    return nodes + [send["to"] if isinstance(send, dict) else send.node for send in sends]


def sends_at(saved: CheckpointTuple) -> Sequence[Send]:
    return saved.checkpoint["channel_values"].get(TASKS) or ()


def with_sends(saved: CheckpointTuple, sends: Iterable[Send | None]) -> CheckpointTuple:
    """The checkpoint with other `Send`s. None holds a place, since a task has its id from that."""
    channels = saved.checkpoint["channel_values"] | {TASKS: [send or NO_TASK for send in sends]}
    return saved._replace(checkpoint=saved.checkpoint | {"channel_values": channels})


def pauses_at(saved: CheckpointTuple) -> list[Interrupt]:
    """The pauses that wait for an answer, at a checkpoint as it is stored."""
    writes = saved.pending_writes or ()
    given = unpack(stored[MARK]) if MARK in (stored := answers_at(writes)) else stored
    return [pause for pause in pauses_in(writes) if pause.id not in given]


def unfinished_at(saved: CheckpointTuple) -> Opened:
    """The pauses and the notes of unfinished tasks, at a checkpoint as it is stored."""
    writes = saved.pending_writes or ()
    return Opened(pauses=pauses_at(saved), left_over=left_over_at(writes, finished_in(writes)))


def command_writes_at(saved: CheckpointTuple) -> int:
    """How many updates and jumps of `Command` inputs wait beside a checkpoint."""
    return sum(is_from_input(write) and write[1] != RESUME for write in saved.pending_writes or ())


def opened(definition: GraphDefinition, saved: CheckpointTuple) -> tuple[CheckpointTuple, Opened]:
    """Sum up a checkpoint that is about to be continued, and drop what could only do harm."""
    # An answer that names no pause stays stored after it is used, and would be given to the next question too.
    writes = [write for write in saved.pending_writes or () if not (is_from_input(write) and write[1] == RESUME)]
    values, batches = saved.checkpoint["channel_values"][STATE], [write for write in writes if write[1] == STATE]
    if inputs := [write[2] for write in batches if is_from_input(write)]:
        values = combine(definition.layout, values, inputs, None)
    finished = {write[0]: write[2] for write in batches if not is_from_input(write)}
    try:
        if finished:
            combine(definition.layout, values, list(finished.values()), definition.salvage)
    except UpdateError:  # The step was refused as a whole, so its tasks count as not having run.
        writes, finished = [write for write in writes if write[0] not in finished], {}
    pauses, left_over = pauses_in(writes), left_over_at(writes, finished)
    found = Opened(values, list(finished.values()), pauses, True, answers_at(writes), left_over)
    return saved._replace(pending_writes=writes), found


async def read_foreign(mode: Mode, saver: RunStorage, codec: Codec, saved: CheckpointTuple) -> CheckpointTuple:
    """A checkpoint that another library wrote, as if this graph had."""
    saved = saved._replace(pending_writes=codec.load_pending(saved.pending_writes or [], None))
    saved = await moved_in(mode, saver, codec.definition, saved)
    return saved._replace(metadata=unmarked(saved.metadata))


def as_typed(
    codec: Codec, saved: CheckpointTuple, link: Link, earlier: LoadedFields | None = None
) -> tuple[CheckpointTuple, Head]:
    """A checkpoint with its state, its other channels and its writes loaded."""
    layout, pending = codec.definition.layout, saved.pending_writes or []
    values, known, filled = load_values(layout, link, earlier)
    with refusing_damage(link.id):
        channels = {
            name: (values or EMPTY) if name == STATE else codec.load(name, value, link)
            for name, value in saved.checkpoint["channel_values"].items()
            if not name.startswith(APART)
        }
        versions = {name: at for name, at in saved.checkpoint["channel_versions"].items() if not name.startswith(APART)}
        writes, metadata = codec.load_pending(pending, link), unmarked(saved.metadata)
    checkpoint: Any = {**saved.checkpoint, "channel_values": channels, "channel_versions": versions}
    head = Head(link, known, filled, Apart.of(saved.checkpoint))
    return saved._replace(checkpoint=checkpoint, metadata=metadata, pending_writes=writes), head
