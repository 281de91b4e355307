"""Strategies for the leaves of a pydantic core schema. Constraints are met by construction, not by filtering."""

import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from string import ascii_lowercase
from typing import Any

from hypothesis import strategies as st
from pydantic_core import SchemaValidator, Url

Node = Mapping[str, Any]
Strategy = st.SearchStrategy[Any]

WORDS = st.text(ascii_lowercase, min_size=1, max_size=8)
TEXT = st.text()
_ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
ANYTHING: Strategy = _ATOMS | st.lists(_ATOMS, max_size=3) | st.dictionaries(TEXT, _ATOMS, max_size=3)

_YEAR = timedelta(days=365)
_ZONES = st.sampled_from([UTC, timezone(timedelta(hours=5, minutes=30)), timezone(timedelta(hours=-8))])


class Unknown(Exception):
    """The error for a type with no known strategy. The argument names it."""


def _accepted(values: Strategy, node: Any) -> Strategy:
    return values.filter(SchemaValidator(node).isinstance_python)


def _multiples(node: Node, step: Fraction, most: int | None = None) -> Strategy:
    """The whole numbers `n` for which `n * step` is within the node's bounds."""
    bound = {key: Fraction(str(node[key])) / step for key in ("ge", "gt", "le", "lt") if _is_finite(node.get(key))}
    lows = [math.ceil(at) if key == "ge" else math.floor(at) + 1 for key, at in bound.items() if key[0] == "g"]
    highs = [math.floor(at) if key == "le" else math.ceil(at) - 1 for key, at in bound.items() if key[0] == "l"]
    if most is not None:
        lows, highs = [*lows, -most], [*highs, most]
    low, high = max(lows, default=None), min(highs, default=None)
    return st.nothing() if low is not None and high is not None and low > high else st.integers(low, high)


def _is_finite(bound: Any) -> bool:
    return bound is not None and abs(bound) != math.inf


def _integers(node: Node) -> Strategy:
    step = node.get("multiple_of", 1)
    counts = _multiples(node, Fraction(step))
    return counts if step == 1 else counts.map(lambda count: count * step)


def _floats(node: Node) -> Strategy:
    """Never NaN or infinite: a state that holds NaN does not equal itself, and JSON has neither."""
    if "multiple_of" in node:
        step = Fraction(str(node["multiple_of"]))
        return _accepted(_multiples(node, step, 10**9).map(lambda count: float(count * step)), node)
    low, high = node.get("gt", node.get("ge")), node.get("lt", node.get("le"))
    low, high = (None if bound is None else float(bound) for bound in (low, high))
    return st.floats(
        low, high, exclude_min="gt" in node, exclude_max="lt" in node, allow_nan=False, allow_infinity=False
    )


def _decimals(node: Node) -> Strategy:
    digits, fixed = node.get("max_digits", 24), node.get("decimal_places")

    def with_places(places: int) -> Strategy:
        step = Decimal(str(node.get("multiple_of", Decimal(1).scaleb(-places))))
        most = math.ceil(10 ** (digits - (fixed or places)) / Fraction(step)) - 1
        return _multiples(node, Fraction(step), most).map(lambda count: count * step)

    options = [fixed] if fixed is not None else [places for places in (0, 2, 6) if places < digits] + [min(digits, 12)]
    return _accepted(st.one_of([with_places(places) for places in options]), node)


def _fractions(node: Node) -> Strategy:
    return _accepted(st.fractions(node.get("gt", node.get("ge")), node.get("lt", node.get("le"))), node)


def _text(node: Node) -> Strategy:
    shortest, longest = node.get("min_length", 0), node.get("max_length")
    if "pattern" not in node:
        texts = st.text(min_size=shortest, max_size=longest)
        return _accepted(texts, node) if node.get("strip_whitespace") else texts
    try:
        pattern = re.compile(node["pattern"])
    except re.error:
        raise Unknown(f"the pattern {node['pattern']!r}") from None
    fits = SchemaValidator(dict(node)).isinstance_python

    def resized(text: str) -> str:
        """A match of the wrong length nearly always has a character that can be repeated, or a run that can be cut."""
        missing, extra = shortest - len(text), len(text) - (len(text) if longest is None else longest)
        if missing <= 0 and extra <= 0:
            return text
        places = range(len(text))
        options = (text[:at] + (text[at] * missing + text[at:] if missing > 0 else text[at + extra :]) for at in places)
        return next(filter(fits, options), text.ljust(shortest, "0"))

    # Python's idea of a digit or a word differs from pydantic's only outside ASCII.
    alphabet = st.characters(codec="ascii" if pattern.pattern.isascii() and "\\u" not in pattern.pattern else "utf-8")
    return st.from_regex(pattern, fullmatch=True, alphabet=alphabet).map(resized).filter(fits)


