"""Everything that one field's declaration says."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, get_args, get_origin

from annotated_types import Ge, Gt, Le, Lt, MaxLen, MinLen
from langchain_core.messages import AnyMessage, BaseMessage
from langgraph.channels import BaseChannel, BinaryOperatorAggregate, EphemeralValue, LastValue, UntrackedValue
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.graph.message import add_messages
from langgraph.managed.base import is_managed_value
from pydantic import ConfigDict, PydanticUserError, Strict
from pydantic.fields import FieldInfo
from typing_inspection.introspection import is_union_origin

from schemakit.errors import SchemaError
from schemakit.schema.codec.anything import MESSAGE, MESSAGE_CLASSES, Anything
from schemakit.schema.codec.base import USE_LIVE, Misfit, SecretMisfit, Shape
from schemakit.schema.codec.containers import Items
from schemakit.schema.codec.infer import Inference, fixed_default
from schemakit.schema.codec.unions import one_of
from schemakit.schema.codec.wrappers import Constraints
from schemakit.schema.hints import VALIDATORS, annotated as annotated, constraints_in, members_of, unwrapped
from schemakit.schema.markers import Key, Lenient, Live, Marker, Owned, Private, Progress, Shared, Source, Tally
from schemakit.schema.reducers import Reducer, messages, twin_of, unfit_for
from schemakit.schema.validators import Check, checker, rule_of, rules_in
from schemakit.signatures import signature_of

Lifetime = Literal["thread", "step", "run", "live"]
"""How long a value lasts. `step` and `run` come from LangGraph's `EphemeralValue` and `UntrackedValue`."""


class Unresolved(SchemaError):
    """The error for an annotation that names a class that is not defined, or not yet."""


