"""Hand-built graphs: a gated `StateGraph` whose state has engines and tools, and whose nodes may be agents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, Self

from typing_extensions import TypeVar

from schemakit.agent.base import BaseAgent
from schemakit.agent.build.assembly import Assembly
from schemakit.agent.build.schema import check_template
from schemakit.agent.keyed import Keyed
from schemakit.agent.runtime.definition import EquippedProgram
from schemakit.engine.engine import Engine, by_name
from schemakit.graph.builder import GraphBuilder, StateT
from schemakit.graph.children.subgraphs import Subgraph
from schemakit.graph.compiled import CompiledGraph
from schemakit.graph.execution.run import Run
from schemakit.schema.compose.composer import engines_of
from schemakit.schema.readonly import read_only

ContextT = TypeVar("ContextT", default=Any)
InputT = TypeVar("InputT", default=Any)
OutputT = TypeVar("OutputT", default=Any)


class StateGraph(GraphBuilder[StateT], Generic[StateT, ContextT, InputT, OutputT]):
    """LangGraph's `StateGraph` for a `StateSchema`. Every write is validated once, before it is stored."""

    def __init__(
        self,
        state_schema: type[StateT],
        context_schema: type[ContextT] | None = None,
        *,
        input_schema: type[InputT] | None = None,
        output_schema: type[OutputT] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            state_schema, context_schema, input_schema=input_schema, output_schema=output_schema, **options
        )

    def add_node(self, node: Any, action: Any = None, **options: Any) -> Self:
        """A node may also be an agent, which inherits from the graph's engines, or a `keyed` graph or agent."""
        return super().add_node(_runnable(node), _runnable(action), **options)

    def add_sequence(self, nodes: Sequence[Any]) -> Self:
        named: list[Any] = [(node.name, node) if isinstance(node, BaseAgent | Keyed) else node for node in nodes]
        return super().add_sequence(named)

    def compile(
        self, checkpointer: Any = None, *, engines: Sequence[Engine[Any]] = (), **options: Any
    ) -> CompiledGraph:
        """`checkpointer` may also be a SQLite path or a PostgreSQL URL. `engines` fill the state's live fields."""
        program = self.new_program(_HandBuilt)
        own = engines_of(self.state_schema) | by_name(engines)
        program.equip(Assembly(options.get("name") or "graph", program.layout, own))
        for engine in own.values():
            check_template(engine, program.layout)
        children = {
            name: Subgraph.of(name, program.graph_of(node.child), program.layout, node.key)
            for name, spec in self.nodes.items()
            if isinstance(node := spec.runnable, Keyed)
        }
        return self.compile_program(program, checkpointer, children, **options)


class _HandBuilt(EquippedProgram):
    def start(self, run: Run) -> None:
        super().start(run)
        if run.parent:
            run.live["engines"] = read_only({**run.parent.live["engines"], **run.live["engines"]}, "engines")

    def graph_of(self, child: Any) -> Any:
        return self.assembly.adopted(child).graph if isinstance(child, BaseAgent) else child


def _runnable(node: Any) -> Any:
    """An agent's place is held until `compile` knows the engines."""
    return Keyed(node, None) if isinstance(node, BaseAgent) else node
