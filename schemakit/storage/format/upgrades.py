"""Migrating writes. A migration takes whole states, so it is given the state without a write and with it.

The difference is turned into a write by trying it on today's reducer, so it is known to give the migrated state.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from schemakit.errors import StoredStateError
from schemakit.schema.changes import Change, applied
from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.records import without_marks
from schemakit.schema.fields import FieldSpec
from schemakit.schema.layout import Layout
from schemakit.schema.reducers import BY_NAME
from schemakit.storage.format.marks import owned_in
from schemakit.storage.format.outcomes import UNKNOWN, outcome_of, parts_added
from schemakit.storage.format.patches import Patch, patched
from schemakit.storage.format.records import Plain
from schemakit.storage.format.values import loaded_value, migrate

Write = list[Any]
Outcomes = dict[str, Patch | None]
"""For one task, what its writes made of the fields for which the writes alone do not show it."""

WHOLE = ("set", "overwrite")
"""The operations that do not go through a reducer."""


def upgraded(
    layout: Layout, batches: list[tuple[list[Write], Outcomes]], version: int, state: Plain
) -> list[list[Write]]:
    """The writes of one step's tasks, as today's version would have made them."""
    result: list[list[Write]] = []
    old, owned = migrate(layout, state, version), owned_in(state)
    overwriters = {name: at for at, (writes, _) in enumerate(batches) for name, op, _ in writes if op == "overwrite"}
    for at, (writes, outcomes) in enumerate(batches):
        after = state | {name: patched(state.get(name), patch) for name, patch in outcomes.items()}
        for name, op, plain in writes:
            is_overruled = op not in WHOLE and overwriters.get(name, at) != at
            if not (name in outcomes or name[0] == "$" or name in owned or is_overruled):
                after[name] = plain if op in WHOLE else _outcome(layout, [name, op, plain], after, version)
        new = old if after == state else migrate(layout, after, version)
        mine = changed_between(layout, writes, (state, after), (old, new))
        # A whole value clashes with any other task's write, so what follows one is whole too.
        whole = {name for earlier in result for name, op, _ in earlier if op == "set" and name in new}
        result.append([[name, "set", new[name]] if name in whole else [name, *rest] for name, *rest in mine])
        state, old = after, new
    return result if _set_twice([writes for writes, _ in batches]) else _last_to_set(result)


def changed_between(
    layout: Layout, writes: list[Write], stored: tuple[Plain, Plain], today: tuple[Plain, Plain]
) -> list[Write]:
    """The `writes` led from one `stored` state to the other. Gives those that do the same for the migrated states."""
    (before, after), (old, new), owned = stored, today, owned_in(stored[1])
    written = {name for name, _, _ in writes}
    untouched = {name for name in written if name in new and _same(name, old, before) and _same(name, new, after)}
    kept = [write for write in writes if write[0][0] == "$" or write[0] in owned or write[0] in untouched]
    others = [write for write in writes if write[0][0] != "$" and write[0] not in owned]
    # A write that changes nothing here may still override that of a task which has yet to finish.
    changed = [name for name in new if name in written or not _same(name, old, new)]
    fresh = [name for name in changed if name[0] != "$" and name not in owned and name not in untouched]
    return kept + [_write_between(layout, name, old, new[name], others) for name in fresh]


def _outcome(layout: Layout, write: Write, state: Plain, version: int) -> Any:
    """With no outcome stored, a write that names no reducer goes through its field's, as in any version."""
    name, op, plain = write
    if (outcome := outcome_of(op, state.get(name), plain)) is not UNKNOWN:
        return outcome
    if (spec := layout.held.get(name)) and (reducer := BY_NAME.get(op, spec.reducer)):
        with suppress(Misfit):
            change = Change(spec, "reduce" if op in BY_NAME else op, spec.change_shape.load(plain), plain, reducer)
            return spec.shape.dump(applied(change, {name: spec.shape.load(state[name])} if name in state else {}))
    raise StoredStateError(
        f"a step that did not end holds a write to {name!r} at version {version}, and only that version's reducer "
        f"can tell what it made of the field. Resume the thread under version {version} first."
    )


def _same(name: str, one: Plain, other: Plain) -> bool:
    if (name in one) != (name in other):
        return False
    return bool(one.get(name) == other.get(name) or without_marks(one[name]) == without_marks(other[name]))


def _write_between(layout: Layout, name: str, old: Plain, new: Any, causes: list[Write]) -> Write:
    ops = {op for field, op, _ in causes if field == name} or {op for _, op, _ in causes}
    if (spec := layout.held.get(name)) and spec.reducer and spec.stored:
        if "overwrite" in ops and (len(ops) == 1 or any(field == name for field, _, _ in causes)):
            return [name, "overwrite", new]
        if not any(field == name and op == "set" for field, op, _ in causes):
            state = {name: loaded_value(layout, name, old[name], migrated=True)} if name in old else {}
            for part in _parts_that_lead(spec, state, loaded_value(layout, name, new, migrated=True)):
                return [name, "reduce", part]
    return [name, "set", new]


def _parts_that_lead(spec: FieldSpec, state: Plain, new: Any) -> Iterator[Any]:
    """The plain writes with which the field's reducer gets from the state to the `new` value."""
    old, plain = state.get(spec.name), spec.shape.dump(new)
    parts = parts_added(spec.shape.dump(old), plain) if state else []
    with suppress(TypeError, ArithmeticError, Misfit):
        parts.append(spec.change_shape.dump(new - old))
    for part in (*parts, plain):
        with suppress(Misfit):
            if applied(Change(spec, "reduce", spec.change_shape.load(part), part, spec.reducer), state) == new:
                yield part
    if spec.reducer == BY_NAME["add"] and type(new) is float and old is not None:  # The sum is off by its rounding.
        yield new - old


def _set_twice(batches: list[list[Write]]) -> set[str]:
    setters = Counter(name for writes in batches for name in {name for name, op, _ in writes if op == "set"})
    return {name for name, count in setters.items() if count > 1}


def _last_to_set(batches: list[list[Write]]) -> list[list[Write]]:
    """A field that a migration derives from others changes with each task, and only the last value counts them all."""
    last = {name: at for at, writes in enumerate(batches) for name, op, _ in writes if op == "set"}
    return [[write for write in writes if last.get(write[0], at) <= at] for at, writes in enumerate(batches)]
