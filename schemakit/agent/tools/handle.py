"""A tool as `state.tools` holds it: a LangChain tool whose every call goes through the dispatcher."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self
from uuid import uuid4

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from pydantic import ConfigDict

from schemakit.errors import Refused
from schemakit.graph.execution.task import Task
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.schema.codec.anything import new_model

if TYPE_CHECKING:
    from schemakit.agent.tools.dispatcher import Dispatcher
    from schemakit.engine.tools.tool import Tool


class Handle(BaseTool):
    model_config = ConfigDict(defer_build=True)

    # Slots keep these out of the model's fields, and so out of its dumps and its repr.
    __slots__ = ("_dispatcher", "_task")

    @classmethod
    def of(cls, tool: Tool, dispatcher: Dispatcher) -> Self:
        about = {"name": tool.name, "description": tool.description, "args_schema": tool.portable.schema}
        return cls.model_construct(None, **about).bound(dispatcher, None)

    def bound(self, dispatcher: Dispatcher, task: Task | None) -> Self:
        """A copy, since middleware may change the tools that it is shown."""
        fields, given = self.__dict__.copy(), self.__pydantic_fields_set__.copy()
        twin: Self = new_model(type(self), fields, given, None, self.__pydantic_private__)
        object.__setattr__(twin, "_dispatcher", dispatcher)
        object.__setattr__(twin, "_task", task)
        return twin

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def __call__(self, **args: Any) -> Any:
        return self.invoke(args)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Arguments give the tool's value, or raise. A model's tool call gives a `ToolMessage`."""
        return drive(self._dispatch(SYNC, input, config))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await self._dispatch(ASYNC, input, config)

    def _run(self, **args: Any) -> Any:
        return self.invoke(args)

    async def _dispatch(self, mode: Mode, input: Any, config: RunnableConfig | None) -> Any:
        dispatcher: Dispatcher = object.__getattribute__(self, "_dispatcher")
        task: Task | None = object.__getattribute__(self, "_task") or Task.current(config)
        if task is None or task.ended or task.run.caller.frame.assembly.dispatcher is not dispatcher:
            raise Refused(f"tool {self.name!r} runs only inside the node or tool that was given this state.")
        if isinstance(input, dict) and input.get("type") == "tool_call":
            return await dispatcher.answer(mode, task, {**input, "name": self.name}, caller="code")
        if isinstance(input, str):
            input = {next(iter(dispatcher.entries[self.name].tool.json_schema.get("properties", ())), "input"): input}
        return await dispatcher.call_from_code(mode, task, self.name, dict(input), uuid4().hex)
