"""LangGraph's snapshot of a past step, for a history that is too long to build whole."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, Self

from langgraph.types import StateSnapshot
from pydantic_core import SchemaSerializer, core_schema

_LATER = ("values", "next", "tasks", "interrupts")


class _Later:
    """Holds one field's place in the tuple, and builds the field when it is first read."""

    __slots__ = ("_build", "_name", "_value")
    # pydantic reads a tuple's items without asking the tuple.
    __pydantic_serializer__ = SchemaSerializer(
        core_schema.any_schema(serialization=core_schema.plain_serializer_function_ser_schema(lambda it: it.get()))
    )

    def __init__(self, build: Callable[[], StateSnapshot], name: str) -> None:
        self._build: Callable[[], StateSnapshot] | None = build
        self._name = name

    def get(self) -> Any:
        if build := self._build:
            self._value, self._build = getattr(build(), self._name), None
        return self._value


class PastSnapshot(StateSnapshot):
    """A snapshot whose fields are ordinary values, built when they are first read. A copy of it is LangGraph's own."""

    __slots__ = ()

    @classmethod
    def of(cls, outline: StateSnapshot, build: Callable[[], StateSnapshot]) -> Self:
        """The `outline` has the fields that need no state. Each of the others keeps only its own part of a `build`."""
        later: dict[str, Any] = {name: _Later(build, name) for name in _LATER}
        return cls(*outline._replace(**later))

    @classmethod
    def _make(cls, iterable: Any) -> Any:  # type: ignore[override]
        return StateSnapshot._make(iterable)

    def __iter__(self) -> Iterator[Any]:
        return (item.get() if type(item) is _Later else item for item in super().__iter__())

    def __getitem__(self, at: Any) -> Any:
        item: object = tuple(self)[at] if isinstance(at, slice) else super().__getitem__(at)
        return item.get() if type(item) is _Later else item

    def __contains__(self, item: object) -> bool:
        return item in tuple(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(StateSnapshot(*self))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return StateSnapshot, tuple(self)


for _name in _LATER:
    setattr(PastSnapshot, _name, property(itemgetter(StateSnapshot._fields.index(_name))))
