"""The innermost middleware of a twin. Imported only for an agent that has middleware."""

from collections.abc import Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest

from schemakit.agent.runtime.handle import ToolHandle
from schemakit.engine.tools.sources import as_tool
from schemakit.testing.fakes import Stubs


class Shield(AgentMiddleware[Any, Any]):
    """Other middleware may put any model or tool in a request. This one puts the fakes back."""

    def __init__(self, model: Any, stubs: Stubs) -> None:
        self._model, self._stubs = model, stubs

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return handler(request.override(model=self._model))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        # A handle stands for a tool of the twin's own.
        if request.tool is None or isinstance(request.tool, ToolHandle):
            return handler(request)
        return handler(request.override(tool=self._stubs.tool(as_tool(request.tool)).target))
