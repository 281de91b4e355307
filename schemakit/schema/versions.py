"""A state's version, and the migrations that lead to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from schemakit.errors import SchemaError, StoredStateError

F = TypeVar("F")
Migration = Callable[[dict[str, Any]], dict[str, Any]]


def migration(*, to: int) -> Callable[[F], F]:
    """Mark a classmethod that takes the stored fields of version `to - 1` as a plain dict, and returns version `to`."""

    def mark(method: Any) -> Any:
        method = method if isinstance(method, classmethod | staticmethod) else classmethod(method)
        _function_of(method).migrates_to = to
        return method

    return mark


def migrations_of(cls: type, version: int) -> dict[int, Migration]:
    found: dict[int, Migration] = {}
    for base in reversed(cls.__mro__):
        own: dict[int, Migration] = {}
        for name, member in vars(base).items():
            if not isinstance(member, classmethod | staticmethod):
                continue
            if (to := getattr(function := _function_of(member), "migrates_to", None)) is None:
                continue
            if to in own or not 2 <= to <= version:
                problem = "is the second one" if to in own else f"is outside versions 2 to {version}"
                raise SchemaError(f"{base.__name__}.{name}, a migration to version {to}, {problem}. Check version=.")
            own[to] = function if isinstance(member, staticmethod) else function.__get__(cls)
        found |= own
    return found


def migrated(data: dict[str, Any], stored: int, version: int, steps: dict[int, Migration], name: str) -> dict[str, Any]:
    if stored > version:
        raise StoredStateError(
            f"the thread is at version {stored}, but {name} is at version {version}. Use newer code."
        )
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
