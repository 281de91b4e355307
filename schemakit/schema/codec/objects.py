"""What a dump does with an object that no shape takes apart, and with a value that misses its hint."""

import gc
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum
from logging import Logger
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from langchain_core.messages.base import TextAccessor

from schemakit.schema.codec.base import USE_LIVE, Misfit, SecretMisfit, Shape, tagged

if TYPE_CHECKING:
    from langgraph.checkpoint.serde.base import SerializerProtocol

T = TypeVar("T")

_keeper: "ContextVar[SerializerProtocol | Literal[False] | None]" = ContextVar("keeper", default=False)
noted: ContextVar[list[Misfit] | Literal[False] | None] = ContextVar("noted", default=None)
"""Where a lenient shape notes its misses. False has it raise them."""


class keeping:
    """A context in which other objects go through a serializer. With None they are held, and with False refused."""

    __slots__ = ("_serde", "_token")

    def __init__(self, serde: "SerializerProtocol | Literal[False] | None") -> None:
        self._serde = serde

    def __enter__(self) -> None:
        self._token = _keeper.set(self._serde)

    def __exit__(self, *error: object) -> None:
        _keeper.reset(self._token)


class collecting(Generic[T]):
    """A context in which a variable holds a new list, which it gives."""

    __slots__ = ("_token", "_variable")

    def __init__(self, variable: ContextVar[Any]) -> None:
        self._variable = variable

    def __enter__(self) -> list[T]:
        found: list[T] = []
        self._token = self._variable.set(found)
        return found

    def __exit__(self, *error: object) -> None:
        self._variable.reset(self._token)


def noting_misses() -> collecting[Misfit]:
    """Collects a `Misfit` for each value that a lenient shape keeps though it misses its hint."""
    return collecting(noted)


def strictly(dump: Callable[[Any], Any], value: Any) -> Any:
    """Dumps a value with every lenient shape acting as a strict one."""
    token = noted.set(False)
    try:
        return dump(value)
    finally:
        noted.reset(token)


class Held:
    """An object itself, inside a plain form that is never packed."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Held and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def is_holding() -> bool:
    return _keeper.get() is None


def hold(value: Any, otherwise: Misfit) -> Held:
    if is_holding():
        return Held(value)
    raise otherwise


def load_held(shape: Shape, plain: Any, kind: type | tuple[type, ...]) -> Any:
    """The last resort of a shape that does not recognise a stored form."""
    if type(plain) is Held and isinstance(plain.value, kind):
        return plain.value
    raise shape.misfit(plain)


def dump_object(value: Any) -> Any:
    if (serde := _keeper.get()) is None:
        return Held(value)
    name = type(value).__name__
    refusal = Misfit(f"a {name} cannot be stored; {USE_LIVE}")
    if holds_secret(value):
        raise SecretMisfit("a secret cannot be stored; give it a field of its own, which is then Live")
    if serde is False:
        raise refusal
    try:
        encoding, data = serde.dumps_typed(value)
        back = serde.loads_typed((encoding, data))
    except Exception as error:
        raise refusal from error
    if type(back) is not type(value):
        raise refusal
    return {**tagged("serialized", bytes(data)), "encoding": encoding, "class": name}


def load_object(plain: dict[str, Any]) -> Any:
    serde, name = _keeper.get(), plain["class"]
    if serde is None or serde is False:
        raise Misfit(f"a stored {name} can be read only by its checkpointer's serializer")
    try:
        value = serde.loads_typed((plain["encoding"], plain["v"]))
    except Exception as error:
        raise Misfit(f"the checkpointer's serializer cannot read a stored {name}: {error}") from error
    if type(value).__name__ != name:
        raise Misfit(f"the checkpointer's serializer reads a stored {name} as a {type(value).__name__}")
    return value


_SHARED = (type, ModuleType, FunctionType, BuiltinFunctionType, FrameType, Logger)
"""What a serializer stores by name or not at all, and what leads to the rest of the process."""


def holds_secret(value: Any) -> bool:
    seen, level = {id(value): value}, [value]
    while level:
        if any(hasattr(kind, "get_secret_value") for kind in set(map(type, level))):
            return True
        parts = gc.get_referents(*(part for part in level if not issubclass(type(part), _SHARED)))
        level = [seen.setdefault(id(part), part) for part in parts if id(part) not in seen]
    return False


_COPIES: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    list: list.copy,
    dict: lambda value: dict(dict.items(value)),
}
BUILTINS = tuple(_COPIES)
_SIZES = {base: type("Stateless", (base,), {}).__basicsize__ for base in BUILTINS}


def is_plain_subclass(value: Any, base: type) -> bool:
    """Whether the value is of a subclass that has no stored form of its own."""
    kind = type(value)
    is_special = kind in (bool, OrderedDict, defaultdict, Counter) or hasattr(kind, "get_secret_value")
    return issubclass(kind, base) and not is_special and not issubclass(kind, Enum)


def is_stateless(value: Any, base: type) -> bool:
    """Whether an instance of a builtin's subclass holds nothing that the builtin would not, in Python or in C."""
    return type(value).__basicsize__ <= _SIZES[base] and object.__getstate__(value) is None


def dump_subclass(shape: Shape, value: Any, base: type) -> Any:
    """The last resort of a builtin's shape. A stateless subclass is stored as the builtin."""
    if type(value) is TextAccessor and base is str:
        return shape.dump(str.__str__(value))
    # A type with a pydantic schema is left to its own member of a union.
    if is_plain_subclass(value, base) and not hasattr(type(value), "__get_pydantic_core_schema__"):
        if is_holding():
            shape.load(shape.dump(_COPIES[base](value)))
            return Held(value)
        if is_stateless(value, base):
            return shape.dump(_COPIES[base](value))
    raise shape.misfit(value)


def as_builtin(value: Any) -> Any:
    """The equal builtin that stands for a value in a dump, or None."""
    if type(value) is TextAccessor or not is_holding():
        for base in BUILTINS:
            if is_plain_subclass(value, base) and is_stateless(value, base):
                return _COPIES[base](value)
    return None
