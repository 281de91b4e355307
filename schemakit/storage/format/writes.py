"""The stored form of writes that are not yet part of a checkpoint: `[field, operation, plain value]`."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from schemakit.errors import StoredStateError
from schemakit.schema.changes import DEFERRED, Change, dump_change, restates
from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.layout import OUTBOX, Layout, Values
from schemakit.schema.readonly import read_only
from schemakit.schema.reducers import BY_NAME
from schemakit.storage.format.marks import owned_in
from schemakit.storage.format.patches import diff, patched
from schemakit.storage.format.records import Converted, Link, Plain
from schemakit.storage.format.upgrades import WHOLE, Write, changed_between
from schemakit.storage.format.values import loaded_value, migrate

_LOST = "lost"
_BY_PATCH = " by patch"


def dump_batch(layout: Layout, author: str, changes: Iterable[Change], link: Link | None, known: Values) -> bytes:
    """Given the `link` that the changes apply to, a whole value is stored as a patch.

    `known` holds values whose form is in the link, so only what differs from them is converted.
    """
    stored = [change for change in changes if change.spec.stored]
    if link and link.version == layout.version:
        writes = [_as_patch(_redumped(change, link, known), link) for change in stored]
    else:
        writes = [dump_change(change) for change in stored]
    return pack([layout.version, author, writes])


def outbox_changes(layout: Layout, outbox: list[Any]) -> list[Change]:
    """An outbox lists the fields that it collects, then its entries."""
    if is_lost(outbox):
        raise StoredStateError(
            f"a child has writes for its parent from before version {layout.version}, and migrating them needs the "
            "checkpoint that it started from, which is not stored."
        )
    return [each if type(each) is Change else _change(layout, unpack(each), migrated=False) for each in outbox[1:]]


def is_lost(outbox: list[Any]) -> bool:
    return outbox[1:2] == [pack(["", _LOST, None])]


def needs_start(layout: Layout, link: Link) -> bool:
    """Whether migrating a child's outbox takes the state that the child started from."""
    return len(link.plain[OUTBOX.name]) > 1 and migrate(layout, link.plain, link.version) != link.plain


def migrated_outbox(layout: Layout, link: Link, start: Link | None) -> list[Any]:
    """The outbox at today's version. The link's state holds its writes already, and that at the `start` holds none.

    Any field that the link lacks may be the new name of one that the outbox collects.
    """
    (collected, *entries), state = link.plain[OUTBOX.name], link.plain
    names = [n for n, spec in layout.held.items() if n in collected or not (n in state or spec.owner)]
    writes, now = [unpack(entry) for entry in entries], migrate(layout, state, link.version)
    if start:
        old = migrate(layout, start.plain, start.version)
        writes = changed_between(layout, writes, (start.plain, state), (old, now))
    elif any(name not in now or now[name] != state.get(name) for name, _, _ in writes):
        return [names, pack(["", _LOST, None])]
    writes = [write for write in writes if write[0] in names]
    return [names, *load_changes(layout, writes, state, migrated=True)]


def _redumped(change: Change, link: Link, known: Values) -> Change:
    if change.plain is not DEFERRED or change.reducer or (name := change.spec.name) not in known:
        return change
    return replace(change, plain=change.shape.redump(change.value, known[name], link.plain[name]))


def _as_patch(change: Change, link: Link) -> Write:
    """A whole value is much like the one that it replaces, and a child's input is much like its lender's state."""
    name, op, plain = write = dump_change(change)
    old = (link.plain or link.lent).get(name)
    if type(old) in (list, dict, str, bytes) and (op in WHOLE or not link.plain):
        patch = diff(old, plain)
        if change.reducer is None and link.plain:
            link.converted[name] = Converted(change.value, plain, patch)
        return [name, op + _BY_PATCH, patch]
    if restates(plain, old) and len(pack(patch := diff(old, plain))) < len(pack(plain)):
        return [name, op + _BY_PATCH, patch]
    return write


def unpatched(write: Write, state: Plain) -> Write:
    name, op, plain = write
    return [name, op.removesuffix(_BY_PATCH), patched(state[name], plain)] if op.endswith(_BY_PATCH) else write


def load_changes(layout: Layout, writes: list[Write], state: Plain, *, migrated: bool) -> list[Change]:
    changes, owned = [], owned_in(state)
    for write in writes:
        if write[0] in owned:
            with suppress(StoredStateError):  # Its plugin has been removed, or has changed.
                changes.append(_change(layout, write, migrated=migrated))
        else:
            changes.append(_change(layout, write, migrated=migrated))
    return changes


def _change(layout: Layout, write: Write, *, migrated: bool) -> Change:
    name, op, plain = write
    declared = getattr(layout.writable.get(name), "reducer", None)
    reducer = None if op in WHOLE else BY_NAME.get(op, declared)
    value = loaded_value(layout, name, plain, migrated=migrated, whole=reducer is None)
    spec = layout.writable[name]
    if reducer is None:
        return Change(spec, "overwrite" if op == "overwrite" else "set", read_only(value, name), DEFERRED)
    if op in BY_NAME:
        return Change(spec, "reduce", value, DEFERRED, reducer)
    return Change(spec, op, value, spec.change_shape.dump(value), reducer)
