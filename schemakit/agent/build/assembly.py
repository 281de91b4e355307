"""An agent, or a hand-built graph, with all that it inherits resolved. One agent has an assembly for each parent."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig

from schemakit.agent.build.toolbox import Entry, check_state_parameter, own_entries
from schemakit.agent.protocol.hooks import Hooks
from schemakit.agent.tools.dispatcher import Dispatcher
from schemakit.agent.tools.handle import Handle
from schemakit.agent.tools.subagent import Child
from schemakit.engine.engine import Engine, Inherit
from schemakit.errors import SchemaError, suggest
from schemakit.graph.compiled import CompiledGraph
from schemakit.graph.execution.task import Task
from schemakit.schema.layout import Layout
from schemakit.schema.readonly import read_only

if TYPE_CHECKING:
    from schemakit.agent.base import BaseAgent
    from schemakit.agent.middleware.host import Host

MAX_PARALLEL = 16
"""How many calls of one turn run at once, unless `config={"max_concurrency": n}` says otherwise."""


class Assembly:
    def __init__(
        self,
        name: str,
        layout: Layout,
        engines: Mapping[str, Engine[Any]],
        parent: Assembly | None = None,
        agent: BaseAgent[Any, Any] | None = None,
    ) -> None:
        self.name, self.layout, self.parent, self.agent = name, layout, parent, agent
        self.hooks: Hooks = agent.hooks if agent else Hooks()
        self.host: Host | None = agent.host if agent else None
        self.main = agent.main_engine if agent else None
        above = parent.visible if parent else {}
        real = {key: engine for key, engine in engines.items() if not isinstance(engine.model, Inherit)}
        self.own = {key: each.resolved(real | above, f"engine {key!r} of {name!r}") for key, each in engines.items()}
        self.visible: dict[str, Engine[Any]] = above | ({"main": self.own[self.main]} if self.main else {}) | self.own
        """The engines that a bare name finds. An agent's own engine is `main`, whatever else it is called."""
        self.entries = own_entries(name, layout, engines, self.main, agent.extra_tools if agent else ())
        for key, engine in engines.items():
            self.entries |= {tool: self._borrowed(tool, key) for tool in engine.inherited_tools}
        self.dispatcher = Dispatcher(self, self.entries)
        self.children = {child.name: Child(child.assembled(self)) for child in (agent.children if agent else ())}
        self._adopted: dict[BaseAgent[Any, Any], Assembly] = {}

    @cached_property
    def graph(self) -> CompiledGraph:
        assert self.agent is not None
        return self.agent.new_graph(self)

    @cached_property
    def limits(self) -> RunnableConfig:
        """`max_steps` bounds a run. LangGraph's own limit is only there for middleware that jumps in circles."""
        assert self.agent is not None
        return {"recursion_limit": 4 * (self.agent.max_steps + len(self.children)) + 1000}

    @cached_property
    def handles(self) -> dict[str, Handle]:
        return {name: Handle.of(entry.tool, self.dispatcher) for name, entry in self.entries.items()}

    @cached_property
    def supplied(self) -> dict[str, Any]:
        """The live fields that the runtime fills."""
        fields = {
            "engines": self._named_above() | dict(self._engines_by_path()),
            "tools": list(self.handles.values()),
            "tool_instances": self.handles,
            "tool_routes": {name: entry.tool.route for name, entry in self.entries.items()},
            "tool_metadata": {name: entry.metadata() for name, entry in self.entries.items()},
            "agents": {name: child.assembly.agent for name, child in self.children.items()},
        }
        return {name: read_only(value, name) for name, value in fields.items() if name in self.layout.live}

    def bound_to(self, task: Task) -> dict[str, Any]:
        if not (unbound := self.supplied.get("tool_instances")):
            return {}
        handles = {name: handle.bound(self.dispatcher, task) for name, handle in unbound.items()}
        return {
            "tools": read_only(list(handles.values()), "tools"),
            "tool_instances": read_only(handles, "tool_instances"),
        }

    def adopted(self, agent: BaseAgent[Any, Any]) -> Assembly:
        """An agent that a node or tool runs, with this one's engines and tools to inherit."""
        if (assembly := self._adopted.get(agent)) is None:
            if len(self._adopted) > 64:  # A node may build a new agent for each call.
                self._adopted.clear()
            assembly = self._adopted[agent] = agent.assembled(self)
        return assembly

    def descendants(self) -> Iterator[Assembly]:
        for child in self.children.values():
            yield child.assembly
            yield from child.assembly.descendants()

    def _named_above(self) -> dict[str, Engine[Any]]:
        return self.parent._named_above() | self.parent.own if self.parent else {}

    def _engines_by_path(self) -> Iterator[tuple[str, Engine[Any]]]:
        yield from self.own.items()
        for name, child in self.children.items():
            yield from ((f"{name}.{path}", engine) for path, engine in child.assembly._engines_by_path())

    def _borrowed(self, name: str, engine: str) -> Entry:
        options: list[str] = []
        ancestor = self.parent
        while ancestor:
            lendable = {n: e for n, e in ancestor.entries.items() if e.tool.route not in ("agent", "parse_output")}
            if entry := lendable.get(name):
                check_state_parameter(entry.tool, self.layout)
                return Entry(entry.tool, engine, entry.lender or ancestor)
            options += lendable
            ancestor = ancestor.parent
        way_out = suggest(name, options) if self.parent else "Give it the tool, or run it as a child."
        raise SchemaError(f"{self.name!r} inherits the tool {name!r}, which no parent has. {way_out}")
