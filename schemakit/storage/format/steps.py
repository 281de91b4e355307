"""The finished writes of a step that has not ended.

A run that leaves such a step stores it once more if need be: all at one version, with what the reducers made of each
write. A migration can then be given the states that existed, whatever has become of those reducers.
"""

from collections.abc import Collection, Mapping, Sequence
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple
from uuid import UUID

from schemakit.schema.changes import Change, applied, dump_change
from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.layout import Layout
from schemakit.storage.format.damage import refusing_damage
from schemakit.storage.format.outcomes import is_known
from schemakit.storage.format.patches import diff, patched
from schemakit.storage.format.records import Link, Plain
from schemakit.storage.format.upgrades import Outcomes, Write, upgraded
from schemakit.storage.format.values import load_values, migrate
from schemakit.storage.format.writes import load_changes, unpatched

STEP = "__step__"
"""The channel of the pending write that restates a step. It belongs to no task, so LangGraph ignores it."""

Authored = tuple[str, Sequence[Change]]


class Restated(NamedTuple):
    """A step's finished writes with their outcomes, and the task under which to store them."""

    task: str
    packed: bytes


def needs_outcome(change: Change, state: Plain) -> bool:
    """Whether it takes today's code to tell what the write makes of its field."""
    spec = change.spec
    if change.reducer is None or spec.owner or not spec.stored or spec.name[0] == "$":
        return False
    return not is_known(getattr(change.reducer, "name", ""), state.get(spec.name))


def restated(layout: Layout, link: Link, stored: list[bytes], batches: list[Authored]) -> Restated | None:
    """`batches` are the `stored` ones, loaded. None if they do not combine, and so will not be kept."""
    values, state, tasks = load_values(layout, link)[0], _state_at(layout, link, layout.version), []
    overwriters = {c.spec.name: at for at, (_, changes) in enumerate(batches) for c in changes if c.op == "overwrite"}
    for at, (_, changes) in enumerate(batches):
        counted = [c for c in changes if c.reducer is None or overwriters.get(c.spec.name, at) == at]
        try:
            for change in counted:
                values = values | {change.spec.name: applied(change, values)}
        except Misfit:
            return None
        specs = {change.spec.name: change.spec for change in counted if not change.spec.owner}
        after = {name: spec.shape.dump(values[name]) for name, spec in specs.items() if name[0] != "$"}
        outcomes = {name: diff(state.get(name), plain) for name, plain in after.items()}
        tasks.append([[dump_change(change) for change in changes], outcomes])
        state = state | after
    covers = [_digest(batch) for batch in stored]
    task = UUID(bytes=blake2b(pack([covers, layout.version]), digest_size=16).digest())
    return Restated(str(task), pack([layout.version, covers, tasks]))


def noted_outcomes(notes: Sequence[bytes], link: Link, first: Sequence[bytes]) -> Plain:
    """What the `first` batches of a step made of the fields that they wrote, if a note says so."""
    fields: Plain = {}
    for version, covers, tasks in map(unpack, notes):
        if version == link.version and covers[: len(first)] == [_digest(batch) for batch in first]:
            for _, outcomes in tasks[: len(first)]:
                fields |= {name: patched((link.plain | fields).get(name), patch) for name, patch in outcomes.items()}
            break
    return fields


def revised_note(note: bytes, version: int, batches: Mapping[bytes, bytes], changed: Collection[str]) -> bytes | None:
    """The note for a step whose `batches` are rewritten, on a state of that `version` with some fields `changed`."""
    noted, covers, tasks = unpack(note)
    by_digest = {_digest(old): new for old, new in batches.items()}
    if noted != version or not by_digest.keys() >= set(covers):
        return None
    kept = []
    for digest, (_, outcomes) in zip(covers, tasks, strict=True):
        writes = unpack(by_digest[digest])[2]
        names = {write[0] for write in writes}.difference(changed)
        kept.append([writes, {name: patch for name, patch in outcomes.items() if name in names}])
    return pack([version, [_digest(by_digest[digest]) for digest in covers], kept])


def load_batches(layout: Layout, stored: list[bytes], link: Link | None, notes: list[bytes]) -> list[Authored]:
    """Each batch's author and changes. Code of several versions may have written them, one resume after another."""
    if not stored:
        return []
    link = link or Link("", layout.version, {})
    with refusing_damage(link.id):
        versions, authors, found = zip(*map(unpack, stored), strict=True)
        batches = [[unpatched(write, link.plain or link.lent) for write in writes] for writes in found]
        steps: dict[tuple[int, bool], dict[int, tuple[list[Write], Outcomes]]] = {}
        noted, restatements = _best_note(layout, stored, notes) if set(versions) != {layout.version} else (0, {})
        for at, version in enumerate(versions):
            step = steps.setdefault((noted, True) if at in restatements else (version, False), {})
            step[at] = restatements.get(at) or (batches[at], {})
    changes = {}
    for (version, _), step in steps.items():
        is_old, todays = version != layout.version, [writes for writes, _ in step.values()]
        if is_old:
            todays = upgraded(layout, list(step.values()), version, _state_at(layout, link, version))
        for at, writes in zip(step, todays, strict=True):
            changes[at] = load_changes(layout, writes, link.plain, migrated=is_old)
    return [(author, changes[at]) for at, author in enumerate(authors)]


def _best_note(layout: Layout, stored: list[bytes], notes: list[bytes]) -> tuple[int, dict[int, Any]]:
    """The version of the note that covers most of the batches, and for each of those its writes and outcomes."""
    best: tuple[int, dict[int, Any]] = (0, {})
    digests = [_digest(batch) for batch in stored]
    for version, covers, tasks in map(unpack, notes):
        left = iter(enumerate(digests))  # Two tasks may have written the same.
        places = [at for digest in covers for at in islice((at for at, each in left if each == digest), 1)]
        fits = version <= layout.version and len(places) == len(covers)
        if fits and (len(places), version) > (len(best[1]), best[0]):
            best = version, dict(zip(places, tasks, strict=True))
    return best


def _state_at(layout: Layout, link: Link, version: int) -> Plain:
    """The link's state as code of that version had it."""
    if not link.version < version <= layout.version:
        return link.plain
    return migrate(layout, link.plain, link.version, version)


def _digest(batch: bytes) -> bytes:
    return blake2b(batch, digest_size=8).digest()
