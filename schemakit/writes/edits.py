"""What becomes of changes in place: each is a validated write, or is refused and undone."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import Any, cast

from langgraph.types import Overwrite

from schemakit.errors import UpdateError
from schemakit.schema.changes import Amend, Change, Edit, Replace, Validated, restates
from schemakit.schema.codec.base import Misfit
from schemakit.schema.layout import Values
from schemakit.schema.lending.commons import SharedLoan
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.loan import Loan
from schemakit.schema.lending.parts import is_same
from schemakit.schema.lending.replica import Replica, items_of
from schemakit.schema.lent_writes import has_large_parts
from schemakit.schema.readonly import mutation_refused
from schemakit.schema.reducers import append, messages
from schemakit.writes.draft import Draft

Update = Mapping[str, Any]
_rules_of = attrgetter("spec.rules")


def with_edits(
    draft: Draft, loan: Loan, updates: Sequence[Update], author: str, *, keeps: bool, is_whole: bool = False
) -> list[Update]:
    """An author's updates, after the writes that its changes in place come to.

    A change is a write if the author `keeps` its changes, or has returned what it changed, or the state as a whole. Any
    other is refused. In what was returned, a change to an equal value counts too.
    """
    returned: list[Any] = list(map(dict, updates))
    values = (replica.value for replica in loan.held) if is_whole else chain(*map(dict.values, returned))
    changed = loan.check(set(map(id, chain(values, _rewritten(draft, loan, returned)))))
    given_back: list[str] = []
    for update in returned:
        given_back += _take_lent(draft, loan, update, changed)
    if not changed:
        return returned
    return _as_writes(draft, loan, changed, returned, author, None if keeps or is_whole else given_back) + returned


def _rewritten(draft: Draft, loan: Loan, returned: list[Values]) -> Iterator[object]:
    """The lent values that the updates may be made of, where a small one would be taken whole."""
    for name, value in chain(*map(dict.items, returned)):
        replica, spec = loan.find(name), draft.layout.fields.get(name)
        if not (replica and spec and has_large_parts(spec, replica)):
            continue
        if not spec.reducer or isinstance(value, Replace | Overwrite) or restates(value, replica.value):
            yield replica.value


def _as_writes(
    draft: Draft, loan: Loan, changed: list[Replica], returned: list[Values], author: str, given_back: list[str] | None
) -> list[Update]:
    """`given_back` has the fields whose changes are writes. None stands for all."""
    edits, fields, keeps = list[Update](), draft.layout.fields, given_back is None
    try:
        for replica in changed:
            replica.revalidate()
    except Misfit as misfit:
        raise UpdateError(f"{author} changed a value in place, and made it invalid: {misfit}.") from None
    for replica in (replica for replica in changed if replica.name in fields):
        spec = fields[replica.name]
        written = [update[spec.name] for update in returned if spec.name in update]
        if any(spec.reducer is None or isinstance(value, Replace | Overwrite) for value in written):
            continue
        needs_edit = loan.shares(replica) and (replica.dirty or type(replica.value) is dict)
        if not needs_edit and _are_among(replica, written):
            continue
        if given_back is not None and spec.name not in given_back:
            raise _not_returned(spec.name, author)
        write = Edit(replica.value) if loan.shares(replica) else _as_write(draft, replica, loan, is_loose=keeps)
        edits.append({spec.name: write})
    return edits


def with_sent_edits(changed: Sequence[str], updates: Sequence[Update], author: str) -> list[Update]:
    """The fields that were `changed` in a `Send`'s state must be written too, and are validated again."""
    for name in changed:
        if not any(name in update for update in updates):
            raise _not_returned(name, author)
    return [{name: _unvalidated(v) if name in changed else v for name, v in update.items()} for update in updates]


def _unvalidated(value: object) -> object:
    return Replace(value.value.value) if type(value) is Replace and isinstance(value.value, Validated) else value


def _not_returned(name: str, author: str) -> UpdateError:
    return mutation_refused(name, f"{author} changed state.{name} in place, and did not return it")


