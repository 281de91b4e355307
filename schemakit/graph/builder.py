"""Building a graph. It is LangGraph's builder, and compiles to LangGraph's nodes with the gate among their writers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic

from langgraph.channels import LastValue
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import START
from langgraph.graph import StateGraph as LangGraphBuilder
from langgraph.pregel import Pregel
from typing_extensions import TypeVar

from schemakit.graph.channels import InputChannel, StateChannel
from schemakit.graph.children.subgraphs import Subgraph
from schemakit.graph.compiled import Channels, CompiledGraph
from schemakit.graph.definition import Program
from schemakit.graph.execution.body import Call, Gate, Seal, TaskNode
from schemakit.graph.execution.node import GatedNode
from schemakit.graph.execution.routers import gated_router
from schemakit.graph.joins import with_safe_joins
from schemakit.graph.sends import Envelope
from schemakit.graph.upstream import Builder, ChannelWrite, control_writer, default_cache_key
from schemakit.schema.state import StateSchema, layout_of
from schemakit.storage.backends.targets import open_store
from schemakit.storage.format.records import STATE

StateT = TypeVar("StateT", bound=StateSchema, default=StateSchema)


class GraphBuilder(Builder, Generic[StateT]):
    def __init__(self, state_schema: type[StateT], context_schema: Any = None, **options: Any) -> None:
        layout_of(state_schema)
        super().__init__(state_schema, context_schema, **options)

    def channels_for(self, schema: Any) -> dict[str, Any]:
        return {STATE: LastValue(Any)}

    def new_program(self, kind: Callable[..., Program] = Program) -> Any:
        return kind(self.state_schema, self.input_schema, self.output_schema, self.schemas, self.nodes)

    def compile_program(
        self, program: Program, checkpointer: Any, bodies: dict[str, Subgraph], **options: Any
    ) -> CompiledGraph:
        """`bodies` are the children that some nodes stand for."""
        if not (checkpointer is None or isinstance(checkpointer, bool | BaseCheckpointSaver)):
            checkpointer = open_store(checkpointer)
        plain = LangGraphBuilder.compile(self, checkpointer, **options)
        program.nodes |= set(self.nodes)
        nodes = {name: self._gated(program, name, node, bodies.get(name)) for name, node in plain.nodes.items()}
        program.compiled = nodes
        channels = Channels(with_safe_joins(plain.channels) | {STATE: StateChannel(program), START: InputChannel(Any)})
        channels.program = program
        attributes = {key: value for key, value in vars(plain).items() if key not in CompiledGraph.NOT_COPIED}
        changed = {"nodes": nodes, "channels": channels, "output_channels": STATE, "stream_channels": STATE}
        return CompiledGraph(program=program, auto_validate=False, **attributes | changed)

    def _gated(self, program: Program, name: str, node: Any, child: Subgraph | None) -> GatedNode:
        schema = self.nodes[name].input_schema if name != START else self.state_schema
        view = program.view(schema)
        function, subgraphs = node.bound if name != START else None, node.subgraphs
        own = isinstance(function, TaskNode)
        if child := child or (Subgraph.of(name, function, program.layout) if isinstance(function, Pregel) else None):
            program.subgraphs[name] = child
            program.children += getattr(getattr(child.graph, "builder", None), "schemas", ())
            function, subgraphs = TaskNode(child), [child.graph]
        first, *rest = node.writers
        routers = iter(self.branches[name].values())
        writers = [Gate(name, Call(name, function, view)), control_writer(first)]
        for writer in rest:
            if not isinstance(writer, ChannelWrite):
                branch = next(routers)
                sees = program.view(branch.input_schema or schema)
                writers.append(gated_router(writer, branch.path, sees, program, f"node {name!r}"))
            elif isinstance(writers[-1], ChannelWrite):
                writers[-1] = ChannelWrite([*writers[-1].writes, *writer.writes])
            else:
                writers.append(writer)
        changed: dict[str, Any] = {"writers": [*writers, Seal(name)], "subgraphs": subgraphs}
        if name != START:
            changed |= {"channels": STATE, "mapper": None if own else lambda values: view(values, None)}
        if node.cache_policy:
            changed["cache_policy"] = replace(node.cache_policy, key_func=_cache_key(node.cache_policy.key_func))
        kept = {
            key: value for key, value in vars(node).items() if key not in ("node", "flat_writers", "input_cache_key")
        }
        return GatedNode(**kept | changed)


def _cache_key(key_of: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def key(input: Any) -> Any:
        if isinstance(input, Envelope):
            return repr((input.key, key(input.arg)))
        # The default key is a pickle, and a composed class cannot be pickled.
        return key_of(dict(input) if key_of is default_cache_key and isinstance(input, StateSchema) else input)

    return key
