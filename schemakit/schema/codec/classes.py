"""The names of classes, and finding one among those that the process has defined. Nothing is imported."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from threading import RLock
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from pydantic import BaseModel

T = TypeVar("T")

_MAIN = "__main__"
_subclasses: Callable[[type], list[type]] = type.__subclasses__


def by_type(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache a function of a class."""
    return lru_cache(maxsize=4096)(function)


@by_type
def is_client(cls: type) -> bool:
    """Whether a class has fields only to configure what it does, as a chat model, a tool or an embedder has."""
    is_open = issubclass(cls, BaseModel) and cls.model_config.get("arbitrary_types_allowed")
    return hasattr(cls, "embed_query") or (hasattr(cls, "invoke") and bool(is_open or hasattr(cls, "ainvoke")))


@by_type
def is_data_class(cls: Any) -> bool:
    """Whether an instance can be rebuilt from its fields or its value."""
    if issubclass(cls, Enum) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return True
    has_fields = issubclass(cls, BaseModel) or is_dataclass(cls)
    return has_fields and not is_client(cls) and not issubclass(cls, BaseException | dict | list | set | str | int)


def name_of(cls: type) -> str:
    """`module:qualname`. A script's module is `__main__.stem`, so that it is known when it is imported instead."""
    module = str(cls.__module__)
    if module in (_MAIN, "__mp_main__"):
        file = PurePath(getattr(sys.modules.get(module), "__file__", None) or "")
        module = f"{_MAIN}.{file.stem}" if file.suffix == ".py" else _MAIN
    return f"{module}:{cls.__qualname__}"


def all_classes() -> list[type]:
    """Classes of one base come in the order of their definition."""
    classes: list[type] = [object]
    seen: set[int] = set()
    for cls in classes:
        for below in _subclasses(cls):
            if id(below) not in seen:
                seen.add(id(below))
                classes.append(below)
    return classes


def classes_named(name: str, serial: int | None = None) -> Iterator[type]:
    """The classes that a reference may mean, the likeliest first: the one with that serial, then the newest."""
    if serial is not None:
        yield from (cls for cls, number in _namesakes(name).items() if number == serial)
    if bound := _bound_to(name):
        yield bound
    known = _namesakes(name)
    ranked = sorted(known, key=lambda cls: (name_of(cls) == name, known[cls]), reverse=True)
    yield from (cls for cls in ranked if cls is not bound)
    yield from (cls for cls in _namesakes(name, afresh=True) if cls not in known)


def serial_of(cls: type, name: str) -> int | None:
    """What tells a class from others of its name. None for the one that the name alone finds."""
    if _bound_to(name) is cls:
        return None
    serials = _namesakes(name)
    serial = serials[cls] if cls in serials else _namesakes(name, afresh=True).get(cls)
    return None if next(classes_named(name), None) is cls else serial


def _bound_to(name: str) -> type | None:
    """The class that its module holds under this name. `getattr` might make a lazy module import something."""
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(_MAIN if _is_script(module) else module)
    for step in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return found if isinstance(found, type) and name_of(found) == name else None


def _is_script(module: str) -> bool:
    return module.partition(".")[0] == _MAIN


def _is_alike(one: str, other: str) -> bool:
    """Whether two modules may be the same file, run as a script at least once."""
    scripts = _is_script(one) + _is_script(other)
    if scripts == 1:
        return _MAIN in (one, other) or one.rpartition(".")[2] == other.rpartition(".")[2]
    return scripts == 2 or one == other


_lock = RLock()
_scans: dict[str, tuple[WeakKeyDictionary[type, int], list[tuple[int, int]]]] = {}


def _namesakes(name: str, *, afresh: bool = False) -> dict[type, int]:
    """The classes of a name, oldest first, with their serials. A scan is slow, so it waits for a new sibling."""
    module, _, qualname = name.partition(":")
    with _lock:
        serials, stamp = _scans.get(name) or (WeakKeyDictionary(), [])
        if afresh or not serials or stamp != _stamp(serials):
            for cls in all_classes():
                if cls.__qualname__ == qualname and _is_alike(module, name_of(cls).partition(":")[0]):
                    serials.setdefault(cls, max(serials.values(), default=-1) + 1)
            _scans[name] = serials, _stamp(serials)
        return {cls: serial for cls, serial in serials.items() if cls.__qualname__ == qualname}


def _stamp(classes: WeakKeyDictionary[type, int]) -> list[tuple[int, int]]:
    bases = dict.fromkeys(cls.__bases__[0] for cls in classes if cls is not object)
    return [(len(siblings), id(siblings[-1])) for siblings in map(_subclasses, bases) if siblings]
