"""A conditional edge. It sees the state with its own node's writes, and callbacks see no live value."""

from __future__ import annotations

from copy import copy
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.config import get_config

from schemakit.graph.definition import Program, View
from schemakit.graph.execution.body import Body, is_observed
from schemakit.graph.execution.task import Task
from schemakit.graph.sends import sealed_all
from schemakit.graph.upstream import READ, RUN, TASK, TASK_ID, RunnableCallable, with_reader
from schemakit.modes import Mode
from schemakit.storage.format.records import STATE


def gated_router(writer: Any, path: Any, view: View, program: Program, author: str) -> Any:
    """Live values join after callbacks have been shown the input, and leave before they are shown the output."""
    if not isinstance(path, RunnableCallable):  # Any other runnable calls the callbacks itself.
        return with_reader(writer, partial(_state, view, live=True), path)
    route: Any = path

    def call(_: Any, **injected: Any) -> Any:
        return sealed_all(route.func(_state(view, get_config(), live=True), **injected), program, author)

    async def acall(_: Any, **injected: Any) -> Any:
        return sealed_all(await route.afunc(_state(view, get_config(), live=True), **injected), program, author)

    twin = copy(route)
    twin.func, twin.afunc = route.func and call, route.afunc and acall
    return with_reader(writer, partial(_state, view, live=False), _TracedIfObserved(twin))


class _TracedIfObserved(Body):
    def __init__(self, traced: Any) -> None:
        self.traced, self.untraced = traced, copy(traced)
        self.untraced.trace = False

    async def run(self, mode: Mode, input: Any, config: RunnableConfig) -> Any:
        bare = var_child_runnable_config.get() is config and not is_observed(config)
        return await mode.method(self.untraced if bare else self.traced, "invoke", input, config)


def _state(view: View, config: RunnableConfig, *, live: bool) -> Any:
    configurable = config["configurable"]
    task: Task | None = configurable.get(TASK)
    if task is None or task.id != configurable[TASK_ID]:  # `update_state` runs a node's routers without the node.
        return view(configurable[READ](STATE, True), configurable[RUN].live if live else None)
    return view(task.draft.values, task.live if live else None)
