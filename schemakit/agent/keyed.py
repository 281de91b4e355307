"""`keyed`: lasting memory for a graph or agent that a node or tool calls."""

from __future__ import annotations

from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.pregel import Pregel

from schemakit.agent.base import AnyAgent, BaseAgent
from schemakit.agent.build.state import run_usage
from schemakit.agent.result import Result
from schemakit.agent.runtime.run import AgentRun, new_run
from schemakit.agent.runtime.task import AgentTask
from schemakit.context import current_config
from schemakit.errors import SchemaError, UpdateError
from schemakit.graph import Graph, LangGraphChild, call_child, checked_key, name_for_call
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.schema.layout import Values


def keyed(graph: Graph | AnyAgent, key: str | None = None) -> Keyed:
    """Give a graph or agent lasting memory for a key, stored on the thread of the node or tool that calls it.

    Args:
        graph: A compiled graph or an agent. The memory belongs to its `name`.
        key: Which memory to use. By default, the key of the `Send` that started the node.

    Returns:
        A runnable to call inside a node or tool, or to add as a node.

    Raises:
        SchemaError: If `graph` is neither a compiled graph nor an agent.
        UpdateError: If `key` is empty or is not a string.
    """
    if not isinstance(graph, Pregel | BaseAgent):
        raise SchemaError(f"keyed() takes a compiled graph or an agent, not a {type(graph).__name__}.")
    return Keyed(graph, None if key is None else checked_key(key))


class Keyed(Runnable[Any, Any]):
    """A graph or agent with the key of its memory, as `keyed` returns it."""

    def __init__(self, child: Graph | AnyAgent, key: str | None) -> None:
        self.child, self.key, self.name = child, key, child.name

    def invoke(self, input: object, config: RunnableConfig | None = None, **options: object) -> Any:
        """Call the child with its memory.

        Args:
            input: The child's input.
            config: A LangChain config. By default, the caller's.
            **options: More options for the `invoke` of the child's graph.

        Returns:
            The output of the child's graph.

        Raises:
            UpdateError: If there is no key, or the caller is not inside a schemakit graph or agent.
        """
        return drive(self._call(SYNC, input, config, options))[0]

    async def ainvoke(self, input: object, config: RunnableConfig | None = None, **options: object) -> Any:
        """The async form of `invoke`."""
        return (await self._call(ASYNC, input, config, options))[0]

    def run(self, input: object, *, context: object = None) -> Result[Any, Any]:
        """Run a keyed agent with its memory. It raises what `invoke` does, too.

        Args:
            input: As for `Agent.run`.
            context: The values of `Live` fields.

        Returns:
            The agent's result.

        Raises:
            SchemaError: If the child is a graph and not an agent.
        """
        return drive(self._result(SYNC, input, context))

    async def arun(self, input: object, *, context: object = None) -> Result[Any, Any]:
        """The async form of `run`."""
        return await self._result(ASYNC, input, context)

    async def _result(self, mode: Mode, input: object, context: object) -> Result[Any, Any]:
        if not isinstance(self.child, BaseAgent):
            raise SchemaError("run() is for a keyed agent. Call invoke() on a keyed graph.")
        run: AgentRun = (await self._call(mode, input, None, {"context": context}))[1]
        return run.result(run.thread)

    async def _call(self, mode: Mode, input: object, given: RunnableConfig | None, options: Values) -> tuple[Any, Any]:
        """The child's output, and an agent's run."""
        if (task := AgentTask.current(given)) is None:
            raise UpdateError("keyed() keeps memory in its parent, so call it inside a schemakit graph or agent.")
        if (key := self.key or task.key) is None:
            raise UpdateError("keyed() needs a key: pass one, or reach this node by Send(node, arg, key=...).")
        config = given if given and "configurable" in given else merge_configs(current_config(), given)
        graph, run = self.child, None
        if isinstance(graph, BaseAgent):
            run = options["run"] = new_run(task.run.assembly.adopted(graph), task, key)
            run.is_reported = task.counts_usage
            graph, config = run.assembly.graph, config | run.assembly.limits
        child = LangGraphChild(graph) if LangGraphChild.fits(graph) else graph
        name = name_for_call(task, graph, key)
        output = await call_child(mode, task, config, child, input, name=name, key=key, **options)
        if run and run.is_reported:
            with task.lock:
                task.draft.record(usage=run_usage(run.values))
        return output, run
