"""Runnables whose logic is written once for sync and async callers."""

from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig

from schemakit.graph.execution.task import Task
from schemakit.modes import ASYNC, SYNC, Mode, drive


class Body(Runnable[Any, Any]):
    """A runnable with one body for sync and async callers."""

    async def call(self, mode: Mode, input: Any, config: RunnableConfig, /) -> object:
        raise NotImplementedError

    def invoke(self, input: object, config: RunnableConfig | None = None, **options: object) -> Any:
        return drive(self.call(SYNC, input, config or {}, **options))

    async def ainvoke(self, input: object, config: RunnableConfig | None = None, **options: object) -> Any:
        return await self.call(ASYNC, input, config or {}, **options)


class TaskNode(Body):
    """A node of schemakit's own, which works on its task directly."""

    def __init__(self, work: Callable[[Mode, Any, Any, RunnableConfig], Awaitable[object]]) -> None:
        self.work = work

    async def call(self, mode: Mode, input: object, config: RunnableConfig) -> object:
        return await self.work(mode, Task.current(config), input, config)
