"""What every shape has in common."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

from pydantic import ValidationError

from schemakit.errors import path_of

TAG = "$"
"""The key of a dict that stands for something else: `{"$": "date", "v": "2030-01-31"}`."""

LOOSE = "loose"
"""The tag around the `Any` form of a value that misses its hint."""

_MANY = 8

USE_LIVE = "mark the field Live and pass it through context="


class Misfit(ValueError):
    """The error for a value, or a stored form, that is not what the annotation says."""

    is_firm = False
    """Whether it comes from inside a strict class, so that a lenient shape around that may not forgive it."""

    def __init__(self, reason: str, error: ValidationError | None = None) -> None:
        self.reason, self.error = reason, error
        self.path: list[object] = []

    def at(self, step: object) -> Misfit:
        self.path.insert(0, step)
        return self

    def __str__(self) -> str:
        return f"{path_of(self.path)}: {self.reason}" if self.path else self.reason


class SecretMisfit(Misfit):
    """The error for a secret in a place that would be stored."""


class LiveMisfit(SecretMisfit):
    """The error for a part that is marked `Live`, in a value that would be stored."""

    def __init__(self, reason: str = "Live marks a whole field of a state, and cannot be part of a stored value"):
        super().__init__(reason)


class Shape:
    """A converter between the values of one type and their stored form."""

    label = "a value"
    native = False
    """Whether the stored form alone shows the type, as it does for a list and not for a tuple."""
    exact = False
    """Whether equal values have the same stored form, as 1 and True or 0.0 and -0.0 do not."""
    as_is: frozenset[type] = frozenset()
    """The types whose values are their own stored form, but for a huge int and some text that is not ASCII."""

    def dump(self, value: Any) -> Any:
        raise NotImplementedError

    def load(self, plain: Any) -> Any:
        raise NotImplementedError

    def keeps(self, values: Collection[Any]) -> bool:
        """Whether there are many, of one type and each its own stored form, as in an embedding. This runs in C."""
        if (
            len(values) < _MANY
            or type(next(iter(values))) not in self.as_is
            or len(kinds := set(map(type, values))) > 1
        ):
            return False
        if int in kinds:
            return bool(min(values) >= -(2**63) and max(values) < 2**63)
        return str not in kinds or all(map(str.isascii, values))

    def may_read(self, plain: Any) -> bool:
        """False if a glance shows that `load` would fail, which spares a union from reading each member in depth."""
        return True

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        """`dump(value)`, reusing the stored form of what it shares with an earlier value."""
        return self.dump(value)

    def misfit(self, found: Any) -> Misfit:
        return Misfit(f"expected {self.label}, found {type(found).__name__}")


def tagged(tag: str, plain: Any) -> dict[str, Any]:
    return {TAG: tag, "v": plain}


def tag_of(plain: Any) -> Any:
    return plain.get(TAG) if type(plain) is dict else None


def unmarked(plain: Any) -> Any:
    """A stored model without its note of unset fields, for a reader that takes it as a dict."""
    return {key: part for key, part in plain.items() if key != TAG} if type(tag_of(plain)) is bytes else plain


def each(convert: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    done: list[Any] = []
    try:
        for item in items:
            done.append(convert(item))
    except Misfit as misfit:
        raise misfit.at(len(done)) from None
    return done