@dataclass(eq=False, repr=False)
class FieldSpec:
    """One field of a state. Beside the attributes below, it has its `annotation`, `reducer` and `markers`."""

    name: str
    """The field's name."""
    info: FieldInfo
    """Pydantic's description of it, with its default and constraints."""
    decorators: tuple[Any, ...] = ()
    """The model's `@field_validator`s for this field, as `Annotated` items."""
    config: ConfigDict = field(default_factory=ConfigDict)
    sources: tuple[str, ...] = ()
    """The names of the classes and engines that declared it."""
    implied_default: bool = False
    """Whether the default only stands in for one that the source has no way to give."""
    channel: BaseChannel[Any, Any, Any] | None = None
    """For a field of a plain class that is a graph's state, the channel that LangGraph would give it."""
    lenient: bool = False
    """Whether that class's hints promise nothing, as those of a TypedDict or a dataclass."""

    def __post_init__(self) -> None:
        self.annotation: Any = self.info.annotation
        self.bare, inner = unwrapped(self.annotation)
        metadata = self.metadata = [*inner, *self.info.metadata]
        """All that is said of the whole value, in an `Optional` or an alias too. `bare` is the type without it."""
        self.markers: frozenset[Marker] = frozenset()
        self.owner: str | None = None
        self.tallies: Marker | None = None
        self.managed: Any = None
        self.reducer: Any = None
        self.validators: tuple[Any, ...] = ()
        for item in metadata:
            self._read(item)
        self.validators += self.decorators
        self.lenient |= Lenient in self.markers
        if self.channel is not None and not self.markers:  # LangGraph says which of the callables is the reducer.
            self.reducer = twin_of(reducer_in(self.channel), self.bare)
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
        """Whether the field has no default."""
        return self.info.is_required() and not self.managed

    @property
    def validates_default(self) -> bool:
        return bool(self.info.validate_default or self.config.get("validate_default"))

    @cached_property
    def rules(self) -> frozenset[Any]:
        """What tells whether a value has been validated already: the validators' functions.

        With them go the constraints, which cannot be checked again on what a validator has transformed.
        """
        found = [*map(rule_of, self.validators), *rules_in(self.annotation)]
        declared = constraints_in(self.metadata) if found else []
        return frozenset([*found, *map(repr, declared)])

    @cached_property
    def kind(self) -> tuple[object, ...] | None:
        """Equal for fields that take the same writes in the same way. None if the whole value has checks of its own."""
        if self.constraints or self.validators or not self.stored:
            return None
        return self.annotation, self.config, self.lenient, self.reducer

    @cached_property
    def shape(self) -> Shape:
        default = fixed_default(self.info)
        try:
            bare = list[BaseMessage] if self.lenient and self.reducer is messages else self.bare
            return self.inference.field(bare, self.metadata, default, validated=bool(self.validators))
        except Misfit as misfit:
            advice = "" if isinstance(misfit, SecretMisfit) else f"; {USE_LIVE}"
            raise SchemaError(f"{self.sources[0]}.{misfit.at(self.name)}{advice}.") from None
        except NameError as error:
            raise Unresolved(f"the type of {self._where} refers to {error.name!r}, which is not defined.") from error

    @cached_property
    def inference(self) -> Inference:
        return Inference(
            enum_values=self.config.get("use_enum_values", False), whole_states=not self.owner, lenient=self.lenient
        )

    @cached_property
    def change_shape(self) -> Shape:
        """The shape of what is written to the reducer."""
        if self.reducer is messages:
            own = [kind for kind in self._item_types if kind not in (*MESSAGE_CLASSES, BaseMessage, Any)]
            own = [] if self.lenient else own
            return Items(list, one_of([MESSAGE, *map(self.inference.shape, own)]))
        if isinstance(self.reducer, Reducer):
            return self.inference.shape(self.bare)
        _ = self.shape  # Building it notes the classes that a write may hold.
        return Anything(self.inference.classes)

    @cached_property
    def collection_shape(self) -> Shape | None:
        """For a list, dict or set whose items can be checked one by one, the shape of any number of them."""
        members = [get_origin(member) or member for member in members_of(self.bare)]
        if self.rules or len(members) != 1 or members[0] not in (list, dict, set, Sequence, Mapping, Any):
            return None
        return self.change_shape if self.reducer is messages else self.inference.shape(self.bare)

    @cached_property
    def converts_iterators(self) -> bool:
        """Whether validation could run an iterator to its end, to make a collection of it."""
        kinds = (get_origin(member) or member for member in members_of(self.bare))
        return any(isinstance(kind, type) and issubclass(kind, Sequence | Set) for kind in kinds)

    @cached_property
    def narrows_messages(self) -> bool:
        return not self.lenient and not (
            {*self._item_types} & {BaseMessage, Any} or {*self._item_types} >= {*members_of(AnyMessage)}
        )

    @cached_property
    def validate(self) -> Check:
        """Validates a whole value, as pydantic does."""
        return self._checker(self.annotation, [*self.info.metadata, *self.decorators], self.info.discriminator)

    @cached_property
    def validate_items(self) -> Check:
        """Validates the type and the items, and leaves out what concerns the whole field."""
        strictness = [item for item in self.metadata if isinstance(item, Strict)]
        return self._checker(self.bare, strictness, self.info.discriminator)

    def validate_write(self, value: Any, state: Mapping[str, Any]) -> Any:
        """Validates what is written. Only a call builds the validator, which a lenient field may never need."""
        return (self.validate_items if self.reducer else self.validate)(value, state)

    @cached_property
    def validate_whole(self) -> Check:
        """Runs the validators of the whole field, and leaves out the items."""
        return self._checker(Any, self.validators)

    @cached_property
    def constraints(self) -> Constraints | None:
        declared = constraints_in(self.metadata)
        return Constraints(declared) if declared else None

    def check_type(self) -> None:
        """Refuse a type that cannot be stored or validated now, not at the first write."""
        if not self.stored or self.lenient or self._is_made_of(_is_basic):
            return
        _ = self.shape
        if not (self.owner or self.reducer is messages or self._is_made_of(_is_basic_or_model)):
            _ = self.validate_items if self.reducer else self.validate

    def _checker(self, annotation: Any, metadata: Sequence[Any], discriminator: Any = None) -> Check:
        metadata = [FieldInfo(discriminator=discriminator), *metadata]
        try:
            return checker(self.name, annotation, metadata, self.config, self.inference.classes)
        except PydanticUserError as error:
            raise SchemaError(f"pydantic cannot validate {self._where}: {error.message}") from error

    def _is_made_of(self, is_safe: Callable[[Any], bool]) -> bool:
        """Whether the declaration is too routine to fail, so that its check can wait for the first write."""
        inert = (Marker, Source, Reducer, Gt, Ge, Lt, Le, MinLen, MaxLen)
        plain = not self.decorators and self.info.discriminator is None
        return plain and all(isinstance(item, inert) for item in self.metadata) and _holds_only(is_safe, self.bare)

    @property
    def _item_types(self) -> list[Any]:
        return [kind for each in members_of(self.bare) for kind in members_of((*get_args(each), Any)[0])]

    @property
    def _where(self) -> str:
        return f"{self.sources[0]}.{self.name}"

    def _read(self, item: Any) -> None:
        match item:
            case Source(names):
                self.sources = names
            case Marker():
                self.markers |= {item}
            case Owned(by):
                self.owner = self.owner or by
            case Tally(marker):
                self.tallies = marker
            case _ if isinstance(item, VALIDATORS):
                self.validators += (item,)
            case _ if is_managed_value(item):
                self.managed = item
            case _ if reducer := reducer_in(item):
                if self.reducer not in (None, twin := twin_of(reducer, self.bare)):
                    raise SchemaError(f"{self._where} has two reducers. Keep one.")
                self.reducer = twin

    def _find_lifetime(self) -> Lifetime:
        if Live in self.markers or self.managed or _is_secret(self.annotation):
            return "live"
        for item in (item for item in self.metadata if type(item) not in (Marker, Source)):
            kind = item if isinstance(item, type) else type(item)
            if issubclass(kind, BaseChannel) and not getattr(item, "guard", True):
                self.reducer = _latest
            if issubclass(kind, UntrackedValue):
                return "run"
            if issubclass(kind, EphemeralValue):
                return "step"
            if issubclass(kind, BaseChannel) and not (kind is LastValue or reducer_in(item)):
                self.reducer = ByChannel(item(self.annotation) if item is kind else item)
        return "thread"

    def _check_declaration(self) -> None:
        if self.live and (self.reducer or self.markers & {Progress, Key}):
            raise SchemaError(f"{self._where} is Live, so it is never written: it takes no reducer, Progress or Key.")
        if {Private, Shared} <= self.markers or {Private, Key} <= self.markers:
            raise SchemaError(f"{self._where} is Private, which hides it from a parent, so it cannot be Shared or Key.")
        if isinstance(self.reducer, Reducer):
            if (reason := unfit_for(self.reducer, self.bare)) and not self.lenient:
                raise SchemaError(f"{self._where} is {type_name(self.annotation)}, but {reason}")
        elif self.reducer is not None and not _takes_two(self.reducer):
            raise SchemaError(f"the reducer of {self._where} must take two arguments, (old, new).")


