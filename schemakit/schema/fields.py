"""Everything that one field's declaration says."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, get_args, get_origin

from langchain_core.messages import AnyMessage, BaseMessage
from langgraph.channels import BaseChannel, BinaryOperatorAggregate, EphemeralValue, LastValue, UntrackedValue
from langgraph.channels.delta import DeltaChannel
from langgraph.managed.base import is_managed_value
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainValidator, WrapValidator, create_model
from pydantic.fields import FieldInfo
from typing_inspection.introspection import is_union_origin

from schemakit.errors import SchemaError
from schemakit.schema.markers import Key, Live, Marker, Owned, Private, Progress, Shared, Source, Tally
from schemakit.schema.plain.anything import ANY, MESSAGE, Anything, new_model
from schemakit.schema.plain.base import Misfit, SecretMisfit, Shape
from schemakit.schema.plain.containers import Items
from schemakit.schema.plain.infer import VALIDATORS, Inference, constraints_in
from schemakit.schema.plain.records import Constraints
from schemakit.schema.reducers import Reducer, holds, messages, twin_of

Lifetime = Literal["thread", "step", "run", "live"]
"""How long a value lasts. `step` and `run` come from LangGraph's `EphemeralValue` and `UntrackedValue`."""

Check = Callable[[Any, Mapping[str, Any]], Any]


@dataclass(eq=False, repr=False)
class FieldSpec:
    name: str
    info: FieldInfo
    decorators: tuple[Any, ...] = ()
    """The model's `@field_validator`s for this field, as `Annotated` items."""
    config: ConfigDict = field(default_factory=ConfigDict)
    sources: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        metadata = self.info.metadata
        self.annotation: Any = self.info.annotation
        self.markers = frozenset(item for item in metadata if isinstance(item, Marker))
        self.owner = next((item.by for item in metadata if isinstance(item, Owned)), None)
        self.tallies = next((item.marker for item in metadata if isinstance(item, Tally)), None)
        self.sources = next((item.names for item in metadata if isinstance(item, Source)), self.sources)
        self.managed = next((item for item in metadata if is_managed_value(item)), None)
        self.validators = (*(item for item in metadata if isinstance(item, VALIDATORS)), *self.decorators)
        self.reducer: Any = self._find_reducer()
        self.lifetime: Lifetime = self._find_lifetime()
        if self.lifetime == "live":
            self.markers |= {Live}
        self.live = self.lifetime == "live"
        self.stored = self.lifetime in ("thread", "step")
        self._check_declaration()

    def __repr__(self) -> str:
        return f"FieldSpec({self.name!r}, {type_name(self.annotation)})"

    @property
    def required(self) -> bool:
        return self.info.is_required() and not self.managed

    @cached_property
    def rules(self) -> frozenset[Any]:
        """The validators' functions, to tell whether a value has met them already."""
        return frozenset([*map(rule_of, self.validators), *_nested_rules(self.annotation)])

    @cached_property
    def shape(self) -> Shape:
        inference = self.inference
        try:
            return inference.field(self.annotation, self.info.metadata, self.info.default, validated=bool(self.rules))
        except Misfit as misfit:
            advice = "" if isinstance(misfit, SecretMisfit) else ". Mark the field Live and pass it through context="
            raise SchemaError(f"{self.sources[0]}.{misfit.at(self.name)}{advice}.") from None
        except NameError as error:
            raise SchemaError(f"the type of {self._where} cannot be resolved: {error}.") from error

    @cached_property
    def inference(self) -> Inference:
        return Inference(enum_values=self.config.get("use_enum_values", False))

    @cached_property
    def change_shape(self) -> Shape:
        """The shape of what is written to the reducer."""
        if self.reducer is messages:
            return Items(list, MESSAGE)
        shape = self.inference.shape(self.annotation)
        return shape if isinstance(self.reducer, Reducer) else Anything(self.inference.classes)

    @cached_property
    def narrows_messages(self) -> bool:
        return not all(item in (AnyMessage, BaseMessage, Any) for item in get_args(self.annotation))

    @cached_property
    def validate(self) -> Check:
        """Validates a whole value, as pydantic does."""
        return self._checker(self.annotation, [*self.info.metadata, *self.decorators], self.info.discriminator)

    @cached_property
    def validate_items(self) -> Check:
        """Validates the type and the items, and leaves out what concerns the whole field."""
        strictness = [item for item in self.info.metadata if type(item).__name__ == "Strict"]
        return self._checker(self.annotation, strictness, self.info.discriminator)

    @cached_property
    def validate_whole(self) -> Check:
        """Runs the validators of the whole field, and leaves out the items."""
        return self._checker(Any, self.validators)

    @cached_property
    def constraints(self) -> Constraints | None:
        declared = constraints_in(self.info.metadata)
        return Constraints(declared) if declared else None

    def _checker(self, annotation: Any, metadata: Sequence[Any], discriminator: Any = None) -> Check:
        """Validates by assignment to a model of this one field, so that a validator's `info.data` is the state."""
        name = self.name
        declared: dict[str, Any] = {name: Annotated[(annotation, FieldInfo(discriminator=discriminator), *metadata)]}
        config: Any = {**self.config, "frozen": False, "defer_build": False, "alias_generator": None}
        if config.get("extra") == "allow":
            config["extra"] = "forbid"
        model = create_model("State", __config__=config | {"protected_namespaces": ()}, **declared)
        assign = model.__pydantic_validator__.validate_assignment
        sees_state = bool(self.validators)

        def check(value: Any, state: Mapping[str, Any]) -> Any:
            holder = new_model(model, dict(state) if sees_state else {}, set())
            assign(holder, name, value)
            return holder.__dict__[name]

        return check

    @property
    def _where(self) -> str:
        return f"{self.sources[0]}.{self.name}"

    def _find_reducer(self) -> Any:
        found = [twin_of(each, self.annotation) for item in self.info.metadata if (each := reducer_in(item))]
        if any(other != found[0] for other in found):
            raise SchemaError(f"{self._where} has two reducers. Keep one.")
        return found[0] if found else None

    def _find_lifetime(self) -> Lifetime:
        if Live in self.markers or self.managed or _is_secret(self.annotation):
            return "live"
        for item in self.info.metadata:
            kind = item if isinstance(item, type) else type(item)
            if issubclass(kind, UntrackedValue):
                return "run"
            if issubclass(kind, EphemeralValue):
                return "step"
            if issubclass(kind, BaseChannel) and not (kind is LastValue or reducer_in(item)):
                raise SchemaError(f"{self._where} uses the channel {kind.__name__}. Give it a reducer instead.")
        return "thread"

    def _check_declaration(self) -> None:
        if self.live and (self.reducer or self.markers & {Progress, Key}):
            raise SchemaError(f"{self._where} is Live, so it is never written: it takes no reducer, Progress or Key.")
        if {Private, Shared} <= self.markers or {Private, Key} <= self.markers:
            raise SchemaError(f"{self._where} is Private, which hides it from a parent, so it cannot be Shared or Key.")
        if isinstance(self.reducer, Reducer):
            kind = self.reducer.kind
            if kind is not object and not holds(self.annotation, kind) and self.inference.shape(self.annotation) != ANY:
                found = type_name(self.annotation)
                raise SchemaError(f"{self._where} is {found}, but {self.reducer} reduces a {kind.__name__.lower()}.")
        elif self.reducer is not None and not _takes_two(self.reducer):
            raise SchemaError(f"the reducer of {self._where} must take two arguments, (old, new).")


