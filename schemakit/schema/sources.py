"""Reading field declarations out of pydantic models, TypedDicts and dataclasses."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin

from pydantic import BaseModel, ConfigDict, PydanticUndefinedAnnotation, StringConstraints
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined
from typing_extensions import ReadOnly, get_type_hints, is_typeddict

from schemakit.errors import SchemaError
from schemakit.schema.fields import FieldSpec, decorators_of
from schemakit.schema.merging import relabelled
from schemakit.schema.plain.anything import new_model
from schemakit.schema.plain.infer import dataclass_field, is_required_key
from schemakit.schema.reducers import empty_of
from schemakit.schema.rules import rules_of
from schemakit.schema.state import StateSchema, layout_of


def declaration(name: str, annotation: Any, default: Any = PydanticUndefined, *, source: str) -> FieldSpec:
    """`default` may be a `Field(...)`."""
    return FieldSpec(name, FieldInfo.from_annotated_attribute(annotation, default), sources=(source,))


def declarations_of(cls: Any) -> list[FieldSpec]:
    try:
        if isinstance(cls, type) and issubclass(cls, StateSchema):
            return list(layout_of(cls).fields.values())
        if isinstance(cls, type) and issubclass(cls, BaseModel):
            cls.model_rebuild()
            return _of_pydantic(cls, cls.model_fields, cls.model_config)
        if hasattr(cls, "__pydantic_fields__"):
            return _of_pydantic(cls, cls.__pydantic_fields__, cls.__pydantic_config__)
        if is_typeddict(cls):
            return [_of_key(cls, name, hint) for name, hint in get_type_hints(cls, include_extras=True).items()]
        if isinstance(cls, type) and dataclasses.is_dataclass(cls):
            hints = get_type_hints(cls, include_extras=True)
            found = dataclasses.fields(cls)
            return [declaration(f.name, hints[f.name], dataclass_field(f), source=cls.__name__) for f in found]
    except (NameError, PydanticUndefinedAnnotation) as error:
        raise SchemaError(f"{cls.__name__} has an annotation that cannot be resolved: {error}.") from error
    raise SchemaError(f"{cls!r} has no fields to take. Pass a pydantic model, a TypedDict or a dataclass.")


def rule_across(cls: Any) -> Callable[[Any], Any] | None:
    """A model validator for the composed state that holds it to the source's own rules across fields."""
    names = [spec.name for spec in declarations_of(cls)]
    rules = rules_of(cls) if issubclass(cls, BaseModel) else []
    if not rules and not hasattr(cls, "__post_init__"):
        return None

    def check(state: Any) -> Any:
        values = {name: state.get(name) for name in names}
        for rule in rules:
            rule(values, lambda given: new_model(cls, dict(given), set(given)))
        if not rules:
            cls(**{field.name: values[field.name] for field in dataclasses.fields(cls) if field.init})
        return state

    return check


def unqualified(hint: Any) -> tuple[Any, list[Any]]:
    """A TypedDict key's type and metadata, without `NotRequired` and the like."""
    metadata: list[Any] = []
    while get_origin(hint) in (Annotated, Required, NotRequired, ReadOnly):
        hint, *more = get_args(hint)
        metadata = more + metadata
    return hint, metadata


def _of_pydantic(cls: Any, infos: dict[str, FieldInfo], config: ConfigDict) -> list[FieldSpec]:
    text: dict[str, Any] = {key[4:]: value for key, value in config.items() if key.startswith("str_")}
    specs = [FieldSpec(name, info, decorators_of(cls, name), config, (cls.__name__,)) for name, info in infos.items()]
    return [
        relabelled(spec, cls.__name__, add=[StringConstraints(**text)]) if text and spec.annotation is str else spec
        for spec in specs
    ]


def _of_key(cls: Any, name: str, hint: Any) -> FieldSpec:
    """A key has no default. With a reducer it starts empty, as in LangGraph; if it may be absent, it starts as None."""
    bare, metadata = unqualified(hint)
    spec = declaration(name, Annotated[(bare, FieldInfo(), *metadata)], source=cls.__name__)
    if spec.required and spec.reducer and (empty := empty_of(bare)) is not None:
        return declaration(name, Annotated[(bare, *metadata)], empty, source=cls.__name__)
    if spec.required and not is_required_key(cls, name, hint):
        return declaration(name, Annotated[(bare | None, FieldInfo(), *metadata)], None, source=cls.__name__)
    return spec
