"""A thread without its history: the checkpoints that stay, each stored whole and free of what was removed."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, TASKS
from langgraph.constants import START

from schemakit.graph.checkpoints.foreign import unwrapped_values
from schemakit.graph.checkpoints.memory import GIVEN, RECEIPT
from schemakit.graph.checkpoints.reader import stored_batches
from schemakit.graph.threads.copies import PLANNING, Copies, in_pause, in_payloads, in_report
from schemakit.graph.threads.deltas import Deltas, base_for, contents, deltas_at, is_field
from schemakit.graph.threads.erasures import Conversation, Erasures
from schemakit.graph.threads.listing import due_at
from schemakit.graph.threads.stored_values import Fields, atoms, mapped
from schemakit.graph.threads.tree import CheckpointTree, Reached, is_lasting
from schemakit.graph.threads.trims import trimmed_before
from schemakit.modes import Mode
from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.layout import OUTBOX
from schemakit.storage.backends.catalog import DROPPED, Survivor, labels_in
from schemakit.storage.format.call_start import CALLED_WITH, noted_start, start_note
from schemakit.storage.format.damage import refusing_damage
from schemakit.storage.format.marks import DEFAULTS, OWNED, defaults_in, marks_for, owned_in
from schemakit.storage.format.metadata import unmarked
from schemakit.storage.format.outcomes import UNKNOWN, outcome_of
from schemakit.storage.format.records import APART, STATE, Lender, Link, Plain, next_record, record_in
from schemakit.storage.format.steps import STEP, noted_outcomes, revised_note
from schemakit.storage.format.upgrades import WHOLE, Write
from schemakit.storage.format.writes import unpatched

_REPLACING = (*WHOLE, "add_messages", "merge")
"""The operations that can take something out of a field, and whose outcome needs none of the user's code."""


async def survivors_of(mode: Mode, tree: CheckpointTree) -> list[Survivor]:
    kept: dict[str, _Kept] = {}
    for each in await tree.reachable(mode):
        deltas = {} if each.link else await deltas_at(mode, tree.saver, each.saved)
        caller = kept[each.caller.saved.checkpoint["id"]] if each.caller else None
        with refusing_damage(at := each.saved.checkpoint["id"]):
            kept[at] = _Kept(tree, each, caller, deltas, await trimmed_before(mode, tree, each))
    everywhere, survivors = sum((each.own for each in kept.values()), Erasures()), []
    for at, checkpoint in kept.items():
        with refusing_damage(at):
            survivors += checkpoint.survivors(everywhere)
    return survivors


