"""A thread without its history: the checkpoints that stay, each stored whole and free of what was removed."""

from typing import Any

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import START

from schemakit.errors import StoredStateError
from schemakit.graph.checkpoints.memory import GIVEN, RECEIPT
from schemakit.graph.checkpoints.reader import stored_batches
from schemakit.graph.threads.erasures import Erasures, without_erased_answer
from schemakit.graph.threads.listing import due_at
from schemakit.graph.threads.tree import CheckpointTree, Reached, is_lasting
from schemakit.modes import Mode
from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.layout import OUTBOX
from schemakit.storage.backends.catalog import Survivor, labels_in
from schemakit.storage.format.call_start import CALLED_WITH
from schemakit.storage.format.damage import refusing_damage
from schemakit.storage.format.marks import DEFAULTS, OWNED, defaults_in, marks_for, owned_in
from schemakit.storage.format.metadata import DELTA_COUNTERS, unmarked
from schemakit.storage.format.outcomes import UNKNOWN, outcome_of
from schemakit.storage.format.records import APART, STATE, Link, Plain, next_record
from schemakit.storage.format.steps import STEP, revised_note
from schemakit.storage.format.upgrades import WHOLE
from schemakit.storage.format.writes import unpatched

_REPLACING = (*WHOLE, "add_messages", "merge")
"""The operations that can take something out of a field, and whose outcome needs none of the user's code."""


async def survivors_of(mode: Mode, tree: CheckpointTree) -> list[Survivor]:
    survivors, erasures = [], dict[str, Erasures]()
    for each in await tree.reachable(mode):
        at, history = each.saved.checkpoint["id"], tree.namespaces[each.namespace]
        above = erasures[at] = erasures[each.caller.saved.checkpoint["id"]] if each.caller else Erasures()
        if each.link is None:
            _refuse_deltas(each.saved, history)
            survivors.append(Survivor(each.namespace, each.saved.checkpoint, _metadata(tree, each), {}))
            continue
        with refusing_damage(at):
            state, applied = _with_edits(each.saved, each.link)
            state = without_erased_answer(history, above.applied_to(state))
            if each.child and state.get(OUTBOX.name) and not due_at(each.saved):  # Its caller has these writes.
                state = state | {OUTBOX.name: state[OUTBOX.name][:1]}
            erasures[at] = above.with_those_of(history, state)
            is_changed = state != each.link.plain or not state
            revised = _revised(each.saved, each.link, state, applied) if is_changed else {}
            revised |= {note: None for _, channel, note in each.saved.pending_writes or () if channel == CALLED_WITH}
            checkpoint = _whole(each.saved, each.link, state)
        survivors.append(Survivor(each.namespace, checkpoint, _metadata(tree, each), revised))
    return survivors


def _with_edits(saved: CheckpointTuple, link: Link) -> tuple[Plain, set[str]]:
    """The state with the updates that wait beside a paused step, and the fields whose updates it now holds."""
    batches = [unpack(batch) for batch, is_input in stored_batches(saved) if is_input]
    if any(version != link.version for version, _, _ in batches):
        return link.plain, set()
    edited: Plain = {}
    for name, op, plain in (unpatched(write, link.plain or link.lent) for *_, writes in batches for write in writes):
        old = edited.get(name, link.plain.get(name, UNKNOWN))
        is_known = old is not UNKNOWN and op in _REPLACING
        edited[name] = (plain if op in WHOLE else outcome_of(op, old, plain)) if is_known else UNKNOWN
    if not (edited := {name: value for name, value in edited.items() if value is not UNKNOWN}):
        return link.plain, set()
    state = {name: value for name, value in link.plain.items() if name not in (OWNED, DEFAULTS)}
    return state | edited | marks_for(owned_in(link.plain), defaults_in(link.plain) - edited.keys()), set(edited)


def _revised(saved: CheckpointTuple, link: Link, state: Plain, applied: set[str]) -> dict[bytes, bytes | None]:
    """The pending writes of a checkpoint whose state changes, since they may be patches on that state."""
    batches = {old: _unpatched(old, link, applied if is_input else set()) for old, is_input in stored_batches(saved)}
    changed = applied | {name for name, value in link.plain.items() if state.get(name) != value}
    notes = [note for _, channel, note in saved.pending_writes or () if channel == STEP]
    return {**batches, **{note: revised_note(note, link.version, batches, changed) for note in notes}}


def _unpatched(batch: bytes, link: Link, without: set[str]) -> bytes:
    version, author, writes = unpack(batch)
    return pack([version, author, [unpatched(w, link.plain or link.lent) for w in writes if w[0] not in without]])


def _whole(saved: CheckpointTuple, link: Link, state: Plain) -> Any:
    """The checkpoint with a record that needs no other."""
    values, versions = (
        {name: value for name, value in channels.items() if not name.startswith(APART)}
        for channels in (saved.checkpoint["channel_values"], saved.checkpoint["channel_versions"])
    )
    values[STATE] = next_record(None, link.id, link.version, state)[0]
    if isinstance(given := values.get(START), bytes):
        values[START] = _unpatched(given, link, set())
    return {**saved.checkpoint, "channel_values": values, "channel_versions": versions}


def _metadata(tree: CheckpointTree, kept: Reached) -> Any:
    """With what was known only through other checkpoints: the thread's labels, or the call that a child is in."""
    own = unmarked(kept.saved.metadata)
    if kept.caller is None:
        return labels_in(saved.metadata for saved in tree.namespaces[""]) | own
    origin, caller = tree.origin_of(kept.saved).metadata, kept.caller
    own |= {key: value for key, value in origin.items() if key in (RECEIPT, GIVEN, "parents")}
    if is_lasting(kept.namespace) and tree.called_at(kept.saved) == tree.origin_of(caller.saved).checkpoint["id"]:
        own["parents"] = own["parents"] | {caller.namespace: caller.saved.checkpoint["id"]}  # It outlives an edit.
    return own


def _refuse_deltas(saved: CheckpointTuple, history: list[CheckpointTuple]) -> None:
    """Plain LangGraph keeps the value of a `DeltaChannel` in earlier checkpoints, and a transcript beside them."""
    written = {channel for each in history if each is not saved for _, channel, _ in each.pending_writes or ()}
    written.update(saved.metadata.get(DELTA_COUNTERS) or ())
    empty = saved.checkpoint["channel_versions"].keys() - saved.checkpoint["channel_values"].keys()
    fields = sorted(name for name in empty & written if ":" not in name and not name.startswith("__"))
    fields += [name for name, value in saved.checkpoint["channel_values"].items() if hasattr(value, "transcript_id")]
    if fields:
        raise StoredStateError(
            f"plain LangGraph stored {fields[0]!r} of thread {saved.config['configurable']['thread_id']!r} as a "
            "series of changes, so its history is its value. Compact it once a schemakit graph has run a turn."
        )
