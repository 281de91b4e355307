"""Reading field declarations out of pydantic models, TypedDicts and dataclasses."""

import dataclasses
import inspect
import sys
import typing
from copy import copy
from typing import Annotated, Any, NotRequired, Required, cast, get_args, get_origin
from weakref import WeakKeyDictionary

from pydantic import BaseModel, ConfigDict, StringConstraints, model_validator
from pydantic.dataclasses import is_pydantic_dataclass
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined
from typing_extensions import ReadOnly, TypedDict, is_typeddict

from schemakit.errors import SchemaError
from schemakit.schema.fields import FieldSpec
from schemakit.schema.hints import (
    annotated,
    complete,
    dataclass_field,
    hints_of,
    is_required_key,
    union_of,
    with_arguments,
)
from schemakit.schema.internals import new_model
from schemakit.schema.markers import Private
from schemakit.schema.reducers import empty_of
from schemakit.schema.rules import Rule, as_rule, changed_by, rules_of
from schemakit.schema.state import StateSchema, layout_of
from schemakit.schema.validators import decorators_of

_twins: WeakKeyDictionary[type, Any] = WeakKeyDictionary()


def declaration(
    name: str, annotation: Any, default: Any = PydanticUndefined, *, source: str, lenient: bool = False
) -> FieldSpec:
    """`default` may be a `Field(...)`."""
    info = FieldInfo.from_annotated_attribute(_readable(annotation), default)
    config = ConfigDict(arbitrary_types_allowed=True) if lenient else ConfigDict()
    return FieldSpec(name, info, config=config, sources=(source,), lenient=lenient)


def _readable(annotation: Any, within: tuple[Any, ...] = ()) -> Any:
    """Before Python 3.12, pydantic reads only the TypedDicts of typing_extensions, so `typing`'s get a twin."""
    if sys.version_info >= (3, 12) or not typing.is_typeddict(annotation) or annotation in within:
        return with_arguments(annotation, lambda _, arg: _readable(arg, within))
    if annotation not in _twins:
        keys = {}
        for name, hint in hints_of(annotation).items():
            bare, metadata = unqualified(hint)
            kind: Any = Required if is_required_key(annotation, name, hint) else NotRequired
            keys[name] = kind[annotated(_readable(bare, (*within, annotation)), *metadata)]
        _twins[annotation] = cast(Any, TypedDict)(annotation.__name__, keys)
    return _twins[annotation]


def declarations_of(cls: Any, *, lenient: bool = False) -> list[FieldSpec]:
    try:
        if isinstance(cls, type) and issubclass(cls, StateSchema):
            return list(layout_of(cls).fields.values())
        if isinstance(cls, type) and issubclass(cls, BaseModel):
            complete(cls)
            return _of_pydantic(cls, cls.model_fields, cls.model_config)
        if is_pydantic_dataclass(cls):
            return _of_pydantic(cls, cls.__pydantic_fields__, cls.__pydantic_config__)
        if is_typeddict(cls):
            return [_of_key(cls, name, hint) for name, hint in hints_of(cls).items()]
        if isinstance(cls, type) and dataclasses.is_dataclass(cls):
            hints = hints_of(cls)
            return [_of_attribute(cls, field, hints[field.name], lenient) for field in dataclasses.fields(cls)]
    except NameError as error:
        raise SchemaError(f"{cls.__name__} has an annotation that cannot be resolved: {error}.") from error
    raise SchemaError(f"{cls!r} has no fields to take. Pass a pydantic model, a TypedDict or a dataclass.")


