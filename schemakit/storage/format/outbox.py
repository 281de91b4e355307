"""A child's outbox in a whole record. What the child wrote is mostly in its state too, and is not stored twice."""

from typing import Any

from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.layout import OUTBOX
from schemakit.storage.format.patches import diff, patched


def folded(state: dict[str, Any]) -> list[Any]:
    """Each write as a patch on its field, without those that a later whole value replaces."""
    names, *entries = state[OUTBOX.name]
    writes = [unpack(entry) for entry in entries]
    last_whole = {name: at for at, (name, op, _) in enumerate(writes) if op in ("set", "overwrite")}
    places: dict[str, dict[bytes, int]] = {}
    kept = []
    for at, (name, op, value) in enumerate(writes):
        if at < last_whole.get(name, 0):
            continue
        if at != last_whole.get(name) and type(value) is type(field := state.get(name)) is list:
            if name not in places:
                places[name] = {pack(item): place for place, item in enumerate(field)}
            found = [places[name].get(pack(item)) for item in value]
            patch = ["runs", [[item] if i is None else [i, i + 1] for i, item in zip(found, value, strict=True)]]
            kept.append([name, op, patch])
        else:
            kept.append([name, op, min(["set", value], diff(state.get(name), value), key=lambda it: len(pack(it)))])
    return [names, *kept]


def unfolded(state: dict[str, Any]) -> list[Any]:
    names, *writes = state[OUTBOX.name]
    return [names, *(pack([name, op, patched(state.get(name), patch)]) for name, op, patch in writes)]
