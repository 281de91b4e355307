"""Judging the calls that no dispatcher sees: those of a `create_agent` or a `ToolNode` that a tool runs."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import register_configure_hook

from schemakit.agent.protocol.plugin import Call
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.tools.permissions import permit_unasked
from schemakit.context import setting
from schemakit.modes import SYNC, drive


class ForeignCalls(BaseCallbackHandler):
    """A callback that puts each LangChain tool's call before a task's plugins."""

    run_inline = raise_error = True
    ignore_chain = ignore_llm = ignore_chat_model = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, task: AgentTask) -> None:
        self._task = task

    def on_tool_start(self, serialized: Mapping[str, object], input_str: str, **about: Any) -> None:
        args = {"input": input_str} if about.get("inputs") is None else about["inputs"]
        drive(_judge(self._task, str(serialized.get("name")), args, about.get("tool_call_id")))


_listener: ContextVar[ForeignCalls | None] = ContextVar("schemakit_foreign_calls", default=None)
register_configure_hook(_listener, inheritable=False)


def guarding(task: AgentTask) -> AbstractContextManager[None]:
    """Judge the LangChain tools that start in the block, if the task or an ancestor has plugins for that."""
    run = task.run
    is_judged = run.is_overseen or run.hooks.allows or run.hooks.before_tool
    return setting(_listener, ForeignCalls(task) if is_judged else None)


async def _judge(task: AgentTask, name: str, args: dict[str, Any], call_id: str | None) -> None:
    """Raise `Denied` unless a LangChain tool that is starting within the task may run.

    Code that invokes one with bare arguments, in the task itself, is only calling a function.
    """
    here = AgentTask.current()
    if here and (name, call_id) in here.dispatched:
        return
    if call_id is None and here is task and task.is_innermost:
        return
    if (theirs := _starting(name)) is not None:
        for judge in _lineage(task):
            names = judge.run.assembly.names_for(theirs)
            for own in names:
                tool = judge.run.assembly.entries[own].tool
                await permit_unasked(SYNC, judge, tool, Call(own, args, call_id or "", "child"))
            if names:  # Its ancestors have judged the call with it.
                return


def _lineage(task: object) -> Iterator[AgentTask]:
    while isinstance(task, AgentTask):
        yield task
        task = task.run.within


def _starting(name: str) -> BaseTool | None:
    """LangChain tells a callback only a tool's name, which another may share. The tool itself is among its callers."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in ("run", "arun") and isinstance(tool := frame.f_locals.get("self"), BaseTool):
            return tool if tool.name == name else None
    return None
