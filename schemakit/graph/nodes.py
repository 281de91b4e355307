"""A compiled node: it is given a typed state with its live values, and what it returns meets the gate."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.types import Command

from schemakit.graph.gate import changed_fields
from schemakit.graph.hops import Place, config_at, hop, place_of
from schemakit.graph.program import View
from schemakit.graph.sends import Envelope, sealed_all, with_live
from schemakit.graph.streams import shown
from schemakit.graph.task import Task
from schemakit.graph.upstream import (
    RESUME,
    RESUME_MAP,
    TASK,
    ChannelWrite,
    PregelNode,
    RunnableSeq,
    TaskParts,
    add_answer,
    drop_replayed_answer,
    recast_checkpoint_ns,
    write_routes,
)
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.schema.state import StateSchema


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
        return _shown(output, task)


def _shown(output: Any, task: Task) -> Any:
    """What callbacks see of a node's output: a plain update, and no live value in a `Send`."""
    if isinstance(output, list):
        return [_shown(item, task) for item in output]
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


class Execution(Body):
    """What LangGraph runs for a task."""

    def __init__(self, writers: Sequence[Any], trace_policy: Any) -> None:
        gate, *self.routes, _ = writers
        self.call: Call = gate.call
        self.author = f"node {gate.name!r}"
        self.silent = gate.name == START and all(isinstance(route, ChannelWrite) for route in self.routes)
        """Callbacks see LangGraph's step for the input only if it runs a router."""
        self.traced = RunnableSeq(self.call, TaskNode(self._write_shown), trace_policy=trace_policy)

    async def run(self, mode: Mode, input: Any, config: RunnableConfig) -> Any:
        node, task, input = await self._begin(mode, input, config)
        try:
            if is_observed(config) and not self.silent:
                output = await mode.method(node.traced, "invoke", input, task.config())
            else:
                output, place = await node._unobserved(mode, task, input)
                while place:
                    node, task = _moved(task, place, config)
                    output, place = await node._unobserved(mode, task, input)
        except BaseException as error:
            self._failed(task, error)
            raise
        await self._finished(mode, task)
        return output

    async def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> AsyncIterator[Any]:
        if self.silent:
            yield await self.run(ASYNC, input, config or {})
            return
        node, task, input = await self._begin(ASYNC, input, config or {})
        try:
            async for chunk in node.traced.astream(input, task.config()):
                yield chunk
        except BaseException as error:
            self._failed(task, error)
            raise
        await self._finished(ASYNC, task)

    async def _begin(self, mode: Mode, input: Any, config: RunnableConfig) -> tuple[Execution, Task, Any]:
        node, task = self, Task(config, self.author)
        if place := place_of(task):
            node, task = _moved(task, place, config)
            add_answer(task.configurable)
        elif task.configurable.get(RESUME_MAP):
            drop_replayed_answer(task.configurable)
        if task.run.entering:
            await task.run.entered(mode, task.configurable)
        return node, task, task.receive(input) if type(input) is Envelope else input

    async def _unobserved(self, mode: Mode, task: Task, input: Any) -> tuple[Any, Place | None]:
        """The same as `traced` without the bookkeeping for callbacks, and then a hop if the task can make one."""
        config = task.config()
        config.pop("run_name", None)
        token = var_child_runnable_config.set(config)
        try:
            output = await self._route(mode, task, task.admit(await self.call.run(mode, input, config)), config)
            return output, await hop(mode, task) if task.run.hops_left else None
        finally:
            var_child_runnable_config.reset(token)

    async def _write_shown(self, mode: Mode, task: Task, output: Any, config: RunnableConfig) -> Any:
        return await self._route(mode, task, _shown(task.admit(output), task), config)

    async def _route(self, mode: Mode, task: Task, output: Any, config: RunnableConfig) -> Any:
        for route in self.routes:
            if isinstance(route, ChannelWrite):
                write_routes(route, output, task.configurable)
            else:
                await mode.method(route, "invoke", output, config)
        task.seal()
        return output

    @staticmethod
    def _failed(task: Task, error: BaseException) -> None:
        """LangGraph stores a failed task's writes, and then takes the task for finished. A pause keeps its answers."""
        writes = task.parts.writes
        answers = [write for write in writes if write[0] == RESUME] if isinstance(error, GraphBubbleUp) else []
        writes.clear()
        writes.extend(answers)
        if not isinstance(error, ParentCommand):
            task.step.finished.pop(task.parts.path, None)
        if isinstance(error, GraphInterrupt):
            task.run.pauses[task.parts.path] = error.args[0]

    @staticmethod
    async def _finished(mode: Mode, task: Task) -> None:
        parts: TaskParts = task.parts
        saver = task.run.saver
        if saver and parts.was_sent and task.run.durability == "sync" and parts.path in task.step.finished:
            where = {"thread_id": str(task.configurable["thread_id"]), "checkpoint_id": task.step.checkpoint}
            config = {"configurable": {**where, "checkpoint_ns": task.namespace}}
            await saver.save_early(mode, config, list(parts.writes), task.id, parts.stored_path)


def _moved(task: Task, place: Place, config: RunnableConfig) -> tuple[Execution, Task]:
    node: Execution = task.program.compiled[place[0]].node
    return node, Task(config_at(place, task, config), node.author)


class GatedNode(PregelNode):
    @cached_property
    def node(self) -> Runnable[Any, Any]:
        return Execution(self.flat_writers, self.trace_policy)
