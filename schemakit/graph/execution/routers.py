"""A conditional edge. It sees the state with its own node's writes, and callbacks see no live value."""

from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config

from schemakit.context import is_observed, isolated
from schemakit.graph.execution.body import Body
from schemakit.graph.execution.node import AnyRunnable
from schemakit.graph.execution.task import Task
from schemakit.graph.sends import sealed_all
from schemakit.graph.upstream import Surroundings, TaskContext, functions_of, with_functions, with_path
from schemakit.graph.views import View
from schemakit.modes import Mode
from schemakit.schema.lending.loan import Loan, Replicas
from schemakit.storage.format.records import STATE


def gated_router(writer: AnyRunnable, path: AnyRunnable, view: View, author: str, *, is_open: bool) -> AnyRunnable:
    """Live values join after callbacks have been shown the input, and leave before they are shown the output."""
    given = partial(_given, view, is_open)
    if (functions := functions_of(path)) is None:
        return with_path(writer, given, Router(path, path, partial(_taken, author)))
    func, afunc = functions

    def call(_: object, **injected: object) -> object:
        return _taken(author, func(given(config := get_config()), **injected), config)

    async def acall(_: object, **injected: object) -> object:
        return _taken(author, await afunc(given(config := get_config()), **injected), config)

    traced, untraced = (with_functions(path, func and call, afunc and acall, trace=trace) for trace in (True, False))
    return with_path(writer, partial(_shown, view), Router(traced, untraced, lambda targets, config: targets))


class Router(Body):
    """A router's function. With nobody listening, it leaves out the bookkeeping for callbacks."""

    def __init__(self, traced: AnyRunnable, untraced: AnyRunnable, after: Callable[[Any, RunnableConfig], object]):
        self.traced, self.untraced, self.after = traced, untraced, after

    async def call(self, mode: Mode, input: object, config: RunnableConfig) -> object:
        if is_observed(config) or not Surroundings(config).in_own_task:
            return self.after(await mode.method(self.traced, "invoke", input, config), config)
        return self.after(await isolated(mode, config, mode.method(self.untraced, "invoke", input, config)), config)


def _shown(view: View, config: RunnableConfig) -> object:
    around = Surroundings(config)
    return view.shown(_values(around), around.run.watched.show) if is_observed(config) else _NOTHING


def _given(view: View, is_open: bool, config: RunnableConfig) -> object:
    around = Surroundings(config)
    if around.in_own_task:
        return around.task.give(view, _values(around), is_open=is_open)
    return view.given(_values(around), around.run.live, Loan(Replicas()))


def _values(around: Surroundings) -> Any:
    """`update_state` runs a node's routers without the node, and so without a task of ours."""
    return (
        around.task.draft.values if around.in_own_task else TaskContext(around.configurable).read_fresh(STATE).originals
    )


def _taken(author: str, targets: object, config: RunnableConfig) -> object:
    """Where a router goes, once what it has changed in place is written or refused."""
    around = Surroundings(config)
    if not around.in_own_task:
        return sealed_all(targets, around.run.definition, author)
    task: Task = around.task
    targets = task.detached(targets)
    task.settle()
    return targets


_NOTHING = object()
