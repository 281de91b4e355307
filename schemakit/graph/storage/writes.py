"""The stored form of writes that are not yet part of a checkpoint: `[field, operation, plain value]`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from schemakit.graph.storage.log import Link, Plain
from schemakit.graph.storage.patches import diff, patched
from schemakit.graph.storage.values import loaded_value, migrate
from schemakit.schema.changes import DEFERRED, NOT_PLAIN, Change
from schemakit.schema.layout import Layout
from schemakit.schema.plain.containers import pack, unpack
from schemakit.schema.readonly import read_only
from schemakit.schema.reducers import BY_NAME, Reducer

Write = list[Any]


def dump_changes(changes: Iterable[Change], state: Plain | None = None) -> list[Write]:
    """Given the `state` that the changes apply to, a whole value is stored as a patch."""
    writes = []
    for change in changes:
        spec, plain = change.spec, change.stored()
        if not spec.stored:
            continue
        if plain is NOT_PLAIN:
            writes.append([spec.name, "set", spec.shape.dump(change.outcome)])
        elif change.op == "set" and state and type(state.get(spec.name)) in (list, dict):
            writes.append([spec.name, "patch", diff(state[spec.name], plain)])
        else:
            named = isinstance(change.reducer, Reducer) and change.reducer.name in BY_NAME
            writes.append([spec.name, change.reducer.name if named else change.op, plain])
    return writes


def load_changes(layout: Layout, writes: list[Write], version: int, state: Plain) -> list[Change]:
    writes = [[n, "set", patched(state[n], plain)] if op == "patch" else [n, op, plain] for n, op, plain in writes]
    if (moved := version != layout.version) and writes:
        writes = _migrated(layout, writes, version, state)
    changes = []
    for name, op, plain in writes:
        if (spec := layout.writable.get(name)) is None and name in state.get("$owned", ()):
            continue
        reducer = BY_NAME.get(op) or (spec.reducer if spec and op.startswith("reduce") else None)
        value = loaded_value(layout, name, plain, migrated=moved, whole=reducer is None)
        assert spec is not None
        kind: Any = "set" if reducer is None and op != "overwrite" else "reduce" if op in BY_NAME else op
        changes.append(Change(spec, kind, value if reducer else read_only(value, name), DEFERRED, reducer))
    return changes


def outbox_entry(change: Change) -> bytes:
    return pack(dump_changes([change])[0])


def outbox_changes(layout: Layout, outbox: list[Any], link: Link | None = None) -> list[Change]:
    """An outbox lists the fields that it collects, then its entries. If just read, it has its link's version."""
    version, state = (link.version, link.plain) if link else (layout.version, {})
    return load_changes(layout, [unpack(entry) for entry in outbox[1:]], version, state)


def _migrated(layout: Layout, writes: list[Write], version: int, state: Plain) -> list[Write]:
    """A migration takes whole states, so migrate the state with and without the writes, and take the difference."""
    own = [write for write in writes if write[0][0] == "$" or write[0] in state.get("$owned", ())]
    after, ops = dict(state), {}
    for name, op, plain in (write for write in writes if write not in own):
        after[name] = plain if op in ("set", "overwrite") else _joined(after.get(name), plain)
        ops[name] = op
    if not ops:
        return own
    old, new = (migrate(layout, plain, version) for plain in (state, after))
    reducing = [op for op in ops.values() if op not in ("set", "overwrite")]
    for name, plain in new.items():
        if name in old and old[name] == plain:
            continue
        op = ops.get(name, "reduce" if reducing else "set")
        spec = layout.writable.get(name)
        part = _added(old.get(name), plain) if op not in ("set", "overwrite") and spec and spec.reducer else None
        own.append([name, "set", plain] if part is None else [name, "reduce", part])
    return own


def _joined(old: Any, written: Any) -> Any:
    if type(old) is type(written) is dict:
        return old | written
    return old + written if type(old) in (list, str, int, float) and _alike(old, written) else written


def _added(old: Any, new: Any) -> Any:
    if type(old) is type(new) is dict:
        return {key: value for key, value in new.items() if key not in old or old[key] != value}
    if type(old) in (list, str) and _alike(old, new):
        return new[len(old) :] if new[: len(old)] == old else None
    return new - old if type(old) in (int, float) and _alike(old, new) else None


def _alike(one: Any, other: Any) -> bool:
    return type(one) is type(other) or {type(one), type(other)} == {int, float}
