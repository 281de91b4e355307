"""From an annotation to its shape."""

from __future__ import annotations

import dataclasses
import sys
from collections import Counter, abc, deque
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Annotated, Any, ForwardRef, Literal, NotRequired, Required, TypeVar, get_args, get_origin

from annotated_types import Ge, GroupedMetadata, Gt, Le, Lt, MaxLen, MinLen, MultipleOf
from langchain_core.messages import BaseMessage
from pydantic import AfterValidator, AllowInfNan, BaseModel, BeforeValidator, PlainValidator, WrapValidator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined
from typing_extensions import ReadOnly, get_type_hints, is_typeddict
from typing_inspection.introspection import is_union_origin

from schemakit.schema.markers import Live
from schemakit.schema.plain.anything import ANY, MESSAGE, MESSAGE_CLASSES, Message
from schemakit.schema.plain.base import Misfit, SecretMisfit, Shape
from schemakit.schema.plain.containers import DICT_KINDS, Entries, Fixed, Items, Nullable, OneOf
from schemakit.schema.plain.records import (
    Choice,
    Constrained,
    Custom,
    DictRecord,
    Member,
    ModelRecord,
    OrDefault,
    Record,
    TupleRecord,
    Wrapper,
)
from schemakit.schema.plain.scalars import INTEGER, SCALARS

VALIDATORS = (AfterValidator, BeforeValidator, PlainValidator, WrapValidator)
_BOUNDS = (Gt, Ge, Lt, Le, MinLen, MaxLen, MultipleOf, AllowInfNan)
_CONCRETE: dict[Any, tuple[type, ...]] = {
    **{kind: (kind,) for kind in (list, set, frozenset, deque, tuple)},
    abc.Sequence: (list, tuple, deque),
    abc.MutableSequence: (list, deque),
    abc.Set: (set, frozenset),
    abc.MutableSet: (set,),
}


def flattened(metadata: Iterable[Any]) -> Iterator[Any]:
    """`Annotated` items, with `Field(...)` and other groups taken apart."""
    for item in metadata:
        if isinstance(item, FieldInfo):
            yield from flattened(item.metadata)
        elif isinstance(item, GroupedMetadata):
            yield from flattened(item)
        else:
            yield item


def constraints_in(metadata: Iterable[Any]) -> list[Any]:
    names = ("pattern", "max_digits", "decimal_places")
    return [m for m in flattened(metadata) if isinstance(m, _BOUNDS) or any(getattr(m, n, None) for n in names)]


