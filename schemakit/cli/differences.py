"""`diff`: what the changes between two snapshots mean for stored threads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from schemakit.cli.snapshot import Field, SchemaSnapshot
from schemakit.cli.terminal import Screen
from schemakit.cli.trial import Trial, print_trial
from schemakit.schema.codec.compatibility import Compatibility

Verdict = Literal["safe", "migrated", "needs migration", "renamed", "unchecked"]


@dataclass(frozen=True)
class Difference:
    """One change between two snapshots, with what it means for stored threads."""

    state: str
    """The state's name, or the path of the child whose state it is."""
    field: str
    change: str
    verdict: Verdict


def changes_between(old: SchemaSnapshot, new: SchemaSnapshot, child: str = "") -> Iterator[Difference]:
    state = child or new.name
    missing = [to for to in range(old.version + 1, new.version + 1) if to not in new.migrations]
    if new.version < old.version:
        text = f"went back from {old.version} to {new.version}, which cannot open the newer threads"
        yield Difference(state, "(version)", text, "needs migration")
    for to in (*missing, *(to for to in old.migrations if to not in new.migrations and to <= new.version)):
        text = f"there is no @migration(to={to}), so threads at version {to - 1} cannot be opened"
        yield Difference(state, "(version)", text, "needs migration")
    if migrated := new.version > old.version and not missing:
        yield Difference(state, "(version)", f"raised from {old.version} to {new.version}", "migrated")
    for name in old.fields | new.fields:
        for text, is_safe in _field_changes(name, old, new):
            yield Difference(state, name, text, "safe" if is_safe else "migrated" if migrated else "needs migration")
    for name in old.children | new.children if _are_alike(old, new) else ():
        if name in old.children and name in new.children:
            yield from changes_between(old.children[name], new.children[name], f"{child}.{name}".lstrip("."))
        elif name in new.children:
            yield Difference(state, f"(child {name})", "added", "safe")
        else:
            loss = "its memories are no longer read, and a thread that is paused in it cannot be resumed"
            heirs = _heirs(name, old, new)
            text = f"seems to be {' or '.join(heirs)} now, so {loss}" if heirs else f"removed, so {loss}"
            yield Difference(state, f"(child {name})", text, "renamed" if heirs else "unchecked")


def renamed_children(old: SchemaSnapshot, new: SchemaSnapshot) -> Iterator[str]:
    """Their old paths."""
    for name, child in old.children.items() if _are_alike(old, new) else ():
        if name in new.children:
            yield from (f"{name}.{path}" for path in renamed_children(child, new.children[name]))
        elif _heirs(name, old, new):
            yield name


def _are_alike(old: SchemaSnapshot, new: SchemaSnapshot) -> bool:
    """Whether both list their children, and in the same way."""
    return bool(old.agent and new.agent) or (old.is_graph and new.is_graph)


def _heirs(name: str, old: SchemaSnapshot, new: SchemaSnapshot) -> list[str]:
    """The new children that a missing one may have become: those with its fields, or else all."""
    added = [each for each in new.children if each not in old.children]
    return [each for each in added if new.children[each].fields.keys() == old.children[name].fields.keys()] or added


def is_safe(changes: list[Difference], trial: Trial | None) -> bool | None:
    """None if that depends on something that has not been tried."""
    verdicts = {change.verdict for change in changes}
    if verdicts & {"needs migration", "renamed"} or (trial and trial.failed):
        return False
    is_tried = trial is not None and trial.opened and not trial.unchecked
    return True if is_tried or verdicts <= {"safe"} else None


def _field_changes(name: str, old: SchemaSnapshot, new: SchemaSnapshot) -> Iterator[tuple[str, bool]]:
    """Each change to one field, and whether stored threads open as they are."""
    before, after = old.fields.get(name), new.fields.get(name)
    if after is None or after.stored is None:
        if before and before.stored:
            what = "removed" if after is None else "no longer stored"
            yield (what, True) if before.owner else (f"{what}, and stored threads hold it", False)
        elif bool(before) != bool(after):
            yield "added, and never stored" if after else "removed, and was never stored", True
    elif before is None or before.stored is None:
        yield ("added as required, and stored threads lack it", False) if after.required else ("added", True)
    else:
        problems = Compatibility(old.definitions, new.definitions).problems(before.stored, after.stored, name)
        retyped = f"was {before.type}, is {after.type}" if before.type != after.type else ""
        if problems and after.owner:
            yield f"changed; it belongs to {after.owner}, and starts afresh where it no longer fits", True
        elif problems:
            yield "; ".join(filter(None, [retyped, *(p.removeprefix(f"{name}: ") for p in problems)])), False
        elif retyped or Compatibility(new.definitions, old.definitions).problems(after.stored, before.stored, name):
            yield retyped or "accepts all that it did, and more", True
        yield from ((text, True) for text in _other_changes(before, after))


def _other_changes(before: Field, after: Field) -> Iterator[str]:
    """A thread stores each value, a default too, and replays no reducer, so none of these touches it."""
    if before.required != after.required:
        yield "is now required" if after.required else "now has a default"
    if before.reducer != after.reducer:
        yield f"reducer was {before.reducer or 'none'}, is {after.reducer or 'none'}"
    if before.markers != after.markers:
        yield f"markers were {', '.join(before.markers) or 'none'}, are {', '.join(after.markers) or 'none'}"


def print_changes(screen: Screen, changes: list[Difference], trial: Trial | None) -> None:
    if changes:
        rows = [(change.state, change.field, change.verdict, change.change) for change in changes]
        screen.table("Changes", ("state", "field", "verdict", "change"), rows)
    if trial:
        print_trial(screen, trial)
    if states := dict.fromkeys(change.state for change in changes if change.verdict == "needs migration"):
        advice = "Raise the state's version=, and add a @migration(to=...) for each new version."
        screen.line(f"A migration is missing for {', '.join(states)}. {advice}", "red")
    if any(change.verdict == "renamed" for change in changes):
        screen.line("Memories and pauses are stored under a child's name. Keep the old one.", "red")
    if (safe := is_safe(changes, trial)) is None and trial is None:
        screen.line("No migration was run and no thread was opened. To try the stored threads, add --db.", "yellow")
    elif safe:
        screen.line("Stored threads are safe." if changes else "No change affects stored threads.", "green")
