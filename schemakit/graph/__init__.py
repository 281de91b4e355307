"""A schema on LangGraph. The layers above use these names alone, and extend the definition, the run and the task."""

from schemakit.graph.builder import GraphBuilder
from schemakit.graph.checkpoints.memory import parts_of, pointer_in
from schemakit.graph.checkpoints.reader import due_nodes, pauses_at
from schemakit.graph.children.call import call_child
from schemakit.graph.children.langgraph_child import LangGraphChild
from schemakit.graph.children.subgraphs import handed_up
from schemakit.graph.compiled import CompiledGraph
from schemakit.graph.definition import ChildNode, Graph, GraphDefinition, Opened
from schemakit.graph.execution.body import TaskNode
from schemakit.graph.execution.input import Inheritance
from schemakit.graph.execution.run import GraphRun
from schemakit.graph.execution.task import BadAnswer, Task
from schemakit.graph.sends import checked_key

__all__ = [
    "BadAnswer",
    "ChildNode",
    "CompiledGraph",
    "Graph",
    "GraphBuilder",
    "GraphDefinition",
    "GraphRun",
    "Inheritance",
    "LangGraphChild",
    "Opened",
    "Task",
    "TaskNode",
    "call_child",
    "checked_key",
    "due_nodes",
    "handed_up",
    "parts_of",
    "pauses_at",
    "pointer_in",
]