class Inference:
    """Builds shapes, and notes the user's classes that it meets. Raises `Misfit` for a type that cannot be stored."""

    def __init__(self, *, enum_values: bool = False) -> None:
        self.classes: dict[type, Shape] = {}
        self._named: dict[Any, Shape] = {}
        self._variables: dict[Any, Shape] = {}
        self._enum_values = enum_values

    def field(self, annotation: Any, metadata: Sequence[Any], default: Any, *, validated: bool = False) -> Shape:
        """A `validated` field has a validator, whose result need not meet the constraints that came before it."""
        try:
            shape = self.shape(annotation)
        except Misfit as misfit:
            if isinstance(misfit, SecretMisfit) or not any(isinstance(m, PlainValidator) for m in metadata):
                raise
            return Custom(Annotated[(annotation, *metadata)], getattr(annotation, "__name__", "a value"))
        if not (validated or any(isinstance(m, VALIDATORS) for m in metadata)) and (found := constraints_in(metadata)):
            shape = Constrained(shape, found)
        simple = default is None or type(default) in (str, int, float, bool, list, dict)
        return OrDefault(shape, default) if simple and not _admits(shape, default) else shape

    def shape(self, annotation: Any) -> Shape:
        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if origin is Annotated:
            return self.field(args[0], args[1:], PydanticUndefined)
        if origin in (Required, NotRequired, ReadOnly):
            return self.shape(args[0])
        if origin in (Any, object, abc.Hashable) or isinstance(origin, ForwardRef | str):
            return ANY
        if isinstance(origin, TypeVar):
            return self._variables.get(origin) or self._union(origin.__constraints__ or [origin.__bound__ or Any])
        if is_union_origin(origin):
            return self._union(args)
        if origin is Literal:
            return Choice(args)
        if hasattr(origin, "__supertype__"):
            return self.shape(origin.__supertype__)
        if shape := SCALARS.get(type(None) if origin is None else origin):
            return shape
        return self._container(origin, args) or self._user_type(annotation, origin, args)

    def _union(self, members: Sequence[Any]) -> Shape:
        present = [member for member in members if member is not type(None)]
        classes = [get_args(m)[0] if get_origin(m) is Annotated else m for m in present]
        if all(cls in MESSAGE_CLASSES for cls in classes):
            shape: Shape = Message(classes) if len(classes) < len(MESSAGE_CLASSES) - 1 else MESSAGE
        else:
            shape = _one_of([self.shape(member) for member in present])
        return Nullable(shape) if len(present) < len(members) else shape

    def _container(self, origin: Any, args: tuple[Any, ...]) -> Shape | None:
        if origin is tuple and args and args[-1] is not ...:
            return Fixed([self.shape(arg) for arg in args])
        if origin in _CONCRETE:
            item = self.shape(args[0]) if args else ANY
            return _one_of([Items(kind, item) for kind in _CONCRETE[origin]])
        if origin is Counter:
            return Entries(Counter, self.shape(args[0]) if args else ANY, INTEGER)
        if origin in (*DICT_KINDS, abc.Mapping, abc.MutableMapping):
            key, value = map(self.shape, args or (Any, Any))
            return _one_of([Entries(kind, key, value) for kind in ((origin,) if origin in DICT_KINDS else DICT_KINDS)])
        if origin is PurePath:
            return OneOf([shape for kind, shape in SCALARS.items() if issubclass(kind, PurePath)])
        return None

    def _user_type(self, annotation: Any, origin: Any, args: tuple[Any, ...]) -> Shape:
        key = (origin, repr(args))
        if key in self._named:
            return self._named[key]
        outer = self._variables, self._enum_values
        parameters = getattr(origin, "__type_params__", None) or getattr(origin, "__parameters__", ())
        self._variables = dict(zip(parameters, map(self.shape, args), strict=False))
        try:
            if hasattr(origin, "__value__"):  # A type alias, which may refer to itself.
                alias = self._named[key] = Wrapper(ANY)
                alias.inner = self.shape(_resolved(origin))
                return alias
            return self._class(annotation, origin, key)
        except Misfit:
            self._named.pop(key, None)
            self.classes.pop(origin, None)
            raise
        finally:
            self._variables, self._enum_values = outer

    def _class(self, annotation: Any, cls: Any, key: Any) -> Shape:
        name = getattr(cls, "__name__", repr(cls))
        if hasattr(cls, "get_secret_value"):
            raise SecretMisfit(f"a {name} cannot be part of a stored value; give it a field of its own")
        if cls is BaseMessage or cls in MESSAGE_CLASSES:
            return Message([known for known in MESSAGE_CLASSES if issubclass(known, cls)])
        if isinstance(cls, type) and issubclass(cls, Enum):
            member = self.classes[cls] = Member(cls)
            return OneOf([member, Choice([each.value for each in cls])]) if self._enum_values else member
        if kind := _record_kind(cls):
            record = self._named[key] = kind(cls)
            if kind is not DictRecord:
                self.classes[cls] = record
            (self._fill_model if kind is ModelRecord else self._fill_record)(record)
            return record
        if hasattr(cls, "__get_pydantic_core_schema__"):
            return Custom(annotation, name)
        raise Misfit(f"a {name} cannot be stored")

    def _fill_model(self, record: Record) -> None:
        cls = record.cls
        if getattr(cls, "model_config", {}).get("arbitrary_types_allowed") and hasattr(cls, "invoke"):
            raise Misfit(f"a {cls.__name__} is a client, and cannot be stored")
        if not cls.__pydantic_fields_complete__:
            cls.model_rebuild()
        decorators = cls.__pydantic_decorators__
        validated = {name for found in decorators.field_validators.values() for name in found.info.fields}
        every = "*" in validated or bool(decorators.model_validators or cls.__pydantic_post_init__)
        self._enum_values = cls.model_config.get("use_enum_values", False)
        record.extra = ANY if cls.model_config.get("extra") == "allow" else None
        for name, info in cls.model_fields.items():
            if Live in info.metadata and hasattr(cls, "input_model"):
                continue
            try:
                if Live in info.metadata:
                    raise SecretMisfit("a Live field cannot be part of a stored value; move it to the state")
                checked = every or name in validated
                record.fields[name] = self.field(info.annotation, info.metadata, info.default, validated=checked)
            except Misfit as misfit:
                raise misfit.at(name) from None
            if not info.is_required():
                record.defaults[name] = lambda data, info=info: default_of(info, data)  # type: ignore[misc]
        for name, private in cls.__private_attributes__.items():
            record.fields[name] = ANY
            if private.default is PydanticUndefined and private.default_factory is None:
                record.optional |= {name}
            record.defaults[name] = lambda data, private=private: default_of(private, data)  # type: ignore[misc]

    def _fill_record(self, record: Record) -> None:
        cls = record.cls
        hints = get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
        if isinstance(record, DictRecord):
            optional = {name for name, hint in hints.items() if not is_required_key(cls, name, hint)}
            infos, record.optional = dict.fromkeys(hints, FieldInfo()), frozenset(optional)
            record.extra = ANY if getattr(cls, "__pydantic_config__", {}).get("extra") == "allow" else None
        elif isinstance(record, TupleRecord):
            infos = {name: FieldInfo(default=cls._field_defaults.get(name, PydanticUndefined)) for name in cls._fields}
        else:
            infos = {each.name: dataclass_field(each) for each in dataclasses.fields(cls)}
        for name, info in infos.items():
            try:
                record.fields[name] = self.field(hints.get(name, Any), (), info.default)
            except Misfit as misfit:
                raise misfit.at(name) from None
            if not info.is_required():
                record.defaults[name] = lambda data, info=info: default_of(info, data)  # type: ignore[misc]


