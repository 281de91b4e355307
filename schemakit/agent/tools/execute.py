"""Running a function, a class or a LangChain tool, once the dispatcher has let the call through."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from copy import copy
from dataclasses import replace
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import (
    get_async_callback_manager_for_config as async_callbacks,
    get_callback_manager_for_config as sync_callbacks,
)

from schemakit.agent.protocol.plugin import Call
from schemakit.agent.runtime.failures import without_secrets
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.tools.injection import injected_into
from schemakit.agent.tools.outcome import are_commands, result_for
from schemakit.agent.tools.permissions import judges_of
from schemakit.context import is_observed, isolated
from schemakit.engine.tools.langchain_tool import invoke_tool
from schemakit.engine.tools.tool import Tool, Update
from schemakit.modes import ABANDONABLE, Mode, settled

Work = Callable[[RunnableConfig], Coroutine[object, object, object]]


async def run_tool(mode: Mode, task: AgentTask, config: RunnableConfig, tool: Tool, call: Call, parsed: Any) -> object:
    seconds = await _time_limit(mode, task, tool, call) if task.run.hooks.time_limit or task.run.is_overseen else None
    inner = mode if seconds is None else ABANDONABLE

    async def work(config: RunnableConfig) -> object:
        if tool.route == "langchain_tool":
            return await _run_theirs(inner, task, config, tool, call, parsed)
        injected = injected_into(tool, task, config, call.id) if tool.injected else {}
        if isinstance(tool.target, type):
            return await inner.call(parsed.__call__, **injected)
        return await inner.call(tool.target, **tool.keywords(parsed), **injected)

    chosen: Work = work if seconds is None else lambda config: mode.resolve(_within(seconds, work(config)))
    if tool.route == "langchain_tool":  # It reports to callbacks by itself.
        return await isolated(mode, config, chosen(config))
    return await observed(mode, task, config, tool, call, chosen)


async def _time_limit(mode: Mode, task: AgentTask, tool: Tool, call: Call) -> float | None:
    plugins = ((plugin, name) for judge, name in judges_of(task, tool) for plugin in judge.run.hooks.time_limit)
    limits = [await mode.resolve(plugin.time_limit(replace(call, name=name))) for plugin, name in plugins]
    return min((limit for limit in limits if limit is not None), default=None)


async def _within(seconds: float, body: Coroutine[object, object, object]) -> object:
    """Unlike `wait_for`, it does not wait for a tool that is slow to stop, or that ignores being cancelled."""
    running = asyncio.ensure_future(settled(body))
    try:
        if (await asyncio.wait([running], timeout=seconds))[0]:
            value, leaving = running.result()
            if leaving:
                raise leaving
            return value
    finally:
        running.cancel()
    raise TimeoutError(f"the call timed out after {seconds:g} seconds, and may have done part of its work")


async def _run_theirs(
    mode: Mode, task: AgentTask, config: RunnableConfig, tool: Tool, call: Call, parsed: object
) -> object:
    """LangChain is shown a result as the model will get it, and an error without secrets. We keep the real ones."""
    real: object = None
    shown: Any = None
    as_shown: object = None

    async def intercept(work: Awaitable[object]) -> object:
        nonlocal real, shown, as_shown
        try:
            real = await work
        except Exception as error:
            real, shown = error, without_secrets(error, task)
        else:
            is_pair = tool.target.response_format != "content"
            if is_pair and not (isinstance(real, tuple) and len(real) == 2):
                return real  # LangChain says what is wrong with it.
            real = with_artifact(call, *real) if is_pair and isinstance(real, tuple) else real
            shown = _as_shown(task, call, real)
            as_shown = copy(shown) if isinstance(shown, ToolMessage) else shown
            return (shown, None) if is_pair else shown
        raise shown

    request = ToolCall(type="tool_call", name=call.name, id=call.id, args=dict(call.args))
    try:
        value = await invoke_tool(
            mode, tool, request, parsed, injected_into(tool, task, config, call.id), config, intercept
        )
    except Exception as error:
        if error is not shown or error is real:
            raise
    else:
        if value is shown and (as_shown is shown or vars(as_shown) == vars(shown)):
            return real
        if isinstance(real, Update) and isinstance(value, ToolMessage) and value.status != "error":
            return Update(value, **real.fields)  # A wrapper has reworded the result.
        return value
    raise real  # type: ignore[misc]


def with_artifact(call: Call, value: object, artifact: object) -> object:
    """LangChain would turn content that is not plain JSON into its repr."""
    if isinstance(value, Update):
        return Update(with_artifact(call, value.content, artifact), **value.fields)
    return value if are_commands(value) else result_for(call, value).model_copy(update={"artifact": artifact})


def _as_shown(task: AgentTask, call: Call, value: object) -> object:
    content = value.content if isinstance(value, Update) else value
    return task.run.reported(content if are_commands(content) else result_for(call, content))


async def observed(mode: Mode, task: AgentTask, config: RunnableConfig, tool: Tool, call: Call, work: Work) -> object:
    """Run a call as a LangChain tool would run itself: in a copy of the context, and shown to callbacks."""
    if not is_observed(config):
        return await isolated(mode, config, work(config))
    manager: Any = (async_callbacks if mode.is_async else sync_callbacks)(config)
    about = {"name": tool.name, "description": tool.description}
    started = manager.on_tool_start(about, str(call.args), name=tool.name, inputs=dict(call.args), tool_call_id=call.id)
    run = await mode.resolve(started)
    inner: RunnableConfig = {**config, "callbacks": run.get_child()}
    inner.pop("run_name", None)
    try:
        value = await isolated(mode, inner, work(inner))
    except BaseException as error:
        await mode.resolve(run.on_tool_error(without_secrets(error, task), tool_call_id=call.id))
        raise
    await mode.resolve(run.on_tool_end(_as_shown(task, call, value)))
    return value
