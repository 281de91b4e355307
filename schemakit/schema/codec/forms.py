"""How a type is stored, as data that outlives the type's code."""

from __future__ import annotations

from decimal import Decimal
from math import isfinite
from typing import Any, Literal

from pydantic import BaseModel

from schemakit.schema.codec.anything import Anything, Message
from schemakit.schema.codec.base import Shape
from schemakit.schema.codec.containers import Entries, Fixed, Items
from schemakit.schema.codec.lenient import Loose
from schemakit.schema.codec.records import Choice, Member, Record
from schemakit.schema.codec.references import Instance
from schemakit.schema.codec.scalars import Spelled
from schemakit.schema.codec.unions import Nullable, OneOf
from schemakit.schema.codec.wrappers import Constrained, OrDefault, PydanticType, Wrapper

BOUNDS = ("gt", "ge", "lt", "le", "multiple_of", "max_digits", "decimal_places", "allow_inf_nan")
LENGTHS = ("min_length", "max_length")


class Form(BaseModel):
    """A description of how one type is stored."""

    kind: Literal[
        "any", "scalar", "text", "custom", "choice", "message", "items", "fixed", "entries", "record", "union", "named"
    ]
    """`text` is a scalar that is stored as a string. `named` stands for a class or alias, which may contain itself."""
    label: str
    native: bool = False
    """Whether the stored value alone shows the type. A union tries such members first."""
    name: str = ""
    """The container's type, or for `named` the key of the definition."""
    parts: list[Form] = []
    """An item, the places of a tuple, a key and a value, or the members of a union."""
    values: list[Any] = []
    """The values of a choice, or the types of a message. A union's are those that it admits beside its members."""
    limits: dict[str, Any] = {}
    fields: dict[str, Form] = {}
    defaulted: list[str] = []
    optional: list[str] = []
    """The fields that a stored value may lack."""
    extra: bool = False


class Describer:
    """A maker of forms from shapes, which collects the definitions that they refer to."""

    def __init__(self) -> None:
        self.definitions: dict[str, Form] = {}
        self._names: dict[Shape, str] = {}

    def form(self, shape: Shape) -> Form:
        about: dict[str, Any] = {"label": shape.label, "native": shape.native}
        match shape:
            case Loose():
                return self.form(shape.inner)
            case Constrained():
                inner = self.form(shape.inner)
                return inner.model_copy(update={"limits": inner.limits | _limits(shape.constraints.declared)})
            case Nullable():
                return Form(kind="union", parts=[self.form(shape.inner)], values=[None], **about)
            case OrDefault():
                return Form(kind="union", parts=[self.form(shape.inner)], values=[_value(shape.stored)], **about)
            case Record() | Wrapper():
                return Form(kind="named", name=self._define(shape), **about)
            case OneOf():
                return Form(kind="union", parts=[*map(self.form, shape.members)], **about)
            case Items():
                return Form(kind="items", name=shape.kind.__name__, parts=[self.form(shape.item)], **about)
            case Fixed():
                return Form(kind="fixed", parts=[*map(self.form, shape.places)], **about)
            case Entries():
                parts = [self.form(shape.key), self.form(shape.value)]
                return Form(kind="entries", name=shape.kind.__name__, parts=parts, **about)
            case Choice():
                return Form(kind="choice", values=[*map(_value, shape.stored)], **about)
            case Member():
                return Form(kind="choice", values=[_value(shape.dump(member)) for member in shape.cls], **about)
            case Message():
                return Form(kind="message", values=sorted(shape.by_type), **about)
            case Anything():
                return Form(kind="any", **about)
            case PydanticType() | Instance():
                return Form(kind="custom", **about)
        if shape.label in ("bool", "NoneType"):
            return Form(kind="choice", values=[False, True] if shape.label == "bool" else [None], **about)
        is_text = shape.label == "str" or (isinstance(shape, Spelled) and shape.form is str)
        return Form(kind="text" if is_text else "scalar", **about)

    def _define(self, shape: Record | Wrapper) -> str:
        if shape not in self._names:
            twins = sum(known.label == shape.label for known in self._names)
            name = self._names[shape] = f"{shape.label} {twins + 1}" if twins else shape.label
            self.definitions[name] = self._record(shape) if isinstance(shape, Record) else self.form(shape.inner)
        return self._names[shape]

    def _record(self, shape: Record) -> Form:
        return Form(
            kind="record",
            label=shape.label,
            fields={name: self.form(field) for name, field in shape.fields.items()},
            defaulted=sorted(shape.defaults),
            optional=sorted(shape.optional),
            extra=shape.extra is not None,
        )


def _value(plain: Any) -> Any:
    is_json = plain is None or type(plain) in (str, int, bool) or (type(plain) is float and isfinite(plain))
    return plain if is_json else {"repr": ascii(plain)}


def _limits(declared: Any) -> dict[str, Any]:
    found = {}
    for item in declared:
        for name in (*BOUNDS, *LENGTHS, "pattern"):
            if (limit := getattr(item, name, None)) is not None:
                limit = float(limit) if isinstance(limit, Decimal) else getattr(limit, "pattern", limit)
                found[name] = limit if _value(limit) is limit else str(limit)
    return {name: limit for name, limit in found.items() if (name, limit) != ("allow_inf_nan", True)}
