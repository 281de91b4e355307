"""What LangGraph runs for a task: the node's function on a typed state, then the gate, then the node's routes."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.constants import START
from langgraph.errors import ParentCommand
from langgraph.types import Command, TracePolicy

from schemakit.context import is_observed, isolated
from schemakit.graph.execution.body import Body, TaskNode
from schemakit.graph.execution.masking import hiding_secrets
from schemakit.graph.execution.open_calls import ungrouped
from schemakit.graph.execution.task import Task
from schemakit.graph.streams import shown
from schemakit.graph.upstream import follow_edges, traced, without_task_ids
from schemakit.graph.views import View
from schemakit.modes import ASYNC, Mode
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.loan import LazyValues

AnyRunnable = Runnable[Any, Any]
Invoke = Callable[[AnyRunnable, object, RunnableConfig], Awaitable[object]]


class NodeFunction(Body):
    """The user's function for a node. Callbacks have been shown its input by now, so this is where live values join."""

    name: str

    def __init__(self, name: str, function: AnyRunnable | None, view: View) -> None:
        self.name, self.function, self.view = name, function, view

    async def call(self, mode: Mode, input: object, config: RunnableConfig) -> object:
        return await self._call(mode, input, config, lambda step, *args: mode.method(step, "invoke", *args))

    async def astream(self, input: object, config: RunnableConfig | None = None, **_: object) -> AsyncIterator[object]:
        yield await self._call(ASYNC, input, config or {}, _streamed)

    async def _call(self, mode: Mode, input: Any, config: RunnableConfig, invoke: Invoke) -> object:
        task = Task.current(config)
        if self.function is None or task is None:
            return task.input if task else input
        is_state = type(task.input) is LazyValues
        try:
            with ungrouped():
                if type(self.function) is TaskNode:
                    return await self.function.work(mode, task, None if is_state else task.argument(), config)
                given = task.give(self.view, task.draft.base) if is_state else task.argument()
                return await invoke(self.function, given, config)
        except ParentCommand as raised:
            command, namespace = raised.args[0], config["configurable"]["checkpoint_ns"]
            if command.graph in (namespace, without_task_ids(namespace), self.name):
                return replace(command, graph=None)
            if command.graph == Command.PARENT:  # Raised by the node itself, and not by a graph that it called.
                return command
            raise
        except Exception as error:
            task.run.mask_error(error)
            await task.open_calls.finish(mode, error)
            raise


async def _streamed(step: AnyRunnable, input: object, config: RunnableConfig) -> object:
    """As in LangGraph, a runnable streams for `astream_events`, and its chunks add up to its output."""
    total: Any = None
    async for chunk in step.astream(input, config):
        try:
            total = chunk if total is None else total + chunk
        except TypeError:
            total = chunk
    return total


class NodeRunner(Body):
    """One node as LangGraph runs it. With nobody listening, it leaves out the bookkeeping for callbacks."""

    def __init__(
        self,
        function: NodeFunction,
        edges: Sequence[AnyRunnable],
        routers: Sequence[Body],
        kind: type[Task],
        policy: TracePolicy | None,
    ) -> None:
        self.function, self.edges, self.routers, self.kind = function, edges, routers, kind
        self._author = f"node {function.name!r}"
        self._is_silent = function.name == START and not routers
        """Callbacks see LangGraph's step for the input only if it runs a router."""
        self._traced = traced(function, TaskNode(self._write_shown), policy=policy)

    async def call(self, mode: Mode, input: object, config: RunnableConfig) -> object:
        return await self._attempt(mode, input, config, partial(mode.method, self._traced, "invoke"))

    async def astream(self, input: object, config: RunnableConfig | None = None, **_: object) -> AsyncIterator[object]:
        yield await self._attempt(ASYNC, input, config or {}, partial(_streamed, self._traced))

    async def _attempt(
        self, mode: Mode, input: object, config: RunnableConfig, observed: Callable[..., Awaitable[object]]
    ) -> object:
        task = self.kind(mode, config, self._author)
        task.context.drop_replayed_answer()
        input, config = task.receive(input), task.config()
        try:
            if is_observed(config) and not self._is_silent:
                output = await observed(self._shown(input, task), hiding_secrets(config, task.run))
            else:
                config.pop("run_name", None)
                if not task.is_input:
                    input = await isolated(mode, config, self.function.call(mode, input, config))
                output = await self._route(mode, task, task.admit(input), config)
        except BaseException as error:
            task.fail(error)
            raise
        await task.save(mode)
        return output

    def _shown(self, input: object, task: Task) -> object:
        if task.is_input:
            return shown(input, task.run.watched.show)
        return self.function.view.shown(input.originals, input.lend) if type(input) is LazyValues else clone(input)

    async def _write_shown(self, mode: Mode, task: Task, output: object, config: RunnableConfig) -> object:
        return await self._route(mode, task, _as_shown(task.admit(output), task), config)

    async def _route(self, mode: Mode, task: Task, output: object, config: RunnableConfig) -> object:
        for edges in self.edges:
            follow_edges(edges, output, config)
        for router in self.routers:
            await router.call(mode, output, config)
        task.commit()
        return output


class EditGate(Body):
    """A node's first writer. `update_state` runs a node's writers without the node, so this is its gate."""

    def __init__(self, runner: NodeRunner) -> None:
        self.runner, self.node = runner, runner.function.name

    async def call(self, mode: Mode, input: object, config: RunnableConfig) -> object:
        task = Task(mode, config, _editor(self.node))
        task.owner = task.definition.editor
        try:
            output = task.admit(task.definition.as_edit(input, task.draft) if type(input) is dict else input)
            task.commit()
        except Exception as error:
            task.fail(error)
            raise
        if (goto := task.definition.after_update.get(self.node)) and not isinstance(output, Command | list):
            output = Command(update=output, goto=goto)
        output = _as_shown(output, task)
        if task.draft.dropped and self.runner.routers and isinstance(output, dict | None):  # The routers see them.
            return {**task.draft.dropped, **(output or {})}
        return output


class EditSeal(Body):
    """A node's last writer, which checks where an edit leads."""

    def __init__(self, node: str) -> None:
        self.node = node

    async def call(self, mode: Mode, input: object, config: RunnableConfig) -> object:
        task = Task(mode, config, _editor(self.node))
        writes = task.sealed(task.context.writes)
        task.loan.close()
        task.context.writes.clear()
        task.context.write(writes)
        return input


def _editor(node: str) -> str:
    return f"update_state (as node {node!r})"


def _as_shown(output: object, task: Task) -> object:
    """What callbacks see of a node's output: a plain update, and no live value in a `Send`."""
    if isinstance(output, list):
        return [_as_shown(item, task) for item in output]
    if not isinstance(output, Command):
        return shown(output, task.run.watched.show)
    if output.graph == Command.PARENT:
        return output
    return replace(output, update=shown(output.update, task.run.watched.show))
