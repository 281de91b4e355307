"""The errors that schemakit raises, and the wording that they share."""

import logging
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any, Self

from langgraph.errors import InvalidUpdateError
from pydantic import ValidationError
from pydantic_core import PydanticCustomError


class SchemakitError(Exception):
    """The base class of schemakit's errors."""


class SchemaError(SchemakitError):
    """A state, engine, plugin or agent is defined wrongly. Raised when it is built."""


class UpdateError(SchemakitError, InvalidUpdateError, ValueError, RuntimeError):
    """A write, mutation, input or answer was refused. Nothing of it was stored.

    Code that catches LangGraph's `InvalidUpdateError`, or pydantic's errors as `ValueError`, catches it too. It is a
    `RuntimeError` because LangGraph's server shows its clients the text of built-in errors only.
    """


class InvalidModel(UpdateError, ValidationError):
    """A refusal by a plain class's pydantic rules. It is pydantic's error too, without the values."""

    message = ""

    @classmethod
    def of(cls, message: str, error: ValidationError, *root: Any) -> Self:
        details: Any = [
            {"type": PydanticCustomError(each["type"], each["msg"]), "loc": (*root, *each["loc"]), "input": None}
            for each in error.errors(include_url=False)
        ]
        refusal = cls.from_exception_data(error.title, details, hide_input=True)
        refusal.message = message
        refusal.args = (message,)
        return refusal

    def __str__(self) -> str:
        return self.message

    def __repr__(self) -> str:
        return f"UpdateError({self.message!r})"

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return UpdateError, (self.message,)


class SchemaWarning(UserWarning):
    """A write to a plain state class does not fit it, and is treated as LangGraph would treat it.

    It comes before the write is stored, so `warnings.simplefilter("error", SchemaWarning)` makes it a refusal.
    """


class StoredStateError(SchemakitError):
    """A stored thread is missing or does not fit today's code. It was left untouched."""


class Refused(SchemakitError):
    """A plugin refused a tool call that was made from code."""


class ThreadBusy(SchemakitError):
    """Another run is writing to the thread."""

    thread: str | None = None
    """The id under which that thread is stored."""


class RunStopped(SchemakitError):
    """The output of a run that did not complete was asked for."""


def log_refusal(error: BaseException, mask: Callable[[str], str] = str) -> None:
    """Log a refused write once, since whoever catches the error may never say so."""
    if isinstance(error, UpdateError | SchemaWarning) and not vars(error).get("_logged"):
        vars(error)["_logged"] = True
        logging.getLogger("schemakit").warning("refused: %s", mask(str(error)))


def suggest(name: object, options: Iterable[str]) -> str:
    """Return a sentence that offers the closest option, or lists them if none is close."""
    known = list(options)
    if close := get_close_matches(str(name), known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {quoted(known)}." if known else "There are none."


def is_slip(typed: str, meant: str) -> bool:
    """Whether one letter that is wrong, missing or extra, two that are swapped, or their case tells the names apart."""
    one, other = sorted((typed.lower(), meant.lower()), key=len)
    if len(one) < 3:  # Any two short names are that close.
        return False
    at = next((at for at, letter in enumerate(one) if letter != other[at]), len(one))
    swapped = one[:at] + one[at : at + 2][::-1] + one[at + 2 :]
    return other[at + 1 :] in (one[at:], one[at + 1 :]) or swapped == other


def quoted(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names))


def path_of(parts: Iterable[object]) -> str:
    """Spell a location the way Python code would reach it: `findings[2].path`."""
    steps = (f".{part}" if isinstance(part, str) and part.isidentifier() else f"[{part!r}]" for part in parts)
    return "".join(steps).removeprefix(".")


def problems(error: ValidationError, *root: object) -> str:
    """List pydantic's complaints with their paths. The values are left out, since one may be a secret."""
    found = error.errors(include_url=False, include_input=False)
    lines = [": ".join(filter(None, (path_of((*root, *each["loc"])), each["msg"]))) for each in found[:10]]
    return "; ".join(lines) + (f"; and {len(found) - 10} more" if len(found) > 10 else "")
