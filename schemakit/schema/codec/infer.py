"""From an annotation to its shape."""

import dataclasses
import numbers
import os
from collections import Counter, UserList, abc, deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import tzinfo
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from typing import (
    Annotated,
    Any,
    ForwardRef,
    Literal,
    LiteralString,
    NotRequired,
    Required,
    TypeVar,
    get_args,
    get_origin,
)

from langchain_core.messages import BaseMessage
from pydantic import AnyUrl, BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined
from typing_extensions import ReadOnly, is_typeddict
from typing_inspection.introspection import is_union_origin

from schemakit.schema.codec.anything import ANY, MESSAGE, MESSAGE_CLASSES, Message
from schemakit.schema.codec.base import LiveMisfit, Misfit, SecretMisfit, Shape
from schemakit.schema.codec.classes import is_client, is_data_class
from schemakit.schema.codec.constants import is_constant
from schemakit.schema.codec.containers import DICT_KINDS, Entries, Fixed, Items
from schemakit.schema.codec.lenient import BestOf, Unstored, loosened
from schemakit.schema.codec.loose_hints import loose_hints
from schemakit.schema.codec.objects import keeping, strictly
from schemakit.schema.codec.records import Choice, DataRecord, DictRecord, Member, ModelRecord, Record, TupleRecord
from schemakit.schema.codec.references import Instance
from schemakit.schema.codec.scalars import SCALARS, TEXT
from schemakit.schema.codec.unions import Nullable, OneOf, one_of
from schemakit.schema.codec.wrappers import Constrained, OrDefault, PydanticType, Wrapper
from schemakit.schema.hints import (
    complete,
    constraints_in,
    converts,
    dataclass_field,
    flattened,
    hints_of,
    is_required_key,
    may_transform,
    resolved,
    transforms,
)
from schemakit.schema.internals import is_placeholder, stands_for
from schemakit.schema.markers import Live, Owned

_CONCRETE: dict[Any, tuple[type, ...]] = {
    **{kind: (kind,) for kind in (list, set, frozenset, deque, tuple, UserList)},
    abc.Collection: (list, tuple, set, frozenset, deque),
    abc.Sequence: (list, tuple, deque),
    abc.MutableSequence: (list, deque),
    abc.Set: (set, frozenset),
    abc.MutableSet: (set,),
}
_ABSTRACT = (AnyUrl, PurePath, os.PathLike, tzinfo, numbers.Number, numbers.Real, numbers.Rational, numbers.Integral)


