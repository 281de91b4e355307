"""Reading declarations: their annotations, their metadata and aliases, and the names that they refer to."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, NotRequired, Required, Union, get_args, get_origin

from annotated_types import Ge, Gt, Le, Lt, MaxLen, MinLen, MultipleOf
from pydantic import (
    AfterValidator,
    AllowInfNan,
    BeforeValidator,
    InstanceOf,
    PlainValidator,
    SerializeAsAny,
    SkipValidation,
    WrapValidator,
)
from pydantic.fields import FieldInfo
from typing_extensions import Format, ReadOnly, get_annotations, get_type_hints
from typing_inspection.introspection import is_union_origin

from schemakit.schema.internals import has_resolved_fields, rebuild

VALIDATORS = (AfterValidator, BeforeValidator, PlainValidator, WrapValidator)
_NO_CONVERSION: Any = (AfterValidator, BeforeValidator, WrapValidator, InstanceOf, SerializeAsAny, SkipValidation)
_BOUNDS = (Gt, Ge, Lt, Le, MinLen, MaxLen, MultipleOf, AllowInfNan)


def annotated(annotation: Any, *metadata: Any) -> Any:
    """`Annotated` for a type that is known only at run time, with metadata that may be empty."""
    return Annotated[(annotation, *metadata)] if metadata else annotation


def union_of(members: Iterable[Any]) -> Any:
    return Union[tuple(members)]  # noqa: UP007


def flattened(metadata: Iterable[Any]) -> Iterator[Any]:
    """`Annotated` items, with `Field(...)` and other groups taken apart."""
    for item in metadata:
        if isinstance(item, FieldInfo):
            yield from flattened(item.metadata)
        elif hasattr(item, "__is_annotated_types_grouped_metadata__"):  # Checking the protocol is far slower.
            yield from flattened(item)
        else:
            yield item


def constraints_in(metadata: Iterable[Any]) -> list[Any]:
    names = ("pattern", "max_digits", "decimal_places")
    return [m for m in flattened(metadata) if isinstance(m, _BOUNDS) or any(getattr(m, n, None) for n in names)]


def unwrapped(annotation: Any) -> tuple[Any, list[Any]]:
    """A type, and what is said of its whole value inside an `Optional` or an alias.

    `Annotated[int, Ge(0)] | None` gives `int | None` and `[Ge(0)]`.
    """
    if type(annotation) is type:
        return annotation, []
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        bare, metadata = unwrapped(args[0])
        tags = [item for item in args[1:] if getattr(item, "discriminator", None)]
        return annotated(bare, *tags), [*metadata, *(item for item in args[1:] if item not in tags)]
    if is_union_origin(origin) and len(present := [arg for arg in args if arg is not type(None)]) == 1:
        bare, metadata = unwrapped(present[0])
        return union_of([bare, None]), metadata
    if hasattr(origin or annotation, "__value__"):
        value = resolved(origin or annotation)
        bare, metadata = unwrapped(value[args] if args and getattr(value, "__parameters__", ()) else value)
        return (bare, metadata) if metadata or not get_args(bare) else (annotation, [])
    return annotation, []


def members_of(annotation: Any) -> list[Any]:
    """The alternatives that a type allows apart from None, without their metadata."""
    if type(annotation) is type:
        return [] if annotation is type(None) else [annotation]
    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return members_of(args[0])
    if is_union_origin(origin):
        return [member for arg in args for member in members_of(arg)]
    if hasattr(origin, "__value__"):
        return members_of(resolved(origin))
    if hasattr(origin, "__supertype__"):
        return members_of(origin.__supertype__)
    return [annotation]


def with_arguments(annotation: Any, change: Callable[[int, Any], Any]) -> Any:
    """A union or container type with each of its arguments changed. Any other type is left as it is."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return annotated(change(0, args[0]), *args[1:])
    if not (args and isinstance(origin, type)) and not is_union_origin(origin):
        return annotation
    changed = tuple(change(at, arg) for at, arg in enumerate(args))
    return annotation if changed == args else union_of(changed) if is_union_origin(origin) else origin[changed]


def is_required_key(cls: Any, name: str, hint: Any) -> bool:
    """Read from the hint first, since `__required_keys__` is wrong under postponed annotations."""
    while get_origin(hint) in (Annotated, ReadOnly):
        hint = get_args(hint)[0]
    return get_origin(hint) is Required or (get_origin(hint) is not NotRequired and name in cls.__required_keys__)


def own_annotations(cls: type) -> dict[str, Any]:
    """Those that the class itself declares. From Python 3.14, reading them evaluates them, which may be too early."""
    return get_annotations(cls, format=Format.FORWARDREF)


def hints_of(cls: Any) -> dict[str, Any]:
    return get_type_hints(cls, localns=names_near(cls), include_extras=True)


def resolved(alias: Any) -> Any:
    """What a type alias stands for."""
    holder = type("Holder", (), {"__annotations__": {"value": alias.__value__}})
    module = sys.modules.get(alias.__module__)
    return get_type_hints(holder, vars(module) if module else {}, {alias.__name__: alias}, include_extras=True)["value"]


def complete(model: Any, *, again: bool = False) -> None:
    """Resolve a pydantic model's forward references, or raise `NameError`."""
    if again or not has_resolved_fields(model):
        rebuild(model, names_near(model), force=again)


def names_near(cls: Any) -> dict[str, Any]:
    """What a class's annotations may name beside its module's globals. A class in a function sees its locals."""
    names = {name: member for name, member in vars(cls).items() if inspect.isclass(member) and name[0] != "_"}
    function = cls.__qualname__.rpartition(".<locals>.")[0]
    frame = inspect.currentframe() if function else None
    while frame and (frame.f_code.co_qualname, frame.f_globals.get("__name__")) != (function, cls.__module__):
        frame = frame.f_back
    parameters = {each.__name__: each for each in getattr(cls, "__type_params__", ())}
    return {**(frame.f_locals if frame else {}), **parameters, **names, cls.__name__: cls}


def dataclass_field(field: dataclasses.Field[Any]) -> FieldInfo:
    if isinstance(field.default, FieldInfo):
        return field.default
    if field.default_factory is not dataclasses.MISSING:
        return FieldInfo(default_factory=field.default_factory)
    return FieldInfo() if field.default is dataclasses.MISSING else FieldInfo(default=field.default)


def converts(item: Any) -> bool:
    """Whether an `Annotated` item teaches pydantic to read a type that it does not know."""
    return hasattr(item, "__get_pydantic_core_schema__") and not isinstance(item, _NO_CONVERSION)


def transforms(item: Any) -> bool:
    return (
        isinstance(item, VALIDATORS) or converts(item) or any(getattr(item, n, None) for n in ("to_lower", "to_upper"))
    )


def may_transform(cls: Any, name: str) -> bool:
    """Whether code of the class may change a field after its constraints were checked."""
    if getattr(cls, "__pydantic_post_init__", None) or hasattr(cls, "__post_init__"):
        return True
    if (found := getattr(cls, "__pydantic_decorators__", None)) is None:
        return False
    of_fields = (*found.field_validators.values(), *found.validators.values())
    return bool(found.model_validators or found.root_validators) or any(
        {name, "*"} & {*v.info.fields} for v in of_fields
    )