def _between(node: Node, tick: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """The node's bounds, both included. `low` and `high` stand in for those that it lacks."""
    least = node["gt"] + tick if "gt" in node else node.get("ge")
    most = node["lt"] - tick if "lt" in node else node.get("le")
    if least is None:
        least = low if most is None or low < most else most - _YEAR
    if most is None:
        most = high if high > least else least + _YEAR
    return least, most


_YEARS = {None: (1900, 2200), "past": (1900, 2020), "future": (2100, 2200)}


def _dates(node: Node) -> Strategy:
    return st.dates(*_between(node, timedelta(days=1), *(date(year, 1, 1) for year in _YEARS[node.get("now_op")])))


def _datetimes(node: Node) -> Strategy:
    bounds = {key: node[key] for key in ("ge", "gt", "le", "lt") if key in node}
    zone = next((at.tzinfo for at in bounds.values()), None)
    naive = {key: (at.astimezone(zone) if zone else at).replace(tzinfo=None) for key, at in bounds.items()}
    span = _between(naive, timedelta.resolution, *(datetime(year, 1, 1) for year in _YEARS[node.get("now_op")]))
    return st.datetimes(*span, timezones=st.just(zone or UTC) if zone or (bounds and _is_aware(node)) else _zones(node))


def _is_aware(node: Node) -> bool:
    return node.get("tz_constraint") not in (None, "naive")


def _zones(node: Node) -> Strategy:
    """A type that takes both kinds gets naive values only, since Python cannot order a mixture."""
    return _ZONES if _is_aware(node) else st.none()


def _times(node: Node) -> Strategy:
    low, high = node.get("gt", node.get("ge", time.min)), node.get("lt", node.get("le", time.max))
    return _accepted(st.times(low, high, timezones=_zones(node)), node)


def _spans(node: Node) -> Strategy:
    return st.timedeltas(*_between(node, timedelta.resolution, timedelta(days=-36500), timedelta(days=36500)))


def _urls(node: Node) -> Strategy:
    """Hosts under `.example` are reserved, and never resolve."""
    schemes = st.sampled_from(node.get("allowed_schemes") or ["https", "http"])
    return st.builds("{}://{}.example/{}".format, schemes, WORDS, WORDS).map(lambda text: str(Url(text)))


SCALARS: dict[str, Callable[[Node], Strategy]] = {
    "any": lambda node: ANYTHING,
    "none": lambda node: st.none(),
    "bool": lambda node: st.booleans(),
    "int": _integers,
    "float": _floats,
    "decimal": _decimals,
    "fraction": _fractions,
    "complex": lambda node: st.complex_numbers(allow_nan=False, allow_infinity=False),
    "str": _text,
    "bytes": lambda node: st.binary(min_size=node.get("min_length", 0), max_size=node.get("max_length")),
    "date": _dates,
    "datetime": _datetimes,
    "time": _times,
    "timedelta": _spans,
    "uuid": lambda node: st.uuids(version=node["version"] if node.get("version", 0) in range(1, 6) else 4),
    "url": _urls,
    "multi-host-url": _urls,
    "literal": lambda node: st.sampled_from(node["expected"]),
    "enum": lambda node: st.sampled_from(node["members"]),
    "is-subclass": lambda node: st.just(node["cls"]),
    "callable": lambda node: st.just(lambda *args, **kwargs: None),
    "email": lambda node: st.builds("{}@{}.example.com".format, WORDS, WORDS),
    "pattern": lambda node: WORDS.map(re.compile),
    "zone": lambda node: st.timezones(),
}
