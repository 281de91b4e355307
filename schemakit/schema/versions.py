"""A state's version, and the migrations that lead to it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from schemakit.errors import SchemaError, StoredStateError
from schemakit.schema.codec.records import without_marks
from schemakit.signatures import signature_of

F = TypeVar("F")
Migration = Callable[[dict[str, Any]], dict[str, Any]]


def migration(*, to: int) -> Callable[[F], F]:
    """Mark a classmethod of a state as the migration from one stored version to the next.

    The method takes the stored fields of version `to - 1` as a plain dict, and returns those of version `to`. It runs
    when an older thread is read.

    Args:
        to: The version that it leads to, from 2 up to the class's `version`.

    Returns:
        The decorator.

    Raises:
        SchemaError: If `to` is not a whole number. When the class is defined, if it is out of range or used twice.
    """
    if type(to) is not int:
        raise SchemaError(f"@migration(to={to!r}) takes the version that it leads to, as a whole number.")

    def mark(method: Any) -> Any:
        method = method if isinstance(method, classmethod | staticmethod) else classmethod(method)
        _function_of(method).migrates_to = to
        return method

    return mark


def migrations_of(cls: type, version: int) -> dict[int, Migration]:
    """A subclass's migration replaces its base's. Those of unrelated bases each see to their own fields, so all run."""
    found: dict[int, dict[type, Migration]] = {}
    for base in reversed(cls.__mro__):
        for name, member in vars(base).items():
            if not isinstance(member, classmethod | staticmethod):
                continue
            if (to := getattr(function := _function_of(member), "migrates_to", None)) is None:
                continue
            step, steps = function if isinstance(member, staticmethod) else function.__get__(cls), found.get(to, {})
            if problem := _fault(step, to, version, is_second=base in steps):
                raise SchemaError(f"{base.__name__}.{name}, a migration to version {to}, {problem}.")
            found[to] = {owner: other for owner, other in steps.items() if owner not in base.__mro__} | {base: step}
    return {to: partial(_in_turn, list(steps.values())) for to, steps in found.items()}


def _fault(step: Migration, to: int, version: int, *, is_second: bool) -> str | None:
    if is_second:
        return "is the second one. Join the two"
    if to < 2:
        return "can never run. A state starts at version 1, so its first migration has to=2"
    if to > version:
        return f"is ahead of the state, which is at version {version}. Add version={to} after the class's bases"
    try:
        signature_of(step).bind({})
    except TypeError:
        return "must take (cls, fields)"
    return "cannot be async" if inspect.iscoroutinefunction(step) else None


def _in_turn(steps: list[Migration], data: dict[str, Any]) -> dict[str, Any]:
    for step in steps:
        if not isinstance(data := step(data), dict):
            break
    return data


def migrated(data: dict[str, Any], stored: int, version: int, steps: dict[int, Migration], name: str) -> dict[str, Any]:
    if stored > version:
        raise StoredStateError(
            f"the thread is at version {stored}, but {name} is at version {version}. Use newer code."
        )
    data = without_marks(data)
    for to in range(stored + 1, version + 1):
        if to not in steps:
            raise StoredStateError(f"the thread is at version {stored}, and {name} has no @migration(to={to}).")
        try:
            data = steps[to](data)
        except Exception as error:
            raise StoredStateError(f"the migration of {name} to version {to} raised {error!r}.") from error
        if not isinstance(data, dict):
            raise StoredStateError(f"the migration of {name} to version {to} must return the fields as a dict.")
    return data


def _function_of(method: Any) -> Any:
    while isinstance(method, classmethod | staticmethod):
        method = method.__func__
    return method