class _Kept:
    """A checkpoint that stays, and what its graph and those above it have removed."""

    def __init__(
        self, tree: CheckpointTree, reached: Reached, caller: "_Kept | None", deltas: Deltas, trimmed: list[Fields]
    ) -> None:
        self._tree, self._reached, self._caller, self._deltas = tree, reached, caller, deltas
        saved, link = self._saved, self._link = reached.saved, reached.link
        stored = link.plain if link else _fields_at(saved)
        edited, self._applied = _with_edits(saved, link) if link else (stored, set())
        self._owned = owned_in(stored)
        above, theirs = (caller.ever, caller.state) if caller else (Erasures(), None)
        self._copies = Copies(above, theirs, not due_at(saved))
        state = self._copies.in_state(edited, self._owned)
        present = [self._unowned(state), self._copies.above.without_copies(contents(deltas))]
        self.own = Erasures((Conversation(_past(tree.namespaces[reached.namespace], self._owned), present, trimmed),))
        self.ever: Erasures = self._copies.above + self.own
        self.in_step: Erasures = Erasures((Conversation([self._unowned(stored)], self._unowned(edited)),))
        """What was removed after the step began. Its input and writes may bring back what was removed before."""
        self.in_step += caller.in_step if caller else Erasures()
        self.state: Plain = {k: self._report(state, k, v) if k in self._owned else v for k, v in state.items()}
        if link and (outbox := state.get(OUTBOX.name)):
            is_taken = reached.child and self._copies.is_finished  # Its caller has these writes.
            entries = [] if is_taken else [pack(self._write(unpack(entry))) for entry in outbox[1:]]
            self.state[OUTBOX.name] = [outbox[0], *entries]

    def survivors(self, everywhere: Erasures) -> list[Survivor]:
        """A pause is stored at each level that it has come up through, so any graph's erasures apply to it."""

        def revise(channel: str, value: Any) -> Any:
            if channel == CALLED_WITH:
                return self._start_note() or DROPPED
            if channel == INTERRUPT:
                return mapped(lambda pause: in_pause(everywhere, pause), value)
            if channel == ERROR:
                return everywhere.without_text(value)
            return self._revised.get(value, value) if channel in (STATE, STEP) else self._other(channel, value)

        metadata = _metadata(self._tree, self._reached)
        bases = [base_for(self._saved, metadata, self._deltas, self._copies.above)] if self._deltas else []
        parent = bases[0].checkpoint["id"] if bases else None
        return [*bases, Survivor(self._reached.namespace, self._whole(), metadata, revise, parent)]

    def _start_note(self) -> bytes | None:
        """The state that a paused child started from, unless it holds something that would otherwise be gone."""
        if not (self._link and self._caller and (start := noted_start(self._saved, self._link))):
            return None
        owned, kept = owned_in(start.plain), Link(self._link.id, self._link.version, self.state)
        own = {name: value for name, value in start.plain.items() if name not in owned and name[0] != "$"}
        written = [value for name, value in own.items() if name not in defaults_in(start.plain)]
        if not set(atoms(written)) <= set(atoms([self.state, self._caller.state])):
            return None
        runtimes = {name: self.state[name] for name in owned & self.state.keys()}
        marks = marks_for(owned, defaults_in(start.plain))
        return start_note(Link("", start.version, own | runtimes | marks), kept)

    def _whole(self) -> Any:
        """The checkpoint with a record that needs none of those that go."""
        stored, link = self._saved.checkpoint, self._link
        values = {k: self._other(k, v) for k, v in stored["channel_values"].items() if not k.startswith(APART)}
        versions = {name: at for name, at in stored["channel_versions"].items() if not name.startswith(APART)}
        if link is None:
            held = unwrapped_values(values)
            values |= {name: new for name, new in self.state.items() if new is not held[name]}
        else:
            values[STATE] = next_record(None, link.id, link.version, self.state, self._lender())[0]
            if isinstance(given := values.get(START), bytes):
                values[START] = self._batch(given, link, set())
        return {**stored, "channel_values": values, "channel_versions": versions}

    def _lender(self) -> Lender | None:
        """A memory that is stored as changes borrows from its caller, or each key would copy the fields they share."""
        caller, record = self._caller, record_in(self._saved) or {}
        if not (caller and caller._link and self._reached.child) or "state" in record:
            return None
        return Lender(
            caller._reached.namespace, Link(caller._link.id, caller._link.version, caller.state), to_memory=True
        )

    @cached_property
    def _revised(self) -> dict[bytes, bytes]:
        """The new value of each pending write to the state that changes, since it may be a patch on that state."""
        link, pending = self._link, self._saved.pending_writes or ()
        assert link is not None
        found = stored_batches(self._saved)
        batches = {old: self._batch(old, link, self._applied if is_input else set()) for old, is_input in found}
        noted = link.plain | _noted(self._saved, link)  # The later tasks' outcomes are patches on this.
        changed = {name for name, value in noted.items() if self.state.get(name) != value}
        changed |= {w[0] for old, _ in found for w in _writes(old, link) if self._write(w) != w}
        if self.state and not (changed or self._applied):
            return {}
        notes = [note for _, channel, note in pending if channel == STEP]
        return batches | {note: revised_note(note, link.version, batches, changed) or DROPPED for note in notes}

    def _batch(self, batch: bytes, link: Link, without: set[str]) -> bytes:
        return pack([*unpack(batch)[:2], [self._write(w) for w in _writes(batch, link) if w[0] not in without]])

    def _write(self, write: Write) -> Write:
        name, op, value = write
        if name in self._owned:
            return [name, op, self._report(self.state, name, value)]
        return [name, op, self.in_step.without_messages(self._copies.in_field(name, value))]

    def _report(self, state: Plain, name: str, value: Any) -> Any:
        """A plan that is under way outlives the messages that its own run has trimmed."""
        is_in_use = name in PLANNING and not self._copies.is_finished
        return in_report(self._copies.above + self.in_step if is_in_use else self.ever, state, name, value)

    def _other(self, channel: str, value: Any) -> Any:
        """A channel that is no part of a record, or a write to it."""
        if self._link is None:
            return self._copies.above.without_copies(value)
        return in_payloads(self.in_step.without_messages, value) if channel == TASKS else value

    def _unowned(self, state: Plain) -> Plain:
        return {name: value for name, value in state.items() if name not in self._owned}


def _fields_at(saved: CheckpointTuple) -> Plain:
    """The state at a checkpoint of plain LangGraph."""
    return {
        name: value for name, value in unwrapped_values(saved.checkpoint["channel_values"]).items() if is_field(name)
    }


def _past(history: list[CheckpointTuple], owned: set[str]) -> Iterator[object]:
    """Values that hold every version of every message. Each is in some record's patch, so no state need be built."""
    for saved in history:
        if (record := record_in(saved)) is None:
            yield _fields_at(saved)
            if saved is not history[-1]:
                yield [value for _, channel, value in saved.pending_writes or () if is_field(channel)]
        elif record["patch"]:
            yield [patch for name, patch in record["patch"][1].items() if name not in owned]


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
    if not (edited := _noted(saved, link) | {name: value for name, value in edited.items() if value is not UNKNOWN}):
        return link.plain, set()
    state = {name: value for name, value in link.plain.items() if name not in (OWNED, DEFAULTS)}
    return state | edited | marks_for(owned_in(link.plain), defaults_in(link.plain) - edited.keys()), set(edited)


def _noted(saved: CheckpointTuple, link: Link) -> Plain:
    """What the user's reducers made of the waiting updates."""
    notes = [note for _, channel, note in saved.pending_writes or () if channel == STEP]
    return noted_outcomes(notes, link, [batch for batch, is_input in stored_batches(saved) if is_input])


def _writes(batch: bytes, link: Link) -> list[Write]:
    return [unpatched(write, link.plain or link.lent) for write in unpack(batch)[2]]


def _metadata(tree: CheckpointTree, kept: Reached) -> Any:
    """With what was known only through other checkpoints: the thread's labels, or the call that a child is in."""
    own: Any = unmarked(kept.saved.metadata) if kept.link else dict(kept.saved.metadata)
    own.pop("writes", None)  # Early versions of LangGraph kept a step's writes there too.
    if kept.caller is None:
        return labels_in(saved.metadata for saved in tree.namespaces[""]) | own
    origin, caller = tree.origin_of(kept.saved).metadata, kept.caller
    own |= {key: value for key, value in origin.items() if key in (RECEIPT, GIVEN, "parents")}
    if is_lasting(kept.namespace) and tree.called_at(kept.saved) == tree.origin_of(caller.saved).checkpoint["id"]:
        own["parents"] = own["parents"] | {caller.namespace: caller.saved.checkpoint["id"]}  # It outlives an edit.
    return own
