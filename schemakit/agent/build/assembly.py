"""An agent, or a hand-built graph, with all that it inherits resolved."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

from langchain_core.runnables import RunnableConfig

from schemakit.agent.build.children import own_fields, parameters_of, shared_fields
from schemakit.agent.build.identity import is_same_object, run_the_same
from schemakit.agent.build.toolbox import ToolEntry, check_state_parameter, own_entries
from schemakit.agent.protocol.hooks import Hooks
from schemakit.engine.engine import Engine, Inherit
from schemakit.engine.tools.tool import Tool
from schemakit.errors import SchemaError, suggest
from schemakit.graph import CompiledGraph
from schemakit.schema.layout import Layout

Engines = dict[str, Engine[Any]]


class AgentParts(Protocol):
    """What an agent was given, as far as putting it together needs to know."""

    name: str
    given_state: type | None
    engines: Engines
    main_engine: str | None
    hooks: Hooks
    extra_tools: list[Tool]
    max_steps: int

    @property
    def schema(self) -> type: ...

    @property
    def children(self) -> Sequence[AgentParts]: ...

    def assembled(self, parent: Assembly | None) -> Assembly: ...

    def assembled_children(self, assembly: Assembly) -> dict[str, Assembly]: ...

    def new_graph(self, assembly: Assembly) -> CompiledGraph: ...


class Assembly:
    """An agent in its place in a tree of agents, with its engines, tools and children. It has one for each parent."""

    def __init__(
        self,
        name: str,
        layout: Layout,
        engines: Engines,
        parent: Assembly | None = None,
        agent: AgentParts | None = None,
        hooks: Hooks | None = None,
        tools: Sequence[Tool] = (),
    ) -> None:
        """In a hand-off, the team gives a member `hooks` in place of its own, and more `tools`."""
        self.name, self.layout, self.parent, self.agent = name, layout, parent, agent
        self.hooks = hooks or (agent.hooks if agent else Hooks())
        self.depth: int = parent.depth + 1 if parent else 1
        self.main = agent.main_engine if agent else None
        above = parent.visible if parent else {}
        real = {key: engine for key, engine in engines.items() if not isinstance(engine.model, Inherit)}
        self.own = {key: each.resolved(real | above, f"engine {key!r} of {name!r}") for key, each in engines.items()}
        self.visible: Engines = above | ({"main": self.own[self.main]} if self.main else {}) | self.own
        """The engines that a bare name finds. An agent's own engine is `main`, whatever else it is called."""
        self.entries = own_entries(name, layout, engines, self.main, [*agent.extra_tools, *tools] if agent else ())
        self.lenders: dict[str, Assembly] = {}
        """For each inherited tool, the ancestor whose own it is."""
        for key, engine in engines.items():
            for tool in engine.inherited_tools:
                lender = self.lenders[tool] = self._lender_of(tool)
                self.entries[tool] = ToolEntry(lender.entries[tool].tool, key)
        self.children: dict[str, Assembly] = agent.assembled_children(self) if agent else {}
        self.shared, self.reported, self.parameters = shared_fields(layout), own_fields(layout), parameters_of(layout)
        """The fields that it shares with a parent, shows it, and takes from it."""
        self._adopted: dict[AgentParts, Assembly] = {}

    @cached_property
    def graph(self) -> CompiledGraph:
        assert self.agent is not None
        return self.agent.new_graph(self)

    @cached_property
    def limits(self) -> RunnableConfig:
        """`max_steps` bounds a run. LangGraph's own limit is only there for middleware that jumps in circles."""
        assert self.agent is not None
        return {"recursion_limit": 4 * (self.agent.max_steps + len(self.children)) + 1000}

    def live_fields(self) -> Mapping[str, object]:
        """What the runtime tells a state about the agent."""
        return {
            "engines": self._named_above() | dict(self._engines_by_path()),
            "tool_routes": {name: entry.tool.route for name, entry in self.entries.items()},
            "tool_metadata": {name: entry.metadata() for name, entry in self.entries.items()},
            "agents": {name: child.agent for name, child in self.children.items()},
        }

    def adopted(self, agent: AgentParts) -> Assembly:
        """An agent that a node or tool runs, with this one's engines and tools to inherit."""
        if (assembly := self._adopted.get(agent)) is None:
            if len(self._adopted) > 64:  # A node may build a new agent for each call.
                self._adopted.clear()
            assembly = self._adopted[agent] = agent.assembled(self)
        return assembly

    def names_for(self, target: object) -> list[str]:
        """Its own names for a descendant's tool: those of the same object, or else of the same function."""
        own = [entry.tool for entry in self.entries.values() if entry.tool.route != "parse_output"]
        same = [each for each in own if is_same_object(each.target, target)]
        return [each.name for each in same or (each for each in own if run_the_same(each.target, target))]

    def descendants(self) -> Iterator[Assembly]:
        for child in self.children.values():
            yield child
            yield from child.descendants()

    def _named_above(self) -> Engines:
        return self.parent._named_above() | self.parent.own if self.parent else {}

    def _engines_by_path(self) -> Iterator[tuple[str, Engine[Any]]]:
        yield from self.own.items()
        for name, child in self.children.items():
            yield from ((f"{name}.{path}", engine) for path, engine in child._engines_by_path())

    def _lender_of(self, name: str) -> Assembly:
        options: list[str] = []
        ancestor = self.parent
        while ancestor:
            lendable = [n for n, e in ancestor.entries.items() if e.tool.route not in ("agent", "parse_output")]
            if name in lendable:
                check_state_parameter(ancestor.entries[name].tool, self.layout)
                return ancestor.lenders.get(name, ancestor)
            options += lendable
            ancestor = ancestor.parent
        way_out = suggest(name, options) if self.parent else "Give it the tool, or run it as a child."
        raise SchemaError(f"{self.name!r} inherits the tool {name!r}, which no parent has. {way_out}")
