"""Judging the calls that no dispatcher sees: those of a `create_agent` or a `ToolNode` that a tool runs."""

import inspect
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphInterrupt

from schemakit.agent.protocol.plugin import Call, Deny
from schemakit.agent.runtime.pauses import Edit
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.runtime.turn import Turn
from schemakit.agent.tools.execute import with_artifact
from schemakit.agent.tools.foreign_approvals import Approvals, Work, failure
from schemakit.agent.tools.permissions import Denied, needs_approval
from schemakit.context import current_config, setting
from schemakit.engine.tools.langchain_tool import Instead, take_over
from schemakit.engine.tools.sources import as_tool
from schemakit.graph import BadAnswer, CompiledGraph
from schemakit.modes import SYNC, Mode, drive

T = TypeVar("T")


class ForeignCalls(BaseCallbackHandler):
    """A callback that puts each LangChain tool's call before a task's plugins."""

    run_inline = raise_error = True
    ignore_chain = ignore_llm = ignore_chat_model = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, task: AgentTask) -> None:
        self._task, self.approvals = task, Approvals(task)

    def on_tool_start(self, serialized: Mapping[str, object], input_str: str, **about: Any) -> None:
        name, call_id, here = str(serialized.get("name")), about.get("tool_call_id"), AgentTask.current()
        if here and (name, call_id) in here.dispatched:
            return
        if call_id is None and here is self._task and here.is_innermost:  # Such code is only calling a function.
            return
        if (theirs := _starting(name)) is not None:
            args = {"input": input_str} if about.get("inputs") is None else about["inputs"]
            self._judge(theirs, Call(name, args, call_id or "", "child"))

    def _judge(self, theirs: BaseTool, call: Call) -> None:
        """Take the call over, unless it may run as it is. To raise here would end the agent that makes it."""
        task, answer = self._task, None
        try:
            is_asked = _needs_approval(task, theirs, call)
            if not (is_asked or task.run.asked_before):
                return
            pause = self.approvals.pause_for(call, place := task.context.place_of(current_config()))
            if not (is_asked or pause.id in task.run.asked_before):
                return
            if place is None:  # A resume would give it its input again, after a call that has no result.
                reason = "cannot be asked for from a graph on a thread of its own. Invoke that with no thread_id"
                raise Denied(Deny(f"{call.name!r} needs approval, which {reason}."))
            if isinstance(answer := self.approvals.answer_to(pause, as_tool(theirs)), Edit):
                _needs_approval(task, theirs, Call(call.name, answer.args, call.id, "child"))
            instead: Instead = partial(self.approvals.carry_out, pause, call, answer)
        except (Denied, BadAnswer) as error:
            instead = partial(_refuse, error)
        edit = partial(_edited, call, answer.args) if isinstance(answer, Edit) else lambda input: input
        take_over(theirs, edit, partial(_in_their_form, task, theirs, call, instead))


_listener: ContextVar[ForeignCalls | None] = ContextVar("schemakit_foreign_calls", default=None)


class _CurrentListener:
    """What LangChain reads as a context variable. A thread that a tool starts may have only the tool's config."""

    def get(self) -> ForeignCalls | None:
        return _listener.get() or CompiledGraph.surroundings(current_config()).listener


register_configure_hook(_CurrentListener(), inheritable=False)  # type: ignore[arg-type]


def guarding(task: AgentTask) -> AbstractContextManager[None]:
    """Judge the LangChain tools that start in the block, if the task or an ancestor has plugins for that."""
    run = task.run
    is_judged = run.is_overseen or run.hooks.allows or run.hooks.before_tool or run.asked_before
    return setting(_listener, ForeignCalls(task) if is_judged else None)


def guarded(config: RunnableConfig) -> RunnableConfig:
    """A config that carries `guarding` to whichever thread runs a graph with it."""
    return CompiledGraph.surroundings.with_listener(config, listener) if (listener := _listener.get()) else config


def pausing(turn: Turn, work: Awaitable[T]) -> Awaitable[T]:
    """Work under `guarding`, which ends in a pause if any of its calls waits for approval."""
    return _pausing(turn.mode, listener.approvals, work) if (listener := _listener.get()) else work


async def _pausing(mode: Mode, approvals: Approvals, work: Awaitable[T]) -> T:
    try:
        result = await work
    except GraphInterrupt as raised:
        await approvals.raise_pauses(mode, raised)
        raise
    await approvals.raise_pauses(mode, None)
    return result


def _needs_approval(task: AgentTask, theirs: BaseTool, call: Call) -> bool:
    """The nearest task that has the same tool judges the call, and its ancestors with it."""
    for judge in _lineage(task):
        if names := (assembly := judge.run.assembly).names_for(theirs):
            calls = (Call(name, call.args, call.id, "child") for name in names)
            asks = [drive(needs_approval(SYNC, judge, assembly.entries[own.name].tool, own)) for own in calls]
            return any(asks)
    return False


def _edited(call: Call, args: Mapping[str, object], input: object) -> object:
    """The arguments that a `ToolNode` has injected stay."""
    injected = (
        {name: value for name, value in input.items() if name not in call.args} if isinstance(input, dict) else {}
    )
    return {**args, **injected}


async def _refuse(error: Exception, mode: Mode, work: Work) -> object:
    raise error


async def _in_their_form(
    task: AgentTask, theirs: BaseTool, call: Call, instead: Instead, mode: Mode, work: Work
) -> object:
    """A model gets a refusal as its call's result. A tool with artifacts gives a pair."""
    is_pair = theirs.response_format != "content" and bool(call.id)

    async def joined() -> object:
        value = await work()
        return with_artifact(call, *value) if is_pair and isinstance(value, tuple) else value

    try:
        result = await instead(mode, joined)
    except Denied as denied:
        if not call.id:
            raise
        result = failure(task, call, denied)
    return (result, None) if is_pair else result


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
