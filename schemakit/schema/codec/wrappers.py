"""Shapes that add something to another: constraints, a default, or a type's own conversion."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Annotated, Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import SchemaError as UnsupportedPattern

from schemakit.schema.codec.anything import ANY
from schemakit.schema.codec.base import USE_LIVE, Misfit, Shape, tag_of, tagged
from schemakit.schema.codec.objects import holds_secret, keeping
from schemakit.schema.readonly import kind_of


class PydanticType(Shape):
    """A type that teaches pydantic to handle it, such as a URL. It is stored only if it survives its own JSON."""

    def __init__(self, annotation: Any, label: str) -> None:
        self.annotation, self.label = annotation, label

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    def dump(self, value: Any) -> Any:
        with keeping(False), suppress(Misfit):
            return self._dump_as_any(value)
        with suppress(ValueError, TypeError):
            if not holds_secret(value):
                text = self.adapter.dump_json(value, round_trip=True, warnings="error").decode()
                back = self.adapter.validate_json(text)
                if type(back) is type(value) and back == value:
                    return tagged("json", text)
        return self._dump_as_any(value)

    def _dump_as_any(self, value: Any) -> Any:
        if type(ANY.load(plain := ANY.dump(value))) is not kind_of(value):
            raise Misfit(f"a {type(value).__name__} would not come back equal from its JSON; {USE_LIVE}")
        return plain

    def load(self, plain: Any) -> Any:
        try:
            return self.adapter.validate_json(plain["v"]) if tag_of(plain) == "json" else ANY.load(plain)
        except ValidationError:
            raise Misfit(f"not a valid {self.label}") from None


class Wrapper(Shape):
    """A shape that hands its work to another. On its own, it is a type alias."""

    def __init__(self, inner: Shape) -> None:
        self.inner, self.label, self.native = inner, inner.label, inner.native

    def dump(self, value: Any) -> Any:
        return self.inner.dump(value)

    def load(self, plain: Any) -> Any:
        return self.inner.load(plain)

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        return self.inner.redump(value, old, old_plain)


@lru_cache(maxsize=1024)
def _adapter_for(*constraints: Any) -> TypeAdapter[Any]:
    annotation: Any = Annotated[(Any, *constraints)]
    try:
        return TypeAdapter(annotation)
    except UnsupportedPattern:
        return TypeAdapter(annotation, config=ConfigDict(regex_engine="python-re"))


class Constraints:
    """Declared bounds, lengths and patterns, checked by pydantic without visiting a container's items."""

    def __init__(self, declared: Sequence[Any]) -> None:
        self.declared = declared

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return _adapter_for(*self.declared)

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
    """A type whose constraints are checked when a value is loaded."""

    def __init__(self, inner: Shape, declared: Sequence[Any]) -> None:
        super().__init__(inner)
        self.constraints = Constraints(declared)

    def load(self, plain: Any) -> Any:
        value = self.inner.load(plain)
        self.constraints.check(value)
        return value


class OrDefault(Wrapper):
    """A type, or a default that it does not admit: pydantic lets `name: str = None` pass."""

    def __init__(self, inner: Shape, default: Any) -> None:
        super().__init__(inner)
        self.default, self.stored = default, ANY.dump(default)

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
            if type(plain) is type(self.stored) and plain == self.stored:
                return ANY.load(plain)
            raise

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        return (
            self.inner.redump(value, old, old_plain)
            if self._is_other(value) and self._is_other(old)
            else self.dump(value)
        )

    def _is_other(self, value: Any) -> bool:
        return kind_of(value) is not type(self.default) or bool(value)
