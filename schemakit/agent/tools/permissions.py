"""What plugins say about a call: whether its tool is allowed, whether it may run, and what it may write."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

from schemakit.agent.build.toolbox import Entry
from schemakit.agent.protocol.hooks import Hooks, owner_of
from schemakit.agent.protocol.plugin import Ask, Call, Deny, Remember
from schemakit.agent.runtime.approval import Approve, Edit, Reject, ask, was_asked, with_edit_notice
from schemakit.agent.runtime.run import Frame
from schemakit.agent.runtime.task import Turn
from schemakit.engine.tools.tool import Tool
from schemakit.errors import Refused, SchemaError, quoted
from schemakit.graph.execution.body import is_observed
from schemakit.graph.execution.task import Task
from schemakit.graph.upstream import TASK
from schemakit.modes import Mode


class Denied(Refused):
    def __init__(self, verdict: Deny) -> None:
        super().__init__(verdict.reason)
        self.skipped = verdict.skipped


class Judge:
    def __init__(self, hooks: Hooks, entries: Mapping[str, Entry]) -> None:
        self.hooks, self.entries = hooks, entries
        self.on_offer: Callable[[Task], Collection[str]] = lambda task: entries
        """The tools that the model may call at this point of the run, if the plugins allow them."""

    async def allowed(self, mode: Mode, task: Task, names: Collection[str]) -> list[str]:
        states: dict[int, Any] = {}
        return [name for name in names if await self._allows(mode, task, self.entries[name], states)]

    async def permit(self, mode: Mode, task: Task, entry: Entry, call: Call) -> tuple[Call, Any, str | None]:
        """The call as it will run, its validated arguments, and the key of the memory that it uses."""
        waiting = (pauses := task.run.opened.pauses) and was_asked(pauses, Frame.of(task).path, call)
        if not (waiting or entry.lender or self.hooks.allows or self.hooks.before_tool):
            return call, entry.tool.parse(call.args), None
        with _off_the_stream(mode, task):
            return await self._judge(mode, task, entry, call, waiting=bool(waiting))

    async def _judge(
        self, mode: Mode, task: Task, entry: Entry, call: Call, *, waiting: bool
    ) -> tuple[Call, Any, str | None]:
        if not await self._allows(mode, task, entry, {}):
            others = await self.allowed(mode, task, self.on_offer(task))
            raise Denied(Deny(f"{call.name!r} is not allowed now. You may use: {quoted(others) or 'no tool'}."))
        parsed = entry.tool.parse(call.args)
        verdicts = await self._verdicts(mode, task, entry, call)
        if waiting or any(isinstance(verdict, Ask) for verdict in verdicts):
            if call.caller == "code":  # Answers go to pauses by position, so one could reach the wrong call.
                raise Denied(Deny(f"{call.name!r} needs approval, so only the model can call it, and code cannot."))
            answer = _ask_once(task, call, entry.tool)
            if isinstance(answer, Reject):
                raise Denied(Deny(f"the user rejected this call of {call.name!r}. {answer.message}".strip()))
            if isinstance(answer, Edit):
                call = replace(call, args=answer.args)
                parsed, verdicts = entry.tool.parse(call.args), await self._verdicts(mode, task, entry, call)
        return call, parsed, next((verdict.key for verdict in verdicts if isinstance(verdict, Remember)), None)

    async def vet(self, mode: Mode, task: Task, call: Call, fields: Collection[str]) -> None:
        aliases = task.program.layout.aliases
        names = {aliases.get(field, field) for field in fields}
        for plugin in self.hooks.before_write if names else ():
            with _off_the_stream(mode, task):
                if verdict := await mode.resolve(plugin.before_write(task.peek(), call, names)):
                    raise Denied(verdict)

    def _judges(self, task: Task, entry: Entry) -> Iterator[tuple[Hooks, Task]]:
        """This agent's plugins, and for an inherited tool those of each ancestor up to the one that lent it."""
        yield self.hooks, task
        for frame in Frame.of(task).lineage() if entry.lender else ():
            if frame.parent is None or frame.called_by is None or frame.assembly is entry.lender:
                return
            yield frame.parent.hooks, frame.called_by

    async def _allows(self, mode: Mode, task: Task, entry: Entry, states: dict[int, Any]) -> bool:
        for hooks, at in self._judges(task, entry):
            for plugin in hooks.allows:
                state = states.get(id(at)) or states.setdefault(id(at), at.peek())
                if not await mode.resolve(plugin.allows(state, entry.tool.name)):
                    return False
        return True

    async def _verdicts(self, mode: Mode, task: Task, entry: Entry, call: Call) -> list[Any]:
        verdicts = []
        for hooks, at in self._judges(task, entry):
            seen = replace(call, caller="child") if at is not task and call.caller == "model" else call
            state = at.peek() if hooks.before_tool else None
            for plugin in hooks.before_tool:
                verdict = await mode.resolve(plugin.before_tool(state, seen))
                if isinstance(verdict, Deny):
                    raise Denied(verdict)
                if not (verdict is None or isinstance(verdict, Ask | Remember)):
                    raise SchemaError(f"before_tool of {owner_of(plugin)} must return Deny, Ask, Remember or None.")
                verdicts.append(verdict)
        return verdicts


def noting_edit(task: Task, call: Call, result: ToolMessage) -> ToolMessage:
    _, answer = task.step.notes.get(task.id, {}).get(call.id, (None, None))
    return with_edit_notice(result, answer.args) if isinstance(answer, Edit) else result


def _ask_once(task: Task, call: Call, tool: Tool) -> Approve | Edit | Reject:
    """Middleware may try a call several times, and one answer serves them all."""
    answers: dict[str, tuple[Call, Approve | Edit | Reject]] = task.step.notes.setdefault(task.id, {})
    if call.id not in answers or answers[call.id][0] != call:
        answers[call.id] = call, ask(call, tool)
    return answers[call.id][1]


def _off_the_stream(mode: Mode, task: Task) -> AbstractContextManager[None]:
    config = config_of(task)
    return Turn(mode, task, config).off_the_stream() if is_observed(config) else nullcontext()


def config_of(task: Task) -> RunnableConfig:
    """The caller's config if it belongs to this task, since that one knows where callbacks have got to."""
    config = var_child_runnable_config.get()
    return config if config and config.get("configurable", {}).get(TASK) is task else task.config()
