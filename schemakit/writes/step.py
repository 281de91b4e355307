"""The end of a step: its tasks' writes are applied in order, and checked together."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import itemgetter

from schemakit.errors import UpdateError
from schemakit.schema.changes import Change
from schemakit.schema.codec.base import Misfit
from schemakit.schema.layout import EDITS, MEMORY, Layout, Values
from schemakit.writes.draft import INPUT, Batch, Draft, Workspace, edits_in

Salvage = Callable[[Draft, Batch, UpdateError], None]
"""Writes something in place of a batch that does not combine with those before it."""


def combine(layout: Layout, base: Values, batches: Sequence[Batch], salvage: Salvage | None) -> Values:
    """The values after a step. Each batch was valid alone; this checks that they are valid together."""
    if not batches:
        return base
    first = batches[0].draft
    if len(batches) == 1 and first and first.base is base:
        return first.values
    step = Draft(
        layout, base, batches[0].author, next((b.draft.workspace for b in batches if b.draft), Workspace(serde=None))
    )
    combine_into(step, batches, salvage)
    return step.values


def combine_into(step: Draft, batches: Sequence[Batch], salvage: Salvage | None) -> None:
    author = step.author
    overwrites = {c.spec.name: b for b in batches for c in b.changes if c.op == "overwrite" and not salvage}
    writers: dict[str, Batch] = {}
    replacers: dict[str, Batch] = {}
    edits = [change for _, changes in edits_of(batches) for change in changes]
    _apply_all(step, edits, batches)  # Each holds those before it, and the other writes go on top.
    for batch in batches:
        step.author = batch.author
        changes = [change for change in batch.changes if not (change.spec is EDITS or any(change is e for e in edits))]
        try:
            if batch.author != INPUT:  # Inputs follow one another, and are never parallel.
                # As in LangGraph, an explicit Overwrite wins over the step's other writes to the reducer.
                changes = [c for c in changes if c.reducer is None or overwrites.get(c.spec.name, batch) is batch]
                _refuse_collisions(batch, changes, writers, replacers)
            with step.all_or_nothing() if salvage else nullcontext():
                _apply_all(step, changes, batches)
        except UpdateError as error:
            if salvage is None or batch.author == INPUT:
                raise
            salvage(step, batch, error)
            continue
        writers |= {change.spec.name: batch for change in changes}
        writers |= {slot: batch for change in changes if change.spec is MEMORY for slot in change.value}
        replacers |= {change.spec.name: batch for change in changes if change.reducer is None}
    step.check(_together(batches))
    step.author = author


def edits_of(batches: Sequence[Batch]) -> list[tuple[int, Sequence[Change]]]:
    """The changes in place of a step's tasks, in the order in which they were written."""
    return sorted((group for batch in batches for group in edits_in(batch.changes)), key=itemgetter(0))


def _refuse_collisions(
    batch: Batch, changes: list[Change], writers: dict[str, Batch], replacers: dict[str, Batch]
) -> None:
    for change in changes:
        name = change.spec.name
        if change.spec is MEMORY and (slots := [slot for slot in change.value if slot in writers]):
            raise UpdateError(
                f"{writers[slots[0]].author} and {batch.author} called one child with one key in one step, so a turn "
                "of its memory would be lost. Make the calls one after the other."
            )
        if other := (writers if change.reducer is None else replacers).get(name):
            advice = "Write a change to its reducer, not a whole value" if change.spec.reducer else "Give it a reducer"
            if change.op == "overwrite" and any(c.spec is change.spec and c.op == change.op for c in other.changes):
                advice = f"Can receive only one Overwrite value per super-step. {advice}"
            raise UpdateError(
                f"At key {name!r}: {other.author} and {batch.author} both wrote {name!r} in one step, so one write "
                f"would be lost. {advice}, or write it from one place."
            )


def _apply_all(step: Draft, changes: list[Change], batches: Sequence[Batch]) -> None:
    try:
        for change in changes:
            step.apply(change)
    except Misfit as misfit:
        raise UpdateError(f"{_together(batches)} wrote an invalid value to {misfit}.") from misfit.__cause__


def _together(batches: Sequence[Batch]) -> str:
    authors = list(dict.fromkeys(batch.author for batch in batches))
    return " and ".join(authors[:4]) + (" together" if len(batches) > 1 else "")
