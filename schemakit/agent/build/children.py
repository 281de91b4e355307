"""A child agent as its parent sees it: a tool, and some fields of the parent's state."""

from collections.abc import Collection, Mapping
from typing import Annotated

from pydantic import Field
from typing_extensions import TypedDict

from schemakit.engine.tools.tool import Tool, arguments_model
from schemakit.errors import SchemaError
from schemakit.schema.compose.merger import relabelled
from schemakit.schema.compose.sources import declaration
from schemakit.schema.fields import FieldSpec
from schemakit.schema.hints import union_of
from schemakit.schema.layout import Layout
from schemakit.schema.markers import Key, Shared
from schemakit.schema.state import ByRuntime


def shared_fields(layout: Layout) -> dict[str, FieldSpec]:
    return {name: spec for name, spec in layout.held.items() if Shared in spec.markers}


def own_fields(layout: Layout) -> dict[str, FieldSpec]:
    """What `agent_states` shows of a child."""
    hidden = {"messages", *shared_fields(layout)}
    return {name: spec for name, spec in layout.inputs.items() if name not in hidden and spec.stored}


def parameters_of(layout: Layout) -> dict[str, FieldSpec]:
    """The fields that a caller gives a child."""
    return {name: spec for name, spec in own_fields(layout).items() if spec.required or Key in spec.markers}


def fields_for_parent(children: Mapping[str, Layout], declared: Collection[str]) -> list[FieldSpec]:
    """A field that the parent has `declared` goes on up only if the parent marks it `Shared` itself."""
    specs, states = [], []
    for child, layout in children.items():
        for name, spec in shared_fields(layout).items():
            specs.append(relabelled(spec, f"child {child!r}", drop=[Key, Shared] if name in declared else [Key]))
        own = {name: spec.annotation for name, spec in own_fields(layout).items()}
        states.append(TypedDict(child, own, total=False))  # type: ignore[operator]
    outputs = [layout.held["final_output"].annotation for layout in children.values()]
    for name, members in (("agent_outputs", outputs), ("agent_states", states)):
        annotation = Annotated[dict[str, union_of(members)], ByRuntime]  # type: ignore[valid-type, misc]
        specs.append(declaration(name, annotation, {}, source="children"))
    return specs


def child_tool(child: str, description: str, layout: Layout, agent: object) -> Tool:
    brief = Field(description="What to do. The agent sees nothing else of this conversation.")
    fields: dict[str, tuple[object, object]] = {"task": (str, brief)}
    for name, spec in parameters_of(layout).items():
        if name == "task" and spec.annotation is not str:
            raise SchemaError(f"the field 'task' of child {child!r} is filled with its brief, so it must be a str.")
        # A default_factory is left out: it could give a paused call another key when that is resumed.
        info = Field(spec.info.default, description=spec.info.description, discriminator=spec.info.discriminator)
        fields[name] = (Annotated[(spec.annotation, Field(), *spec.info.metadata, *spec.decorators)], info)
    description = description or f"Hand a task to the agent {child}."
    return Tool(child, description, "agent", agent, arguments_model(child, fields))
