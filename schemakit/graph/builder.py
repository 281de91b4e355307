"""Building a graph. It is LangGraph's builder, and compiles to LangGraph's nodes with the gate among their writers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from langgraph.channels import LastValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.graph import StateGraph as LangGraphBuilder
from langgraph.pregel import Pregel
from langgraph.types import CachePolicy, Checkpointer

from schemakit.graph.channels import InputChannel, StateChannel, with_safe_join
from schemakit.graph.children.subgraphs import subgraph_node
from schemakit.graph.compiled import Channels, CompiledGraph, NewRun
from schemakit.graph.definition import ChildNode, Graph, GraphDefinition
from schemakit.graph.execution.body import TaskNode
from schemakit.graph.execution.node import EditGate, EditSeal, NodeFunction, NodeRunner
from schemakit.graph.execution.routers import Router
from schemakit.graph.execution.run import GraphRun
from schemakit.graph.execution.task import Task
from schemakit.graph.sends import Envelope
from schemakit.graph.upstream import Builder, Node, TaskContext, is_edge, routes_of
from schemakit.graph.value_graph import ValueGraph
from schemakit.graph.views import View
from schemakit.schema.lending.loan import LazyValues, gift
from schemakit.schema.state import StateSchema, layout_of, refuse_dataclass
from schemakit.storage.backends.store import Database, Target
from schemakit.storage.backends.targets import open_store
from schemakit.storage.format.records import STATE

CacheKey = Callable[[object], str | bytes]


class GraphBuilder(Builder):
    """LangGraph's builder for a graph whose whole state is one channel."""

    def __init__(self, state_schema: type, context_schema: type | None = None, **options: Any) -> None:
        self.is_plain = not (isinstance(state_schema, type) and issubclass(state_schema, StateSchema))
        if not self.is_plain:
            refuse_dataclass(state_schema)
            layout_of(state_schema)
        super().__init__(state_schema, context_schema, **options)

    def channels_for(self, schema: type) -> dict[str, object] | None:
        """A plain state keeps the channels that LangGraph makes, which say how each field behaves."""
        return None if self.is_plain else {STATE: LastValue(object)}

    @property
    def has_fields(self) -> bool:
        """False for a state that is one value, such as a `dict` or a list."""
        return "__root__" not in self.channels

    def compile_unchecked(self, checkpointer: Checkpointer | Target = None, **options: Any) -> Graph:
        """LangGraph's own graph, for a state that has no fields to check."""
        saver = InMemorySaver() if checkpointer == ":memory:" else _saver_of(checkpointer)
        graph = LangGraphBuilder.compile(self, saver, **options)
        graph.__class__ = ValueGraph
        # A save in the background would pick up what the next node changes in place.
        return graph if saver is checkpointer else graph.with_config(TaskContext.storing_each_step({}))

    def compile_as(
        self,
        definition: GraphDefinition,
        checkpointer: Checkpointer | Target = None,
        *,
        new_run: NewRun | None = None,
        task_class: type[Task] = Task,
        children: Mapping[str, ChildNode] = {},
        **options: Any,
    ) -> CompiledGraph:
        """Compile with runs and tasks of these kinds. `children` are the graphs that some nodes stand for."""
        plain = LangGraphBuilder.compile(self, _saver_of(checkpointer), **options)
        definition.nodes |= set(self.nodes)
        definition.called = [g for node in plain.nodes.values() for g in node.subgraphs if isinstance(g, Pregel)]
        nodes = {
            name: self._gated(definition, name, node, task_class, children.get(name))
            for name, node in plain.nodes.items()
        }
        channels = {
            name: with_safe_join(channel)
            for name, channel in plain.channels.items()
            if name not in definition.layout.fields
        }
        channels |= {STATE: StateChannel(definition), START: InputChannel(object)}
        return CompiledGraph.like(
            plain,
            definition=definition,
            new_run=new_run or (lambda caller: GraphRun(definition)),
            nodes=nodes,
            channels=Channels(channels, definition.layout),
            output_channels=STATE,
            stream_channels=STATE,
        )

    def _gated(
        self, definition: GraphDefinition, name: str, node: Any, kind: type[Task], child: ChildNode | None
    ) -> Node:
        schema = self.nodes[name].input_schema if name != START else self.state_schema
        view, function = definition.view(schema), node.bound if name != START else None
        changes: dict[str, object] = {}
        if name != START:
            definition.node_views[name] = view
            changes |= {"channels": STATE, "mapper": None}
        if child := child or (ChildNode(function, None) if isinstance(function, Pregel) else None):
            subgraph = subgraph_node(name, child.graph, definition, child.key)
            definition.subgraphs[name] = child._replace(graph=subgraph.graph)
            function, changes["subgraphs"] = TaskNode(subgraph), [subgraph.graph]
        if node.cache_policy:
            changes["cache_policy"] = replace(node.cache_policy, key_func=_cache_key(node.cache_policy.key_func, view))
        routes = routes_of(node)
        edges, conditional = [each for each in routes if is_edge(each)], [each for each in routes if not is_edge(each)]
        routers = [
            Router(writer, definition.view(branch.input_schema or schema), f"node {name!r}")
            for writer, branch in zip(conditional, self.branches[name].values(), strict=True)
        ]
        runner = NodeRunner(NodeFunction(name, function, view), edges, routers, kind, node.trace_policy)
        return Node.like(node, writers=[EditGate(runner), *routes, EditSeal(name)], **changes)


def _saver_of(checkpointer: Checkpointer | Target) -> Checkpointer:
    return open_store(checkpointer) if isinstance(checkpointer, str | PathLike | Database) else checkpointer


def _cache_key(key_of: CacheKey, view: View) -> CacheKey:
    def key(input: object) -> str | bytes:
        if isinstance(input, Envelope):
            return repr((input.key, key(input.arg)))
        if type(input) is LazyValues:
            input = view.shown(input.originals, gift)
            input = dict(input) if type(input) is LazyValues else input
        # The default key is a pickle, and a composed class cannot be pickled.
        return key_of(dict(input) if key_of is CachePolicy().key_func and isinstance(input, StateSchema) else input)

    return key
