"""What LangGraph runs for a task: the node, its gate and its routes, with or without callbacks."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from functools import cached_property
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand

from schemakit.graph.execution.body import Body, Call, TaskNode, as_shown, is_observed
from schemakit.graph.execution.task import Task
from schemakit.graph.hops import Place, config_at, hop, place_of
from schemakit.graph.sends import Envelope
from schemakit.graph.upstream import (
    RESUME,
    RESUME_MAP,
    ChannelWrite,
    PregelNode,
    RunnableSeq,
    TaskParts,
    add_answer,
    drop_replayed_answer,
    write_routes,
)
from schemakit.modes import ASYNC, Mode


class Execution(Body):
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
        return await self._route(mode, task, as_shown(task.admit(output), task), config)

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