@dataclass(frozen=True)
class _Batched:
    """A `DeltaChannel`'s reducer takes a list of writes."""

    reducer: Callable[[Any, Sequence[Any]], Any]

    def __call__(self, old: Any, new: Any) -> Any:
        return self.reducer(old, [new])


def annotated(annotation: Any, *metadata: Any) -> Any:
    """`Annotated` for a type that is known only at run time, with metadata that may be empty."""
    return Annotated[(annotation, *metadata)] if metadata else annotation


def reducer_in(item: Any) -> Any:
    """The reducer that an `Annotated` item gives, if it gives one."""
    if isinstance(item, BinaryOperatorAggregate):
        return item.operator
    if isinstance(item, DeltaChannel):
        return _Batched(item.reducer)
    is_pydantic = hasattr(item, "__get_pydantic_core_schema__") or type(item).__name__ == "deprecated"
    return item if callable(item) and not isinstance(item, type) and not is_pydantic else None


def decorators_of(model: type[BaseModel], name: str) -> tuple[Any, ...]:
    kinds: Any = {"before": BeforeValidator, "after": AfterValidator, "plain": PlainValidator, "wrap": WrapValidator}
    found = model.__pydantic_decorators__.field_validators.values()
    return tuple(kinds[each.info.mode](each.func) for each in found if {name, "*"} & set(each.info.fields))


def rule_of(validator: Any) -> Any:
    """A validator's function, the same whichever subclass it is bound to."""
    return getattr(validator.func, "__func__", validator.func)


def type_name(annotation: Any) -> str:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return type_name(args[0])
    if is_union_origin(origin):
        names = [type_name(arg) for arg in args]
        return "AnyMessage" if len(names) > 10 and "AIMessageChunk" in names else " | ".join(names)
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, args))}]"
    if origin and args:
        return f"{type_name(origin)}[{', '.join(map(type_name, args))}]"
    if annotation is type(None) or annotation is ...:
        return "..." if annotation is ... else "None"
    return getattr(annotation, "__name__", None) or repr(annotation)


def _nested_rules(annotation: Any) -> list[Any]:
    found = []
    for arg in get_args(annotation):
        found += [rule_of(arg)] if isinstance(arg, VALIDATORS) else _nested_rules(arg)
    return found


def _is_secret(annotation: Any) -> bool:
    origin = get_origin(annotation)
    if origin is Annotated or is_union_origin(origin):
        return any(map(_is_secret, get_args(annotation)))
    return isinstance(cls := origin or annotation, type) and hasattr(cls, "get_secret_value")


def _takes_two(reducer: Any) -> bool:
    try:
        inspect.signature(reducer).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # A built-in such as `max` has no signature to read.
        pass
    return True
