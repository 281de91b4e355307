"""The user's own classes. Each is stored as its fields or its value, and rebuilt without calling its code."""

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache
from pathlib import PurePath
from types import NoneType
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from schemakit.schema.codec.anything import ANY
from schemakit.schema.codec.base import LOOSE, TAG, Misfit, Shape, tag_of, unmarked
from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.codec.objects import as_builtin, collecting, dump_subclass, load_held, noting_misses, strictly
from schemakit.schema.codec.references import Instance, is_undeclared
from schemakit.schema.internals import new_model
from schemakit.schema.readonly import kind_of

_filled: ContextVar[list[str] | None] = ContextVar("filled", default=None)
_SKIPPED = "_schemakit_skipped"
_NOTHING: Mapping[str, Any] = {}
_UNCHANGING = (str, bytes, int, float, Decimal, UUID, date, time, timedelta, Enum, PurePath, NoneType)


def noting_defaults() -> collecting[str]:
    """Collects the fields that loading fills from their defaults. A value that has one must be stored afresh."""
    return collecting(_filled)


@dataclass(eq=False)
class Record(Shape):
    """A class with fields. The subclasses below differ only in how they take a value apart and put it together.

    A last key `$` may hold two rows of bits, with a place in each for every stored key. The low row has a model's
    unset fields. The high row has the fields that still hold their default, which a class that lacks them skips.
    """

    cls: Any
    fields: dict[str, Shape] = field(default_factory=dict)
    """Filled after the record is registered, so that a class can contain itself."""
    defaults: dict[str, Callable[[dict[str, Any]], Any]] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    """The defaults that are known without calling code of the user's."""
    optional: frozenset[str] = frozenset()
    extra: Shape | None = None
    lenient: bool = False

    def __post_init__(self) -> None:
        self.label = self.cls.__name__

    def parts(self, value: Any) -> Mapping[str, Any]:
        return {name: getattr(value, name) for name in self.fields if hasattr(value, name)}

    def assemble(self, parts: dict[str, Any], plain: dict[str, Any]) -> Any:
        return parts

    def is_own(self, value: Any) -> bool:
        return type(value) is self.cls

    def dump_other(self, value: Any) -> Any:
        """An instance of a subclass is stored with a reference to it."""
        dump = Instance(self.cls).dump
        return dump(value) if self.lenient else strictly(dump, value)

    def load_other(self, plain: Any) -> Any:
        return Instance(self.cls).load(plain)

    def dump(self, value: Any) -> Any:
        return self.dump_fields(value) if self.is_own(value) else self.dump_other(value)

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        if not (self.is_own(value) and self.is_own(old) and type(old_plain) is dict) or type(old_plain.get(TAG)) is str:
            return self.dump(value)
        before = self.parts(old)
        return self.dump_fields(value, {name: (before[name], old_plain[name]) for name in before.keys() & old_plain})

    def dump_fields(self, value: Any, earlier: Mapping[str, tuple[Any, Any]] = {}) -> dict[str, Any]:
        """`earlier` has what some of the fields held in an earlier value, with its stored form."""
        plain, fields = {}, self.fields
        for name, part in self.parts(value).items():
            try:
                shape = fields.get(name) or self._other(name)
                if name not in earlier:
                    plain[name] = shape.dump(part)
                else:
                    old, old_plain = earlier[name]
                    plain[name] = old_plain if part is old else shape.redump(part, old, old_plain)
            except Misfit as misfit:
                misfit.is_firm |= not self.lenient
                raise misfit.at(name) from None
        skipped = self.skipped_in(value)
        if skipped:
            plain |= skipped
        if (self.defaults or skipped) and (bits := self._bits(value, plain, skipped)):
            plain[TAG] = bits.to_bytes(bits.bit_length() // 8 + 1)
        return plain

    def given(self, value: Any) -> Set[str] | None:
        """The fields that were set, if the value keeps track of that."""
        return None

    def keep_skipped(self, value: Any, skipped: dict[str, Any]) -> None:
        """Have a value take along the stored fields that its class lacks, if it can."""

    def skipped_in(self, value: Any) -> Mapping[str, Any]:
        return _NOTHING

    def is_as_made(self, value: Any, name: str, plain: Any) -> bool:
        """Whether a field that was never set is known to hold what its `default_factory` made."""
        return False

    def _bits(self, value: Any, plain: dict[str, Any], skipped: Mapping[str, Any]) -> int:
        bits, given, constants = 0, self.given(value), self._stored_constants
        for at, name in enumerate(plain):
            if name in self.defaults and not (given and name in given):
                if name in constants:
                    is_default = _is_equal(constants[name], plain[name])
                else:
                    is_default = self.is_as_made(value, name, plain[name])
                bits |= (given is not None) << at | is_default << at + len(plain)
            elif name in skipped:
                bits |= 1 << at | 1 << at + len(plain)
        return bits

    @cached_property
    def _stored_constants(self) -> dict[str, Any]:
        stored = {}
        for name, value in self.constants.items():
            with suppress(Misfit), noting_misses():
                stored[name] = self.fields[name].dump(value)
        return stored

    def load(self, plain: Any) -> Any:
        if type(plain) is not dict or type(plain.get(TAG)) is str:
            return self.load_other(plain)
        parts, fields, skipped = {}, self.fields, {}
        for name, part in plain.items():
            try:
                if shape := fields.get(name):
                    parts[name] = part if type(part) in shape.as_is else shape.load(part)
                elif name == TAG:
                    continue
                elif self._skips(name, plain):
                    skipped[name] = part
                else:
                    parts[name] = self._other(name).load(part)
            except Misfit as misfit:
                raise misfit.at(name) from None
        value = self.assemble(parts if self.fields.keys() <= parts.keys() else self._with_defaults(parts), plain)
        if skipped:
            self.keep_skipped(value, skipped)
        return value

    def may_read(self, plain: Any) -> bool:
        if is_undeclared(plain):
            return True
        if type(plain) is not dict or not all(name in plain for name in self._required):
            return False
        known = self.fields.keys() >= plain.keys() or all(self._has(name) or self._skips(name, plain) for name in plain)
        return known and all(choice.may_read(plain[name]) for name, choice in self._choices if name in plain)

    @cached_property
    def _required(self) -> list[str]:
        return [name for name in self.fields if name not in self.defaults and name not in self.optional]

    @cached_property
    def _choices(self) -> list[tuple[str, Shape]]:
        return [item for item in self.fields.items() if isinstance(getattr(item[1], "inner", item[1]), Choice)]

    def _with_defaults(self, parts: dict[str, Any]) -> dict[str, Any]:
        for name in (name for name in self.fields if name not in parts and name not in self.optional):
            if name not in self.defaults:
                raise Misfit("missing, and has no default").at(name)
            parts[name] = self.defaults[name](parts)
            if (filled := _filled.get()) is not None:
                filled.append(name)
        return {name: parts[name] for name in self.fields if name in parts} | parts

    def _has(self, name: Any) -> bool:
        return name in self.fields or (self.extra is not None and type(name) is str and name != TAG)

    def _skips(self, name: Any, plain: dict[str, Any]) -> bool:
        if name == TAG or self._has(name) or type(bits := plain.get(TAG)) is not bytes:
            return bool(name == TAG)
        names = [key for key in plain if key != TAG]
        return bool(int.from_bytes(bits) >> len(names) + names.index(name) & 1)

    def _other(self, name: str) -> Shape:
        if not self._has(name):
            raise Misfit(f"{self.label} has no such field")
        return self.extra or ANY


class DataRecord(Record):
    """A dataclass. An attribute that is no field, as `__post_init__` may set, is stored with a dot before its name."""

    def parts(self, value: Any) -> Mapping[str, Any]:
        others = {
            f".{name}": part
            for name, part in getattr(value, "__dict__", {}).items()
            if name not in self.fields and not name.startswith("__") and not self._is_cache(name)
        }
        return {**super().parts(value), **others}

    def assemble(self, parts: dict[str, Any], plain: dict[str, Any]) -> Any:
        value = object.__new__(self.cls)
        for name, part in parts.items():
            object.__setattr__(value, name.removeprefix("."), part)
        return value

    def _has(self, name: Any) -> bool:
        return name in self.fields or (type(name) is str and name.startswith("."))

    def _is_cache(self, name: str) -> bool:
        return isinstance(getattr(self.cls, name, None), cached_property)


class DictRecord(Record):
    """A `TypedDict`."""

    def is_own(self, value: Any) -> bool:
        return kind_of(value) is dict

    def dump_other(self, value: Any) -> Any:
        return dump_subclass(self, value, dict)

    def load_other(self, plain: Any) -> Any:
        return load_held(self, plain, dict)

    def parts(self, value: Any) -> Mapping[str, Any]:
        if missing := self.fields.keys() - self.optional - value.keys():
            raise Misfit("missing").at(min(missing))
        return value  # type: ignore[no-any-return]


class TupleRecord(Record):
    """A `NamedTuple`."""

    def assemble(self, parts: dict[str, Any], plain: dict[str, Any]) -> Any:
        return tuple.__new__(self.cls, [parts[name] for name in self.fields])


class ModelRecord(Record):
    """A pydantic model. Private attributes are stored with the fields, since `model_post_init` is not run again."""

    live: tuple[str, ...] = ()
    """If the model is a state, the fields that are left out."""

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple(self.fields)

    def is_own(self, value: Any) -> bool:
        # Pydantic treats `Page(...)` and `Page[int](...)` as equal.
        return type(value) is self.cls or type(value) is self.cls.__pydantic_generic_metadata__["origin"]

    def parts(self, value: BaseModel) -> Mapping[str, Any]:
        held = value.__dict__
        if value.__pydantic_private__:
            held = held | value.__pydantic_private__
        parts = held if tuple(held) == self._names else {name: held[name] for name in self.fields if name in held}
        return parts | value.__pydantic_extra__ if value.__pydantic_extra__ else parts

    def given(self, value: BaseModel) -> Set[str]:
        return value.__pydantic_fields_set__

    def keep_skipped(self, value: BaseModel, skipped: dict[str, Any]) -> None:
        """Pydantic copies this key with the model, and leaves it out of comparisons and dumps."""
        value.__dict__[_SKIPPED] = pack(skipped)

    def skipped_in(self, value: BaseModel) -> Mapping[str, Any]:
        return unpack(value.__dict__[_SKIPPED]) if _SKIPPED in value.__dict__ else _NOTHING

    def is_as_made(self, value: BaseModel, name: str, plain: Any) -> bool:
        """Setting a private attribute leaves no trace, and neither does changing a list in place."""
        if name not in value.__dict__:
            return False
        if not isinstance(part := value.__dict__[name], BaseModel):
            return isinstance(part, _UNCHANGING)
        if type(plain) is not dict or type(bits := plain.get(TAG)) is not bytes:
            return False
        return int.from_bytes(bits) == (1 << 2 * (len(plain) - 1)) - 1  # Each of its own fields holds its default.

    def assemble(self, parts: dict[str, Any], plain: dict[str, Any]) -> Any:
        given = set(_set_fields(plain[TAG], *plain) if TAG in plain else plain)
        private = self.cls.__private_attributes__
        if not (private or self.extra or self.live):
            return new_model(self.cls, parts, given)
        hidden = {name: parts.pop(name) for name in private if name in parts} if private else None
        extra = {name: parts.pop(name) for name in list(parts) if name not in self.fields}
        parts |= dict.fromkeys(self.live)
        return new_model(self.cls, parts, given - private.keys(), extra if self.extra else None, hidden)


@lru_cache(maxsize=1024)
def _set_fields(mark: bytes, *keys: str) -> tuple[str, ...]:
    bits = int.from_bytes(mark)
    return tuple(name for at, name in enumerate(key for key in keys if key != TAG) if not bits >> at & 1)


def _is_equal(one: Any, other: Any) -> bool:
    """Where nothing is stored, a plain form may hold any object, such as an array."""
    try:
        return one is other or (type(one) is type(other) and bool(one == other))
    except (ValueError, TypeError):
        return False


def without_marks(plain: Any) -> Any:
    """A stored value with each model as a dict of its fields alone, and no tag around what missed its hint."""
    if tag_of(plain) == LOOSE:
        return without_marks(plain["v"])
    if type(plain) is dict:
        return {key: without_marks(part) for key, part in unmarked(plain).items()}
    return [without_marks(part) for part in plain] if type(plain) is list else plain


class Choice(Shape):
    """A `Literal`."""

    def __init__(self, options: Sequence[Any]) -> None:
        self.options = options
        self.stored = [ANY.dump(option.value if isinstance(option, Enum) else option) for option in options]
        self._dumped = list(zip(options, self.stored, strict=True))
        self._loaded = list(zip(self.stored, options, strict=True))
        self.label = " or ".join(map(repr, options))
        self.native = not any(isinstance(option, Enum) for option in options)

    def dump(self, value: Any) -> Any:
        text = as_builtin(value) if type(value) is not str and isinstance(value, str) else None
        return self._match(value if text is None else text, self._dumped)

    def load(self, plain: Any) -> Any:
        return self._match(plain, self._loaded)

    def may_read(self, plain: Any) -> bool:
        return plain in self.stored

    def _match(self, subject: Any, pairs: Sequence[tuple[Any, Any]]) -> Any:
        for option, result in pairs:
            if type(option) is type(subject) and option == subject:
                return result
        raise Misfit(f"expected {self.label}")


class Member(Shape):
    """An enum, stored as its value."""

    def __init__(self, cls: type[Enum]) -> None:
        self.cls, self.label = cls, cls.__name__

    def dump(self, value: Any) -> Any:
        return ANY.dump(value.value) if type(value) is self.cls else Instance(self.cls).dump(value)

    def load(self, plain: Any) -> Any:
        if is_undeclared(plain) and not self.cls.__members__:  # Only an enum with no members has subclasses.
            return Instance(self.cls).load(plain)
        try:
            return self.cls(ANY.load(plain))
        except (ValueError, TypeError):
            raise Misfit(f"not a member of {self.label}") from None