def validators_of(cls: Any) -> dict[str, Any]:
    """Model validators for a composed state, which hold it to the source's own rules across fields."""
    names = [spec.name for spec in declarations_of(cls)]
    is_pydantic = hasattr(cls, "__pydantic_decorators__")
    early = rules_of(cls, ("before",)) if issubclass(cls, BaseModel) else []
    late = [*_post_init_of(cls), *(rules_of(cls, ("wrap", "after")) if is_pydantic else ())]

    def build(values: dict[str, Any]) -> Any:
        if issubclass(cls, BaseModel):
            return new_model(cls, dict(values), set(values))
        instance = object.__new__(cls)
        for name, value in values.items():
            object.__setattr__(instance, name, value)
        return instance

    def before(composed: Any, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        own = {key: value for key, value in data.items() if key in names or key not in composed.model_fields}
        others = {key: value for key, value in data.items() if key not in own}
        for rule in early:
            own = dict(rule(own, build))
        return own | others

    def after(state: Any) -> Any:
        if changed := changed_by(late, {name: state.__read__(name) for name in names}, build):
            state.__dict__.update(changed)
        return state

    found: dict[str, Any] = {"before": classmethod(before)} if early else {}
    found |= {"after": after} if late else {}
    return {mode: model_validator(mode=mode)(function) for mode, function in found.items()}  # type: ignore[call-overload]


def _post_init_of(cls: Any) -> list[Rule]:
    """A dataclass's `__post_init__` is its model validator, unless it needs an `InitVar`, which no state holds."""
    post_init = getattr(cls, "__post_init__", None)
    if post_init is None or len(inspect.signature(post_init).parameters) > 1:
        return []
    return [as_rule(post_init, "after")]


def unqualified(hint: Any) -> tuple[Any, list[Any]]:
    """A TypedDict key's type and metadata, without `NotRequired` and the like."""
    metadata: list[Any] = []
    while get_origin(hint) in (Annotated, Required, NotRequired, ReadOnly):
        hint, *more = get_args(hint)
        metadata = more + metadata
    return hint, metadata


def _of_pydantic(cls: Any, infos: dict[str, FieldInfo], config: ConfigDict) -> list[FieldSpec]:
    """The model's `str_` settings go with its fields, as constraints on each `str` in them."""
    text: dict[str, Any] = {key[4:]: value for key, value in config.items() if key.startswith("str_")}

    def constrained(annotation: Any) -> Any:
        if annotation is str:
            return Annotated[str, StringConstraints(**text)]
        return with_arguments(annotation, lambda _, arg: constrained(arg))

    specs = []
    for name, info in infos.items():
        if text:
            info = copy(info)
            if info.annotation is str:
                info.metadata = [StringConstraints(**text), *info.metadata]
            else:
                info.annotation = constrained(info.annotation)
        specs.append(FieldSpec(name, info, decorators_of(cls, name), config, (cls.__name__,)))
    return specs


def _of_attribute(cls: Any, field: dataclasses.Field[Any], hint: Any, lenient: bool) -> FieldSpec:
    spec = declaration(field.name, hint, dataclass_field(field), source=cls.__name__, lenient=lenient)
    return _starting_as_none(spec) if spec.required and not field.init else spec


def _of_key(cls: Any, name: str, hint: Any) -> FieldSpec:
    """A key has no default. With a reducer it starts empty, as in LangGraph; if it may be absent, it starts as None."""
    bare, metadata = unqualified(hint)
    if any(type(item).__name__ == "OmitFromSchema" and item.input and item.output for item in metadata):
        metadata.insert(0, Private)  # LangChain's `PrivateStateAttr`.
    spec = declaration(name, annotated(bare, *metadata), source=cls.__name__)
    if spec.required and spec.reducer and (empty := empty_of(spec.bare)) is not None:
        return _with_implied_default(spec, spec.annotation, empty)
    return _starting_as_none(spec) if spec.required and not is_required_key(cls, name, hint) else spec


def _starting_as_none(spec: FieldSpec) -> FieldSpec:
    return _with_implied_default(spec, union_of([spec.annotation, None]), None)


def _with_implied_default(spec: FieldSpec, annotation: Any, default: Any) -> FieldSpec:
    info = FieldInfo.from_annotated_attribute(annotated(annotation, spec.info), default)
    return dataclasses.replace(spec, info=info, implied_default=True)
