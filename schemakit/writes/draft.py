"""The write gate. Every write, by whichever door it comes, goes into a `Draft` before it is stored."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Overwrite

from schemakit.errors import InvalidModel, SchemaWarning, UpdateError, is_slip, suggest
from schemakit.schema.changes import Amend, Change, Replace, Validated, applied, as_addition, change_for, trusted_change
from schemakit.schema.codec.anything import simplified
from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.objects import keeping, noting_misses
from schemakit.schema.fields import Batched, FieldSpec
from schemakit.schema.layout import EDITS, OUTBOX, Layout, Values
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.loan import Loan, Replicas
from schemakit.schema.lending.parts import is_same
from schemakit.schema.markers import RUNTIME
from schemakit.schema.outbox import with_entry
from schemakit.schema.reducers import Reducer, append, is_message_list, merge, messages, union
from schemakit.writes.live import given_live
from schemakit.writes.mask import Mask
from schemakit.writes.masked_errors import masked_error
from schemakit.writes.redacted import Redact, redacted
from schemakit.writes.reports import Reports

INPUT, MODEL = "the input", "the model"
EMPTY: Values = {}
_ANY = object()


class Batch(dict[str, Any]):
    """One task's validated writes. As a dict, it is the update that streams and callbacks show."""

    __slots__ = ("author", "changes", "draft", "writes")

    def __init__(self, author: str, changes: Sequence[Change], draft: Draft | None = None) -> None:
        self.author, self.changes, self.draft = author, changes, draft
        self.writes: list[tuple[str, Any]] = []
        """The writes as they show, one by one."""
        echoes, joined = draft.echoes.copy() if draft else {}, Values()
        edits = {id(change) for _, each in groups for change in each} if (groups := edits_in(changes)) else ()
        for change in changes:
            name, value, reducer = change.spec.name, change.value, change.reducer
            if name[0] == "$" or not (change.spec.stored or change.spec.channel):
                continue
            if id(change) in edits:  # As in LangGraph, it shows only if it was returned.
                echoes |= {name: value} if name in echoes else {}
                continue
            value = Overwrite(value) if change.spec.reducer and not reducer else value
            self.writes.append((name, shown := value if change.written is None else change.written))
            joined[name] = _joined(joined[name], change) if reducer and name in joined else value
            self[name] = joined[name] if name in self else shown
        for name in echoes.keys() - self.keys() if echoes else ():
            self.writes.append((name, self.setdefault(name, echoes[name])))

    def shown_like(self, earlier: Batch | None) -> Batch:
        """What a router has changed in place since does not turn its node's update into a list or an `Overwrite`."""
        if earlier and len(earlier.writes) == len(earlier):
            self.update({name: value for name, value in earlier.items() if type(self.get(name)) is Overwrite})
            self.writes = list(self.items())
        return self

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _joined(first: Any, change: Change) -> Any:
    """Two writes to a field as one. If only the field's own reducer could join them, the value that they came to."""
    if isinstance(change.reducer, Reducer):
        is_whole, value = isinstance(first, Overwrite), change.value
        first = first.value if is_whole else first
        value = first + value if isinstance(value, list) and not is_whole else change.reducer(first, value)
        return Overwrite(value) if is_whole else value
    if change.outcome is None:
        return change.value
    return change.outcome if change.spec.channel else Overwrite(change.outcome)


def edits_in(changes: Sequence[Change]) -> list[tuple[int, Sequence[Change]]]:
    """The changes in place to what a step shares, in groups that each have their place among those of all tasks."""
    groups = []
    for at, change in enumerate(changes):
        if change.spec is EDITS:
            order, names = change.value
            groups.append((order, changes[at - len(names) : at]))
    return groups


@dataclass(frozen=True)
class Workspace:
    """What all the drafts of one run work with."""

    live: Mapping[str, Any] | None = None
    serde: SerializerProtocol | Literal[False] | None = False
    """The serializer of the run's saver. With None nothing is stored, and any object is a fine value."""
    pool: Replicas = field(default_factory=Replicas)
    redact: Redact | None = None
    identify: Callable[[Draft, FieldSpec, Any], Any] = lambda draft, spec, value: value
    """Gives ids to the messages in a write to a field that has one of LangGraph's channels."""
    reports: Reports | None = None


