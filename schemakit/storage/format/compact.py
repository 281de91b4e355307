"""The short form of a whole state, for records that repeat it at every step. It says nothing twice."""

import zlib
from typing import Any

from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.layout import OUTBOX
from schemakit.storage.format.marks import DEFAULTS, OWNED, defaults_in, marks_for, owned_in
from schemakit.storage.format.patches import diff, patched

_NO_HEADER = -zlib.MAX_WBITS


def shortened(state: dict[str, Any]) -> dict[str, Any]:
    """The unwritten defaults are together in one map, and the outbox refers to the fields."""
    defaults, owned = defaults_in(state), owned_in(state)
    short = {name: item for name, item in state.items() if name not in defaults and name not in (OWNED, DEFAULTS)}
    if defaults:
        unwritten = {name: item for name, item in state.items() if name in defaults}
        short[DEFAULTS] = min(unwritten, _deflated(unwritten), key=lambda form: len(pack(form)))
    if owned:
        short[OWNED] = sorted(owned)
    if state.get(OUTBOX.name):
        short[OUTBOX.name] = _folded(state)
    return short


def expanded(short: dict[str, Any]) -> dict[str, Any]:
    if isinstance(defaults := short.get(DEFAULTS, {}), bytes):
        names, values = unpack(zlib.decompress(defaults, _NO_HEADER))
        defaults = dict(zip(names.split(" "), values, strict=True))
    state: dict[str, Any] = short | defaults | marks_for(set(short.get(OWNED, ())), set(defaults))
    return state | {OUTBOX.name: _unfolded(state)} if state.get(OUTBOX.name) else state


def _deflated(fields: dict[str, Any]) -> bytes | dict[str, Any]:
    """Names compress better together, and so do values."""
    if any(" " in name for name in fields):
        return fields
    return zlib.compress(pack([" ".join(fields), list(fields.values())]), wbits=_NO_HEADER)


def _folded(state: dict[str, Any]) -> list[Any]:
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


def _unfolded(state: dict[str, Any]) -> list[Any]:
    names, *writes = state[OUTBOX.name]
    return [names, *(pack([name, op, patched(state.get(name), patch)]) for name, op, patch in writes)]