def write_shared(draft: Draft, loan: SharedLoan, updates: list[Update], owner: str | None) -> Values:
    """Take the `Edit`s out of what `with_edits` gave, and write them. Gives the values that they came to."""
    commons, edits = loan.commons, Values()
    for at, update in enumerate(updates):
        if Edit in map(type, update.values()):
            own = {name: value.value for name, value in update.items() if type(value) is Edit}
            edits, updates[at] = edits | own, {name: value for name, value in update.items() if name not in own}
    for replica in loan.left and [replica for replica in loan.left if replica.name in draft.echoes]:
        with suppress(Misfit, UpdateError), draft.all_or_nothing():  # A running task may be halfway through a change.
            replica.revalidate()
            draft.edit({replica.name: clone(replica.value)}, commons.next_edit(), owner, None)
    if not edits:
        return edits
    count = len(draft.changes)
    try:
        return draft.edit(edits, commons.next_edit(), owner, loan)
    finally:
        _recheck(loan, draft.changes[count:])


def write_all(draft: Draft, loan: Loan, updates: Sequence[Update], author: str, owner: str | None) -> None:
    """Write what `with_edits` gave, while the loan's check still holds."""
    count = len(draft.changes)
    try:
        for update in updates:
            draft.write(update, author=author, owner=owner, loan=loan)
    finally:
        _recheck(loan, draft.changes[count:])


def _recheck(loan: Loan, changes: list[Change]) -> None:
    """A validator may change what it is given, and so may one that then refuses."""
    if sys.exception() or any(map(_rules_of, changes)):
        loan.recheck()


def _take_lent(draft: Draft, loan: Loan, update: Values, changed: list[Replica]) -> list[str]:
    """Take out the fields whose value is the very copy that was lent. It is the field as it stands, and no addition."""
    names = []
    for name, value in list(update.items()):
        while isinstance(value, Replace | Validated):
            value = value.value
        replica = loan.find(name)
        if replica is None or replica.value is not value or name not in draft.values:
            continue
        if loan.is_shared or draft.layout.fields[name].reducer:
            del update[name]
            names.append(name)
            if loan.is_shared:  # Another task may be left to write its changes.
                is_ahead = replica not in changed and (replica.dirty or replica.reshaped)
                draft.echoes[name] = clone(value) if is_ahead else replica.original
    return names


def _are_among(replica: Replica, written: list[object]) -> bool:
    """Whether everything that was changed or added in place is in the writes to the field's reducer."""
    if not written:
        return False
    value, old = replica.value, {id(item) for item in replica.items}
    if type(value) is dict:
        given = {key: item for each in written if isinstance(each, Mapping) for key, item in each.items()}
        keys = list(cast(Values, replica.original))
        kept = {key: replica.items[at] for at, key in enumerate(keys) if at not in replica.dirty}
        return value.keys() >= set(keys) and is_same(kept | given, value | given)
    if replica.reshaped and replica.appended() is None:
        return False
    changed = [replica.items[at] for at in replica.dirty]
    changed += [item for item in items_of(value) if id(item) not in old] if replica.reshaped else ()
    items = [item for each in written for item in (each, *items_of(each))]
    return all(any(item is each or is_same(item, each) for each in items) for item in changed)


def _as_write(draft: Draft, replica: Replica, loan: Loan, *, is_loose: bool) -> object:
    """A write to the reducer where one will do, since that does not clash with other tasks' writes."""
    spec = draft.layout.fields[replica.name]
    added, edited = replica.appended(), [replica.items[at] for at in replica.dirty]
    if added is not None and spec.reducer is append and not edited:
        return added
    if (
        added is not None
        and spec.reducer is messages
        and all(replica.items[at].id == replica.originals[at].id for at in replica.dirty)
    ):
        return edited + added
    if loan.is_tail(replica):
        raise mutation_refused(spec.name, "the id of a message was changed in place")
    if replica.original is not draft.values.get(spec.name, replica.original):
        raise mutation_refused(spec.name, f"state.{spec.name} was changed in place, and written since it was read")
    return (Amend if is_loose else Replace)(replica.value)
