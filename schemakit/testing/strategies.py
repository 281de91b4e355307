"""Hypothesis strategies for a state's values, and for writes to it."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, TypeVar, get_args, get_origin

from hypothesis import strategies as st
from langchain_core.messages import AnyMessage, BaseMessage
from pydantic import PlainValidator

from schemakit.engine.usage import Usage
from schemakit.errors import SchemaError, UpdateError, suggest
from schemakit.schema.compose.composer import engines_of
from schemakit.schema.compose.subtypes import is_narrower
from schemakit.schema.fields import FieldSpec, annotated
from schemakit.schema.layout import Layout
from schemakit.schema.reducers import Reducer, messages
from schemakit.schema.state import StateSchema, layout_of
from schemakit.signatures import parameter_hints, signature_of
from schemakit.testing.conversations import conversations
from schemakit.testing.fakes import fake_engines
from schemakit.testing.records import records, unshared
from schemakit.testing.scalars import Strategy, Unknown
from schemakit.testing.values import values_of
from schemakit.writes.draft import Draft

StateT = TypeVar("StateT", bound=StateSchema)

_COUNTS = st.integers(0, 10**6)
_USAGES = st.builds(
    lambda sent, received, calls: Usage(
        input_tokens=sent, output_tokens=received, total_tokens=sent + received, model_calls=calls
    ),
    *[_COUNTS] * 3,
)


def states(schema: type[StateT], /, **overrides: Any) -> st.SearchStrategy[StateT]:
    """Make a Hypothesis strategy for a state class.

    Args:
        schema: The state class.
        **overrides: For a field, its strategy or its one value.

    Returns:
        A strategy for valid instances, which are also valid inputs.

    Raises:
        SchemaError: If an override names no field, or a field's values cannot be generated.
    """
    layout = layout_of(schema)
    given = overridden(layout, overrides, layout.fields)
    fields = {
        name: given[name] if name in given else field_values(layout, spec) for name, spec in layout.fields.items()
    }
    if "engines" not in given:
        fields["engines"] = fake_engines(engines_of(schema))
    optional = {name for name, spec in layout.fields.items() if not spec.required} - {*given, "engines"}
    not_input = layout.held.keys() - layout.inputs.keys()
    keys = {name: _key(spec) for name, spec in layout.fields.items()}

    def build(drawn: dict[str, Any]) -> StateT:
        state = schema.model_validate({keys[name]: value for name, value in drawn.items()})
        # A run takes the fields of an instance that were set, so with these unset the state is also a valid input.
        state.__pydantic_fields_set__.difference_update(not_input)
        return state

    return records(layout.name, fields, optional, build)


def updates(schema: type[StateSchema], /, **overrides: Any) -> st.SearchStrategy[dict[str, Any]]:
    """Make a Hypothesis strategy for what a node or tool might write to a state.

    Args:
        schema: The state class.
        **overrides: For a field, its strategy or its one value. Such a field is in every update.

    Returns:
        A strategy for dicts of writes that are valid on a new thread.

    Raises:
        SchemaError: If an override names no writable field, or a field's values cannot be generated.
    """
    layout = layout_of(schema)
    writable = {name: spec for name, spec in layout.held.items() if not spec.owner and not spec.info.frozen}
    given = overridden(layout, overrides, writable)
    fields = {name: given[name] if name in given else field_writes(layout, spec) for name, spec in writable.items()}
    defaults = Draft(layout, {}, "a node").values

    def accepted(drawn: dict[str, Any]) -> dict[str, Any]:
        draft, update = Draft(layout, defaults, "a node"), {}
        for name, value in drawn.items():
            try:
                with draft.all_or_nothing():
                    draft.write({name: unshared(value)})
            except UpdateError:
                if name not in given:
                    continue
            update[name] = value
        return update

    return records(layout.name, fields, fields.keys() - given.keys(), accepted)


def overridden(layout: Layout, overrides: Mapping[str, Any], known: Collection[str]) -> dict[str, Strategy]:
    named = {layout.aliases.get(name, name): as_strategy(value) for name, value in overrides.items()}
    for name in (name for name in named if name not in known):
        raise SchemaError(f"{name!r} is not a field of {layout.name} that can be drawn here. {suggest(name, known)}")
    return named


def as_strategy(value: Any) -> Strategy:
    return value if isinstance(value, st.SearchStrategy) else st.just(value)


def field_values(layout: Layout, spec: FieldSpec, *, instances: bool = False, text: str | None = None) -> Strategy:
    """What the field's validation takes. Nothing, for a live field that is best left at its default."""
    if spec.live and (spec.owner or spec.managed):
        return st.nothing()
    if _is_conversation(spec):
        least = max((getattr(item, "min_length", 0) for item in spec.info.metadata), default=0)
        return conversations(st.uuids().map(lambda u: f"{u.hex[:8]}_") if instances else st.just("m"), least=least)
    if spec.owner and spec.annotation in (Usage, int) and not spec.constraints:
        return _USAGES if spec.annotation is Usage else _COUNTS
    metadata = [item for item in spec.info.metadata if not isinstance(item, PlainValidator)]
    # A field's own plain validator hides its type, which is the best guess at what the validator takes.
    for annotation in (annotated(spec.annotation, *metadata), annotated(spec.annotation, *spec.info.metadata)):
        try:
            drawn = values_of(annotation, spec.config, instances=instances, text=text)
        except Unknown as error:
            unknown = error
        else:
            if drawn.is_empty:
                raise SchemaError(f"no value fits {layout.name}.{spec.name}: its type or its constraints allow none.")
            return drawn
    if spec.live and not spec.required:
        return st.nothing()
    raise SchemaError(
        f"{layout.name}.{spec.name} cannot be generated, since no strategy is known for {unknown}. Override the field, "
        f"as in states({layout.name}, {spec.name}=st.just(...)), or use st.register_type_strategy."
    )


def field_writes(layout: Layout, spec: FieldSpec) -> Strategy:
    """Values of the field's type, unless its reducer is annotated to take something else."""
    if spec.reducer and not isinstance(spec.reducer, Reducer):
        with suppress(NameError, TypeError, ValueError, KeyError, Unknown):
            takes = parameter_hints(spec.reducer)[[*signature_of(spec.reducer).parameters][1]]
            if not isinstance(takes, TypeVar) and not is_narrower(spec.annotation, takes):
                return values_of(takes, spec.config, instances=True)
    return field_values(layout, spec, instances=True)


def _is_conversation(spec: FieldSpec) -> bool:
    if spec.reducer is messages:
        return not spec.narrows_messages
    return get_origin(spec.annotation) is list and get_args(spec.annotation) in ((AnyMessage,), (BaseMessage,))


def _key(spec: FieldSpec) -> str:
    by_name = spec.config.get("populate_by_name") or spec.config.get("validate_by_name")
    return spec.name if by_name else spec.info.alias or spec.name