class Inference:
    """A builder of shapes, which notes the user's classes. A type that it has no shape for gets that of `Any`."""

    def __init__(self, *, enum_values: bool = False, whole_states: bool = False, lenient: bool = False) -> None:
        """With `whole_states`, a state with live fields of the user's is refused, not stored without them.

        A `lenient` shape keeps a value that misses its hint. A strict one cannot be built around a secret.
        """
        self._whole_states = whole_states
        self.classes: dict[type, Shape] = {}
        self.unstored: dict[type, Collection[str]] = {}
        """For a plain model that is a graph's state, the live fields, which are left out."""
        self._named: dict[Any, Shape] = {}
        self._variables: dict[Any, Shape] = {}
        self._enum_values = enum_values
        self._lenient = lenient
        self._sees_locals = True
        self._has_converter = False
        """Whether metadata around the present type can store it, should it have no shape."""

    def field(self, annotation: Any, metadata: Sequence[Any], default: Any, *, validated: bool = False) -> Shape:
        """A `validated` field has a validator, whose result need not meet the constraints that came before it."""
        shape = self._field(annotation, metadata, default, validated=validated)
        return loosened(shape) if self._lenient else shape

    def shape(self, annotation: Any) -> Shape:
        return loosened(self._bare(annotation)) if self._lenient else self._bare(annotation)

    def undeclared(self, cls: type) -> Shape:
        """The shape of a class that a reference names. It is the same whenever it is built."""
        self._sees_locals = False
        return self._record(ModelRecord, cls, cls) if cls is BaseMessage else self._user_type(cls, cls, ())

    def _field(self, annotation: Any, metadata: Sequence[Any], default: Any, *, validated: bool = False) -> Shape:
        outer, has_converter = self._has_converter, any(map(converts, metadata))
        self._has_converter |= has_converter
        try:
            shape = self._bare(annotation)
        except Misfit as misfit:
            if isinstance(misfit, SecretMisfit) or not has_converter:
                raise
            return PydanticType(Annotated[(annotation, *metadata)], getattr(annotation, "__name__", "a value"))
        finally:
            self._has_converter = outer
        if not (validated or any(map(transforms, flattened(metadata)))) and (found := constraints_in(metadata)):
            shape = Constrained(shape, found)
        if default is not PydanticUndefined:
            with keeping(False), suppress(Misfit):
                return shape if _admits(shape, default) else OrDefault(shape, default)
        return shape

    def _bare(self, annotation: Any) -> Shape:
        """A shape that refuses a value of another type, though it may be lenient about the value's parts."""
        try:
            return self._infer(annotation)
        except Exception as error:
            if not self._lenient or (self._has_converter and type(error) is Misfit):
                raise
            return Unstored() if isinstance(error, LiveMisfit) and not error.path else ANY

    def _unknown(self, name: str) -> Shape:
        if self._has_converter:
            raise Misfit(f"a {name} cannot be stored")
        return ANY

    def _infer(self, annotation: Any) -> Shape:
        if annotation in (str, int, float, bool):
            return SCALARS[annotation]
        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if origin is Annotated:
            if Live in args[1:]:
                raise LiveMisfit
            return self._field(args[0], args[1:], PydanticUndefined)
        if origin in (Required, NotRequired, ReadOnly):
            return self._bare(args[0])
        if origin in (Any, object, abc.Hashable) or isinstance(origin, ForwardRef | str | list | dict | set):
            return ANY
        if isinstance(origin, TypeVar):
            return self._variables.get(origin) or self._union(origin.__constraints__ or [origin.__bound__ or Any])
        if is_union_origin(origin):
            return self._union(args)
        if origin is Literal:
            return _literal(args)
        if origin is LiteralString:
            return TEXT
        if hasattr(origin, "__supertype__"):
            return self._bare(origin.__supertype__)
        if is_placeholder(origin):
            return self._enclosing(origin)
        if origin in _ABSTRACT:
            return OneOf(list({shape: None for kind, shape in SCALARS.items() if issubclass(kind, origin)}))
        if shape := SCALARS.get(type(None) if origin is None else origin):
            return shape
        return self._container(origin, args) or self._user_type(annotation, origin, args)

    def _union(self, members: Sequence[Any]) -> Shape:
        present = [member for member in members if member is not type(None)]
        classes = [get_args(m)[0] if get_origin(m) is Annotated else m for m in present]
        if all(cls in MESSAGE_CLASSES for cls in classes):
            shape: Shape = Message(classes) if len(classes) < len(MESSAGE_CLASSES) - 1 else MESSAGE
        else:
            shapes = [self._bare(member) for member in present]
            shape = BestOf(shapes) if self._lenient and len(shapes) > 1 else one_of(shapes)
        return Nullable(shape) if len(present) < len(members) else shape

    def _container(self, origin: Any, args: tuple[Any, ...]) -> Shape | None:
        if origin is tuple and args and args[-1] is not ...:
            return Fixed([self.shape(arg) for arg in args])
        if origin in _CONCRETE:
            item = self.shape(args[0]) if args else ANY
            return one_of([Items(kind, item) for kind in _CONCRETE[origin]])
        if origin is Counter:
            return Entries(Counter, self.shape(args[0]) if args else ANY, self.shape(int))
        if origin in (*DICT_KINDS, abc.Mapping, abc.MutableMapping):
            key, value = map(self.shape, args if len(args) == 2 else (Any, Any))
            return one_of([Entries(kind, key, value) for kind in ((origin,) if origin in DICT_KINDS else DICT_KINDS)])
        return ANY.by_tag[ANY.tags[origin]] if origin in ANY.tags else None

    def _user_type(self, annotation: Any, origin: Any, args: tuple[Any, ...]) -> Shape:
        key = (origin, repr(args), self._lenient)
        if key in self._named:
            return self._named[key]
        outer = self._variables, self._enum_values, self._lenient
        named, classes = len(self._named), len(self.classes)
        parameters = getattr(origin, "__type_params__", None) or getattr(origin, "__parameters__", ())
        try:
            self._lenient &= not hasattr(origin, "__pydantic_validator__")
            self._variables = dict(zip(parameters, map(self._bare, args), strict=False))
            self._bind_bases(origin)
            if hasattr(origin, "__value__"):  # A type alias, which may refer to itself.
                alias = self._named[key] = Wrapper(ANY)
                alias.label = origin.__name__
                alias.inner = self._bare(resolved(origin))
                return alias
            return self._class(annotation, origin, key)
        except Exception:  # What was built meanwhile may refer to the unfinished shape.
            for built, count in ((self._named, named), (self.classes, classes)):
                for each in list(built)[count:]:
                    del built[each]
            raise
        finally:
            self._variables, self._enum_values, self._lenient = outer

    def _bind_bases(self, cls: Any) -> None:
        """A dataclass's inherited fields have the variables that `class Days(Page[date])` binds."""
        for base in getattr(cls, "__orig_bases__", ()):
            parameters = getattr(get_origin(base), "__parameters__", ())
            self._variables = dict(zip(parameters, map(self._bare, get_args(base)), strict=False)) | self._variables
            self._bind_bases(get_origin(base))

    def _enclosing(self, placeholder: Any) -> Shape:
        """The shape of the generic model that contains itself at this place."""
        for cls, record in reversed(self.classes.items()):
            if stands_for(placeholder, cls):
                return record
        raise Misfit("a model that is not fully defined cannot be stored")

    def _class(self, annotation: Any, cls: Any, key: Any) -> Shape:
        name = getattr(cls, "__name__", repr(cls))
        if hasattr(cls, "get_secret_value"):
            raise SecretMisfit(
                f"a {name} cannot be part of a stored value; give it a field of its own, which is then Live"
            )
        if cls is BaseMessage or cls in MESSAGE_CLASSES:
            return Message([known for known in MESSAGE_CLASSES if issubclass(known, cls)], cls)
        if cls is BaseModel:
            return Instance(cls)
        if isinstance(cls, type) and issubclass(cls, BaseModel) and is_client(cls):
            return self._unknown(name)
        if isinstance(cls, type) and issubclass(cls, Enum):
            member = self.classes[cls] = Member(cls)
            return OneOf([member, Choice([each.value for each in cls])]) if self._enum_values else member
        if kind := _record_kind(cls):
            return self._record(kind, cls, key)
        if hasattr(cls, "__get_pydantic_core_schema__"):
            return PydanticType(annotation, name)
        return self._unknown(name)

    def _record(self, kind: type[Record], cls: Any, key: Any) -> Record:
        record = self._named[key] = kind(cls, lenient=self._lenient and kind is not ModelRecord)
        if kind is not DictRecord:
            self.classes[cls] = record
        if isinstance(record, ModelRecord):
            self._fill_model(record)
        else:
            self._fill_record(record)
        return record

    def _fill_model(self, record: ModelRecord) -> None:
        cls = record.cls
        complete(cls)
        self._enum_values = cls.model_config.get("use_enum_values", False)
        record.extra = ANY if cls.model_config.get("extra") == "allow" else None
        for name, info in cls.model_fields.items():
            owned = any(isinstance(item, Owned) for item in info.metadata)
            if name in self.unstored.get(cls, ()):
                record.live += (name,)
            elif Live not in info.metadata:
                self._add_field(record, name, info.annotation, info)
            elif hasattr(cls, "input_model") and (owned or not self._whole_states):
                record.live += (name,)
            else:
                raise LiveMisfit("a Live field cannot be part of a stored value; move it to the state").at(name)
        for name, private in cls.__private_attributes__.items():
            record.fields[name] = ANY
            if private.default is PydanticUndefined and private.default_factory is None:
                record.optional |= {name}
            record.defaults[name] = partial(default_of, private)

    def _fill_record(self, record: Record) -> None:
        cls = record.cls
        hints = loose_hints(cls, with_locals=self._sees_locals) if self._lenient else hints_of(cls)
        if isinstance(record, DictRecord):
            optional = {name for name, hint in hints.items() if not is_required_key(cls, name, hint)}
            infos, record.optional = dict.fromkeys(hints, FieldInfo()), frozenset(optional)
            record.extra = ANY if getattr(cls, "__pydantic_config__", {}).get("extra") == "allow" else None
        elif isinstance(record, TupleRecord):
            infos = {name: FieldInfo(default=cls._field_defaults.get(name, PydanticUndefined)) for name in cls._fields}
        else:
            infos = {each.name: dataclass_field(each) for each in dataclasses.fields(cls)}
        for name, info in infos.items():
            self._add_field(record, name, hints.get(name, Any), info)

    def _add_field(self, record: Record, name: str, annotation: Any, info: FieldInfo) -> None:
        validated = may_transform(record.cls, name)
        try:
            record.fields[name] = self.field(annotation, info.metadata, fixed_default(info), validated=validated)
        except Misfit as misfit:
            raise misfit.at(name) from None
        if not info.is_required():
            record.defaults[name] = partial(default_of, info)
        if (constant := constant_default(info)) is not PydanticUndefined:
            record.constants[name] = constant


