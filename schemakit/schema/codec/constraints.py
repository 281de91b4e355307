"""Whether values that met one set of constraints meet another."""

import re
from collections.abc import Mapping
from operator import ge, gt, le, lt
from typing import Any

from annotated_types import Ge, Gt, Le, Lt, MaxLen, MinLen

from schemakit.schema.codec.forms import BOUNDS, LENGTHS, Form

_LOWER = {Gt: "gt", Ge: "ge", MinLen: "min_length"}
_UPPER = {Lt: "lt", Le: "le", MaxLen: "max_length"}
_IMPLIED_BY = {
    "gt": {"gt": ge, "ge": gt},
    "ge": {"gt": ge, "ge": ge},
    "lt": {"lt": le, "le": lt},
    "le": {"lt": le, "le": le},
    "min_length": {"min_length": ge},
    "max_length": {"max_length": le},
    "max_digits": {"max_digits": le},
    "decimal_places": {"decimal_places": le},
    "multiple_of": {"multiple_of": lambda old, new: old % new == 0},
}
"""For a new constraint, the old ones that can imply it, each with a test of (old limit, new limit)."""


def implies(one: Any, other: Any) -> bool:
    """Whether a value that meets one `Annotated` item meets another of its class."""
    if type(one) is not type(other):
        return False
    if name := _LOWER.get(type(one)) or _UPPER.get(type(one)):
        return bool(_IMPLIED_BY[name][name](getattr(one, name), getattr(other, name)))
    return bool(one == other or getattr(one, "__dict__", one) == getattr(other, "__dict__", other))


def tightest(rules: list[Any]) -> list[Any]:
    """The rules, without those that another one implies."""
    kept: list[Any] = []
    for rule in rules:
        if not any(implies(other, rule) for other in kept):
            kept = [*(other for other in kept if not implies(rule, other)), rule]
    return kept


def excludes(low: Any, high: Any) -> bool:
    """Whether no value meets both a lower and an upper bound."""
    below, above = _LOWER.get(type(low)), _UPPER.get(type(high))
    if not below or not above or ("length" in below) != ("length" in above):
        return False
    least, most = getattr(low, below), getattr(high, above)
    return bool(least > most or (least == most and (below == "gt" or above == "lt")))


def unmet(old: Form, new: Form) -> list[str]:
    """The constraints of `new` that a value of `old` may break."""
    known = {"min_length": 0, **old.limits}
    if old.kind == "fixed":
        known |= dict.fromkeys(LENGTHS, len(old.parts))
    if old.label == "int":
        known["allow_inf_nan"] = False
        for strict, inclusive, step in (("gt", "ge", 1), ("lt", "le", -1)):
            if isinstance(known.get(strict), int):
                known.setdefault(inclusive, known[strict] + step)
    is_sized = new.kind in ("items", "fixed", "entries") or new.label in ("str", "bytes", "bytearray")
    applies = (*LENGTHS, "pattern") if is_sized else BOUNDS
    return [f"{n}={limit!r}" for n, limit in new.limits.items() if n in applies and not _follows(known, n, limit)]


def meets(value: Any, limits: Mapping[str, Any]) -> bool:
    if isinstance(value, str):
        known = dict.fromkeys(LENGTHS, len(value))
        matches = "pattern" not in limits or re.search(limits["pattern"], value) is not None
        return matches and all(_follows(known, name, limits[name]) for name in LENGTHS if name in limits)
    known = {"ge": value, "le": value, "multiple_of": value, "allow_inf_nan": False}
    return value is None or all(_follows(known, name, limits[name]) for name in BOUNDS if name in limits)


def _follows(known: Mapping[str, Any], name: str, limit: Any) -> bool:
    try:
        tests = _IMPLIED_BY.get(name, {}).items()
        return known.get(name) == limit or any(test(known[old], limit) for old, test in tests if old in known)
    except TypeError:
        return False
