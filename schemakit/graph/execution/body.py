"""A compiled node: it is given a typed state with its live values, and what it returns meets the gate."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.errors import ParentCommand
from langgraph.types import Command

from schemakit.graph.definition import View
from schemakit.graph.execution.task import Task
from schemakit.graph.sends import sealed_all, with_live
from schemakit.graph.streams import shown
from schemakit.graph.upstream import (
    TASK,
    recast_checkpoint_ns,
)
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.schema.state import StateSchema
from schemakit.writes.draft import changed_fields


class Body(Runnable[Any, Any]):
    """A runnable with one body for sync and async callers."""

    async def run(self, mode: Mode, input: Any, config: RunnableConfig) -> Any:
        raise NotImplementedError

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return drive(self.run(SYNC, input, config or {}))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await self.run(ASYNC, input, config or {})


class TaskNode(Body):
    """A node of schemakit's own, which works on its task directly."""

    def __init__(self, work: Callable[[Mode, Task, Any, RunnableConfig], Awaitable[Any]]) -> None:
        self.work = work

    async def run(self, mode: Mode, input: Any, config: RunnableConfig) -> Any:
        return await self.work(mode, config["configurable"][TASK], input, config)


class Call(Body):
    """Runs the node's function. Callbacks have been shown its input by now, so this is where live values join."""

    def __init__(self, name: str, function: Runnable[Any, Any] | None, view: View) -> None:
        self.name, self.function, self.view = name, function, view

    async def run(self, mode: Mode, input: Any, config: RunnableConfig) -> Any:
        task: Task = config["configurable"][TASK]
        if self.function is None:
            return input
        if task.sent_live:
            input = input | {name: task.live[name] for name in task.sent_live}
        try:
            if isinstance(self.function, TaskNode):
                return await self.function.work(mode, task, input, config)
            if isinstance(input, StateSchema):
                return await mode.method(self.function, "invoke", with_live(input, task.live), config)
            if task.parts.was_sent:
                return await mode.method(self.function, "invoke", input, config)
            state = self.view(task.draft.base, task.live)
            output = await mode.method(self.function, "invoke", state, config)
            is_state = output is state or (type(output) is type(state) and not isinstance(state, dict))
            return changed_fields(output, task.draft.base, task.program.layout) if is_state else output
        except ParentCommand as raised:
            command, namespace = raised.args[0], config["configurable"]["checkpoint_ns"]
            if command.graph in (namespace, recast_checkpoint_ns(namespace), self.name):
                return replace(command, graph=None)
            if command.graph == Command.PARENT:  # Raised by the node itself, and not by a graph that it called.
                return command
            raise


class Gate(Body):
    """A node's first writer, for `update_state`, which runs a node's writers without the node."""

    name: str

    def __init__(self, name: str, call: Call) -> None:
        self.name, self.call = name, call

    async def run(self, mode: Mode, input: Any, config: RunnableConfig) -> Any:
        task = Task(config, _editor(self.name))
        output = task.admit(input)
        if (goto := task.program.after_update.get(self.name)) and not isinstance(output, Command | list):
            output = Command(update=output, goto=goto)
        return as_shown(output, task)


def as_shown(output: Any, task: Task) -> Any:
    """What callbacks see of a node's output: a plain update, and no live value in a `Send`."""
    if isinstance(output, list):
        return [as_shown(item, task) for item in output]
    if not isinstance(output, Command):
        return shown(output)
    if output.graph == Command.PARENT:
        return output
    return replace(output, update=shown(output.update), goto=sealed_all(output.goto, task.program, task.draft.author))


class Seal(Body):
    """A node's last writer."""

    name: str

    def __init__(self, name: str) -> None:
        self.name = name

    async def run(self, mode: Mode, input: Any, config: RunnableConfig) -> Any:
        Task(config, _editor(self.name)).seal()
        return input


def is_observed(config: RunnableConfig) -> bool:
    """Whether any callback, tracer or stream of messages is listening."""
    return bool(getattr(config.get("callbacks"), "handlers", None))


def _editor(node: str) -> str:
    return f"update_state (as node {node!r})"
