"""Giving a LangChain tool other methods for one call, while all its other callers get the usual ones."""

import threading
from abc import ABCMeta
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from schemakit.context import setting

Methods = Mapping[str, Callable[..., object]]

_ENTRIES = ("invoke", "ainvoke", "run", "arun")
_current: ContextVar[tuple[object, Methods]] = ContextVar("current", default=(None, {}))
"""The tool with the twin's class that is being called here, with its methods for that call."""
_calls: Counter[int] = Counter()
"""How many calls each tool has the twin's class for, by its id."""
_counting = threading.Lock()


class _Method(property):
    """A twin's method. On the class it is the tool's own, from which LangChain learns what the tool defines."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, twin: Any, cls: Any = None) -> Any:
        if twin is None:
            return getattr(super(Twin, cls), self._name, self)
        called, methods = _current.get()
        own = methods if called is twin else getattr(twin, "_methods", {})
        return own.get(self._name) or vars(twin).get(self._name) or getattr(super(Twin, twin), self._name)


class Twin:
    """A tool as one call sees it. A copy that is made of a twin acts as a copy of the tool."""

    __slots__ = ()
    _run, _arun, _to_args_and_kwargs = map(_Method, ("_run", "_arun", "_to_args_and_kwargs"))

    def __init_subclass__(cls) -> None:
        """The tool's class is not told of this subclass, which it might register or refuse."""


@contextmanager
def for_one_call(tool: Any, methods: Methods) -> Iterator[Any]:
    """Gives what to invoke: an object that shares the tool's attributes, and has these methods.

    That is the tool's twin. If `invoke` or `run` has been replaced on the tool object itself, the replacement is bound
    to that object and would never reach a twin. Such a tool takes the twin's class for as long as any call lasts.
    """
    if vars(tool).keys().isdisjoint(_ENTRIES):
        twin = _alias(tool, _twin_class(_class_of(tool), ("_methods",)))
        object.__setattr__(twin, "_methods", methods)
        yield twin
        return
    with _as_twin(tool), setting(_current, (tool, methods)):
        yield tool


def for_started_call(tool: Any, methods: Methods) -> Callable[[], None]:
    """Give these methods to the call that the tool has begun in this context. Returns the way to take them back."""
    own, stack = dict(methods), ExitStack()
    stack.enter_context(_as_twin(tool))
    stack.callback(own.clear)  # The call goes on in a copy of the context, where the variable cannot be reset.
    _current.set((tool, own))
    return stack.close


@contextmanager
def _as_twin(tool: object) -> Iterator[None]:
    if hasattr(type(tool), "_methods"):  # It is one for good.
        yield
        return
    cls = _class_of(tool)
    with _counting:
        _calls[id(tool)] += 1
        object.__setattr__(tool, "__class__", _twin_class(cls, ()))
    try:
        yield
    finally:
        with _counting:
            _calls[id(tool)] -= 1
            if not _calls[id(tool)]:
                del _calls[id(tool)]
                object.__setattr__(tool, "__class__", cls)


def as_usual() -> AbstractContextManager[None]:
    """A context in which the tool has its usual methods, since its own function may call it again."""
    return setting(_current, (None, {}))


def without_twin(tool: Any) -> Any:
    """The tool with its usual methods, whichever calls it is in."""
    is_usual = vars(tool).keys().isdisjoint(_ENTRIES) and id(tool) not in _calls
    return tool if is_usual else _alias(tool, _class_of(tool))


def _class_of(tool: object) -> type:
    cls = tool.__class__
    return cls.__bases__[1] if issubclass(cls, Twin) else cls


def _alias(tool: object, cls: type) -> object:
    alias: object = object.__new__(cls)
    for name in BaseModel.__slots__:
        object.__setattr__(alias, name, getattr(tool, name))
    return alias


@lru_cache(maxsize=256)
def _twin_class(cls: type, slots: tuple[str, ...]) -> type:
    """It has no fields of its own, so pydantic need not build it."""
    about = {"__slots__": slots, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    metaclass: Any = type(cls)
    return ABCMeta.__new__(metaclass, cls.__name__, (Twin, cls), about)  # type: ignore[no-any-return]
