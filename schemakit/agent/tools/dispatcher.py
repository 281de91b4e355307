"""The one dispatcher. Every call of a tool or child passes here, whoever makes it."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal
from uuid import uuid4

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt

from schemakit.agent.build.assembly import Assembly
from schemakit.agent.protocol.plugin import Call, Deny
from schemakit.agent.runtime.failures import error_text, is_fatal, masked_result, without_secrets
from schemakit.agent.runtime.meter import LimitReached
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.runtime.turn import Turn
from schemakit.agent.tools.execute import observed, run_tool
from schemakit.agent.tools.injection import field_for
from schemakit.agent.tools.outcome import Outcome, outcome_of, result_for
from schemakit.agent.tools.permissions import Denied, allowed, noting_edit, permit, vet
from schemakit.agent.tools.subagent import call_subagent
from schemakit.context import using
from schemakit.engine.tools.tool import BadArguments, Tool
from schemakit.errors import Refused, RunStopped, UpdateError, log_refusal, suggest
from schemakit.graph import Task, ungrouped
from schemakit.modes import SYNC, Mode, drive
from schemakit.schema.changes import Replace
from schemakit.schema.codec.anything import simplified
from schemakit.writes.draft import Draft
from schemakit.writes.edits import with_edits, write_all

log = logging.getLogger("schemakit")


@dataclass(frozen=True, eq=False)
class Dispatcher:
    """The way from a call to its result: plugins judge it, its tool runs, and what that returns meets the gate."""

    assembly: Assembly
    on_offer: Callable[[AgentTask], Collection[str]] = lambda task: task.run.assembly.entries
    """The tools that the model may call at this point of the run, if the plugins allow them."""
    accept_output: Callable[[AgentTask, object], None] = lambda task, output: None
    """Takes what a `parse_output` tool was called with. It may raise `BadArguments`."""
    wrap: Callable[[Dispatcher, Turn, Call], Awaitable[object]] | None = None
    """Middleware around a model's call."""

    async def answer(
        self, turn: Turn, asked: Mapping[str, Any], caller: Literal["model", "code"] = "model"
    ) -> ToolMessage:
        """Run a model's call. Whatever goes wrong with it is the result, and costs the model a turn."""
        task, name, args = turn.task, asked.get("name") or "", asked["args"]
        call, entry = Call(name, args, asked["id"], caller), self.assembly.entries.get(name)
        if task.run.hooks.before_write and caller == "model":
            task.vet = lambda field: drive(vet(SYNC, task, call, [field]))
        try:
            if not isinstance(args, dict):
                raise BadArguments(f"they are not a JSON object ({_first_line(asked.get('error'))})")
            if entry and (restored := entry.tool.portable.restore(args)) is not args:
                call = replace(call, args=restored)
            value = await (self.wrap(self, turn, call) if self.wrap and caller == "model" else self.execute(turn, call))
            outcome = outcome_of(call, value)
            if outcome.result.status == "error":
                outcome.result = masked_result(outcome.result, task)
            outcome.result = task.run.reported(outcome.result)
            if not (entry and entry.tool.return_direct):
                outcome.result = noting_edit(task, call, outcome.result)
            return await _land(turn, call, outcome)
        except GraphInterrupt as raised:
            task.sign(raised, name)
            raise
        except (Exception, LimitReached) as error:
            if is_fatal(error, task) or (caller == "code" and isinstance(error, Refused | LimitReached)):
                raise
            log_refusal(error, task.run.mask)
            result = noting_edit(task, call, error_result(task, call, error))
            if caller == "model":
                task.loan.recheck()
                task.loan.give_back()
                with task.lock:
                    task.draft.write({"messages": result}, author=f"tool {name!r}")
            return result

    async def from_code(self, mode: Mode, task: Task | None, name: str, input: Any) -> object:
        """A call through the state. Arguments give the tool's own value, or raise. A tool call gives a message."""
        if not isinstance(task, AgentTask) or task.ended or task.run.assembly is not self.assembly:
            raise Refused(f"tool {name!r} runs only inside the node or tool that was given this state.")
        turn = Turn(mode, task, task.current_config())
        if isinstance(input, dict) and input.get("type") == "tool_call":
            return await self.answer(turn, {**input, "name": name}, "code")
        if isinstance(input, str):
            input = {next(iter(self.assembly.entries[name].tool.json_schema.get("properties", ())), "input"): input}
        call = Call(name, dict(input), uuid4().hex, "code")
        with using(turn.config):
            outcome = outcome_of(call, await self.execute(turn, call))
        await _land(turn, call, outcome)
        return outcome.value

    async def execute(self, turn: Turn, call: Call, brought: Tool | None = None) -> object:
        """Judge a call and run it. Middleware may have `brought` a tool of its own."""
        mode, task, on_offer = turn.mode, turn.task, self.on_offer(turn.task)
        entry = self.assembly.entries.get(call.name) if call.caller != "model" or call.name in on_offer else None
        if (tool := brought or (entry.tool if entry else None)) is None:
            options = await allowed(mode, task, on_offer)
            raise Denied(Deny(f"there is no tool {call.name!r} here. {suggest(call.name, options)}"))
        call, parsed, _ = granted = await permit(mode, task, tool, call, on_offer)
        task.dispatched.add((tool.name, call.id))
        if tool.route not in ("agent", "parse_output"):
            with ungrouped():
                return await run_tool(mode, task, turn.config, tool, call, parsed)

        async def work(config: RunnableConfig) -> object:
            if tool.route == "agent":
                return await call_subagent(Turn(mode, task, config), granted)
            if call.caller == "code":
                return parsed
            with task.lock, task.draft.all_or_nothing():
                self.accept_output(task, parsed)
            return tool.receipt

        return await observed(mode, task, turn.config, tool, call, work)


