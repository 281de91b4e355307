"""What LangGraph's own `StateGraph` needs to keep a state's reducers and defaults.

It reads the class's annotations, takes a reducer only from the last place in `Annotated`, and starts one from the
type's empty value. A channel class in the annotation settles all three.
"""

from __future__ import annotations

from typing import Annotated, Any

from langgraph.channels import BinaryOperatorAggregate, UntrackedValue
from langgraph.graph.message import add_messages

from schemakit.schema.fields import FieldSpec
from schemakit.schema.plain.infer import default_of
from schemakit.schema.reducers import messages


def annotation_for_langgraph(spec: FieldSpec) -> Any:
    if spec.managed:
        return Annotated[spec.annotation, spec.managed]
    if spec.live:
        return Annotated[spec.annotation, UntrackedValue]
    if spec.reducer is None:
        return spec.info.rebuild_annotation()
    reducer = add_messages if spec.reducer is messages else spec.reducer

    class FromDefault(BinaryOperatorAggregate[Any]):
        def __init__(self, typ: Any, operator: Any = reducer) -> None:
            super().__init__(typ, operator)
            if not spec.required and not spec.info.default_factory_takes_validated_data:
                self.value = default_of(spec.info, {})

        def __eq__(self, other: object) -> bool:
            return getattr(other, "operator", None) in (reducer, *spec.info.metadata)

    return Annotated[(spec.annotation, FromDefault, *spec.info.metadata)]
