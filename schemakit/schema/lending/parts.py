"""A value's mutable parts: listing them, comparing each with a shallow copy of it, and taking back its changes."""

import gc
import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from functools import reduce
from itertools import compress
from operator import iadd, is_
from typing import Any

from pydantic import ValidationError

from schemakit.schema.lending.copies import ATOMS, attributes_of, contents_of, set_attributes, structure_of

_PLAIN = frozenset({list, dict})


class Attributes:
    """As a part, the attributes of an object that has no `__dict__`, or gets a new one with each assignment."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def copy(self) -> dict[str, object]:
        return attributes_of(self.owner)

    def __eq__(self, snapshot: object) -> bool:
        return self.copy() == snapshot


class Opaque:
    """As a part, an object that only its own class can take apart, such as an array or a table."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def copy(self) -> bytes:
        return pickle.dumps(self.owner)

    def __eq__(self, snapshot: Any) -> bool:
        # Reading a table may rearrange it in memory.
        return self.copy() == snapshot or (hasattr(self.owner, "equals") and self.owner.equals(pickle.loads(snapshot)))


def parts_of(value: object, *, objects: bool, most: int = sys.maxsize, seen: set[int] | None = None) -> list[Any]:
    """The mutable parts of a value. Each has `copy()`, and equals that for as long as it is unchanged.

    The search ends once it has found more than `most`. It skips the ids that are `seen`, and adds to them.
    """
    parts: list[Any] = []
    waiting: list[Any] = [value]
    seen = set() if seen is None else seen
    for each in waiting:
        if len(parts) > most:
            break
        if (place := id(each)) in seen:
            continue
        seen.add(place)
        inside: Iterable[Any] = ()
        if (structure := structure_of(type(each))) == "model":
            parts.append(held := each.__dict__)
            inside = (*held.values(), each.__pydantic_extra__, each.__pydantic_private__)
            if each.model_config.get("validate_assignment"):
                parts.append(Attributes(each))
        elif structure in ("dict", "list", "set"):
            parts.append(each)
            if structure == "dict":
                inside = each.values()
            elif structure == "list" and not ATOMS.issuperset(map(type, each)):
                inside = each
        elif structure == "tuple":
            inside = each
        elif structure == "record":
            parts.append(attributes := contents_of(each) or Attributes(each))
            inside = attributes.copy().values()
        elif structure == "object" and objects:
            with suppress(Exception):
                (opaque := Opaque(each)).copy()
                parts.append(opaque)
        for item in inside:
            if (kind := type(item)) not in ATOMS:
                (parts if (kind is dict or kind is list) and not item else waiting).append(item)
    return parts


def is_same(one: object, other: object) -> bool:
    try:
        return bool(one == other)
    except Exception:  # A part now holds something like an array, which has no single answer.
        return False


def are_identical(parts: list[Any], snapshots: list[Any]) -> bool:
    """Whether lists and dicts that equal their snapshots also hold the very same items, in the same order."""
    if not _PLAIN.issuperset(map(type, parts)):
        plain = list(map(_PLAIN.__contains__, map(type, parts)))
        parts, snapshots = list(compress(parts, plain)), list(compress(snapshots, plain))
    # A dict's referents leave out keys that are text.
    return all(map(is_, gc.get_referents(*parts), gc.get_referents(*snapshots))) and _flat(parts) == _flat(snapshots)


def _flat(groups: Iterable[Iterable[Any]]) -> list[Any]:
    return reduce(iadd, groups, [])


def is_intact(part: Any, snapshot: Any) -> bool:
    return is_same(part, snapshot) and are_identical([part], [snapshot])


def restore(part: Any, snapshot: Any) -> None:
    """Undo the changes to one part. An `Opaque` one cannot be, and must not be used again."""
    if isinstance(part, Attributes):
        set_attributes(part.owner, snapshot)
    elif not isinstance(part, Opaque):
        part.clear()
        part.update(snapshot) if isinstance(part, dict | set) else part.extend(snapshot)


def uncopied(validated: Any, given: Any) -> Any:
    """What pydantic has made of a value, with the `given` lists and dicts in place of its mere copies of them."""
    kind: Any = type(given)
    if validated is given or kind not in (list, dict) or type(validated) is not kind or len(validated) != len(given):
        return validated
    if kind is dict and not all(map(is_, validated, given)):
        return validated
    items, before = (validated, given) if kind is list else (validated.values(), given.values())
    if all(map(is_, items, before)) or all(map(is_, items := list(map(uncopied, items, before)), before)):
        return given
    return items if kind is list else dict(zip(validated, items, strict=True))


def revalidate(value: Any, earlier: dict[int, Any], known: dict[int, bool]) -> bool:
    """Hold each model that was changed in place to its own rules, as an assignment with validation would.

    `earlier` has the snapshots of the changed parts, by id. Gives whether the value holds any of those.
    `known` has the answers so far, so that an object is visited once.
    """
    if id(value) not in known:
        known[id(value)] = False  # It may contain itself.
        known[id(value)] = _revalidate(value, earlier, known)
    return known[id(value)]


def _revalidate(value: Any, earlier: dict[int, Any], known: dict[int, bool]) -> bool:
    structure = structure_of(type(value))
    if structure not in ("model", "record"):
        inside = value.values() if structure == "dict" else value if structure in ("list", "tuple") else ()
        changes = sum(revalidate(item, earlier, known) for item in inside if type(item) not in ATOMS)
        return changes > 0 or id(value) in earlier
    held = attributes_of(value)
    before = earlier.get(id(value)) or earlier.get(id(getattr(value, "__dict__", None)), held)
    changed = [name for name, item in held.items() if revalidate(item, earlier, known) or before.get(name) is not item]
    for name in (name for name in changed if name in getattr(type(value), "__pydantic_fields__", ())):
        try:
            value.__pydantic_validator__.validate_assignment(twin := copy(value), name, getattr(value, name))
        except ValidationError as error:
            if not error.errors()[0]["type"].startswith("frozen"):
                raise
        except (TypeError, AttributeError):  # A validator that reads only the field's raw input.
            pass
        else:
            made = {key: uncopied(new, held.get(key)) for key, new in attributes_of(twin).items()}
            set_attributes(value, {key: new for key, new in made.items() if new is not held.get(key)})
    return bool(changed)
