"""The user's own classes. Each is stored as its fields or its value, and rebuilt without calling its code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Annotated, Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from schemakit.schema.plain.anything import ANY, new_model
from schemakit.schema.plain.base import TAG, Misfit, SecretMisfit, Shape, tag_of, tagged
from schemakit.schema.readonly import kind_of


@dataclass(eq=False)
class Record(Shape):
    """A dataclass. The subclasses below differ only in how they take a value apart and put it together."""

    cls: Any
    fields: dict[str, Shape] = field(default_factory=dict)
    """Filled after the record is registered, so that a class can contain itself."""
    defaults: dict[str, Callable[[dict[str, Any]], Any]] = field(default_factory=dict)
    optional: frozenset[str] = frozenset()
    extra: Shape | None = None

    def __post_init__(self) -> None:
        self.label = self.cls.__name__

    def parts(self, value: Any) -> Mapping[str, Any]:
        self.check_class(value)
        return {name: getattr(value, name) for name in self.fields if hasattr(value, name)}

    def assemble(self, parts: dict[str, Any]) -> Any:
        value = object.__new__(self.cls)
        for name, part in parts.items():
            object.__setattr__(value, name, part)
        return value

    def check_class(self, value: Any) -> None:
        if type(value) is self.cls:
            return
        if isinstance(value, self.cls):
            name = type(value).__name__
            raise Misfit(f"a {name} would come back as a {self.label}; declare it as {self.label} | {name}")
        raise self.misfit(value)

    def dump(self, value: Any) -> Any:
        plain = {}
        for name, part in self.parts(value).items():
            try:
                plain[name] = self._shape(name).dump(part)
            except Misfit as misfit:
                raise misfit.at(name) from None
        return plain

    def load(self, plain: Any) -> Any:
        if type(plain) is not dict or TAG in plain:
            raise self.misfit(plain)
        parts = {}
        for name, part in plain.items():
            try:
                parts[name] = self._shape(name).load(part)
            except Misfit as misfit:
                raise misfit.at(name) from None
        if not self.fields.keys() <= parts.keys():
            for name in (name for name in self.fields if name not in parts and name not in self.optional):
                if name not in self.defaults:
                    raise Misfit("missing, and has no default").at(name)
                parts[name] = self.defaults[name](parts)
        return self.assemble(parts)

    def _shape(self, name: str) -> Shape:
        shape = self.fields.get(name, self.extra)
        if shape is None or name == TAG or type(name) is not str:
            raise Misfit(f"{self.label} has no such field")
        return shape


class DictRecord(Record):
    def parts(self, value: Any) -> Mapping[str, Any]:
        if kind_of(value) is not dict:
            raise self.misfit(value)
        if missing := self.fields.keys() - self.optional - value.keys():
            raise Misfit("missing").at(min(missing))
        return value  # type: ignore[no-any-return]

    def assemble(self, parts: dict[str, Any]) -> Any:
        return parts


class TupleRecord(Record):
    def assemble(self, parts: dict[str, Any]) -> Any:
        return tuple.__new__(self.cls, [parts[name] for name in self.fields])


class ModelRecord(Record):
    """Private attributes are stored with the fields, since `model_post_init` is not run again."""

    def check_class(self, value: Any) -> None:
        # Pydantic treats `Page(...)` and `Page[int](...)` as equal.
        if type(value) is not self.cls.__pydantic_generic_metadata__["origin"]:
            super().check_class(value)

    def parts(self, value: BaseModel) -> Mapping[str, Any]:
        self.check_class(value)
        held = value.__dict__
        if value.__pydantic_private__:
            held = held | value.__pydantic_private__
        parts = {name: held[name] for name in self.fields if name in held}
        return parts | value.__pydantic_extra__ if value.__pydantic_extra__ else parts

    def assemble(self, parts: dict[str, Any]) -> Any:
        private = self.cls.__private_attributes__
        if not private and self.extra is None:
            return new_model(self.cls, parts, set(parts))
        hidden = {name: parts.pop(name) for name in private if name in parts} if private else None
        given = set(parts)
        extra = {name: parts.pop(name) for name in list(parts) if name not in self.fields}
        return new_model(self.cls, parts, given, extra if self.extra else None, hidden)


class Choice(Shape):
    """A `Literal`."""

    def __init__(self, options: Sequence[Any]) -> None:
        self.options = options
        self.stored = [ANY.dump(option.value if isinstance(option, Enum) else option) for option in options]
        self.label = " or ".join(map(repr, options))
        self.native = not any(isinstance(option, Enum) for option in options)

    def dump(self, value: Any) -> Any:
        return self._match(value, self.options, self.stored)

    def load(self, plain: Any) -> Any:
        return self._match(plain, self.stored, self.options)

    def _match(self, subject: Any, among: Sequence[Any], results: Sequence[Any]) -> Any:
        for option, result in zip(among, results, strict=True):
            if type(option) is type(subject) and option == subject:
                return result
        raise Misfit(f"expected {self.label}")


class Member(Shape):
    """An enum, stored as its value."""

    def __init__(self, cls: type[Enum]) -> None:
        self.cls, self.label = cls, cls.__name__

    def dump(self, value: Any) -> Any:
        if type(value) is not self.cls:
            raise self.misfit(value)
        return ANY.dump(value.value)

    def load(self, plain: Any) -> Any:
        try:
            return self.cls(ANY.load(plain))
        except (ValueError, TypeError):
            raise Misfit(f"not a member of {self.label}") from None


class Custom(Shape):
    """A type that teaches pydantic to handle it, such as a URL. It is stored only if it survives its own JSON."""

    def __init__(self, annotation: Any, label: str) -> None:
        self.annotation, self.label = annotation, label

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    def dump(self, value: Any) -> Any:
        try:
            return ANY.dump(value)
        except SecretMisfit:
            raise
        except Misfit:
            pass
        try:
            text = self.adapter.dump_json(value, round_trip=True, warnings="error").decode()
            back = self.adapter.validate_json(text)
            if type(back) is type(value) and back == value:
                return tagged("json", text)
        except (ValueError, TypeError):
            pass
        raise Misfit(f"a {type(value).__name__} would not come back equal from its JSON")

    def load(self, plain: Any) -> Any:
        try:
            return self.adapter.validate_json(plain["v"]) if tag_of(plain) == "json" else ANY.load(plain)
        except ValidationError:
            raise Misfit(f"not a valid {self.label}") from None


class Wrapper(Shape):
    def __init__(self, inner: Shape) -> None:
        self.inner, self.label, self.native = inner, inner.label, inner.native

    def dump(self, value: Any) -> Any:
        return self.inner.dump(value)

    def load(self, plain: Any) -> Any:
        return self.inner.load(plain)

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        return self.inner.redump(value, old, old_plain)


class Constraints:
    """Declared bounds, lengths and patterns, checked by pydantic without visiting a container's items."""

    def __init__(self, declared: Sequence[Any]) -> None:
        self.declared = declared

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(Annotated[(Any, *self.declared)])

    def check(self, value: Any) -> None:
        try:
            if value is not None:
                self.adapter.validator.validate_python(value)
        except ValidationError as error:
            if (first := error.errors()[0])["type"] != "string_type":
                raise Misfit(first["msg"]) from None
        except TypeError:
            pass  # The constraint does not apply to this member of a union.


class Constrained(Wrapper):
    def __init__(self, inner: Shape, declared: Sequence[Any]) -> None:
        super().__init__(inner)
        self.constraints = Constraints(declared)

    def load(self, plain: Any) -> Any:
        value = self.inner.load(plain)
        self.constraints.check(value)
        return value


class OrDefault(Wrapper):
    """Pydantic does not check defaults, so `name: str = None` holds a value that its type does not admit."""

    def __init__(self, inner: Shape, default: Any) -> None:
        super().__init__(inner)
        self.default = default

    def dump(self, value: Any) -> Any:
        try:
            return self.inner.dump(value)
        except Misfit:
            if kind_of(value) is type(self.default) and value == self.default:
                return ANY.dump(value)
            raise

    def load(self, plain: Any) -> Any:
        try:
            return self.inner.load(plain)
        except Misfit:
            if type(plain) is type(self.default) and plain == self.default:
                return ANY.load(plain)
            raise

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        return self.inner.redump(value, old, old_plain) if value and old else self.dump(value)
