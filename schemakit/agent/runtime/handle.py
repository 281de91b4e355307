"""A tool as `state.tools` holds it: a LangChain tool whose every call goes through the dispatcher."""

from collections.abc import Awaitable, Callable
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from pydantic import ConfigDict

from schemakit.engine.tools.tool import Tool
from schemakit.graph import Task
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.schema.internals import new_model

Dispatch = Callable[[Mode, Task | None, str, object], Awaitable[object]]
"""Runs a tool of this name on this input, for a task."""


class ToolHandle(BaseTool):
    """A tool as a state holds it. Calling it calls the dispatcher."""

    model_config = ConfigDict(defer_build=True)

    # Slots keep these out of the model's fields, and so out of its dumps and its repr.
    __slots__ = ("_dispatch", "_task")

    @classmethod
    def of(cls, tool: Tool, dispatch: Dispatch) -> Self:
        about = {"name": tool.name, "description": tool.description, "args_schema": tool.portable.schema}
        return cls.model_construct(None, **about)._with(dispatch, None)

    def bound(self, task: Task) -> Self:
        """A copy that works from any thread, and that middleware may change."""
        return self._with(object.__getattribute__(self, "_dispatch"), task)

    def _with(self, dispatch: Dispatch, task: Task | None) -> Self:
        fields, given = self.__dict__.copy(), self.__pydantic_fields_set__.copy()
        twin: Self = new_model(type(self), fields, given, None, self.__pydantic_private__)
        object.__setattr__(twin, "_dispatch", dispatch)
        object.__setattr__(twin, "_task", task)
        return twin

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def __call__(self, **args: object) -> Any:
        return self.invoke(args)

    def invoke(self, input: object, config: RunnableConfig | None = None, **kwargs: object) -> Any:
        """Arguments give the tool's value, or raise. A model's tool call gives a `ToolMessage`."""
        return drive(self._call(SYNC, input, config))

    async def ainvoke(self, input: object, config: RunnableConfig | None = None, **kwargs: object) -> Any:
        return await self._call(ASYNC, input, config)

    def _run(self, **args: object) -> Any:
        return self.invoke(args)

    async def _call(self, mode: Mode, input: object, config: RunnableConfig | None) -> object:
        dispatch, task = (object.__getattribute__(self, name) for name in ToolHandle.__slots__)
        return await dispatch(mode, task or Task.current(config), self.name, input)
