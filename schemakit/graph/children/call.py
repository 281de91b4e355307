"""Calling a graph from a task: in a namespace of its own, and with lasting memory if it has a key."""

from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig

from schemakit.graph.calls.seat import Seat
from schemakit.graph.children.langgraph_child import LangGraphChild
from schemakit.graph.execution.task import Task
from schemakit.modes import Mode


async def call_child(
    mode: Mode,
    task: Task,
    config: RunnableConfig,
    graph: Runnable[Any, Any],
    input: object,
    *,
    name: str,
    key: str | None,
    call: object = None,
    **options: object,
) -> object:
    """Invoke a child with these `options`. With no key, `call` tells apart the children that one task runs."""
    lasts = getattr(graph.graph if isinstance(graph, LangGraphChild) else graph, "checkpointer", None) is True
    async with Seat(mode) as seat:
        own = await seat.take(task, config, name=name, key=key, call=call, lasts=lasts)
        return await mode.method(graph, "invoke", input, own, **options)
