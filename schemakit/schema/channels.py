"""What LangGraph's own `StateGraph` needs to keep a state's reducers and defaults.

It reads the class's annotations, takes a reducer only from the last place in `Annotated`, and starts one from the
type's empty value. A channel class in the annotation settles all three.
"""

from collections.abc import Callable
from typing import Annotated, Any

from langgraph.channels import BaseChannel, BinaryOperatorAggregate, EphemeralValue, LastValue, UntrackedValue
from langgraph.graph.message import add_messages

from schemakit.schema.codec.infer import default_of
from schemakit.schema.fields import FieldSpec, reducer_in
from schemakit.schema.reducers import messages


def annotation_for_langgraph(spec: FieldSpec) -> Any:
    if spec.managed:
        return Annotated[spec.annotation, spec.managed]
    if spec.live:
        return Annotated[spec.annotation, UntrackedValue]
    if spec.reducer is None:
        return spec.annotation if spec.lifetime == "thread" else spec.info.rebuild_annotation()
    return Annotated[(spec.annotation, _channel_class(lambda: spec), *spec.info.metadata)]


def deferred_annotation(find_spec: Callable[[], FieldSpec]) -> Any:
    """For a class whose forward references resolve only later, by the time that a graph is built."""
    return Annotated[Any, _channel_class(find_spec)]


def _channel_class(find_spec: Callable[[], FieldSpec]) -> type:
    class Channel(LastValue[Any]):
        """A channel class that makes whichever channel the field needs."""

        def __new__(cls, typ: Any) -> Any:
            return _channel_for(find_spec())

    return Channel


def _channel_for(spec: FieldSpec) -> BaseChannel[Any, Any, Any]:
    if spec.reducer is None:
        kind = {"thread": LastValue, "step": EphemeralValue}.get(spec.lifetime, UntrackedValue)
        return kind(spec.annotation)  # type: ignore[no-any-return]
    reducer = add_messages if spec.reducer is messages else spec.reducer

    class FromDefault(BinaryOperatorAggregate[Any]):
        """A reducer's channel that starts from the field's default."""

        def __init__(self, typ: Any, operator: Any) -> None:
            super().__init__(typ, operator)
            if not spec.required and not spec.info.default_factory_takes_validated_data:
                self.value = default_of(spec.info, {})

        def __eq__(self, other: object) -> bool:
            theirs = getattr(other, "operator", None)
            return theirs is not None and theirs in (reducer, *map(reducer_in, spec.metadata))

    return FromDefault(spec.annotation, reducer)
