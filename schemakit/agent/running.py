"""Running a function, a class or a LangChain tool, once the dispatcher has let the call through."""

from __future__ import annotations

from collections.abc import Callable
from traceback import format_exception
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import get_async_callback_manager_for_config as async_callbacks
from langchain_core.runnables.config import get_callback_manager_for_config as sync_callbacks
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphBubbleUp
from pydantic import BaseModel
from pydantic_core import to_json

from schemakit.agent.plugin import Call
from schemakit.agent.toolbox import wanted_state
from schemakit.engine.injection import Injection
from schemakit.engine.tools import Tool, Update
from schemakit.graph.nodes import is_observed
from schemakit.graph.task import Task
from schemakit.graph.upstream import RUNTIME
from schemakit.modes import Mode
from schemakit.schema.layout import visible
from schemakit.schema.markers import MIDDLEWARE
from schemakit.schema.plain.anything import MESSAGE
from schemakit.schema.readonly import writable
from schemakit.schema.reducers import new_id

HIDDEN_PREFIX = "hidden"
"""Pydantic takes no field whose name starts with an underscore, so such a key of a middleware's gets this before it."""

_BLOCK_TYPES = {"text", "image", "image_url", "audio", "video", "file", "document", "json", "search_result"}


class StateDict(dict[str, Any]):
    """The state as code written for `create_agent` expects it: a dict in which a key that was never set is absent."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    @classmethod
    def of(cls, task: Task) -> StateDict:
        view, fields = cls(), task.program.layout.fields
        for name, value in visible(task.draft.values).items():
            if fields[name].owner != MIDDLEWARE:
                view[name] = writable(value)
            elif value is not None:
                view[name.removeprefix(HIDDEN_PREFIX) if name.startswith(HIDDEN_PREFIX + "_") else name] = writable(
                    value
                )
        return view


async def run_tool(mode: Mode, task: Task, config: RunnableConfig, tool: Tool, call: Call, parsed: Any) -> Any:
    if tool.function is None and tool.route == "langchain_tool":
        args = {name: value for name, value in call.args.items() if name not in tool.injected}
        injected = _injected(task, config, tool, call)
        injected = {name: v for name, v in injected.items() if tool.injected[name].kind not in ("call_id", "config")}
        request = {"type": "tool_call", "name": call.name, "id": call.id, "args": args | injected}
        if getattr(tool.target, "coroutine", None) and not getattr(tool.target, "func", True):
            return await mode.call(tool.target.ainvoke, request, config)
        return await mode.method(tool.target, "invoke", request, config)

    async def work(config: RunnableConfig) -> Any:
        injected = _injected(task, config, tool, call) if tool.injected else {}
        if tool.function is None:
            return await mode.call(parsed.__call__, **injected)
        return await mode.call(tool.function, **tool.keywords(parsed), **injected)

    return await observed(mode, task, config, tool, call, work)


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
    await mode.resolve(run.on_tool_end(result_for(call, value.content if isinstance(value, Update) else value)))
    return value


def without_secrets(error: BaseException, task: Task) -> BaseException:
    """The error itself, unless its text or its causes' would show a secret."""
    if isinstance(error, GraphBubbleUp):
        return error
    text = "".join(format_exception(error)) + repr(error)
    return error if task.run.mask(text) == text else RuntimeError(task.run.mask("".join(format_exception(error))))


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


def tool_runtime(task: Task, config: RunnableConfig, call_id: str) -> Any:
    from langgraph.prebuilt import ToolRuntime

    runtime = task.configurable[RUNTIME]
    shared = ("context", "store", "stream_writer", "execution_info", "server_info")
    about = {name: getattr(runtime, name) for name in shared}
    tools = list(task.run.live.get("tools") or ())
    return ToolRuntime(state=StateDict.of(task), config=config, tool_call_id=call_id, tools=tools, **about)


def _injected(task: Task, config: RunnableConfig, tool: Tool, call: Call) -> dict[str, Any]:
    def value_of(injection: Injection) -> Any:
        match injection.kind:
            case "state" | "injected_state" if injection.field:
                return writable(task.state()[injection.field])
            case "state" | "injected_state":
                wanted = wanted_state(injection.annotation)
                if wanted and (injection.kind == "state" or issubclass(wanted, BaseModel)):
                    return task.program.view(wanted)(task.draft.values, task.live)
                return task.state() if injection.kind == "state" else StateDict.of(task)
            case "runtime":
                return tool_runtime(task, config, call.id)
            case "store":
                return task.configurable[RUNTIME].store
        return call.id if injection.kind == "call_id" else config

    return {name: value_of(injection) for name, injection in tool.injected.items() if injection.kind != "unfilled"}


def _are_blocks(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    # A row such as {"type": "file", "name": "a.txt"} is data: a block holds its content under a key of these.
    holders = {"text", "image_url", "source", "url", "base64", "data", "file", "file_id", "json", "content"}
    return all(isinstance(b, dict) and str(b.get("type")) in _BLOCK_TYPES and holders & b.keys() for b in value)
