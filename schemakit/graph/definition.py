"""What every run of one compiled graph shares."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Union

from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from langgraph.types import Durability, Interrupt
from pydantic import BaseModel, create_model

from schemakit.errors import SchemaError, StoredStateError, UpdateError, is_slip, quoted, suggest
from schemakit.graph.outline import Outline
from schemakit.graph.views import View, view_of
from schemakit.schema.codec.anything import Anything
from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.infer import Inference
from schemakit.schema.compose.merger import relabelled
from schemakit.schema.compose.sources import declarations_of
from schemakit.schema.fields import FieldSpec
from schemakit.schema.layout import Layout, Values
from schemakit.schema.lending.loan import Loan, Replicas
from schemakit.schema.markers import RUNTIME, Private, Source
from schemakit.schema.plain import PlainLayout, has_rules, specs_of
from schemakit.schema.state import StateSchema, layout_of
from schemakit.writes.assignments import check_private
from schemakit.writes.draft import EMPTY, INPUT, Batch, Draft, ordered, warn
from schemakit.writes.redacted import Redact
from schemakit.writes.secrets import OnlyDeclared, attributes_in, secrets_in
from schemakit.writes.step import Salvage
from schemakit.writes.updates import as_update

Graph = Pregel[Any, Any, Any, Any]


@dataclass(frozen=True)
class Opened:
    """A thread as a run finds it."""

    values: Values = field(default_factory=lambda: EMPTY)
    """With the updates of earlier `Command` inputs applied, as LangGraph applies them before all else."""
    finished: list[Batch] = field(default_factory=list)
    """The writes of the tasks that finished in a step that did not."""
    pauses: list[Interrupt] = field(default_factory=list)
    exists: bool = False
    given: dict[str, object] = field(default_factory=dict)
    """Every answer that runs have been given in this step, by the id of its pause."""
    left_over: dict[str, Any] = field(default_factory=dict)
    """What the last run had to say of each task that did not finish."""

    @property
    def answers(self) -> dict[str, object]:
        """Those that no run saw through."""
        return {pause.id: self.given[pause.id] for pause in self.pauses if pause.id in self.given}

    @property
    def unanswered(self) -> list[Interrupt]:
        return [pause for pause in self.pauses if pause.id not in self.given]


class ChildNode(NamedTuple):
    """A node that is a graph, with the key of the memory that it always uses, if it has one."""

    graph: Graph
    key: str | None


class GraphDefinition:
    """A graph's fields and nodes. A subclass changes how its kind of graph takes input and settles a step."""

    owner: str | None = RUNTIME
    """Whose fields the nodes may write. A hand-built graph is its own runtime."""
    library_owner: str | None = None
    """Whose fields a library may write through LangGraph's config, if not the nodes' own."""
    durability: Durability | None = None
    after_update: Mapping[str, str] = {}
    """For nodes that route themselves, where the graph goes after `update_state` has written as one of them."""
    store: BaseStore | None = None
    """One that goes before a parent's."""
    runs_alone = False
    """Whether a node that an edge starts is always the only task of its step."""
    salvage: Salvage | None = None
    redact: Redact | None = None
    """What is done to each message before it is stored."""
    redact_below: Redact | None = None
    """The same for the graphs that this one calls, at any depth."""
    totals: Collection[str] = ()
    """The runtime's fields to which a subgraph's writes go up."""
    default_names: Collection[str] = ("LangGraph",)
    """The names of children that were given none."""
    foreign_fields: Mapping[str, str | None] = {}
    """For a thread that plain LangGraph stored, the fields that have another name here, or None if they are dropped."""

    def __init__(self, builder: StateGraph[Any, Any, Any, Any]) -> None:
        state, input, output = builder.state_schema, builder.input_schema, builder.output_schema
        self.state, self.output = state, output
        self.schemas = list(dict.fromkeys([state, input, output, *builder.schemas]))
        self.nodes = set(builder.nodes)
        self._declares_context = builder.context_schema is not None
        self._views: dict[type, View] = {}
        if issubclass(state, StateSchema):
            self.layout = _widened(state, self.schemas[1:], {*_names(input, state), *_names(output, state)})
            own = layout_of(state)
        else:
            self.layout = own = PlainLayout(builder.schemas, builder.channels)
            own.construct = self._construct if has_rules(state) else None
        self.inputs = own.inputs if input is state and not own.is_plain else self._specs_of(input)
        self.outputs = own.outputs if output is state and not own.is_plain else self._specs_of(output)
        declared = self.inputs.values() if input is state else self._declared(input)
        self.required = [
            spec.name for spec in declared if spec.required and spec.name in self.inputs and not spec.lenient
        ]
        if own.is_plain and input is not state:  # LangGraph makes no instance of the input's class.
            self.required = []
        self.required = [name for name in self.required if not (own.is_plain and self.inputs[name].reducer)]
        self.demanded = self.required
        """Those of the required fields without which a run is refused."""
        self.node_views: dict[str, View] = {}
        self.source: object = builder
        """What the user made the graph from."""
        self.supplied: Mapping[str, object] = {}
        """The live fields that the runtime fills."""
        self.subgraphs: dict[str, ChildNode] = {}
        """The nodes that are graphs, by name."""
        self.called: list[Graph] = []
        """The graphs that the nodes' functions are seen to call."""

    def as_update(self, input: object) -> Mapping[str, object]:
        if isinstance(input, BaseModel) and type(input) is self.state:
            check_private(input, INPUT)
        update = as_update(input, INPUT, plain=self.layout.is_plain)
        if isinstance(input, StateSchema) and input.model_fields_set >= layout_of(type(input)).held.keys():
            # A whole state, such as a node passes on: what is not input is not meant as input.
            return {name: value for name, value in update.items() if name in self.inputs or name in self.layout.live}
        return update

    def begin(self, draft: Draft, update: Mapping[str, object], given: object, opened: Opened) -> None:
        """Write a run's input."""
        for name, value in ordered(update, self.layout):
            spec = self.inputs.get(name) or self.layout.held.get(self.layout.aliases.get(name, name))
            if (
                spec is None
                or spec.name in self.inputs
                or (spec.owner and not self._is_echo(spec, value, draft, update))
            ):
                draft.write({name: value}, owner=spec.owner if spec and spec.name in self.inputs else None)
            elif not (spec.owner or draft.holds(spec, value)):
                why = "is Private" if Private in spec.markers else "is not in the input schema"
                if not self.layout.is_plain:
                    raise UpdateError(f"the input has {name!r}, which {why}. It takes {quoted(self.inputs)}.")
                warn(f"the input has {name!r}, which {why}. It is dropped.")
        self.check_complete(draft.values)

    def _is_echo(self, spec: FieldSpec, value: object, draft: Draft, update: Mapping[str, object]) -> bool:
        """Whether an input has a field of the runtime's only because it is a run's output, or a state that was read."""
        return draft.holds(spec, value) or self._is_whole(update)

    def _is_whole(self, update: Mapping[str, object]) -> bool:
        return all(name in update for name, spec in self.outputs.items() if spec.owner)

    @property
    def editor(self) -> str | None:
        """Whose fields `update_state` and libraries may write."""
        return self.library_owner or self.owner

    def as_edit(self, update: Mapping[str, object], draft: Draft) -> Values:
        """What `update_state` writes. A client sends back the state that it read, often with keys of its own."""
        layout, is_whole = self.layout, self._is_whole(update)

        def is_meant(name: str, value: object) -> bool:
            if (spec := layout.fields.get(layout.aliases.get(name, name))) is None:
                ignores = layout.extra == "ignore" and not layout.is_plain
                return not ignores or any(is_slip(str(name), field) for field in layout.held)
            if spec.live or spec.owner in (None, self.owner):
                return not (spec.live and spec.owner)
            return not draft.holds(spec, value) and (spec.owner == self.editor or not is_whole)

        return {name: value for name, value in update.items() if is_meant(name, value)}

    def check_complete(self, values: Values) -> None:
        if missing := [name for name in self.demanded if name not in values]:
            raise UpdateError(f"the input lacks {quoted(missing)}, which {self.layout.name} requires.")

    def check_edit(self, values: Values, opened: Opened) -> None:
        """Refuse an edit that leads to these values, if the step that is under way could not go on from them."""

    def check_node(self, name: str, author: str) -> None:
        if name not in self.nodes and name not in map(format, self.nodes):  # An edge has an enum's member as text.
            options = sorted(node for node in self.nodes if not node.startswith("__"))
            raise UpdateError(f"{author} goes to {name!r}, which is not a node. {suggest(name, options)}")

    def without_untracked(self, arg: object) -> object:
        """A `Send`'s argument as it is stored."""
        if type(arg) is dict and not self.layout.unstored.isdisjoint(arg):
            return {name: value for name, value in arg.items() if name not in self.layout.unstored}
        return arg

    def stored_schema(self, schema: Values) -> Values:
        """A pause's response schema, without what `loaded_schema` puts back."""
        return schema

    def loaded_schema(self, stored: Values) -> Values:
        return stored

    def live_part(self, context: object) -> Values:
        """What a context may give to live fields. As in LangGraph, a cache ignores the rest of a `context_schema`."""
        if context is None:
            return {}
        given = dict(context) if isinstance(context, Mapping) else attributes_in(context)
        if not self._declares_context:
            return given
        names = self._live_names()
        return {name: value for name, value in given.items() if name in names or secrets_in([OnlyDeclared(value)])}

    def _live_names(self) -> set[str | None]:
        """Those of this graph and of the descendants that it knows."""
        names = {name for spec in self.layout.live.values() for name in (spec.name, spec.info.alias)}
        children = [*self.called, *(node.graph for node in self.subgraphs.values())]
        for graph in (*children, *(each for child in children for _, each in child.get_subgraphs(recurse=True))):
            if isinstance(definition := getattr(graph, "definition", None), GraphDefinition):
                names |= definition._live_names()
        return names

    def name_of(self, child: Graph) -> str:
        """The name under which a called child's memories are filed. It is the same in every process.

        A graph that was given none is known by its state's name, its nodes and their functions, but not by its fields.
        """
        return Outline.of(child).name if child.name in self.default_names else str(child.name)

    def find_child(self, child: object) -> tuple[str, Graph]:
        """From a name or a graph to the name under which its memories are filed, and the graph that reads them."""
        if isinstance(child, Pregel):
            return self.name_of(child), child
        known = {str(graph.name): (self.name_of(graph), graph) for graph in self.called}
        known |= {name: (name, node.graph) for name, node in self.subgraphs.items()}
        if not isinstance(child, str) or child not in known:
            raise StoredStateError(
                f"the graph has no child {child!r}. {suggest(child, known)} "
                "For a child that a node calls through keyed(), pass the child itself."
            )
        return known[child]

    def view(self, schema: type) -> View:
        """How a node or router whose parameter is of this type sees the state."""
        if schema in self.state.__mro__ and not self.layout.is_plain:
            schema = self.state
        return self._views.get(schema) or self._views.setdefault(schema, view_of(schema, self.layout))

    @cached_property
    def input_model(self) -> type[BaseModel]:
        """The fields that a run takes, with any that an owner has opened to input."""
        is_wider = not self.inputs.keys() <= self.layout.inputs.keys()
        return self.layout.projection("Input", self.inputs) if is_wider else self.layout.input_model

    @cached_property
    def payloads(self) -> Anything:
        """The shape of a `Send`'s argument or a pause's value: plain data, and any class that the graph declares."""
        inference = Inference()
        if self.layout.is_plain:
            inference.unstored = dict.fromkeys(self.schemas, self.layout.live.keys())
        builders = (getattr(node.graph, "builder", None) for node in self.subgraphs.values())
        for schema in (*self.schemas, *(each for builder in builders for each in getattr(builder, "schemas", ()))):
            with suppress(Misfit, NameError):
                inference.shape(schema)
        return Anything(inference.classes)

    def _specs_of(self, schema: type) -> dict[str, FieldSpec]:
        held, names = self.layout.held, (spec.name for spec in self._declared(schema))
        return {n: held[n] for n in names if n in held and not (schema is self.state and Private in held[n].markers)}

    def _declared(self, schema: type) -> Iterable[FieldSpec]:
        return specs_of(schema).values() if self.layout.is_plain else declarations_of(schema)

    def _construct(self, values: Values, live: Mapping[str, object] | None, pool: Replicas) -> None:
        with closing(Loan(pool)) as loan:
            self.view(self.state).given(values, live or {}, loan)


def _names(schema: type, unless: type | None) -> list[str]:
    return [] if schema is unless else [spec.name for spec in declarations_of(schema)]


def _widened(state: type, others: list[type], public: set[str]) -> Layout:
    """As in LangGraph, a field that only a node's own schema declares is part of the state, and starts unset."""
    layout = layout_of(state)
    extras: dict[str, list[FieldSpec]] = {}
    for spec in (spec for schema in others for spec in declarations_of(schema)):
        if spec.name not in layout.fields:
            extras.setdefault(spec.name, []).append(spec)
    if not extras:
        return layout
    fields: dict[str, Any] = {name: _extra_field(specs, name in public) for name, specs in extras.items()}
    wide = layout_of(create_model(layout.name, __base__=state, **fields))
    wide.required = layout.required
    return wide


def _extra_field(specs: list[FieldSpec], public: bool) -> object:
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