def error_result(task: AgentTask, call: Call, error: BaseException) -> ToolMessage:
    if isinstance(error, BadArguments):
        text = f"invalid arguments for {call.name!r}: {error}. Fix them and call it again."
    elif isinstance(error, Denied | UpdateError | RunStopped | LimitReached):
        text = str(error)
    else:
        log.error("tool %r failed", call.name, exc_info=without_secrets(error, task))
        text = f"{call.name!r} raised {type(error).__name__}: {error}. Change the arguments, or try another way."
    result = result_for(call, "Error: " + error_text(task.run, text), ok=False)
    if isinstance(error, Denied) and error.skipped:
        result.response_metadata["skipped"] = True
    return result


async def _land(turn: Turn, call: Call, outcome: Outcome) -> ToolMessage:
    """Write a call's updates, and for a model's call its result and its changes in place, all or none."""
    task, draft, author, updates = turn.task, turn.draft, f"tool {call.name!r}", outcome.updates
    owner = task.definition.library_owner if outcome.foreign else None
    if outcome.foreign:
        updates = [{field_for(key, task): value for key, value in update.items()} for update in updates]
    if call.caller != "model":  # Its caller still holds the copies, and answers for them.
        await vet(turn.mode, task, call, (field for update in updates for field in update))
        with task.lock, draft.all_or_nothing(author):
            for update in updates:
                draft.write(update, author=author, owner=owner)
    else:
        with task.undoing():
            if task.loan.is_lent:
                updates = with_edits(draft, task.loan, updates, author, keeps=task.definition.keeps_edits)
            await vet(turn.mode, task, call, (field for update in updates for field in update))
            if task.run.hooks.before_write and updates:
                task.loan.recheck()
            with task.lock, draft.all_or_nothing(author):
                # A whole list of messages must not take the place of the result.
                whole = [update for update in updates if isinstance(update.get("messages"), Replace)]
                write_all(draft, task.loan, whole, author, owner)
                outcome.result = _write_result(draft, outcome.result, author)
                write_all(
                    draft, task.loan, [each for each in updates if not any(each is w for w in whole)], author, owner
                )
    task.commands += outcome.commands
    return outcome.result


def _write_result(draft: Draft, result: ToolMessage, author: str) -> ToolMessage:
    """An artifact is for the caller, and not for the model. One that cannot be stored does not fail the call."""
    try:
        draft.write({"messages": result}, author=author)
    except UpdateError as error:
        if result.artifact is None:
            raise
        with suppress(Exception):  # Its own serializers run, and it may contain itself.
            plain = result.model_copy(update={"artifact": simplified(result.artifact)})
            draft.write({"messages": plain}, author=author)
            return plain
        draft.write({"messages": (result := result.model_copy(update={"artifact": None}))}, author=author)
        log.warning("the artifact of %s was left out: %s", author, error)
    return result


def _first_line(error: str | None) -> str:
    lines = [line for line in (error or "").splitlines() if "JSON" in line]
    return lines[-1][:200] if lines else "the JSON is malformed"