@dataclass(frozen=True)
class Batched:
    """A `DeltaChannel`'s reducer, which takes a list of writes, as one that takes a single write."""

    reducer: Callable[[Any, Sequence[Any]], Any]

    def __call__(self, old: Any, new: Any) -> Any:
        return self.reducer(old, [new])


@dataclass(frozen=True)
class ByChannel:
    """In place of a reducer, a channel of LangGraph's that takes all of a step's writes at once, such as a `Topic`."""

    channel: BaseChannel[Any, Any, Any]

    def __call__(self, old: object, new: object) -> object:
        raise TypeError("a channel is updated with a step's writes, not with one")


def _latest(old: object, new: object) -> object:
    return new


def reducer_in(item: Any) -> Any:
    """The reducer that an `Annotated` item gives, if it gives one."""
    if isinstance(item, BinaryOperatorAggregate):
        return item.operator
    if item is TranscriptChannel or isinstance(item, TranscriptChannel):
        return add_messages
    if isinstance(item, DeltaChannel):
        return Batched(item.reducer)
    is_pydantic = hasattr(item, "__get_pydantic_core_schema__") or type(item).__name__ == "deprecated"
    return item if callable(item) and not isinstance(item, type) and not is_pydantic else None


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


def _holds_only(is_safe: Callable[[Any], bool], annotation: Any) -> bool:
    if is_safe(annotation):
        return True
    origin, args = get_origin(annotation), get_args(annotation)
    is_container = (origin, len(args)) in ((list, 1), (set, 1), (dict, 2))
    return (is_container or is_union_origin(origin)) and all(_holds_only(is_safe, arg) for arg in args)


def _is_basic(annotation: Any) -> bool:
    return annotation in (str, int, float, bool, type(None), Any)


def _is_basic_or_model(annotation: Any) -> bool:
    return _is_basic(annotation) or getattr(annotation, "__pydantic_complete__", False)


def _is_secret(annotation: Any) -> bool:
    return any(hasattr(member, "get_secret_value") for member in members_of(annotation))


def _takes_two(reducer: Any) -> bool:
    try:
        signature_of(reducer).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # A built-in such as `max` has no signature to read.
        pass
    return True