class Draft:
    """A step's starting values, with one author's writes applied."""

    def __init__(self, layout: Layout, base: Values, author: str, workspace: Workspace | None = None) -> None:
        self.layout, self.base, self.author, self.workspace = layout, base, author, workspace or Workspace()
        self.values = base
        self.changes: list[Change] = []
        self.echoes: Values = {}
        """Fields that were returned as they were given. They change nothing, and show in the update."""
        self.dropped: Values = {}
        """What was written to keys that the state lacks."""
        if not base:
            self.values = {}
            layout.fill_defaults(self.values, derived=False)
        self._checked = base

    def write(
        self,
        update: Mapping[str, Any],
        *,
        author: str | None = None,
        owner: str | None = None,
        loan: Loan | None = None,
    ) -> None:
        """Validate and apply an update. Fields that have an owner are open only to `owner`.

        `loan` has the copies that the author was lent, just checked.
        """
        author = author or self.author
        reports = self.workspace.reports if author not in (INPUT, MODEL) else None
        with keeping(self.workspace.serde), noting_misses() as misses:
            for name, value in ordered(update, self.layout):
                if (spec := self.spec_for(name, author, owner, value, update)) is None:
                    continue
                if reports and spec.owner != RUNTIME:
                    value = reports.in_field(name, value, update, loan.find(spec.name) if loan else None)
                try:
                    change = self._change(spec, value, loan)
                    values = self._with(change)
                except Misfit as misfit:
                    message = f"{author} wrote an invalid value to {misfit}."
                    raise self._refusal(message, misfit) from misfit.__cause__
                if misses:
                    miss = self._mask()(str(misses[0].at(spec.name)))
                    warn(f"{author} wrote a value that misses its hint, and is kept: {miss}.")
                    misses.clear()
                self.values = values
                self.changes.append(change)

    def _change(self, spec: FieldSpec, value: Any, loan: Loan | None) -> Change:
        has_channel = spec.reducer and (spec.channel or isinstance(spec.reducer, Batched))
        if is_direct := has_channel and not isinstance(value, Replace | Validated):
            with suppress(Exception):  # The gate refuses a malformed message, and says who wrote it.
                value = self.workspace.identify(self, spec, value)
        change = change_for(spec, value, self.values, loan.find(spec.name) if loan else None, self.workspace.pool)
        if is_direct and change.reducer is messages and not is_message_list(value):
            change.written = clone(value)
        if type(value) is Amend:
            change = as_addition(change, self.values.get(spec.name))
        if self.workspace.redact and spec.name == "messages":
            change = redacted(change, self.workspace.redact, self.values.get("messages", ()))
        return change

    def edit(self, edits: Mapping[str, Any], order: int, owner: str | None, loan: Loan | None) -> Values:
        """Write shared values as they were changed in place, and give them. The task's other writes go on top."""
        grouped = {id(change) for _, each in edits_in(self.changes) for change in each}
        count, earlier = len(self.changes), [change for change in self.changes if id(change) not in grouped]
        self.write({name: Replace(value) for name, value in edits.items()}, owner=owner, loan=loan)
        edited = {change.spec.name: change.value for change in self.changes[count:]}
        self.record(**{EDITS.name: (order, sorted(edited))})
        for change in earlier:
            if change.spec.name in edited and change.spec.name not in self.layout.by_channel:
                self.values = self._with(change)
        return edited

    def record(self, **values: Any) -> None:
        """Write the runtime's own bookkeeping, which needs no validation."""
        for name, value in values.items():
            spec = self.layout.writable[name]
            if spec.reducer or self.values.get(name) != value:
                self.apply(trusted_change(spec, value))

    def apply(self, change: Change) -> None:
        self.values = self._with(change)
        self.changes.append(change)

    def _with(self, change: Change) -> Values:
        spec, before = change.spec, self.values
        if spec is EDITS:
            return before
        if spec.name in self.layout.by_channel:
            writes = [each.value for each in (*self.changes, change) if each.spec is spec]
            values = self.layout.through_channel(spec, self.base, before, writes)
        elif change.reducer is None or (isinstance(change.reducer, Reducer) and not spec.validators):
            values = before | {spec.name: applied(change, before, self.workspace.pool)}
        else:
            with keeping(self.workspace.serde):
                values = before | {spec.name: applied(change, before, self.workspace.pool)}
        if self.author != INPUT:
            for tally, marker in self.layout.tallies.items():
                if marker in spec.markers and _differs(change, before.get(spec.name), values[spec.name]):
                    values[tally] += 1
            if (outbox := values.get(OUTBOX.name)) and spec.name in outbox[0] and spec.stored:
                values[OUTBOX.name] = with_entry(outbox, change)
        return values

    def check(self, author: str | None = None) -> None:
        """Hold the values to the model validators."""
        if self.values is self._checked:
            return
        if not self.values.keys() >= self.layout.defaulted:
            self.values = self.values.copy()
            self.layout.fill_defaults(self.values)
        if self.layout.rules or self.layout.is_plain:
            try:
                with keeping(self.workspace.serde):
                    self.layout.check_rules(self.values, self.workspace.live, self.workspace.pool)
            except Misfit as misfit:
                fields = ", ".join(dict.fromkeys(change.spec.name for change in self.changes)) or "nothing"
                message, mask = f"{author or self.author} wrote {fields}, after which {misfit}.", self._mask()
                cause = misfit.__cause__ and masked_error(misfit.__cause__, mask)  # A rule sees the live values.
                raise masked_error(self._refusal(message, misfit), mask) from cause
        self._checked = self.values

    def _refusal(self, message: str, misfit: Misfit) -> UpdateError:
        """For a plain model LangGraph raises pydantic's error, so its callers catch that."""
        if self.layout.is_plain and misfit.error:
            return InvalidModel.of(message, misfit.error, *misfit.path)
        return UpdateError(message)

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
        return Batch(self.author, self.changes.copy(), self)

    def spec_for(
        self, name: Any, author: str, owner: str | None = None, value: Any = _ANY, others: Container[str] = ()
    ) -> FieldSpec | None:
        """The field that an author may write by this name, beside some `others`. None if the write is dropped."""
        layout = self.layout
        spec = layout.fields.get(name) or layout.fields.get(layout.aliases.get(name, ""))
        if spec is None:
            self._drop(name, author, others)
            self.dropped[name] = value
            return None
        if spec.live:
            problem = "is Live and never stored. Pass it through context="
        elif spec.owner and spec.owner != owner:
            problem = f"only {spec.owner} writes. Use a field of your own"
        elif spec.info.frozen and author != INPUT and not layout.is_plain:
            problem = "is frozen: only a run's input sets it"
        else:
            return spec
        if not self.holds(spec, value):  # What was read can be written back.
            raise UpdateError(f"{author} wrote {name!r}, which {problem}.")
        return None

    def holds(self, spec: FieldSpec, value: Any) -> bool:
        """Whether the field has this value now, or has the model that it is a dump of."""
        while isinstance(value, Replace | Validated):
            value = value.value
        if spec.live:
            return bool(spec.managed) or value is (self.workspace.live or {}).get(spec.name, _ANY)
        held = self.values.get(spec.name, _ANY)
        return value is not _ANY and (is_same(held, value) or is_same(simplified(held), value))

    def _drop(self, name: object, author: str, others: Container[str]) -> None:
        layout = self.layout
        if name in layout.computed or (author == INPUT and layout.extra == "ignore" and not layout.is_plain):
            return
        lacks = f"{author} wrote {name!r}, which {layout.name} does not have."
        if not layout.is_plain or layout.extra == "forbid":
            raise UpdateError(f"{lacks} {suggest(name, layout.inputs if author == INPUT else layout.held)}")
        meant = next((field for field in layout.held if field not in others and is_slip(str(name), field)), None)
        if meant and author != INPUT:
            raise UpdateError(f"{lacks} Did you mean {meant!r}?")
        warn(self._mask()(f"{lacks} It is dropped." + (f" Did you mean {meant!r}?" if meant else "")))

    def _mask(self) -> Mask:
        return Mask(given_live(self.layout, self.workspace.live))


def warn(message: str) -> None:
    warnings.warn(message, SchemaWarning, stacklevel=2)


def _differs(change: Change, old: Any, new: Any) -> bool:
    """Whether the change did anything. For the reducers of containers this costs no more than the change."""
    if old is not None and change.reducer in (append, union):
        return len(new) != len(old)
    if old is not None and change.reducer == merge:
        return any(key not in old or not is_same(old[key], new[key]) for key in change.value or ())
    return new is not old and not is_same(new, old)


def ordered(update: Mapping[str, Any], layout: Layout) -> Iterable[tuple[str, Any]]:
    """A validator's `info.data` has the new values of the fields that are declared before its own."""
    if len(update) < 2 or not layout.validator_order:
        return update.items()
    return sorted(update.items(), key=lambda write: layout.validator_order.get(write[0], -1))
