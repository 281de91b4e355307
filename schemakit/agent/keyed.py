"""`keyed`: lasting memory for a graph or agent that a node or tool calls."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, ref

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import merge_configs, var_child_runnable_config
from langgraph.pregel import Pregel

from schemakit.agent.base import BaseAgent
from schemakit.agent.result import Result
from schemakit.agent.runtime.run import Frame, run_usage
from schemakit.agent.threads import result_of
from schemakit.agent.tools.subagent import label_of
from schemakit.errors import SchemaError, UpdateError
from schemakit.graph.caller import Caller
from schemakit.graph.children.call import DEFAULT_NAMES, name_of, seated
from schemakit.graph.children.langgraph_child import Notes, Tapped
from schemakit.graph.execution.task import Task
from schemakit.graph.sends import checked_key
from schemakit.modes import ASYNC, SYNC, Mode, drive

_REMEMBERED = 10_000
_unnamed: WeakKeyDictionary[Any, dict[tuple[str, ...], ref[Any]]] = WeakKeyDictionary()
"""For each parent, the unnamed child that has used each memory."""


def keyed(graph: Any, key: str | None = None) -> Keyed:
    """Give a graph or agent its own memory for `key`, inside a node or tool.

    With no key it takes that of the `Send` which started the node. The memory belongs to the graph's `name`.
    """
    if not isinstance(graph, Pregel | BaseAgent):
        raise SchemaError(f"keyed() takes a compiled graph or an agent, not a {type(graph).__name__}.")
    return Keyed(graph, None if key is None else checked_key(key))


class Keyed(Runnable[Any, Any]):
    def __init__(self, child: Any, key: str | None) -> None:
        self.child, self.key, self.name = child, key, child.name

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        """The child's output, as its own graph's `invoke` gives it."""
        return drive(self._call(SYNC, input, config, options))[0]

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        return (await self._call(ASYNC, input, config, options))[0]

    def run(self, input: Any, *, context: Any = None) -> Result[Any, Any]:
        """An agent's `Result`."""
        return drive(self._result(SYNC, input, context))

    async def arun(self, input: Any, *, context: Any = None) -> Result[Any, Any]:
        return await self._result(ASYNC, input, context)

    async def _result(self, mode: Mode, input: Any, context: Any) -> Result[Any, Any]:
        if not isinstance(self.child, BaseAgent):
            raise SchemaError("run() is for a keyed agent. Call invoke() on a keyed graph.")
        caller: Caller = (await self._call(mode, input, None, {"context": context}))[1]
        assert caller.run is not None
        return result_of(caller.frame.assembly, caller, str(caller.run.configurable.get("thread_id", "")))

    async def _call(self, mode: Mode, input: Any, given: RunnableConfig | None, options: dict[str, Any]) -> Any:
        if (task := Task.current(given)) is None:
            raise UpdateError("keyed() keeps memory in its parent, so call it inside a schemakit graph or agent.")
        if (key := self.key or task.key) is None:
            raise UpdateError("keyed() needs a key: pass one, or reach this node by Send(node, arg, key=...).")
        config = given if given and Task.current(given) and "configurable" in given else None
        config = config or merge_configs(var_child_runnable_config.get(), given)
        graph, caller = self.child, None
        if isinstance(graph, BaseAgent):
            assembly = Frame.of(task).assembly.adopted(graph)
            caller = options["caller"] = Caller(frame=Frame(assembly, label_of(graph.name, key), task))
            graph, config = assembly.graph, config | assembly.limits
        async with seated(mode, task, config, self._name(task, graph, key), key) as seat:
            if Tapped.fits(graph):
                output = await Tapped(graph).call(mode, Notes(), input, seat, **options)
            else:
                output = await mode.method(graph, "invoke", input, seat, **options)
        if caller and caller.run and getattr(task.program.layout.held.get("usage"), "owner", None):
            with task.lock:
                task.draft.record(usage=run_usage(caller.run.values))
        return output, caller

    def _name(self, task: Task, graph: Any, key: str) -> str:
        """The child's name, unless it is also another's.

        A named child may be built anew for each call. An unnamed one could then not be told from its twin.
        """
        name, mine = name_of(graph), _identity(self.child)
        if graph.name in DEFAULT_NAMES:
            users = _unnamed.setdefault(task.program, {})
            if len(users) > _REMEMBERED:
                users.clear()
            memory = (str(task.configurable.get("thread_id", task.id)), task.namespace, name, key)
            clash = users.setdefault(memory, ref(mine))() is not mine
        else:
            node = task.program.subgraphs.get(name)
            clash = task.step.notes.setdefault(f"child {name!r} of {task.id} for {key!r}", mine) is not mine
            clash |= node is not None and _identity(node.graph) is not _identity(graph)
        if clash:
            raise SchemaError(
                f"two different keyed children are both known as {graph.name!r}, so they would share the memory for "
                f"{key!r}. Give each its own name: compile(name=...) or Agent(name=...)."
            )
        return name


def _identity(child: Any) -> Any:
    """A graph is the same child when it is compiled again, or copied by `with_config`."""
    return getattr(child, "builder", child)
