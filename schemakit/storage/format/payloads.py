"""The stored form of what no field describes: a `Send`'s argument, a pause's value, an answer, a `@task`'s result."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any
from zlib import crc32

from schemakit.errors import StoredStateError, UpdateError
from schemakit.schema.codec.anything import ANY, Anything, simplified
from schemakit.schema.codec.base import LOOSE, TAG, LiveMisfit, Misfit, Shape, tag_of
from schemakit.schema.codec.classes import all_classes
from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.codec.infer import Inference
from schemakit.schema.codec.objects import holds_secret, keeping
from schemakit.schema.codec.references import INSTANCE

MARK = "$schemakit"
_TAG = pack(TAG)
_REFERENCE = _TAG + pack(INSTANCE)


class Series(Shape):
    """Converts one value after another, and only once what each shares with the last. None of them may change."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._last: tuple[object, object] = None, None

    def dump(self, value: Any) -> Any:
        self._last = value, (plain := self._shape.redump(value, *self._last))
        return plain


def dump_payload(declared: Shape, value: Any) -> Any:
    """A value of a class that the graph does not declare is stored twice: with references, and as plain data."""
    try:
        with keeping(False):
            packed = pack(typed := declared.dump(value))
            if _REFERENCE not in packed:
                return {MARK: packed}
            with suppress(Misfit, TypeError):  # A model that is a key or in a set has no plain stand-in.
                typed = ANY.dump(simplified(value))
                typed = _without_references(typed) if _TAG in pack(typed) else typed
            return {MARK: pack(typed), "typed": packed}
    except Misfit as misfit:
        if isinstance(misfit, LiveMisfit) or holds_secret(value):
            raise UpdateError(
                "a pause, an answer or a task's result holds a secret, and would be stored. Pass it through context=."
            ) from None
        return value  # The checkpointer's serializer may know more types.


def load_payload(declared: Anything, stored: dict[str, Any]) -> Any:
    if not isinstance(stored.get(MARK), bytes):
        return stored
    if "typed" in stored:
        with suppress(Misfit):
            return (_knowing(stored["classes"]) if "classes" in stored else declared).load(unpack(stored["typed"]))
    try:
        return declared.load(unpack(stored[MARK]))
    except Misfit as misfit:
        raise StoredStateError(f"a stored Send, pause or answer no longer fits: {misfit}.") from None


def _without_references(plain: Any) -> Any:
    """For what `simplified` leaves as it is, such as a model inside a message."""
    if tag_of(plain) in (INSTANCE, LOOSE, "one of", "json"):
        return _without_references(plain["v"])
    if type(plain) is dict:
        return {key: _without_references(part) for key, part in plain.items()}
    return [*map(_without_references, plain)] if type(plain) is list else plain


def _knowing(checksums: Collection[int]) -> Anything:
    """Reads a payload that lists its classes by checksum. Of one that the process has defined twice, the later."""
    found = {checksum: cls for cls in all_classes() if (checksum := _checksum(cls)) in checksums}
    inference = Inference()
    for cls in found.values():
        with suppress(Misfit, NameError):
            inference.shape(cls)
    return Anything(inference.classes)


def _checksum(cls: type) -> int:
    return crc32(ascii((vars(cls).get("__module__"), cls.__qualname__)).encode())
