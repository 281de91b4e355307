"""Values whose annotation says nothing. Their stored form names the type, from a closed list, or the class."""

from collections import ChainMap, Counter, UserList, UserString, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any, get_args

from langchain_core.messages import AnyMessage, BaseMessage, RemoveMessage
from pydantic import BaseModel

from schemakit.schema.codec.arrays import dump_numpy, is_numpy, load_numpy
from schemakit.schema.codec.base import LOOSE, TAG, Misfit, Shape, tag_of, tagged, unmarked
from schemakit.schema.codec.classes import is_data_class
from schemakit.schema.codec.containers import (
    DICT_KINDS,
    Entries,
    Items,
    checksum,
    dump_entries,
    load_entries,
    load_items,
)
from schemakit.schema.codec.objects import Held, as_builtin, dump_object, hold, is_holding, load_object, noting_misses
from schemakit.schema.codec.references import INSTANCE, Instance, is_undeclared
from schemakit.schema.codec.scalars import INTEGER, SCALARS, SPELLED, TEXT, Spelled
from schemakit.schema.internals import new_model
from schemakit.schema.readonly import kind_of

_ATOMS = frozenset({type(None), bool, float, bytes})
_LOADED = _ATOMS | {str, int}
"""The types whose stored form is the value itself."""


class Anything(Shape):
    """The shape of `Any`: the user's classes are stored with a reference, but for the `known` ones."""

    native, as_is = True, _LOADED

    def __init__(self, known: Mapping[type, Shape] | None = None) -> None:
        self.known = known or {}
        items = [Items(kind, self) for kind in (list, tuple, set, frozenset, deque, UserList)]
        entries = [Entries(kind, self, self) for kind in (*DICT_KINDS, Counter)]
        self.list, self.dict = items[0], entries[0]
        containers: list[Items | Entries] = [*items, *entries]
        spelled = [
            *SPELLED,
            self._by_parts(SimpleNamespace, lambda names: SimpleNamespace(**names), lambda space: [vars(space)]),
            self._by_parts(ChainMap, ChainMap, lambda chain: chain.maps),
            self._by_parts(slice, slice, lambda cut: [cut.start, cut.stop, cut.step]),
            self._by_parts(UserString, UserString, lambda text: [text.data]),
        ]
        self.by_tag: dict[str, Shape] = {"str": TEXT, "int": INTEGER}
        self.by_tag |= {shape.label: shape for shape in spelled} | {s.kind.__name__: s for s in containers}
        self.tags: dict[type, str] = {s.kind: s.label for s in spelled} | {s.kind: s.kind.__name__ for s in containers}

    def _by_parts(self, kind: type, build: Callable[..., Any], parts: Callable[[Any], Any]) -> Spelled:
        return Spelled(kind.__name__, kind, lambda p: build(*self.load(p)), lambda v: self.dump(parts(v)), list)

    def dump(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return value if value.isascii() else TEXT.dump(value)
        if kind in _ATOMS:
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**63 else INTEGER.dump(value)
        if kind is dict or (kind := kind_of(value)) is dict:
            return self.dict.dump(value)
        if kind is list:
            return self.list.dump(value)
        if tag := self.tags.get(kind):
            plain = self.by_tag[tag].dump(value)
            return plain if tag_of(plain) == tag else tagged(tag, plain)
        if kind in MESSAGE.blanks:
            return tagged("message", MESSAGE.dump(value))
        if kind is _document() and kind not in self.known:
            return tagged("document", self.dump(value.__dict__))
        if is_data_class(kind) and not hasattr(kind, "get_secret_value"):
            return self._dump_instance(value)
        if is_numpy(value):
            return dump_numpy(value, self.dump)
        return dump_object(value) if (builtin := as_builtin(value)) is None else self.dump(builtin)

    def _dump_instance(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind.__eq__ is object.__eq__ and is_holding():  # No copy of it would be equal.
            return Held(value)
        try:
            with noting_misses():  # Where nothing is declared, nothing is missed.
                if shape := self.known.get(kind):
                    return {**tagged("class", shape.dump(value)), "member": checksum(shape)}
                return _INSTANCE.dump(value)
        except Misfit as misfit:
            return hold(value, misfit)

    def load(self, plain: Any) -> Any:
        kind = type(plain)
        if kind in _LOADED:
            return plain
        if kind is list:
            return load_items(self, plain)
        if kind is Held:
            return plain.value
        if kind is not dict:
            raise Misfit(f"a {kind.__name__} is not plain data")
        if TAG not in plain or TAG not in (plain := unmarked(plain)):
            return load_entries(self, plain)
        if shape := self.by_tag.get(tag := plain[TAG]):
            return shape.load(plain)
        if tag == "message":
            return MESSAGE.load(plain["v"])
        if tag == "document":
            return _document()(**self.load(plain["v"]))
        if tag == "class":
            return self._load_known(plain)
        if tag == INSTANCE:
            return _INSTANCE.load(plain)
        if tag == LOOSE:
            return self.load(plain["v"])
        if tag == "numpy":
            return load_numpy(plain, self.load)
        if tag == "serialized":
            return load_object(plain)
        raise Misfit(f"a value tagged {tag!r} needs its annotation to be read")

    def _load_known(self, plain: dict[str, Any]) -> Any:
        """The class of the same name if there is one, else the only class that fits: it may have been renamed."""
        named = [shape for shape in self.known.values() if checksum(shape) == plain["member"]]
        fits = []
        for shape in named or self.known.values():
            with suppress(Misfit):
                fits.append(shape.load(plain["v"]))
        if len(fits) != 1:
            raise Misfit("no single class that the graph declares fits the stored value")
        return fits[0]

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        if type(value) is type(old) and (tag := tag_of(old_plain)) in ("class", INSTANCE):
            with suppress(Misfit), noting_misses():
                if tag == INSTANCE:
                    return _INSTANCE.redump(value, old, old_plain)
                if known := self.known.get(type(value)):
                    return old_plain | {"v": known.redump(value, old, old_plain["v"])}
        shape = self.list if kind_of(value) is list else self.dict if kind_of(value) is dict else None
        return shape.redump(value, old, old_plain) if shape else self.dump(value)


@cache
def _document() -> type:
    from langchain_core.documents import Document

    return Document


MESSAGE_CLASSES: list[Any] = [*(get_args(member)[0] for member in get_args(get_args(AnyMessage)[0])), RemoveMessage]


class Message(Shape):
    """A LangChain message: its `type`, and the fields that are not blank."""

    label = "a message"

    def __init__(self, classes: Iterable[Any], base: type | None = None) -> None:
        self.by_type = {cls.model_fields["type"].default: cls for cls in classes}
        self.blanks = {cls: _blanks(cls) for cls in self.by_type.values()}
        self.subclasses = Instance(*([base] if base else self.blanks))
        self.containers = {
            cls: [(name, type(blank)) for name, blank in blanks.items() if type(blank) in (list, dict)]
            for cls, blanks in self.blanks.items()
        }

    def dump(self, value: Any) -> Any:
        if (blanks := self.blanks.get(type(value))) is None:
            if not isinstance(value, self.subclasses.bases):
                raise self.misfit(value)
            return self.subclasses.dump(value)
        parts = {
            name: part
            for name, part in value.__dict__.items()
            if part is not None and name in blanks and (type(part) is not type(blank := blanks[name]) or part != blank)
        }
        extra = value.__pydantic_extra__
        return dump_entries(ANY, parts | extra if extra else parts)

    def load(self, plain: Any) -> Any:
        if type(plain) is dict and plain.get(TAG) == "message":
            plain = plain["v"]
        if type(plain) is not dict or "content" not in plain or not (cls := self.by_type.get(str(plain.get("type")))):
            if is_undeclared(plain):
                return self.subclasses.load(plain)
            raise self.misfit(plain)
        values = self.blanks[cls].copy()
        for name, kind in self.containers[cls]:
            values[name] = kind()
        extra: dict[str, Any] = {}
        for name, part in plain.items():
            (values if name in values else extra)[name] = part if type(part) is str else ANY.load(part)
        return new_model(cls, values, set(plain), extra)


def _blanks(cls: type[BaseModel]) -> dict[str, Any]:
    """What each field holds when nothing is said. `type` and the required fields are always stored."""
    return {
        name: None if info.is_required() or name in ("type", "id") else info.get_default(call_default_factory=True)
        for name, info in cls.model_fields.items()
    }


ANY = Anything()
MESSAGE = Message(MESSAGE_CLASSES, BaseMessage)
_INSTANCE = Instance(object)


def simplified(value: Any) -> Any:
    """Another library's data with its models as dicts and its enums as values, so that it can be stored."""
    if type(value) in SCALARS or isinstance(value, BaseMessage | _document()):
        return value
    if isinstance(value, Enum):
        return simplified(value.value)
    if isinstance(value, BaseModel):
        return simplified(value.model_dump())
    if is_dataclass(value):
        return {field.name: simplified(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {simplified(key): simplified(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(simplified, value))
    return value
