"""Migrating writes. A migration takes whole states, so it is given the state without a write and with it."""

from collections import Counter
from typing import Any

from schemakit.schema.layout import Layout
from schemakit.storage.format.records import Plain
from schemakit.storage.format.values import OWNED, migrate

Write = list[Any]

WHOLE = ("set", "overwrite")
"""The operations that do not go through a reducer."""


def upgraded(layout: Layout, batches: list[list[Write]], version: int, state: Plain) -> list[list[Write]]:
    """The writes of one step's tasks, as today's version would have made them."""
    result = []
    old = migrate(layout, state, version)
    for writes in batches:
        kept = [write for write in writes if write[0][0] == "$" or write[0] in state.get(OWNED, ())]
        users, after = [write for write in writes if write not in kept], dict(state)
        for name, op, plain in users:
            after[name] = plain if op in WHOLE else _joined(after.get(name), plain)
        new = migrate(layout, after, version) if users else old
        untouched = {name for name in after if name in new and _same(name, old, state) and _same(name, new, after)}
        kept += [write for write in users if write[0] in untouched]
        changed = [name for name in new if name not in untouched and not _same(name, old, new)]
        result.append(kept + [_write_between(layout, name, old.get(name), new[name], users) for name in changed])
        state, old = after, new
    return result if _set_twice(batches) else _last_to_set(result)


def upgraded_outbox(layout: Layout, writes: list[Write], version: int, state: Plain) -> list[Write]:
    """The `state` holds these writes already, so one that sets a field makes no difference to it."""
    assigned = {name for name, op, _ in writes if op in WHOLE}
    newer = upgraded(layout, [[write for write in writes if write[0] not in assigned]], version, state)[0]
    now = migrate(layout, state, version)
    names = assigned & now.keys()
    if assigned - names:
        names |= now.keys() - state.keys() - {name for name, _, _ in newer}
    return newer + [[name, "set", now[name]] for name in sorted(names)]


def _same(name: str, one: Plain, other: Plain) -> bool:
    return (name in one) == (name in other) and one.get(name) == other.get(name)


def _write_between(layout: Layout, name: str, old: Any, new: Any, causes: list[Write]) -> Write:
    ops = {op for field, op, _ in causes if field == name} or {op for _, op, _ in causes}
    if getattr(layout.writable.get(name), "reducer", None):
        if "overwrite" in ops:
            return [name, "overwrite", new]
        if ops != {"set"} and (part := _added(old, new)) is not None:
            return [name, "reduce", part]
    return [name, "set", new]


def _set_twice(batches: list[list[Write]]) -> set[str]:
    setters = Counter(name for writes in batches for name in {name for name, op, _ in writes if op == "set"})
    return {name for name, count in setters.items() if count > 1}


def _last_to_set(batches: list[list[Write]]) -> list[list[Write]]:
    """A field that a migration derives from others changes with each task, and only the last value counts them all."""
    last = {name: writes for writes in batches for name, op, _ in writes if op == "set"}
    return [[write for write in writes if write[1] != "set" or last[write[0]] is writes] for writes in batches]


def _joined(old: Any, written: Any) -> Any:
    if type(old) is type(written) is dict:
        return old | written
    return old + written if type(old) in (list, str, int, float) and _alike(old, written) else written


def _added(old: Any, new: Any) -> Any:
    """What `_joined` would need to get from one to the other, or None."""
    if not _alike(old, new):
        return None
    if type(old) is dict:
        return {key: value for key, value in new.items() if key not in old or old[key] != value}
    if type(old) in (list, str) and new[: len(old)] == old:
        return new[len(old) :]
    if type(old) in (list, set) and all(item in new for item in old):
        return type(old)(item for item in new if item not in old)
    return new - old if type(old) in (int, float) else None


def _alike(one: Any, other: Any) -> bool:
    return type(one) is type(other) or {type(one), type(other)} == {int, float}
