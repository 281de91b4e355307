"""The stored form of writes that are not yet part of a checkpoint: `[field, operation, plain value]`."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from schemakit.errors import StoredStateError
from schemakit.schema.changes import DEFERRED, NOT_PLAIN, Change
from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.layout import Layout
from schemakit.schema.readonly import read_only
from schemakit.schema.reducers import BY_NAME, Reducer
from schemakit.storage.format.patches import diff, patched
from schemakit.storage.format.records import Link, Plain, refusing_damage
from schemakit.storage.format.upgrades import WHOLE, Write, upgraded, upgraded_outbox
from schemakit.storage.format.values import OWNED, loaded_value, migrate

_BY_PATCH = " by patch"


def dump_batch(layout: Layout, author: str, changes: Iterable[Change], link: Link | None) -> bytes:
    """Given the `link` that the changes apply to, a whole value is stored as a patch."""
    writes = [_dump(change) for change in changes if change.spec.stored]
    if link and link.version == layout.version:
        writes = [_as_patch(write, link) for write in writes]
    return pack([layout.version, author, writes])


def load_batches(layout: Layout, stored: list[bytes], link: Link | None) -> list[tuple[str, list[Change]]]:
    """Each batch's author and changes. Code of several versions may have written them, one resume after another."""
    if not stored:
        return []
    link = link or Link("", layout.version, {})
    with refusing_damage(link.id):
        versions, authors, found = zip(*map(unpack, stored), strict=True)
        batches = [[unpatched(write, link.plain or link.lent) for write in writes] for writes in found]
    for version in set(versions) - {layout.version}:
        state = migrate(layout, link.plain, link.version, version) if link.version < version < layout.version else None
        places = [at for at, each in enumerate(versions) if each == version]
        newer = upgraded(layout, [batches[at] for at in places], version, state or link.plain)
        for at, writes in zip(places, newer, strict=True):
            batches[at] = writes
    return [
        (author, _loaded(layout, writes, link.plain, migrated=version != layout.version))
        for version, author, writes in zip(versions, authors, batches, strict=True)
    ]


def outbox_entry(change: Change) -> bytes | Write:
    """Packed, unless it holds an object itself, as it may in a run with no checkpointer."""
    write = _dump(change)
    with suppress(TypeError):
        return pack(write)
    return write


def outbox_changes(layout: Layout, outbox: list[Any]) -> list[Change]:
    """An outbox lists the fields that it collects, then its entries."""
    writes = [unpack(entry) if isinstance(entry, bytes) else entry for entry in outbox[1:]]
    return _loaded(layout, writes, {}, migrated=False)


def migrated_outbox(layout: Layout, outbox: list[Any], link: Link) -> list[Any]:
    """Any field that the link lacks may be the new name of one that the outbox collects."""
    names = [n for n, spec in layout.held.items() if n in outbox[0] or not (n in link.plain or spec.owner)]
    writes = upgraded_outbox(layout, [unpack(entry) for entry in outbox[1:]], link.version, link.plain)
    return [names, *map(outbox_entry, _loaded(layout, writes, link.plain, migrated=True))]


def _dump(change: Change) -> Write:
    if (plain := change.stored()) is NOT_PLAIN:
        return [change.spec.name, "set", change.spec.shape.dump(change.outcome)]
    named = isinstance(change.reducer, Reducer) and change.reducer.name in BY_NAME
    return [change.spec.name, change.reducer.name if named else change.op, plain]


def _as_patch(write: Write, link: Link) -> Write:
    """A whole value is much like the one that it replaces, and a child's input is much like its lender's state."""
    name, op, plain = write
    old = (link.plain or link.lent).get(name)
    if type(old) in (list, dict, str) and (op in WHOLE or not link.plain):
        return [name, op + _BY_PATCH, diff(old, plain)]
    return write


def unpatched(write: Write, state: Plain) -> Write:
    name, op, plain = write
    return [name, op.removesuffix(_BY_PATCH), patched(state[name], plain)] if op.endswith(_BY_PATCH) else write


def _loaded(layout: Layout, writes: list[Write], state: Plain, *, migrated: bool) -> list[Change]:
    changes = []
    for write in writes:
        if write[0] in state.get(OWNED, ()):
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
    return Change(spec, "reduce" if op in BY_NAME else op, value, spec.change_shape.dump(value), reducer)
