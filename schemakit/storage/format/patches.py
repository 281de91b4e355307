"""The difference between two plain values. A patch names its operation, and replays with no code of the user's.

`["set", value]`, `["extend", tail]`, `["keys", {key: patch}, [removed key]]`, and `["runs", [run]]`, where a run
is `[start, stop]` for a slice of the old list, or `[item]` for a new item.
"""

from collections.abc import Mapping
from itertools import chain, compress, count, takewhile
from operator import eq, is_not
from typing import Any

from schemakit.schema.codec.containers import changed_places, fresh_items, pack

Patch = list[Any]

_MANY = 256
_NUMBERS = frozenset({int, float})


def diff(old: Any, new: Any) -> Patch | None:
    """None if nothing changed. Parts that the two share by identity are not visited."""
    if old is new:
        return None
    kind = type(new)
    if type(old) is not kind:
        return ["set", new]
    if kind is dict:
        return diff_dicts(old, new)
    if kind is list:
        return _diff_lists(old, new)
    if old == new and (kind is not float or pack(old) == pack(new)):
        return None
    if kind in (str, bytes) and len(old) > 32 and new.startswith(old):
        return ["extend", new[len(old) :]]
    return ["set", new]


def patched(old: Any, patch: Patch | None) -> Any:
    """The new value. `old` is left as it is."""
    if patch is None:
        return old
    operation, argument = patch[0], patch[1]
    if operation == "set":
        return argument
    if operation == "extend":
        return old + argument
    if operation == "runs":
        return list(chain.from_iterable(run if len(run) == 1 else old[run[0] : run[1]] for run in argument))
    if operation != "keys":
        raise ValueError(f"a patch has no operation {operation!r}")
    new = old.copy()
    for key in patch[2]:
        del new[key]
    for key, inner in argument.items():
        new[key] = patched(old.get(key), inner)
    return new


def diff_dicts(old: dict[Any, Any], new: dict[Any, Any], known: Mapping[Any, Patch | None] = {}) -> Patch | None:
    """Some keys' patches may be `known`. A key that has moved is removed and added again, with no copy of its value."""
    removed, items = dict[Any, None](), fresh_items(old, new)
    if items is None:
        rest = iter(old)
        in_order = set(takewhile(lambda key: key in rest, new))
        removed, items = dict.fromkeys(key for key in old if key not in in_order), iter(new.items())
    if len(fresh := list(items)) > _MANY and _has_other_numbers(old, new):
        return ["set", new]
    changes: dict[Any, Patch | None] = {}
    for key, value in fresh:
        if key not in old:
            changes[key] = ["set", value]
        elif (patch := known[key] if key in known else diff(old[key], value)) or key in removed:
            changes[key] = patch
    return ["keys", changes, list(removed)] if changes or removed else None


def _has_other_numbers(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    """Whether `new` holds numbers, most of which differ. It is then smaller than a patch for each."""
    values = new.values()
    return _NUMBERS.issuperset(map(type, values)) and 2 * sum(map(eq, map(old.get, new), values)) < len(new)


def _diff_lists(old: list[Any], new: list[Any]) -> Patch | None:
    left, filled = changed_places(old, new)
    if not left:
        return ["extend", new[len(old) :]] if filled else None
    if len(filled) > _MANY and _are_other_numbers(old, new):
        return ["set", new]
    by_identity = dict(zip(map(id, map(old.__getitem__, reversed(left))), reversed(left), strict=True))
    gone = sorted(map(by_identity.__getitem__, by_identity.keys() - map(id, map(new.__getitem__, filled))))
    by_content = {pack(old[at]): at for at in reversed(gone)}
    runs: list[list[Any]] = []
    done = 0
    for place in filled:
        if place < done:
            continue
        _keep(runs, done, place)
        item, done = new[place], place + 1
        at = runs[-1][1] if runs and len(runs[-1]) == 2 else len(old)
        if at < len(old) and old[at] is item:  # What follows has likely moved with it, as in a queue.
            done = place + _same_from(old, at, new, place)
        elif at == len(old) or pack(old[at]) != pack(item):
            at = by_identity.get(id(item), by_content.get(pack(item)))
        if at is None:
            runs.append([item])
        else:
            _keep(runs, at, at + done - place)
    _keep(runs, done, len(new))
    if runs == [[0, len(old)]]:
        return None
    return ["runs", runs] if any(len(run) == 2 for run in runs) else ["set", new]


def _same_from(old: list[Any], start: int, new: list[Any], place: int) -> int:
    """How many of the very same items follow one another from these places."""
    items = map(old.__getitem__, range(start, len(old))), map(new.__getitem__, range(place, len(new)))
    return next(compress(count(), map(is_not, *items)), min(len(old) - start, len(new) - place))


def _are_other_numbers(old: list[Any], new: list[Any]) -> bool:
    """Whether none of some stretches of `new` is in `old`. A run of a few numbers takes as many bytes as they do."""
    if not _NUMBERS.issuperset(map(type, new)):
        return False
    packed = pack(old)
    return not any(pack(new[at : at + 8])[1:] in packed for at in range(0, len(new) - 8, len(new) // 16))


def _keep(runs: list[list[Any]], start: int, stop: int) -> None:
    if runs and len(runs[-1]) == 2 and runs[-1][1] == start:
        runs[-1][1] = stop
    elif start < stop:
        runs.append([start, stop])