def default_of(info: Any, data: dict[str, Any]) -> Any:
    return info.get_default(call_default_factory=True, validated_data=data)


def is_required_key(cls: Any, name: str, hint: Any) -> bool:
    """Read from the hint first, since `__required_keys__` is wrong under postponed annotations."""
    while get_origin(hint) in (Annotated, ReadOnly):
        hint = get_args(hint)[0]
    return get_origin(hint) is Required or (get_origin(hint) is not NotRequired and name in cls.__required_keys__)


def dataclass_field(field: dataclasses.Field[Any]) -> FieldInfo:
    if isinstance(field.default, FieldInfo):
        return field.default
    if field.default_factory is not dataclasses.MISSING:
        return FieldInfo(default_factory=field.default_factory)
    return FieldInfo() if field.default is dataclasses.MISSING else FieldInfo(default=field.default)


def _record_kind(cls: Any) -> type[Record] | None:
    if is_typeddict(cls):
        return DictRecord
    if not isinstance(cls, type) or cls is BaseModel:
        return None
    if issubclass(cls, BaseModel):
        return ModelRecord
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return TupleRecord
    return Record if dataclasses.is_dataclass(cls) else None


def _one_of(members: list[Shape]) -> Shape:
    return members[0] if len(members) == 1 else OneOf(members)


def _admits(shape: Shape, value: Any) -> bool:
    try:
        return type(shape.load(shape.dump(value))) is type(value)
    except Misfit:
        return False


def _resolved(alias: Any) -> Any:
    holder = type("Holder", (), {"__annotations__": {"value": alias.__value__}})
    module = sys.modules.get(alias.__module__)
    names = {alias.__name__: alias}
    return get_type_hints(holder, vars(module) if module else {}, names, include_extras=True)["value"]
