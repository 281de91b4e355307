"""Hand-built graphs: a gated `StateGraph` whose state has engines and tools, and whose nodes may be agents."""

from collections.abc import Sequence
from typing import Any, Generic, Self

from typing_extensions import TypeVar

from schemakit.agent.base import AnyAgent, BaseAgent
from schemakit.agent.build.assembly import Assembly, Engines
from schemakit.agent.build.schema import check_template
from schemakit.agent.keyed import Keyed
from schemakit.agent.runtime.definition import EquippedDefinition
from schemakit.agent.runtime.task import compiled
from schemakit.agent.tools.dispatcher import Dispatcher
from schemakit.engine.engine import Engine, by_name
from schemakit.graph import ChildNode, CompiledGraph, Graph, GraphBuilder
from schemakit.schema.compose.composer import engines_of
from schemakit.writes.redacted import in_turn

StateT = TypeVar("StateT", default=Any)
ContextT = TypeVar("ContextT", default=Any)
InputT = TypeVar("InputT", default=Any)
OutputT = TypeVar("OutputT", default=Any)


class StateGraph(GraphBuilder, Generic[StateT, ContextT, InputT, OutputT]):
    """LangGraph's `StateGraph`, in which every write is validated before it is stored.

    The methods that are not described here, such as `add_edge` and `add_conditional_edges`, are LangGraph's own.

    Args:
        state_schema: A TypedDict, a dataclass, a pydantic model or a `StateSchema`.
        context_schema: The type of a run's `context=`.
        input_schema: The fields that a run takes. By default, the state's.
        output_schema: The fields that a run returns. By default, the state's.
        **options: LangGraph's other options.
    """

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
        """Add a node: a function, a runnable, a compiled graph, an agent, or a `keyed` graph or agent.

        Args:
            node: The node's name, or the node itself if it has a name. An agent inherits from the graph's engines.
            action: The node, if `node` is its name.
            **options: LangGraph's options, such as `input_schema`, `retry_policy` and `cache_policy`.

        Returns:
            The builder.

        Raises:
            ValueError: If the name is taken or reserved.
        """
        return super().add_node(_runnable(node), _runnable(action), **options)

    def add_sequence(self, nodes: Sequence[Any]) -> Self:
        """Add nodes that run one after another, with the edges between them.

        Args:
            nodes: Nodes as `add_node` takes them, or `(name, node)` pairs.

        Returns:
            The builder.

        Raises:
            ValueError: If there are none, or two have one name.
        """
        named: list[Any] = [(node.name, node) if isinstance(node, BaseAgent | Keyed) else node for node in nodes]
        return super().add_sequence(named)

    def compile(
        self, checkpointer: Any = None, *, engines: Sequence[Engine[Any]] = (), **options: Any
    ) -> CompiledGraph:
        """Compile the graph, so that it can run.

        Args:
            checkpointer: A SQLite path, a PostgreSQL URL, a `Threads`, or anything that LangGraph takes.
            engines: Engines for `state.engines` and `state.tools`, and for agents among the nodes to inherit.
            **options: LangGraph's options, such as `name`, `store`, `cache` and `interrupt_before`.

        Returns:
            A compiled LangGraph graph.

        Raises:
            SchemaError: If the state is declared wrongly, or does not fit an engine or a child.
            ValueError: If an edge names an unknown node, or the graph has no entry point.
        """
        if not self.has_fields:
            return self.compile_unchecked(checkpointer, **options)  # type: ignore[return-value]
        own = engines_of(self.state_schema) | by_name(engines)
        definition = _HandBuilt(self, options.get("name") or "graph", own)
        for engine in own.values():
            check_template(engine, definition.layout)
        children = {
            name: ChildNode(definition.graph_of(node.child), node.key)
            for name, spec in self.nodes.items()
            if isinstance(node := spec.runnable, Keyed)
        }
        graph = compiled(self, definition, checkpointer, children=children, **options)
        # Like a team, it stores the conversation that its agents are sent, and so follows their rules.
        ours = (
            child.graph.definition for child in definition.subgraphs.values() if isinstance(child.graph, CompiledGraph)
        )
        definition.redact = in_turn(each.redact for each in ours)
        return graph


class _HandBuilt(EquippedDefinition):
    """A hand-built graph, whose children may be agents."""

    def __init__(self, builder: GraphBuilder, name: str, engines: Engines) -> None:
        super().__init__(builder)
        self.equip(assembly := Assembly(name, self.layout, engines), Dispatcher(assembly).from_code)

    def graph_of(self, child: Graph | AnyAgent) -> Graph:
        return self.assembly.adopted(child).graph if isinstance(child, BaseAgent) else child

    def find_child(self, child: object) -> tuple[str, Graph]:
        return super().find_child(self.graph_of(child) if isinstance(child, BaseAgent) else child)


def _runnable(node: Any) -> Any:
    """An agent's place is held until `compile` knows the engines."""
    return Keyed(node, None) if isinstance(node, BaseAgent) else node
