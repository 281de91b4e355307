"""A conditional edge. It sees the state with its own node's writes, and callbacks see no live value."""

from functools import partial

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config

from schemakit.context import is_observed, isolated
from schemakit.graph.definition import GraphDefinition, View
from schemakit.graph.execution.body import Body
from schemakit.graph.execution.node import Step
from schemakit.graph.sends import sealed_all
from schemakit.graph.upstream import Surroundings, TaskContext, functions_of, with_functions, with_path
from schemakit.modes import Mode
from schemakit.storage.format.records import STATE


def gated_router(writer: Step, path: Step, view: View, definition: GraphDefinition, author: str) -> Step:
    """Live values join after callbacks have been shown the input, and leave before they are shown the output."""
    if (functions := functions_of(path)) is None:
        return with_path(writer, partial(_state, view, live=True), path)
    func, afunc = functions

    def call(_: object, **injected: object) -> object:
        return sealed_all(func(_state(view, get_config(), live=True), **injected), definition, author)

    async def acall(_: object, **injected: object) -> object:
        return sealed_all(await afunc(_state(view, get_config(), live=True), **injected), definition, author)

    twins = (with_functions(path, func and call, afunc and acall, trace=trace) for trace in (True, False))
    return with_path(writer, partial(_state, view, live=False), Router(*twins))


class Router(Body):
    """A router's function. With nobody listening, it leaves out the bookkeeping for callbacks."""

    def __init__(self, traced: Step, untraced: Step) -> None:
        self.traced, self.untraced = traced, untraced

    async def call(self, mode: Mode, input: object, config: RunnableConfig) -> object:
        if is_observed(config) or not Surroundings(config).in_own_task:
            return await mode.method(self.traced, "invoke", input, config)
        return await isolated(mode, config, mode.method(self.untraced, "invoke", input, config))


def _state(view: View, config: RunnableConfig, *, live: bool) -> object:
    around = Surroundings(config)
    if around.in_own_task:
        return view(around.task.draft.values, around.task.live if live else None)
    # `update_state` runs a node's routers without the node.
    return view(TaskContext(around.configurable).read_fresh(STATE), around.run.live if live else None)
