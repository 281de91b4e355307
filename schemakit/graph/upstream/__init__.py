"""Every private name of LangGraph that schemakit relies on, behind operations. tests/graph/test_upstream.py pins each.

Those that only save time do nothing when their names are gone.
"""

from schemakit.graph.upstream.config import STAMP, Surroundings, configured, with_saver, without_saver, without_task_ids
from schemakit.graph.upstream.graphs import Builder, Compiled
from schemakit.graph.upstream.loop import PregelLoop, followed_after, without_mark
from schemakit.graph.upstream.nodes import (
    NO_TASK,
    ConditionalEdge,
    Node,
    Nodes,
    follow_edges,
    functions_of,
    is_edge,
    routes_of,
    traced,
    with_functions,
)
from schemakit.graph.upstream.task import TaskContext
from schemakit.graph.upstream.writes import (
    Write,
    delta_value,
    finished_in,
    is_from_input,
    keep_the_pause,
    node_started_by,
    pauses_in,
    send_of,
    stored_values,
    was_triggered,
    with_message_ids,
)

__all__ = [
    "NO_TASK",
    "STAMP",
    "Builder",
    "Compiled",
    "ConditionalEdge",
    "Node",
    "Nodes",
    "PregelLoop",
    "Surroundings",
    "TaskContext",
    "Write",
    "configured",
    "delta_value",
    "finished_in",
    "follow_edges",
    "followed_after",
    "functions_of",
    "is_edge",
    "is_from_input",
    "keep_the_pause",
    "node_started_by",
    "pauses_in",
    "routes_of",
    "send_of",
    "stored_values",
    "traced",
    "was_triggered",
    "with_functions",
    "with_message_ids",
    "with_saver",
    "without_mark",
    "without_saver",
    "without_task_ids",
]
