"""The stored form of what no field describes: a `Send`'s argument, a pause's value, an answer, a `@task`'s result."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any
from zlib import crc32

from pydantic import BaseModel

from schemakit.errors import StoredStateError, UpdateError
from schemakit.schema.codec.anything import ANY, Anything, simplified
from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.codec.infer import Inference

MARK = "$schemakit"


def dump_payload(declared: Anything, value: Any) -> Any:
    """A value of a class that the graph does not declare is stored twice: with a checksum of the class, and without."""
    with suppress(Misfit):
        return {MARK: pack(declared.dump(value))}
    parts = list(_parts_of(value, set()))
    if any(hasattr(part, "get_secret_value") for part in parts):
        raise UpdateError(
            "a pause, an answer or a task's result holds a secret, and would be stored. Pass it through context=."
        )
    classes = {type(part) for part in parts if isinstance(part, BaseModel | Enum) or is_dataclass(part)}
    try:
        plain, typed = ANY.dump(simplified(value)), _knowing(classes).dump(value)
    except Misfit:  # LangGraph's serializer knows some more types, such as NumPy's arrays.
        return value
    return {MARK: pack(plain), "typed": pack(typed), "classes": sorted(map(_checksum, classes))}


def load_payload(declared: Anything, stored: dict[str, Any]) -> Any:
    if not isinstance(stored.get(MARK), bytes):
        return stored
    if "typed" in stored:
        with suppress(Misfit):
            return _knowing(_imported(stored["classes"])).load(unpack(stored["typed"]))
    try:
        return declared.load(unpack(stored[MARK]))
    except Misfit as misfit:
        raise StoredStateError(f"a stored Send, pause or answer no longer fits: {misfit}.") from None


def _parts_of(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen:
        return
    seen.add(id(value))
    yield value
    inside: Iterable[Any] = value if isinstance(value, list | tuple | set | frozenset) else ()
    if isinstance(value, BaseModel):
        inside = [part for _, part in value]
    elif isinstance(value, Mapping):
        inside = [*value, *value.values()]
    elif is_dataclass(value):
        inside = [getattr(value, field.name, None) for field in fields(value)]
    for part in inside:
        yield from _parts_of(part, seen)


def _knowing(classes: Iterable[type]) -> Anything:
    inference = Inference()
    for cls in classes:
        with suppress(Misfit, NameError):
            inference.shape(cls)
    return Anything(inference.classes)


def _imported(checksums: Collection[int]) -> Iterable[type]:
    """Those of the classes that this process has defined. Of one that it has defined twice, the later."""
    found, seen = {}, set()
    classes: list[type] = [object]
    for cls in classes:
        if id(cls) not in seen:
            seen.add(id(cls))
            classes += type.__subclasses__(cls)
            if (checksum := _checksum(cls)) in checksums:
                found[checksum] = cls
    return found.values()


def _checksum(cls: type) -> int:
    return crc32(ascii((vars(cls).get("__module__"), cls.__qualname__)).encode())
