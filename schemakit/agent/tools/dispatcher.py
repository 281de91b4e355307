"""The one dispatcher. Every call of a tool or child passes here, whoever makes it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt, is_invalid_resume

from schemakit.agent.build.toolbox import Entry
from schemakit.agent.protocol.plugin import Call, Deny
from schemakit.agent.runtime.approval import sign
from schemakit.agent.runtime.run import Frame
from schemakit.agent.tools.execute import ends_run, observed, result_for, run_tool, without_secrets
from schemakit.agent.tools.outcome import Outcome, outcome_of
from schemakit.agent.tools.permissions import Denied, Judge, config_of, noting_edit
from schemakit.engine.tools.tool import BadArguments, Tool
from schemakit.errors import Refused, RunStopped, UpdateError, suggest
from schemakit.graph.execution.run import Run
from schemakit.graph.execution.task import Task
from schemakit.modes import SYNC, Mode, drive
from schemakit.schema.limits import is_short_text

if TYPE_CHECKING:
    from schemakit.agent.build.assembly import Assembly

__all__ = ["Denied", "Dispatcher", "error_text", "is_fatal", "reaches_root"]

log = logging.getLogger("schemakit")

_ERROR_END = 5000


class Dispatcher(Judge):
    def __init__(self, assembly: Assembly, entries: Mapping[str, Entry]) -> None:
        super().__init__(assembly.hooks, entries)
        self.assembly = assembly
        self.accept_output: Callable[[Task, Any], None] = lambda task, output: None
        """Takes what a `parse_output` tool was called with. It may raise `BadArguments`."""

    async def answer(
        self, mode: Mode, task: Task, asked: Mapping[str, Any], *, caller: Literal["model", "code"] = "model"
    ) -> ToolMessage:
        """Run a model's call. Whatever goes wrong with it is the result, and costs the model a turn."""
        name, args = asked.get("name") or "", asked["args"]
        call = Call(name, args, asked["id"], caller)
        config = config_of(task)
        if self.hooks.before_write and caller == "model":
            task.vet = lambda field: drive(self.vet(SYNC, task, call, [field]))
        try:
            if not isinstance(args, dict):
                raise BadArguments(f"they are not a JSON object ({_first_line(asked.get('error'))})")
            if (entry := self.entries.get(name)) and (restored := entry.tool.portable.restore(args)) is not args:
                call = replace(call, args=restored)
            if (host := self.assembly.host) and host.wraps_tools and caller == "model":
                value = await host.wrap_tool(mode, task, config, call)
            else:
                value = await self.execute(mode, task, config, call)
            outcome = outcome_of(call, value)
            if task.id in task.step.notes and not (entry and entry.tool.return_direct):
                outcome.result = noting_edit(task, call, outcome.result)
            return await self._land(mode, task, call, outcome, keep_result=caller == "model")
        except GraphInterrupt as raised:
            sign(raised, Frame.of(task).path, name)
            raise
        except Exception as error:
            if is_fatal(error, task) or (caller == "code" and isinstance(error, Refused)):
                raise
            result = noting_edit(task, call, self.error_result(task, call, error))
            if caller == "model":
                with task.lock:
                    task.draft.write({"messages": result})
            return result

    async def call_from_code(self, mode: Mode, task: Task, name: str, args: dict[str, Any], call_id: str) -> Any:
        """Code gets the tool's own value, and an exception if anything goes wrong."""
        call = Call(name, args, call_id, "code")
        config = config_of(task)
        token = var_child_runnable_config.set(config)
        try:
            outcome = outcome_of(call, await self.execute(mode, task, config, call))
        finally:
            var_child_runnable_config.reset(token)
        await self._land(mode, task, call, outcome, keep_result=False)
        return outcome.value

    async def execute(
        self, mode: Mode, task: Task, config: RunnableConfig, call: Call, tool: Tool | None = None
    ) -> Any:
        """Judge a call and run it. Middleware may bring a `tool` of its own."""
        entry = self.entries.get(call.name)
        if tool is not None:
            entry = replace(entry, tool=tool) if entry else Entry(tool, "middleware")
        elif entry is None or (call.caller == "model" and call.name not in self.on_offer(task)):
            options = await self.allowed(mode, task, self.on_offer(task))
            raise Denied(Deny(f"there is no tool {call.name!r} here. {suggest(call.name, options)}"))
        tool = entry.tool
        call, parsed, key = await self.permit(mode, task, entry, call)
        if tool.route not in ("agent", "parse_output"):
            return await run_tool(mode, task, config, tool, call, parsed)

        async def work(config: RunnableConfig) -> Any:
            if tool.route == "agent":
                assembly, args = self.assembly, tool.keywords(parsed)
                once = call.caller == "model" and not (assembly.hooks.plugins or assembly.host)
                return await assembly.children[call.name].call(mode, task, config, call, args, key, once=once)
            if call.caller == "code":
                return parsed
            with task.lock, task.draft.all_or_nothing():
                self.accept_output(task, parsed)
            return "Accepted."

        return await observed(mode, task, config, tool, call, work)

    def error_result(self, task: Task, call: Call, error: Exception) -> ToolMessage:
        if isinstance(error, BadArguments):
            text = f"invalid arguments for {call.name!r}: {error}. Fix them and call it again."
        elif isinstance(error, Denied | UpdateError | RunStopped):
            text = str(error)
        else:
            log.error("tool %r failed", call.name, exc_info=without_secrets(error, task))
            text = f"{call.name!r} raised {type(error).__name__}: {error}. Change the arguments, or try another way."
        result = result_for(call, "Error: " + error_text(task.run, text), ok=False)
        if isinstance(error, Denied) and error.skipped:
            result.response_metadata["skipped"] = True
        return result

    async def _land(self, mode: Mode, task: Task, call: Call, outcome: Outcome, *, keep_result: bool) -> ToolMessage:
        """Write a call's updates and its result, all or none."""
        if self.hooks.before_write:
            await self.vet(mode, task, call, [field for update in outcome.updates for field in update])
        draft, author = task.draft, f"tool {call.name!r}"
        with task.lock, draft.all_or_nothing(author):
            if keep_result and not outcome.foreign and is_short_text(outcome.result.content):
                draft.record(messages=[outcome.result])
            elif keep_result:
                draft.write({"messages": outcome.result}, author=author)
            for update in outcome.updates:
                draft.write(update, author=author, owner=task.program.library_owner if outcome.foreign else None)
        task.commands += outcome.commands
        return outcome.result


def error_text(run: Run, text: str) -> str:
    """With no secret in it, and short enough to be stored and sent. The advice is at the end, so that stays."""
    text = run.mask(text)
    return text if len(text) <= 2 * _ERROR_END else f"{text[:_ERROR_END]} [...] {text[-_ERROR_END:]}"


def is_fatal(error: Exception, task: Task) -> bool:
    """Whether an error is not a tool's doing, and so is no result for the model."""
    return reaches_root(error, task) or ends_run(error)


def reaches_root(error: Exception, task: Task) -> bool:
    """A pause, a refused answer or a failure of storage is not a child's failure either."""
    saver = task.run.saver
    unsaved = saver is not None and saver.failure is error
    return unsaved or isinstance(error, GraphBubbleUp) or is_invalid_resume(error)


def _first_line(error: str | None) -> str:
    lines = [line for line in (error or "").splitlines() if "JSON" in line]
    return lines[-1][:200] if lines else "the JSON is malformed"
