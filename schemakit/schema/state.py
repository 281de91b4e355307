"""The base of every state."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from dataclasses import is_dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NoReturn, Self, TypeVar, Unpack

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema

from schemakit.engine.engine import Engine
from schemakit.errors import SchemaError, suggest
from schemakit.schema.channels import annotation_for_langgraph, deferred_annotation
from schemakit.schema.display import NotebookTable
from schemakit.schema.fields import FieldSpec, Unresolved
from schemakit.schema.hints import complete, own_annotations
from schemakit.schema.internals import has_resolved_fields, new_model
from schemakit.schema.layout import Layout
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.loan import Lend
from schemakit.schema.markers import RUNTIME, Live, Owned
from schemakit.schema.readonly import read_only, refuse_mutation

ByRuntime = Owned(RUNTIME)

_STORAGE = vars(BaseModel)["__dict__"]
_held: Callable[[BaseModel], dict[str, Any]] = _STORAGE.__get__
_ALL_READ: tuple[dict[str, Any], None] = ({}, None)

_settling: ContextVar[tuple[type, ...]] = ContextVar("settling", default=())
"""The classes whose layouts are being built. Pydantic's hooks ask for them again meanwhile."""


S = TypeVar("S", bound="StateSchema")


class StateSchema(BaseModel):
    """The base class of typed states: a frozen pydantic model whose fields may have reducers and markers.

    The class keyword `version` numbers its stored form: `class Review(StateSchema, version=2)`. A field is read as
    `state.name` or `state["name"]`.
    """

    # The values that are known to have passed validation, which `model_copy(update=...)` skips.
    # And in a state that was lent, the values that it stands for, with the function that lends them.
    __slots__ = ("__unread__", "__validated__")

    model_config = ConfigDict(
        frozen=True, extra="forbid", populate_by_name=True, arbitrary_types_allowed=True, defer_build=True
    )

    engines: Annotated[Mapping[str, Engine[Any]], Live, ByRuntime] = {}
    """The run's engines, by name. The runtime fills it."""

    if TYPE_CHECKING:
        __state_version__: ClassVar[int]
        __declared__: ClassVar[frozenset[str]]
        __layout__: ClassVar[Layout]
        __validated__: ClassVar[dict[str, Any]]
    else:
        __state_version__ = 1
        __declared__ = frozenset({"engines"})

    def __init_subclass__(cls, version: int | None = None, **kwargs: Unpack[ConfigDict]) -> None:
        super().__init_subclass__(**kwargs)
        if version is not None and (type(version) is not int or version < 1):
            raise SchemaError(f"the version of {cls.__name__} must be a whole number from 1, not {version!r}.")
        cls.__declared__ = frozenset(own_annotations(cls))
        cls.__state_version__ = version or max(getattr(base, "__state_version__", 1) for base in cls.__bases__)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if has_resolved_fields(cls):
            _try_to_settle(cls)
        if "__layout__" not in vars(cls):
            later = {name: deferred_annotation(partial(_spec_of, cls, name)) for name in cls.model_fields}
            cls.__annotations__ = own_annotations(cls) | later

    @classmethod
    def __pydantic_on_complete__(cls) -> None:
        _try_to_settle(cls)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler, /) -> CoreSchema:
        """Another model may use this one first, and its dumps must leave out the live fields too."""
        refuse_dataclass(cls)
        _try_to_settle(cls)
        return handler(source)

    @classmethod
    def field_specs(cls) -> Mapping[str, FieldSpec]:
        """Describe the fields.

        Returns:
            Each field's type, reducer, markers and sources, by name.
        """
        return layout_of(cls).fields

    @classmethod
    def input_model(cls) -> type[BaseModel]:
        """Derive the model of a run's input.

        Returns:
            A pydantic model of the fields that the input may set.
        """
        return layout_of(cls).input_model

    @classmethod
    def output_model(cls) -> type[BaseModel]:
        """Derive the model of a run's output.

        Returns:
            A pydantic model of the fields that a run returns.
        """
        return layout_of(cls).output_model

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"{type(self).__name__} has no value for {name!r}. {suggest(name, self.__peek__())}")
        return self.__read__(name)

    def __contains__(self, name: object) -> bool:
        return name in _held(self) or name in _unread(self)[0]

    def get(self, name: str, default: Any = None) -> Any:
        """Read a field by name, as from a dict.

        Args:
            name: The field's name.
            default: What to return if the state has no such field.

        Returns:
            The field's value, or `default`.
        """
        return self.__read__(name) if name in self else default

    def __read__(self, name: str) -> Any:
        """A field's value. A state that a task is given fetches it when it is first read."""
        if name not in (held := _held(self)) and name in (unread := _unread(self))[0]:
            self.__validated__[name] = held.setdefault(name, unread[1](name, unread[0][name]))
        return held.get(name)

    def __peek__(self) -> dict[str, Any]:
        """All fields, without fetching any. Nothing may change what this gives."""
        return _unread(self)[0] | _held(self)

    def __clone__(self, objects: bool) -> Self:
        return copied_by(self, lambda name, value: clone(value, objects=objects))

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy the state, as pydantic does.

        Args:
            update: Values to replace in the copy. They are not validated here.
            deep: Whether to copy the values too. Live values are never copied.

        Returns:
            The copy.
        """
        if deep or not (update or {}).keys() <= type(self).model_fields.keys():
            return super().model_copy(update=update, deep=deep)
        _held(twin := self.__copy__()).update(update or {})
        twin.__pydantic_fields_set__.update(update or ())
        return twin

    @model_validator(mode="after")
    def _seal_fields(self) -> Self:
        held = self.__dict__
        held.update({name: read_only(held[name], name) for name in layout_of(type(self)).held if name in held})
        object.__setattr__(self, "__validated__", held.copy())
        return self

    def _without_live(self) -> dict[str, Any]:
        held = layout_of(type(self)).held
        return {name: value for name, value in self.__dict__.items() if name in held}

    def __iter__(self) -> Any:
        return iter(self._without_live().items())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StateSchema):
            return NotImplemented
        return _unparametrised(self) is _unparametrised(other) and self._without_live() == other._without_live()

    def __hash__(self) -> int:
        return hash(tuple(sorted(self._without_live().items())))

    def __copy__(self) -> Self:
        others = (copy(self.__pydantic_extra__), copy(self.__pydantic_private__))
        twin: Self = new_model(type(self), _held(self).copy(), self.__pydantic_fields_set__.copy(), *others)
        object.__setattr__(twin, "__validated__", getattr(self, "__validated__", {}).copy())
        object.__setattr__(twin, "__unread__", _unread(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        live = (self.__dict__.get(name) for name in layout_of(type(self)).live)
        return super().__deepcopy__((memo or {}) | {id(value): value for value in live})

    def __getstate__(self) -> dict[Any, Any]:
        return super().__getstate__() | {"__dict__": dict.fromkeys(layout_of(type(self)).live) | self._without_live()}

    if not TYPE_CHECKING:  # A type checker would take these to mean that any attribute can be set.

        @property
        def __dict__(self) -> dict[str, Any]:
            """Pydantic dumps, compares and prints a model through this, so it fetches every field."""
            held, (unread, _) = _held(self), _unread(self)
            if not unread.keys() <= held.keys():
                ordered = {name: self.__read__(name) for name in type(self).model_fields if name in self} | held
                held.clear()
                held.update(ordered)
            return held

        @__dict__.setter
        def __dict__(self, values: dict[str, Any]) -> None:
            _STORAGE.__set__(self, values)

        def __getattr__(self, name: str) -> Any:
            if name[0] != "_" and name in _unread(self)[0]:
                return self.__read__(name)
            if name == "keys":  # For `{**state}`. A method would be in the way of a field of that name.
                return lambda: [name for name in self.__peek__() if name in layout_of(type(self)).held]
            return super().__getattr__(name)

        def __setattr__(self, name: str, value: Any) -> NoReturn:
            if name in self.__private_attributes__:
                return super().__setattr__(name, value)
            return refuse_mutation(name)

        def __delattr__(self, name: str) -> NoReturn:
            refuse_mutation(name)


def _unread(state: StateSchema) -> tuple[dict[str, Any], Any]:
    try:
        return object.__getattribute__(state, "__unread__")  # type: ignore[no-any-return]
    except AttributeError:
        return _ALL_READ


def copied_by(state: S, lend: Lend, *, later: Container[str] = ()) -> S:
    """A copy with what `lend` makes of each stored field: at once, or on reading if it is unread or in `later`."""
    live, twin = layout_of(type(state)).live, state.__copy__()
    held, valid = _held(twin), validated_fields(state)
    unread = _unread(state)[0] | {name: held.pop(name) for name in list(held) if name in later}
    held.update({name: lend(name, value) for name, value in held.items() if name not in live})
    object.__setattr__(twin, "__validated__", {name: held[name] for name in valid & held.keys()})
    object.__setattr__(twin, "__unread__", (unread, lend))
    return twin


def lent_anew(state: S, lend: Lend) -> S:
    """The same for a state that nothing will change, so that its reader pays only for the fields that it reads."""
    valid, live = validated_fields(state), layout_of(type(state)).live
    return copied_by(state, lend, later={name for name in valid - live.keys() if not hasattr(type(state), name)})


def validated_fields(state: StateSchema) -> set[str]:
    """Of the fields that have been read, those that hold a value which has passed validation."""
    known = getattr(state, "__validated__", {})
    return {name for name, value in _held(state).items() if name in known and known[name] is value}


def lent_from(state: StateSchema) -> Any:
    """The function that lends the state its values, or None if it has its own."""
    return _unread(state)[1]


def layout_of(cls: Any) -> Layout:
    layout: Layout | None = getattr(cls, "__dict__", {}).get("__layout__")
    if layout is not None:
        return layout
    if not (isinstance(cls, type) and issubclass(cls, StateSchema)):
        raise SchemaError(
            f"{getattr(cls, '__name__', cls)!r} is not a StateSchema. Subclass StateSchema, or compose one from it: "
            "SchemaComposer(name).add_fields_from_model(cls).build()."
        )
    token = _settling.set((*_settling.get(), cls))
    try:
        return _settle(cls)
    except NameError as error:
        raise Unresolved(f"{cls.__name__} refers to {error.name!r}, which is not defined.") from error
    finally:
        _settling.reset(token)


def refuse_dataclass(cls: type) -> None:
    if is_dataclass(cls):
        raise SchemaError(f"{cls.__name__} is a StateSchema, and so a model already: remove its @dataclass.")


def _settle(cls: Any) -> Layout:
    """Read the class's declarations, and make pydantic and LangGraph agree with them."""
    bases = [layout_of(base) for base in cls.__bases__ if issubclass(base, StateSchema)]
    complete(cls)
    layout = Layout(cls)
    deferred = own_annotations(cls).keys() - cls.__declared__
    inherited = bases[0].fields if len(cls.__bases__) == 1 and bases and not deferred else {}
    fresh = {name: annotation_for_langgraph(s) for name, s in layout.fields.items() if inherited.get(name) is not s}
    cls.__annotations__, cls.__layout__ = own_annotations(cls) | fresh, layout
    if cls.__pydantic_complete__:  # Its serialiser was built before the live fields were excluded.
        complete(cls, again=True)
    return layout


def _try_to_settle(cls: type) -> None:
    if cls not in _settling.get():
        with suppress(Unresolved):  # A class that it names may be defined further down.
            layout_of(cls)


def _spec_of(cls: type, name: str) -> FieldSpec:
    return layout_of(cls).fields[name]


def _unparametrised(state: BaseModel) -> type:
    return state.__pydantic_generic_metadata__["origin"] or type(state)


StateSchema._repr_html_ = NotebookTable()  # type: ignore[attr-defined]  # Pydantic would take it for a private attribute.
layout_of(StateSchema)
