"""How every kind of agent is put together: its parts, its schema and its graph."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from langgraph.store.base import BaseStore
from typing_extensions import is_typeddict

from schemakit.agent.build.assembly import Assembly
from schemakit.agent.build.children import child_tool
from schemakit.agent.build.schema import blueprint_of, check_template, depth_of, needs_parent
from schemakit.agent.build.toolbox import own_entries
from schemakit.agent.protocol.hooks import Hooks
from schemakit.agent.protocol.plugin import Blueprint, UnknownTransfer
from schemakit.agent.result import OutputT, StateT
from schemakit.agent.runner import Runner
from schemakit.agent.runtime.definition import AgentDefinition
from schemakit.agent.runtime.task import compiled
from schemakit.engine.engine import Engine, by_name, refuse_duplicates
from schemakit.engine.tool_schema.portable import check_tool_name
from schemakit.engine.tools.tool import Tool
from schemakit.errors import SchemaError, suggest
from schemakit.graph import CompiledGraph, GraphBuilder
from schemakit.schema.compose.composer import SchemaComposer, engines_of
from schemakit.schema.layout import Values
from schemakit.schema.state import StateSchema, layout_of
from schemakit.storage.backends.memory import MemoryStore
from schemakit.storage.backends.store import Target
from schemakit.storage.backends.targets import open_store
from schemakit.writes.redacted import Redact, in_turn

if TYPE_CHECKING:
    from schemakit.agent.middleware.host import MiddlewareHost

MAX_DEPTH = 8
MAX_PARALLEL = 16
"""How many calls of one turn run at once, unless `config={"max_concurrency": n}` says otherwise."""


class BaseAgent(Runner[StateT, OutputT]):
    """An agent or a team, which checks its options and composes its schema when it is built."""

    name: str
    """What events and parents call the agent."""
    children: list[AnyAgent]
    hooks: Hooks
    _has_checkpointer: bool
    main_engine: str | None = None
    _stops_before: Sequence[str] = ()
    """The nodes that only a resume runs."""

    def __init__(
        self,
        *,
        name: str,
        description: str,
        state: type | None,
        plugins: Sequence[object],
        children: Sequence[AnyAgent],
        engines: Sequence[Engine[Any]],
        checkpointer: Target | None,
        store: BaseStore | None,
        max_steps: int,
    ) -> None:
        check_tool_name(name)
        for option, given in (("plugins", plugins), ("agents", children)):
            if not isinstance(given, list | tuple):
                raise SchemaError(f"{name!r} takes a list of {option}, not a {type(given).__name__}.")
        if type(max_steps) is not int or max_steps < 1:
            raise SchemaError(f"max_steps of {name!r} must be a whole number from 1, not {max_steps!r}.")
        if strangers := [child for child in children if not isinstance(child, BaseAgent)]:
            raise SchemaError(f"{strangers[0]!r} is not an agent. Call a graph from a tool, through keyed().")
        if not isinstance(store, BaseStore | None):
            raise SchemaError(f"store= takes a LangGraph store, such as InMemoryStore(), not a {type(store).__name__}.")
        if not isinstance(state, type | None):
            raise SchemaError(f"state= takes a class, not a {type(state).__name__}. Values go in the input of run().")
        self.store = store
        refuse_duplicates([child.name for child in children], f"children of {name!r}")
        self.name, self.description, self.max_steps = name, description, max_steps
        self.children, self.plugins, self.given_state = list(children), list(plugins), state
        if depth_of(self) > MAX_DEPTH:
            raise SchemaError(f"{name!r} nests agents more than {MAX_DEPTH} deep. Flatten the team.")
        self.engines = engines_of(state) | by_name(engines)
        self.hooks = Hooks(plugins)
        self.host = host_of(self.hooks)
        self.extra_tools: list[Tool] = [
            *(self.host.tools if self.host else ()),
            *(child_tool(child.name, child.description, layout_of(child.schema), child) for child in children),
            *self._tools(),
        ]
        self.schema: type[StateT] = self._composer().add_specs(self.host.fields if self.host else ()).build()
        """The composed state class."""
        self._memories = _store_of(self._sharers())
        for engine in self.engines.values():
            check_template(engine, layout_of(self.schema))
        self._store = MemoryStore() if checkpointer is None else open_store(checkpointer)
        self._has_checkpointer = checkpointer is not None
        try:  # What a parent may yet give it is resolved when that is built, or when the agent is run alone.
            if needs_parent(self):
                own_entries(name, layout_of(self.schema), self.engines, self.main_engine, self.extra_tools)
                self.check(None)
            else:
                _ = self._root
        except UnknownTransfer:
            if not self.main_engine:
                raise

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"

    def with_options(self, **changes: object) -> Self:
        """Build a copy of the agent with some options replaced.

        Args:
            **changes: Options of `Agent` or `MultiAgent`.

        Returns:
            The new agent. It shares this one's checkpointer, unless that is replaced.

        Raises:
            SchemaError: If an option is unknown or invalid.
        """
        options = self._options()
        if unknown := sorted(changes.keys() - options.keys()):
            raise SchemaError(f"with_options cannot change {unknown[0]!r}. {suggest(unknown[0], options)}")
        twin = copy(self)
        vars(twin).pop("_root", None)
        twin._rebuild(**options | changes)
        return twin

    # The rest is for schemakit's own use.

    def assembled(self, parent: Assembly | None) -> Assembly:
        """The agent with the engines and tools that it inherits from `parent`, checked by its plugins."""
        assembly = Assembly(self.name, layout_of(self.schema), self.engines, parent, self)
        self.check(assembly)
        return assembly

    def assembled_children(self, assembly: Assembly) -> dict[str, Assembly]:
        """Each child's assembly under this one, by name."""
        return {child.name: child.assembled(assembly) for child in self.children}

    def check(self, assembly: Assembly | None) -> None:
        """Let each plugin refuse the agent."""
        blueprint = self._blueprint(assembly)
        for plugin in self.hooks.plugins:
            plugin.check(blueprint)

    @property
    def keeps_edits(self) -> bool:
        """Whether a change in place is a write, as it is in a plain state class."""
        return self.given_state is not None and not issubclass(self.given_state, StateSchema)

    def new_graph(self, assembly: Assembly) -> CompiledGraph:
        """Compile the graph of one assembly."""
        builder = GraphBuilder(self.schema)
        definition = self._define(builder, assembly)
        definition.store, definition.keeps_edits = self._memories, self.keeps_edits
        definition.redact = in_turn(self._redactions())
        definition.redact_below = self.host.redact.in_child if self.host and self.host.redact else None
        for agent in self._sharers():
            if is_typeddict(state := agent.given_state):  # As in `create_agent`, a key is absent until it is written.
                definition.demanded = [name for name in definition.demanded if name not in state.__annotations__]
            if agent.host:
                definition.inputs = definition.inputs | {n: definition.layout.held[n] for n in agent.host.inputs}
        store = self._store if self._has_checkpointer and assembly.parent is None else None
        options: Values = {"name": self.name, "store": self._memories, "interrupt_before": [*self._stops_before]}
        graph = compiled(builder, definition, store, **options)
        graph.config = {**assembly.limits, "max_concurrency": MAX_PARALLEL}
        if self.name not in definition.default_names:  # As in `create_agent`, whose tracers read it.
            graph.config["metadata"] = {"lc_agent_name": self.name}
        return graph

    def _redactions(self) -> list[Redact]:
        """A team stores the conversation that its members are sent, and so follows their rules."""
        own = [self.host.redact] if self.host and self.host.redact else []
        return own + [redact for child in self.children if not self.main_engine for redact in child._redactions()]

    def _options(self) -> Values:
        options = {name: getattr(self, name) for name in ("name", "description", "plugins", "store", "max_steps")}
        return options | {"state": self.given_state, "checkpointer": self._store if self._has_checkpointer else None}

    def _rebuild(self, **options: Any) -> None:
        """Call schemakit's own constructor, since a subclass's may take anything."""
        raise NotImplementedError

    def _tools(self) -> list[Tool]:
        return []

    def _composer(self) -> SchemaComposer[Any]:
        raise NotImplementedError

    def _define(self, builder: GraphBuilder, assembly: Assembly) -> AgentDefinition:
        """Add the graph's nodes, and give its definition."""
        raise NotImplementedError

    def _blueprint(self, assembly: Assembly | None) -> Blueprint:
        return blueprint_of(self, assembly)

    def _sharers(self) -> Sequence[AnyAgent]:
        """The agents that work on this one's state."""
        return [self]

    @cached_property
    def _root(self) -> Assembly:
        return self.assembled(None)


AnyAgent = BaseAgent[Any, Any]


def host_of(hooks: Hooks, shared: Sequence[object] = (), member: str | None = None) -> MiddlewareHost | None:
    """LangChain is imported only if there is middleware. `shared` is that of the team which `member` is in."""
    if not hooks.middleware:
        return None
    from schemakit.agent.middleware.host import MiddlewareHost

    return MiddlewareHost(hooks.middleware, shared, member)


def _store_of(agents: Sequence[AnyAgent]) -> BaseStore | None:
    stores = {id(agent.store): agent.store for agent in agents if agent.store is not None}
    if len(stores) > 1:
        raise SchemaError(f"the agents of {agents[0].name!r} share one store. Give store= to the team alone.")
    return next(iter(stores.values()), None)
