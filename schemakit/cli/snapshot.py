"""A state or an agent as data: what `show` prints, and what `diff` compares."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from schemakit.agent.base import BaseAgent
from schemakit.agent.handoff.transfers import targets_of
from schemakit.agent.team import MultiAgent
from schemakit.cli.targets import BadInput, Subject, read_json
from schemakit.engine.engine import Engine, Inherit
from schemakit.engine.providers.prices import model_name
from schemakit.errors import problems
from schemakit.graph import CompiledGraph
from schemakit.schema.codec.forms import Describer, Form
from schemakit.schema.display import field_rows
from schemakit.schema.layout import Layout
from schemakit.schema.state import layout_of


class Field(BaseModel):
    """One field of a snapshot."""

    type: str
    default: str
    reducer: str
    markers: list[str]
    source: str
    required: bool
    owner: str | None
    """Set for a field of the runtime's or a plugin's."""
    stored: Form | None
    """None for a field that is never stored."""


class EngineInfo(BaseModel):
    """One engine of a snapshot."""

    model: str
    tools: list[str]
    output: str | None


class SchemaSnapshot(BaseModel):
    """A description of a state, and of the agent that has it if there is one."""

    format: Literal[1]
    name: str
    version: int
    migrations: list[int]
    """The versions that a migration leads to."""
    fields: dict[str, Field]
    definitions: dict[str, Form]
    agent: str | None = None
    is_graph: bool = False
    plugins: list[str] = []
    engines: dict[str, EngineInfo] = {}
    tool_routes: dict[str, str] = {}
    children: dict[str, SchemaSnapshot] = {}
    transfers: dict[str, list[str]] = {}
    """In a hand-off, the members to which each may transfer."""

    def family(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], SchemaSnapshot]]:
        """This one and its descendants, each with the names that lead to it."""
        yield (path := path or (self.agent or self.name,)), self
        for name, child in self.children.items():
            yield from child.family((*path, name))


def snapshot_of(subject: Subject) -> SchemaSnapshot:
    if isinstance(subject, CompiledGraph):
        return _of_graph(subject)
    if not isinstance(subject, BaseAgent):
        return _of_layout(layout_of(subject))
    engines = subject.engines.values()
    tools = [*(tool for engine in engines for tool in engine.tools), *subject.extra_tools]
    inherited = {name: "inherited" for engine in engines for name in engine.inherited_tools}
    about = {
        "agent": subject.name,
        "plugins": [type(plugin).__name__ for plugin in subject.plugins],
        "engines": {engine.name: _of_engine(engine) for engine in engines},
        "tool_routes": {tool.name: tool.route for tool in tools} | inherited,
        "children": {child.name: snapshot_of(child) for child in subject.children},
    }
    if isinstance(subject, MultiAgent) and subject.mode == "handoff":
        about["transfers"] = targets_of([child.name for child in subject.children], subject.handoffs)
        about["tool_routes"] = {tool.name: tool.route for tool in tools if tool.route != "agent"} | inherited
    return _of_layout(layout_of(subject.schema)).model_copy(update=about)


def read_snapshot(path: Path) -> SchemaSnapshot:
    try:
        return SchemaSnapshot.model_validate(read_json(path))
    except ValidationError as error:
        raise BadInput(f"{path} is not a snapshot from `schemakit show --json`: {problems(error)}.") from None


def _of_graph(graph: CompiledGraph) -> SchemaSnapshot:
    """Its children are the nodes that are schemakit's graphs or agents."""
    nodes = {name: node.graph for name, node in graph.definition.subgraphs.items()}
    children = {name: _of_graph(child) for name, child in nodes.items() if isinstance(child, CompiledGraph)}
    snapshot = _of_layout(graph.definition.layout).model_copy(update={"is_graph": True, "children": children})
    for name, field in snapshot.fields.items() if graph.definition.layout.is_plain else ():
        field.required = name in graph.definition.demanded  # A TypedDict's key may be absent, whatever it declares.
    return snapshot


def _of_layout(layout: Layout) -> SchemaSnapshot:
    describer, fields = Describer(), {}
    for name, kind, default, reducer, _, source in field_rows(layout.fields):
        spec = layout.fields[name]
        fields[name] = Field(
            type=kind,
            default=default,
            reducer=reducer,
            markers=sorted(marker.name for marker in spec.markers),
            source=source,
            required=spec.required,
            owner=spec.owner,
            stored=describer.form(spec.shape) if spec.stored else None,
        )
    return SchemaSnapshot(
        format=1,
        name=layout.name,
        version=layout.version,
        migrations=sorted(layout.migrations),
        fields=fields,
        definitions=describer.definitions,
    )


def _of_engine(engine: Engine[Any]) -> EngineInfo:
    """Only the model's class and name: the rest of a client may hold a key."""
    if isinstance(engine.model, Inherit):
        model = f"Inherit({engine.model.name!r})"
    else:
        model = f"{type(engine.model).__name__}({model_name(engine.model)!r})"
    tools = [*(tool.name for tool in engine.tools if tool.route != "parse_output"), *engine.inherited_tools]
    return EngineInfo(model=model, tools=tools, output=getattr(engine.output_schema, "__name__", None))
