"""The write gate. Every write, by whichever door it comes, goes into a `Draft` before it is stored."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from langgraph.types import Overwrite

from schemakit.errors import UpdateError, suggest
from schemakit.schema.changes import Change, applied, change_for, trusted_change
from schemakit.schema.codec.base import Misfit
from schemakit.schema.fields import FieldSpec
from schemakit.schema.layout import OUTBOX, Layout, Values
from schemakit.schema.readonly import read_only
from schemakit.schema.reducers import Reducer, append, merge, union
from schemakit.storage.format.writes import outbox_entry

INPUT = "the input"
EMPTY: Values = {}


class Batch(dict[str, Any]):
    """One task's validated writes. As a dict, it is the update that streams and callbacks show."""

    __slots__ = ("author", "changes", "draft")

    def __init__(self, author: str, changes: Sequence[Change], draft: Draft | None = None) -> None:
        self.author, self.changes, self.draft = author, changes, draft
        for change in changes:
            name, value = change.spec.name, change.value
            if name[0] == "$" or not change.spec.stored:
                continue
            if change.reducer is None:
                self[name] = Overwrite(value) if change.spec.reducer else value
            elif name in self and isinstance(change.reducer, Reducer) and not isinstance(self[name], Overwrite):
                self[name] = self[name] + value if isinstance(value, list) else change.reducer(self[name], value)
            else:
                self[name] = read_only(value, name)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class Draft:
    """A step's starting values, with one author's writes applied."""

    def __init__(self, layout: Layout, base: Values, author: str, live: Mapping[str, Any] | None = None) -> None:
        self.layout, self.base, self.author, self.live = layout, base, author, live
        self.values = base
        self.changes: list[Change] = []
        if not base:
            self.values = {}
            layout.fill_defaults(self.values, derived=False)
        self._checked = base

    def write(self, update: Mapping[str, Any], *, author: str | None = None, owner: str | None = None) -> None:
        """Validate and apply an update. Fields that have an owner are open only to `owner`."""
        author = author or self.author
        for name, value in ordered(update, self.layout):
            spec = self.spec_for(name, author, owner)
            try:
                self.apply(change_for(spec, value, self.values))
            except Misfit as misfit:
                raise UpdateError(f"{author} wrote an invalid value to {misfit}.") from misfit.__cause__

    def record(self, **values: Any) -> None:
        """Write the runtime's own bookkeeping, which needs no validation."""
        for name, value in values.items():
            spec = self.layout.writable[name]
            if spec.reducer or self.values.get(name) != value:
                self.apply(trusted_change(spec, value))

    def apply(self, change: Change) -> None:
        spec, before = change.spec, self.values
        values = before | {spec.name: applied(change, before)}
        if self.author != INPUT:
            for tally, marker in self.layout.tallies.items():
                if marker in spec.markers and _differs(change, before.get(spec.name), values[spec.name]):
                    values[tally] += 1
            if (outbox := values.get(OUTBOX.name)) and spec.name in outbox[0] and spec.stored:
                values[OUTBOX.name] = [*outbox, outbox_entry(change)]
        self.values = values
        self.changes.append(change)

    def check(self, author: str | None = None) -> None:
        """Hold the values to the model validators."""
        if self.values is self._checked:
            return
        if not self.values.keys() >= self.layout.defaulted:
            self.values = self.values.copy()
            self.layout.fill_defaults(self.values)
        if self.layout.rules:
            try:
                self.layout.check_rules(self.values, self.live)
            except Misfit as misfit:
                fields = ", ".join(dict.fromkeys(change.spec.name for change in self.changes)) or "nothing"
                raise UpdateError(
                    f"{author or self.author} wrote {fields}, after which {misfit}."
                ) from misfit.__cause__
        self._checked = self.values

    @contextmanager
    def all_or_nothing(self, author: str | None = None) -> Iterator[None]:
        """Undo the writes of the block, unless all of them are valid together."""
        values, count = self.values, len(self.changes)
        try:
            yield
            self.check(author)
        except BaseException:
            self.values = values
            del self.changes[count:]
            raise

    def batch(self) -> Batch:
        self.check()
        return Batch(self.author, self.changes, self)

    def spec_for(self, name: Any, author: str, owner: str | None = None) -> FieldSpec:
        layout = self.layout
        spec = layout.fields.get(name) or layout.fields.get(layout.aliases.get(name, ""))
        if spec is None:
            advice = suggest(name, layout.inputs if author == INPUT else layout.held)
            raise UpdateError(f"{author} wrote {name!r}, which {layout.name} does not have. {advice}")
        if spec.live:
            raise UpdateError(f"{author} wrote {name!r}, which is Live and never stored. Pass it through context=.")
        if spec.owner and spec.owner != owner:
            raise UpdateError(f"{author} wrote {name!r}, which only {spec.owner} writes. Use a field of your own.")
        if spec.info.frozen and author != INPUT:
            raise UpdateError(f"{author} wrote {name!r}, which is frozen: only a run's input sets it.")
        return spec


def _differs(change: Change, old: Any, new: Any) -> bool:
    """Whether the change did anything. For the reducers of containers this costs no more than the change."""
    if old is not None and change.reducer in (append, union):
        return len(new) != len(old)
    if old is not None and change.reducer == merge:
        return any(key not in old or old[key] != new[key] for key in change.value or ())
    return new is not old and bool(new != old)


def ordered(update: Mapping[str, Any], layout: Layout) -> Iterable[tuple[str, Any]]:
    """A validator's `info.data` has the new values of the fields that are declared before its own."""
    if len(update) < 2 or not layout.validator_order:
        return update.items()
    return sorted(update.items(), key=lambda write: layout.validator_order.get(write[0], -1))
