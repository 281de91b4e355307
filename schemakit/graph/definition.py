"""What every run of one compiled graph shares, and the decisions that a kind of graph may make its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Union

from pydantic import BaseModel, create_model

from schemakit.errors import SchemaError, UpdateError, quoted, suggest
from schemakit.schema.codec.anything import Anything
from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.infer import Inference
from schemakit.schema.compose.merger import relabelled
from schemakit.schema.compose.sources import declarations_of
from schemakit.schema.fields import FieldSpec
from schemakit.schema.layout import Layout, Values
from schemakit.schema.markers import RUNTIME, Private, Source
from schemakit.schema.state import StateSchema, layout_of
from schemakit.writes.draft import INPUT, Draft, as_update, ordered
from schemakit.writes.step import Salvage

if TYPE_CHECKING:
    from schemakit.graph.checkpoints.codec import Opened
    from schemakit.graph.children.subgraphs import Subgraph
    from schemakit.graph.execution.run import Run
    from schemakit.graph.execution.task import Task

View = Callable[[Values, Mapping[str, Any] | None], Any]


class Program:
    owner: str | None = RUNTIME
    """Whose fields the nodes may write. A hand-built graph is its own runtime."""
    library_owner: str | None = None
    """Whose fields a library may write through LangGraph's config, if not the nodes' own."""
    durability: str | None = None
    entry: str | None = None
    """The node that every run starts at. schemakit's own callers go straight to it, which saves a step."""
    after_update: Mapping[str, str] = {}
    """For nodes that route themselves, where the graph goes after `update_state` has written as one of them."""
    runs_alone = False
    """Whether a node that an edge starts is always the only task of its step."""
    step_limit = 0
    """For a graph that `runs_alone`, the `recursion_limit` that it is given unless the user sets one."""
    salvage: Salvage | None = None

    def __init__(self, state: Any, input: Any, output: Any, others: Iterable[Any], nodes: Iterable[str]) -> None:
        self.state = state
        self.output = output
        self.schemas = list(dict.fromkeys([state, input, output, *others]))
        self.nodes = set(nodes)
        self.layout = _widened(state, self.schemas[1:], {*_names(input, state), *_names(output, state)})
        own = layout_of(state)
        self.inputs = own.inputs if input is state else self._specs_of(input)
        self.outputs = own.outputs if output is state else self._specs_of(output)
        declared = self.inputs.values() if input is state else declarations_of(input)
        self.required = [spec.name for spec in declared if spec.required and spec.name in self.inputs]
        self.supplied: Mapping[str, Any] = {}
        """The live fields that the runtime fills."""
        self.children: list[Any] = []
        """The schemas of the graphs that are nodes of this one."""
        self.compiled: Mapping[str, Any] = {}
        """The nodes as LangGraph runs them."""
        self.subgraphs: dict[str, Subgraph] = {}
        """The graphs that are nodes of this one, by the node's name."""

    def as_update(self, input: Any) -> Mapping[str, Any]:
        update = as_update(input, self.layout, INPUT)
        if isinstance(input, StateSchema) and input.model_fields_set >= layout_of(type(input)).held.keys():
            # A whole state, such as a node passes on: what is not input is not meant as input.
            return {name: value for name, value in update.items() if name in self.inputs or name in self.layout.live}
        return update

    def begin(self, draft: Draft, update: Mapping[str, Any], given: Any, opened: Opened) -> None:
        """Write a run's input."""
        for name in update:
            if name not in self.inputs and (spec := draft.spec_for(name, INPUT)).name not in self.inputs:
                why = "is Private" if Private in spec.markers else "is not in the input schema"
                raise UpdateError(f"the input has {name!r}, which {why}. It takes {quoted(self.inputs)}.")
        for name, value in ordered(update, self.layout):
            draft.write({name: value}, owner=self.inputs[name].owner if name in self.inputs else None)
        self.check_complete(draft.values)

    def check_complete(self, values: Values) -> None:
        if missing := [name for name in self.required if name not in values]:
            raise UpdateError(f"the input lacks {quoted(missing)}, which {self.layout.name} requires.")

    def start(self, run: Run) -> None:
        """Refuse a run that cannot work, before its first step."""

    def bound_to(self, task: Task) -> Mapping[str, Any]:
        """The live fields that differ for each task."""
        return {}

    def check_answers(self, run: Run, opened: Opened, answers: Mapping[str, Any]) -> None:
        """Refuse answers to pauses, by their ids, before any is stored."""

    def check_node(self, name: str, author: str) -> None:
        if name not in self.nodes:
            options = sorted(node for node in self.nodes if not node.startswith("__"))
            raise UpdateError(f"{author} goes to {name!r}, which is not a node. {suggest(name, options)}")

    def graph_of(self, child: Any) -> Any:
        """The graph that runs when a node calls this child through `keyed`."""
        return child

    def view(self, schema: Any) -> View:
        """How a node or router whose parameter is of this type sees the state."""
        if schema in self.state.__mro__:
            schema = self.state
        if schema is self.layout.cls:
            return self.layout.state
        names = [spec.name for spec in declarations_of(schema)]

        def view(values: Values, live: Mapping[str, Any] | None) -> Any:
            own = {name: values[name] for name in names if name in values}
            supplied = {name: (live or {}).get(name) for name in names if name in self.layout.live}
            if issubclass(schema, StateSchema):
                layout_of(schema).fill_defaults(own)
                return layout_of(schema).state(own, supplied)
            if issubclass(schema, BaseModel):
                return schema.model_construct(**own, **supplied)
            return schema(**own, **supplied) if live or dataclasses.is_dataclass(schema) else own

        return view

    @cached_property
    def loose(self) -> Anything:
        """The shape of a `Send`'s argument or a pause's value: plain data, and any class that the graph declares."""
        inference = Inference()
        for schema in (*self.schemas, *self.children):
            with suppress(Misfit, NameError):
                inference.shape(schema)
        return Anything(inference.classes)

    def _specs_of(self, schema: Any) -> dict[str, FieldSpec]:
        return {name: self.layout.held[name] for name in _names(schema, None) if name in self.layout.held}


def _names(schema: Any, unless: Any) -> list[str]:
    return [] if schema is unless else [spec.name for spec in declarations_of(schema)]


def _widened(state: Any, others: list[Any], public: set[str]) -> Layout:
    """As in LangGraph, a field that only a node's own schema declares is part of the state, and starts unset."""
    layout = layout_of(state)
    extras: dict[str, list[FieldSpec]] = {}
    for spec in (spec for schema in others for spec in declarations_of(schema)):
        if spec.name not in layout.fields:
            extras.setdefault(spec.name, []).append(spec)
    if not extras:
        return layout
    fields = {name: _extra_field(specs, name in public) for name, specs in extras.items()}
    wide = layout_of(create_model(layout.name, __base__=state, **fields))
    wide.required = layout.required
    return wide


def _extra_field(specs: list[FieldSpec], public: bool) -> Any:
    first = specs[0]
    marks = [Source(first.sources), *first.decorators, *(() if public or first.markers else (Private,))]
    if len({repr(spec.annotation) for spec in specs}) > 1:
        return Annotated[Union[tuple(spec.annotation for spec in specs)], Source(first.sources), Private]  # noqa: UP007
    info = relabelled(first, first.sources[0], add=marks).info
    try:
        if first.stored:
            _ = first.shape
    except SchemaError:  # Only a `Send` can carry it.
        return Annotated[Any, Source(first.sources), Private]
    keeps_default = public or first.live or first.reducer
    return (first.annotation, info) if keeps_default else Annotated[(first.annotation, *info.metadata)]