@lru_cache(maxsize=1024)
def _undeclared(cls: type) -> Shape:
    try:
        return Inference(whole_states=True, lenient=cls is not BaseMessage).undeclared(cls)
    except NameError as error:
        raise Misfit(f"{cls.__name__} refers to {error.name!r}, which is not defined") from None


Instance.shape_of = _undeclared


def default_of(info: Any, data: dict[str, Any]) -> Any:
    return info.get_default(call_default_factory=True, validated_data=data)


def fixed_default(info: FieldInfo) -> Any:
    """The default, if it is known without calling code of the user's."""
    return default_of(info, {}) if info.default_factory in (list, dict, set, str, int, float) else info.default


def constant_default(info: FieldInfo) -> Any:
    """The default, if it is the same each time, so that a value which has lost it gets it back."""
    return default_of(info, {}) if is_constant(info.default_factory) else info.default


def _record_kind(cls: Any) -> type[Record] | None:
    if is_typeddict(cls):
        return DictRecord
    if not isinstance(cls, type) or not is_data_class(cls):
        return None
    if issubclass(cls, BaseModel):
        return ModelRecord
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return TupleRecord
    return DataRecord


def _literal(options: Sequence[Any]) -> Shape:
    """Members of different enums may be stored alike, so each enum is one member of a union."""
    groups: dict[type | None, list[Any]] = {}
    for option in options:
        groups.setdefault(type(option) if isinstance(option, Enum) else None, []).append(option)
    return one_of([Choice(group) for group in groups.values()])


def _admits(shape: Shape, value: Any) -> bool:
    try:
        return type(shape.load(strictly(shape.dump, value))) is type(value)
    except Misfit:
        return False
