"""A compiled node, with its writers and its routers."""

from copy import copy
from functools import cached_property
from typing import Any, Self

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal._runnable import RunnableCallable, RunnableSeq
from langgraph.pregel._read import PregelNode
from langgraph.pregel._write import ChannelWrite
from langgraph.types import Send


def traced(*steps: Runnable[Any, Any], policy: Any) -> Runnable[Any, Any]:
    """Steps that callbacks see as one node. The first runs in a copy of the context."""
    return RunnableSeq(*steps, trace_policy=policy)


def is_edge(writer: object) -> bool:
    """Whether one of a node's writers runs no code of the user's, as a router does."""
    return isinstance(writer, ChannelWrite)


def routes_of(node: PregelNode) -> list[Runnable[Any, Any]]:
    """A node's writers without the part that writes the state, which leaves its `goto`, its edges and its routers."""
    first: Any = node.writers[0]
    return node.copy({"writers": [ChannelWrite(first.writes[1:]), *node.writers[1:]]}).flat_writers


def follow_edges(writer: Any, output: object, config: RunnableConfig) -> None:
    """Run a writer that `is_edge`. It never blocks."""
    writer.func(output, config)


class ConditionalEdge:
    """The parts of a router's writer, which from now on runs `body` in their place."""

    def __init__(self, writer: Any, body: Runnable[Any, Any]) -> None:
        self._branch, self._write = writer.func.__self__, writer.kwargs["writer"]
        self.path: Runnable[Any, Any] = self._branch.path
        self.is_open = self._branch.input_schema is None
        """Whether the router has no schema of its own, and so sees every key that its node wrote."""
        writer.func, writer.afunc, writer.kwargs = body.invoke, body.ainvoke, {}

    def follow(self, targets: object, config: RunnableConfig) -> None:
        self._branch._finish(self._write, None, targets, config)


def functions_of(path: object) -> tuple[Any, Any] | None:
    """The sync and async functions behind a router. None for a runnable, which calls the callbacks itself."""
    return (path.func, path.afunc) if isinstance(path, RunnableCallable) else None


def with_functions(path: Any, func: object, afunc: object, *, trace: bool) -> Runnable[Any, Any]:
    twin = copy(path)
    twin.func, twin.afunc, twin.trace = func, afunc, trace
    return twin  # type: ignore[no-any-return]


class Node(PregelNode):
    """A compiled node whose first writer brings the runnable for its tasks, in place of the node's function."""

    @classmethod
    def like(cls, node: PregelNode, **changes: object) -> Self:
        return cls(**vars(node.copy(changes)))

    @cached_property
    def node(self) -> Runnable[Any, Any]:
        return self.writers[0].runner  # type: ignore[attr-defined, no-any-return]


NO_TASK = Send(":no task", None)
"""Holds a place among a step's `Send`s. LangGraph makes no task for a node that has nothing to run."""


class Nodes(dict[str, PregelNode]):
    """A graph's nodes, which also answer for that of `NO_TASK`, though no list or drawing shows it."""

    _nothing = PregelNode(channels=[], triggers=[])

    def __contains__(self, name: object) -> bool:
        return name == NO_TASK.node or super().__contains__(name)

    def __missing__(self, name: str) -> PregelNode:
        if name != NO_TASK.node:
            raise KeyError(name)
        return self._nothing
