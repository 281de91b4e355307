"""A schema on LangGraph. The layers above use these names alone, and extend the definition, the run and the task."""

from schemakit.graph.builder import GraphBuilder as GraphBuilder
from schemakit.graph.calls.names import name_for_call as name_for_call
from schemakit.graph.calls.results import StoredResult as StoredResult
from schemakit.graph.checkpoints.answers import note_refusal as note_refusal
from schemakit.graph.checkpoints.memory import parts_of as parts_of, pointer_in as pointer_in
from schemakit.graph.checkpoints.reader import (
    command_writes_at as command_writes_at,
    due_nodes as due_nodes,
    pauses_at as pauses_at,
    sends_at as sends_at,
    unfinished_at as unfinished_at,
    with_sends as with_sends,
)
from schemakit.graph.children.call import call_child as call_child
from schemakit.graph.children.langgraph_child import LangGraphChild as LangGraphChild
from schemakit.graph.children.subgraphs import handed_up as handed_up
from schemakit.graph.compiled import CompiledGraph as CompiledGraph
from schemakit.graph.definition import (
    ChildNode as ChildNode,
    Graph as Graph,
    GraphDefinition as GraphDefinition,
    Opened as Opened,
)
from schemakit.graph.dry_run import child_graph as child_graph, open_stored as open_stored
from schemakit.graph.execution.body import TaskNode as TaskNode
from schemakit.graph.execution.input import Inheritance as Inheritance
from schemakit.graph.execution.masking import hiding_secrets as hiding_secrets
from schemakit.graph.execution.open_calls import ungrouped as ungrouped
from schemakit.graph.execution.run import GraphRun as GraphRun
from schemakit.graph.execution.superstep import TaskPath as TaskPath
from schemakit.graph.execution.task import BadAnswer as BadAnswer, Task as Task
from schemakit.graph.pacing import UNREAD as UNREAD
from schemakit.graph.sends import checked_key as checked_key
from schemakit.graph.threads.listing import (
    Filters as Filters,
    ThreadInfo as ThreadInfo,
    due_at as due_at,
    matching as matching,
    page as page,
    status_at as status_at,
)
from schemakit.graph.threads.retention import (
    compact_thread as compact_thread,
    expire_thread as expire_thread,
    is_idle as is_idle,
)
from schemakit.graph.threads.threads import Threads as Threads
from schemakit.graph.threads.tree import CheckpointTree as CheckpointTree, Reached as Reached
