"""What plugins say about a call: whether its tool is allowed, whether it may run, and what it may write."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from langchain_core.messages import ToolMessage

from schemakit.agent.protocol.hooks import owner_of
from schemakit.agent.protocol.plugin import Ask, Call, Deny, Remember
from schemakit.agent.runtime.pauses import Answer, Edit, Reject, ask, with_edit_notice
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.runtime.turn import Turn
from schemakit.context import is_observed
from schemakit.engine.tools.tool import Tool
from schemakit.errors import Refused, SchemaError, quoted
from schemakit.graph import BadAnswer
from schemakit.modes import Mode


class Permit(NamedTuple):
    """A call as it will run, its validated arguments, and the key of the memory that it uses."""

    call: Call
    parsed: object
    key: str | None


class Denied(Refused):
    """A plugin's `Deny`, on its way to becoming the call's result."""

    def __init__(self, verdict: Deny) -> None:
        super().__init__(verdict.reason)
        self.skipped = verdict.skipped


async def allowed(mode: Mode, task: AgentTask, names: Collection[str]) -> list[str]:
    states: dict[AgentTask, object] = {}
    entries = task.run.assembly.entries
    return [name for name in names if await _allows(mode, task, entries[name].tool, states)]


async def permit(mode: Mode, task: AgentTask, tool: Tool, call: Call, on_offer: Collection[str]) -> Permit:
    run = task.run
    is_waiting = call.id in run.asked_before
    if not (is_waiting or run.is_overseen or run.hooks.allows or run.hooks.before_tool):
        return Permit(call, tool.parse(call.args), None)
    with _off_the_stream(mode, task):
        if not await _allows(mode, task, tool, {}):
            others = await allowed(mode, task, on_offer)
            raise Denied(Deny(f"{call.name!r} is not allowed now. You may use: {quoted(others) or 'no tool'}."))
        parsed, verdicts = tool.parse(call.args), await _verdicts(mode, task, tool, call)
        if is_waiting or any(isinstance(verdict, Ask) for verdict in verdicts):
            if call.caller == "code":  # Answers go to pauses by position, so one could reach the wrong call.
                raise Denied(Deny(f"{call.name!r} needs approval, so only the model can call it, and code cannot."))
            answer = _ask_once(task, call, tool)
            if isinstance(answer, Reject):
                raise rejection(call, answer)
            if isinstance(answer, Edit):
                call = replace(call, args=answer.args)
                parsed, verdicts = tool.parse(call.args), await _verdicts(mode, task, tool, call)
    return Permit(call, parsed, next((verdict.key for verdict in verdicts if isinstance(verdict, Remember)), None))


async def needs_approval(mode: Mode, task: AgentTask, tool: Tool, call: Call) -> bool:
    """For a call that another library makes. Raises `Denied` if it may not run at all."""
    with _off_the_stream(mode, task):
        if not await _allows(mode, task, tool, {}):
            raise Denied(Deny(f"{call.name!r} is not allowed now."))
        return any(isinstance(verdict, Ask) for verdict in await _verdicts(mode, task, tool, call))


def rejection(call: Call, answer: Reject) -> Denied:
    return Denied(Deny(f"the user rejected this call of {call.name!r}. {answer.message}".strip()))


async def vet(mode: Mode, task: AgentTask, call: Call, fields: Iterable[str]) -> None:
    """Raise `Denied` unless the call may write these fields."""
    if task.run.hooks.before_write and (names := {task.layout.aliases.get(field, field) for field in fields}):
        with _off_the_stream(mode, task):
            for plugin in task.run.hooks.before_write:
                if verdict := await mode.resolve(plugin.before_write(task.peek(), call, names)):
                    raise Denied(verdict)


def judges_of(task: AgentTask, tool: Tool) -> Iterator[tuple[AgentTask, str]]:
    """The tasks whose plugins judge a tool, each with the name that it knows the tool by.

    They are this one, and those of the ancestors that have the same tool or that it was inherited through.
    """
    yield task, tool.name
    lender = task.run.assembly.lenders.get(tool.name)
    while task.run.is_overseen and isinstance(above := task.run.within, AgentTask):
        task, assembly = above, above.run.assembly
        names = [*([tool.name] if lender else ()), *assembly.names_for(tool.target)]
        yield from ((task, name) for name in dict.fromkeys(names))
        lender = None if assembly is lender else lender


def noting_edit(task: AgentTask, call: Call, result: ToolMessage) -> ToolMessage:
    _, answer = task.approvals.get(call.id, (None, None))
    return with_edit_notice(result, answer.args) if isinstance(answer, Edit) else result


async def _allows(mode: Mode, task: AgentTask, tool: Tool, states: dict[AgentTask, object]) -> bool:
    for judge, name in judges_of(task, tool):
        for plugin in judge.run.hooks.allows:
            state = states.get(judge) or states.setdefault(judge, judge.peek())
            if not await mode.resolve(plugin.allows(state, name)):
                return False
    return True


async def _verdicts(mode: Mode, task: AgentTask, tool: Tool, call: Call) -> list[Ask | Remember | None]:
    verdicts = []
    for judge, name in (each for each in judges_of(task, tool) if each[0].run.hooks.before_tool):
        seen = call if judge is task else replace(call, name=name, caller="code" if call.caller == "code" else "child")
        state = judge.peek()
        for plugin in judge.run.hooks.before_tool:
            verdict = await mode.resolve(plugin.before_tool(state, seen))
            if isinstance(verdict, Deny):
                raise Denied(verdict)
            if not (verdict is None or isinstance(verdict, Ask | Remember)):
                raise SchemaError(f"before_tool of {owner_of(plugin)} must return Deny, Ask, Remember or None.")
            if judge is task or not isinstance(verdict, Remember):  # Only a child's own parent gives it a memory.
                verdicts.append(verdict)
    return verdicts


def _ask_once(task: AgentTask, call: Call, tool: Tool) -> Answer:
    """Middleware may try a call several times, and one answer serves them all."""
    if call.id not in task.approvals or task.approvals[call.id][0] != call:
        task.asked.append(call.id)
        try:
            task.approvals[call.id] = call, ask(call, tool)
        except BadAnswer as refusal:
            task.refuse_answer(refusal)
            raise
    return task.approvals[call.id][1]


def _off_the_stream(mode: Mode, task: AgentTask) -> AbstractContextManager[None]:
    config = task.current_config()
    return Turn(mode, task, config).off_the_stream() if is_observed(config) else nullcontext()
