"""Checks on a plugin's options, so that a slip never turns a guard off."""

from collections.abc import Iterable
from decimal import Decimal
from math import inf

from schemakit.errors import SchemaError


def names(option: str, given: Iterable[str]) -> frozenset[str]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if listed is None or not all(isinstance(name, str) for name in listed):
        raise SchemaError(f"{option} takes a list of names, not {given!r}.")
    return frozenset(listed)


def count(option: str, given: int, least: int) -> int:
    if type(given) is not int or given < least:
        raise SchemaError(f"{option} must be a whole number from {least}, not {given!r}.")
    return given


def amount(option: str, given: float) -> float:
    if isinstance(given, bool) or not isinstance(given, int | float | Decimal) or not 0 <= float(given) < inf:
        raise SchemaError(f"{option} must be a number from 0, not {given!r}.")
    return float(given)
