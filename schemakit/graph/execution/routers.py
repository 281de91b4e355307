"""A conditional edge. It sees the state with its own node's writes, and callbacks see no live value."""

from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.config import get_config

from schemakit.context import is_observed, isolated
from schemakit.graph.execution.body import Body
from schemakit.graph.execution.routes import detached, has_sends
from schemakit.graph.execution.task import Task
from schemakit.graph.sends import sealed_all
from schemakit.graph.upstream import ConditionalEdge, Surroundings, TaskContext, functions_of, with_functions
from schemakit.graph.views import View
from schemakit.modes import Mode
from schemakit.schema.lending.loan import Loan, Replicas
from schemakit.storage.format.records import STATE


class Router(Body):
    """Takes over one of a node's writers. With nobody listening, it leaves out the bookkeeping for callbacks."""

    def __init__(self, writer: Runnable[Any, Any], view: View, author: str) -> None:
        self.edge, self.view, self.author = ConditionalEdge(writer, self), view, author
        self._untraced, self._traced = self.edge.path, None
        if functions := functions_of(self.edge.path):
            func, afunc = functions

            # Live values join after callbacks have been shown the input, and leave before they are shown the output.
            def call(shown: object, **injected: object) -> object:
                around = Surroundings(get_config())
                return self._taken(func(self._given(around, shown), **injected), around)

            async def acall(shown: object, **injected: object) -> object:
                around = Surroundings(get_config())
                return self._taken(await afunc(self._given(around, shown), **injected), around)

            self._untraced = with_functions(self.edge.path, func, afunc, trace=False)
            self._traced = with_functions(self.edge.path, func and call, afunc and acall, trace=True)

    async def call(self, mode: Mode, input: object, config: RunnableConfig) -> object:
        around = Surroundings(config)
        if self._traced and is_observed(config):
            shown = self.view.shown(_values(around), around.run.watched.show)
            if self.edge.is_open and isinstance(input, dict) and isinstance(shown, dict) and input.keys() - shown:
                shown = {**input, **shown}
            targets = await mode.method(self._traced, "invoke", shown, config)
        else:
            asking = mode.method(self._untraced, "invoke", self._given(around, input), config)
            targets = self._taken(await isolated(mode, config, asking), around)
        self.edge.follow(targets, config)
        return input

    def _given(self, around: Surroundings, written: object) -> object:
        if around.in_own_task:
            task: Task = around.task
            return task.give(self.view, task.draft.values, is_open=self.edge.is_open)
        state = self.view.given(_values(around), around.run.live, Loan(Replicas()))
        sees_all = self.edge.is_open and type(state) is dict
        return {**written, **state} if sees_all and isinstance(written, dict) else state

    def _taken(self, targets: object, around: Surroundings) -> object:
        """Where the router goes, once what it has changed in place is written or refused."""
        if not around.in_own_task:
            return sealed_all(targets, around.run.definition, self.author)
        targets = detached(targets, around.run, self.author)
        around.task.settle(sends=has_sends(targets))
        return targets


def _values(around: Surroundings) -> Any:
    """`update_state` runs a node's routers without the node, and so without a task of ours."""
    if around.in_own_task:
        return around.task.draft.values
    return TaskContext(around.configurable).read_fresh(STATE).originals
