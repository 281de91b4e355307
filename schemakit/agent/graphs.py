"""Hand-built graphs: a gated `StateGraph` whose state has engines and tools, and whose nodes may be agents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, Self

from langchain_core.runnables import Runnable

from schemakit.agent.assembly import Assembly
from schemakit.agent.base import BaseAgent
from schemakit.agent.blueprint import check_template
from schemakit.agent.program import EquippedProgram
from schemakit.engine.engine import Engine, by_name
from schemakit.graph.builder import GraphBuilder, StateT
from schemakit.graph.compiled import CompiledGraph
from schemakit.schema.composer import engines_of


class StateGraph(GraphBuilder[StateT]):
    """LangGraph's `StateGraph` for a `StateSchema`. Every write is validated once, before it is stored."""

    def add_node(self, node: Any, action: Any = None, **options: Any) -> Self:
        """A node may also be an agent, which inherits from the graph's engines."""
        if isinstance(node, BaseAgent):
            node, action = node.name, node
        return super().add_node(node, _AgentNode(action) if isinstance(action, BaseAgent) else action, **options)

    def compile(
        self, checkpointer: Any = None, *, engines: Sequence[Engine[Any]] = (), **options: Any
    ) -> CompiledGraph:
        """`checkpointer` may also be a SQLite path or a PostgreSQL URL. `engines` fill the state's live fields."""
        program = self.new_program(EquippedProgram)
        own = engines_of(self.state_schema) | by_name(engines)
        assembly = Assembly(options.get("name") or "graph", program.layout, own)
        for engine in own.values():
            check_template(engine, program.layout)
        program.equip(assembly)
        agents = {name: spec.runnable for name, spec in self.nodes.items() if isinstance(spec.runnable, _AgentNode)}
        graphs = {name: node.agent.assembled(assembly).graph for name, node in agents.items()}
        return self.compile_program(program, checkpointer, graphs, **options)


class _AgentNode(Runnable[Any, Any]):
    """Holds an agent's place until `compile` knows the engines."""

    def __init__(self, agent: BaseAgent[Any, Any]) -> None:
        self.agent = agent

    def invoke(self, input: Any, config: Any = None, **kwargs: Any) -> NoReturn:
        raise NotImplementedError
