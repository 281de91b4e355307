"""Running a function, a class or a LangChain tool, once the dispatcher has let the call through."""

from __future__ import annotations

from collections.abc import Callable
from traceback import format_exception
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import get_async_callback_manager_for_config as async_callbacks
from langchain_core.runnables.config import get_callback_manager_for_config as sync_callbacks
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command
from pydantic import ConfigDict
from pydantic_core import to_json

from schemakit.agent.protocol.plugin import Call
from schemakit.agent.tools.injection import injected_into
from schemakit.engine.tools.sources import OPTIONS
from schemakit.engine.tools.tool import Tool, Update
from schemakit.graph.execution.body import is_observed
from schemakit.graph.execution.task import Task
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.schema.codec.anything import MESSAGE
from schemakit.schema.reducers import new_id

_ENDS_RUN = "_schemakit_ends_run"
_BLOCK_TYPES = {"text", "image", "image_url", "audio", "video", "file", "document", "json", "search_result"}


class _Shell(BaseTool):
    """Has a LangChain tool's options, which LangChain applies, and is shown only the model's own arguments."""

    model_config = ConfigDict(defer_build=True)

    work: Any = None

    def _run(self, /, run_manager: Any = None, **args: Any) -> Any:
        return drive(self.work(SYNC, run_manager))

    async def _arun(self, /, run_manager: Any = None, **args: Any) -> Any:
        return await self.work(ASYNC, run_manager)


async def run_tool(mode: Mode, task: Task, config: RunnableConfig, tool: Tool, call: Call, parsed: Any) -> Any:
    if tool.function is None and tool.route == "langchain_tool":
        return await _invoke(mode, task, config, tool, call)
    if not tool.bare:
        return await _run_in_shell(mode, task, config, tool, call, parsed)

    async def work(config: RunnableConfig) -> Any:
        injected = injected_into(tool, task, config, call.id) if tool.injected else {}
        if tool.function is None:
            return await mode.call(parsed.__call__, **injected)
        return await mode.call((mode.is_async and tool.coroutine) or tool.function, **tool.keywords(parsed), **injected)

    return await observed(mode, task, config, tool, call, work)


async def _run_in_shell(mode: Mode, task: Task, config: RunnableConfig, tool: Tool, call: Call, parsed: Any) -> Any:
    is_awaited = tool.coroutine is not None and (mode.is_async or tool.function is tool.coroutine)
    function: Any = tool.coroutine if is_awaited else tool.function
    hidden: list[Exception] = []

    async def work(mode: Mode, manager: Any) -> Any:
        args = tool.keywords(parsed) | injected_into(tool, task, ensure_config(), call.id)
        managers = {"run_manager": manager.get_sync() if mode.is_async and not is_awaited else manager}
        managers["callbacks"] = manager.get_child()
        try:
            return await mode.call(function, **args, **{k: v for k, v in managers.items() if k in tool.injected})
        except Exception as error:
            if (shown := without_secrets(error, task)) is error:
                raise
            hidden.append(error)
        raise shown

    options = {name: getattr(tool.target, name) for name in (*OPTIONS, "response_format")}
    shell = _Shell(name=tool.name, description=tool.description, args_schema={}, work=work, **options)
    request = {"type": "tool_call", "name": call.name, "id": call.id, "args": dict(call.args)}
    try:
        return await _invoke_with(mode, shell, request, config, awaited=is_awaited)
    except Exception:
        if not hidden:
            raise
    raise hidden[0]  # Callbacks have seen the error without its secrets. Middleware needs its real type.


async def _invoke(mode: Mode, task: Task, config: RunnableConfig, tool: Tool, call: Call) -> Any:
    """For a LangChain tool that reads its input in a way of its own."""
    injected = injected_into(tool, task, config, call.id)
    args = {name: value for name, value in call.args.items() if name not in tool.injected}
    args |= {name: value for name, value in injected.items() if tool.injected[name].kind not in ("call_id", "config")}
    request = {"type": "tool_call", "name": call.name, "id": call.id, "args": args}
    only_async = bool(getattr(tool.target, "coroutine", None)) and not getattr(tool.target, "func", True)
    return await _invoke_with(mode, tool.target, request, config, awaited=only_async)


async def _invoke_with(mode: Mode, theirs: BaseTool, request: Any, config: RunnableConfig, *, awaited: bool) -> Any:
    if awaited:
        return await mode.resolve(theirs.ainvoke(request, config))
    return await mode.method(theirs, "invoke", request, config)


async def observed(
    mode: Mode, task: Task, config: RunnableConfig, tool: Tool, call: Call, work: Callable[[RunnableConfig], Any]
) -> Any:
    """Show a call to callbacks and tracing, as a LangChain tool would show itself."""
    if not is_observed(config):
        return await work(config)
    manager: Any = (async_callbacks if mode.is_async else sync_callbacks)(config)
    about = {"name": tool.name, "description": tool.description}
    started = manager.on_tool_start(about, str(call.args), name=tool.name, inputs=dict(call.args), tool_call_id=call.id)
    run = await mode.resolve(started)
    inner: RunnableConfig = {**config, "callbacks": run.get_child()}
    inner.pop("run_name", None)
    token = var_child_runnable_config.set(inner)
    try:
        value = await work(inner)
    except BaseException as error:
        await mode.resolve(run.on_tool_error(without_secrets(error, task), tool_call_id=call.id))
        raise
    finally:
        var_child_runnable_config.reset(token)
    shown = value.content if isinstance(value, Update) else value
    await mode.resolve(run.on_tool_end(shown if are_commands(shown) else result_for(call, shown)))
    return value


def without_secrets(error: BaseException, task: Task) -> BaseException:
    """The error itself, unless its text or its causes' would show a secret."""
    if isinstance(error, GraphBubbleUp):
        return error
    text = "".join(format_exception(error)) + repr(error)
    return error if task.run.mask(text) == text else RuntimeError(task.run.mask("".join(format_exception(error))))


def ending_the_run(error: Exception) -> None:
    """Mark an error of middleware's own, which is no result for the model."""
    vars(error)[_ENDS_RUN] = True


def ends_run(error: BaseException) -> bool:
    return _ENDS_RUN in vars(error)


def are_commands(value: Any) -> bool:
    """Whether a tool speaks LangGraph: with a command, a message, or a list of those."""
    parts = value if isinstance(value, list) else [value]
    return bool(parts) and all(isinstance(part, Command | ToolMessage) for part in parts)


def result_for(call: Call, value: Any, *, ok: bool = True) -> ToolMessage:
    """Text and content blocks stay as they are. Anything else becomes JSON."""
    if isinstance(value, ToolMessage):
        return value
    if not isinstance(value, str) and not _are_blocks(value):
        try:
            value = to_json(value, fallback=str).decode()
        except ValueError:
            value = str(value)
    about = {"tool_call_id": call.id, "name": call.name, "id": new_id(), "status": "success" if ok else "error"}
    if type(value) is str:
        return MESSAGE.load({"type": "tool", "content": value, **about})  # type: ignore[no-any-return]
    return ToolMessage(value, **about)


def _are_blocks(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    # A row such as {"type": "file", "name": "a.txt"} is data: a block holds its content under a key of these.
    holders = {"text", "image_url", "source", "url", "base64", "data", "file", "file_id", "json", "content"}
    return all(isinstance(b, dict) and str(b.get("type")) in _BLOCK_TYPES and holders & b.keys() for b in value)
