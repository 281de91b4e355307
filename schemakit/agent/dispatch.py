"""The one dispatcher. Every call of a tool or child passes here, whoever makes it, and here plugins have their say."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt, is_invalid_resume

from schemakit.agent.approval import Approve, Edit, Reject, ask, sign, was_asked, with_edit_notice
from schemakit.agent.frame import Frame
from schemakit.agent.hooks import Hooks, owner_of
from schemakit.agent.landing import Outcome, outcome_of
from schemakit.agent.plugin import Ask, Call, Deny, Remember
from schemakit.agent.running import ends_run, observed, result_for, run_tool, without_secrets
from schemakit.agent.toolbox import Entry
from schemakit.agent.turn import Turn
from schemakit.engine.tools import BadArguments, Tool
from schemakit.errors import Refused, RunStopped, SchemaError, UpdateError, quoted, suggest
from schemakit.graph.nodes import is_observed
from schemakit.graph.task import Task
from schemakit.graph.upstream import TASK
from schemakit.modes import SYNC, Mode, drive
from schemakit.schema.limits import is_short_text

if TYPE_CHECKING:
    from schemakit.agent.assembly import Assembly

log = logging.getLogger("schemakit")


class Denied(Refused):
    def __init__(self, verdict: Deny) -> None:
        super().__init__(verdict.reason)
        self.skipped = verdict.skipped


class Dispatcher:
    def __init__(self, assembly: Assembly, entries: Mapping[str, Entry]) -> None:
        self.assembly, self.entries = assembly, entries
        self.hooks = assembly.hooks
        self.accept_output: Callable[[Task, Any], None] = lambda task, output: None
        """Takes what a `parse_output` tool was called with. It may raise `BadArguments`."""
        self.on_offer: Callable[[Task], Collection[str]] = lambda task: entries
        """The tools that the model may call at this point of the run, if the plugins allow them."""

    async def allowed(self, mode: Mode, task: Task, names: Collection[str]) -> list[str]:
        states: dict[int, Any] = {}
        return [name for name in names if await self._allows(mode, task, self.entries[name], states)]

    async def answer(
        self, mode: Mode, task: Task, asked: Mapping[str, Any], *, caller: Literal["model", "code"] = "model"
    ) -> ToolMessage:
        """Run a model's call. Whatever goes wrong with it is the result, and costs the model a turn."""
        name, args = asked.get("name") or "", asked["args"]
        call = Call(name, args, asked["id"], caller)
        config = _config_of(task)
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
                outcome.result = _noting_edit(task, call, outcome.result)
            return await self._land(mode, task, call, outcome, keep_result=caller == "model")
        except GraphInterrupt as raised:
            sign(raised, Frame.of(task).path, name)
            raise
        except Exception as error:
            if is_fatal(error, task) or (caller == "code" and isinstance(error, Refused)):
                raise
            result = _noting_edit(task, call, self.error_result(task, call, error))
            if caller == "model":
                with task.lock:
                    task.draft.write({"messages": result})
            return result

    async def call_from_code(self, mode: Mode, task: Task, name: str, args: dict[str, Any], call_id: str) -> Any:
        """Code gets the tool's own value, and an exception if anything goes wrong."""
        call = Call(name, args, call_id, "code")
        config = _config_of(task)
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
                return await self.assembly.children[call.name].call(
                    mode, task, config, call, tool.keywords(parsed), key
                )
            if call.caller == "code":
                return parsed
            with task.lock, task.draft.all_or_nothing():
                self.accept_output(task, parsed)
            return "Accepted."

        return await observed(mode, task, config, tool, call, work)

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

    def error_result(self, task: Task, call: Call, error: Exception) -> ToolMessage:
        if isinstance(error, BadArguments):
            text = f"invalid arguments for {call.name!r}: {error}. Fix them and call it again."
        elif isinstance(error, Denied | UpdateError | RunStopped):
            text = str(error)
        else:
            log.error("tool %r failed", call.name, exc_info=without_secrets(error, task))
            text = f"{call.name!r} raised {type(error).__name__}: {error}. Change the arguments, or try another way."
        result = result_for(call, "Error: " + task.run.mask(text), ok=False)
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


def is_fatal(error: Exception, task: Task) -> bool:
    """Whether an error is not a tool's doing, and so is no result for the model."""
    return reaches_root(error, task) or ends_run(error)


def reaches_root(error: Exception, task: Task) -> bool:
    """A pause, a refused answer or a failure of storage is not a child's failure either."""
    saver = task.run.saver
    unsaved = saver is not None and saver.failure is error
    return unsaved or isinstance(error, GraphBubbleUp) or is_invalid_resume(error)


def _noting_edit(task: Task, call: Call, result: ToolMessage) -> ToolMessage:
    _, answer = task.step.notes.get(task.id, {}).get(call.id, (None, None))
    return with_edit_notice(result, answer.args) if isinstance(answer, Edit) else result


def _ask_once(task: Task, call: Call, tool: Tool) -> Approve | Edit | Reject:
    """Middleware may try a call several times, and one answer serves them all."""
    answers: dict[str, tuple[Call, Approve | Edit | Reject]] = task.step.notes.setdefault(task.id, {})
    if call.id not in answers or answers[call.id][0] != call:
        answers[call.id] = call, ask(call, tool)
    return answers[call.id][1]


def _off_the_stream(mode: Mode, task: Task) -> AbstractContextManager[None]:
    config = _config_of(task)
    return Turn(mode, task, config).off_the_stream() if is_observed(config) else nullcontext()


def _config_of(task: Task) -> RunnableConfig:
    """The caller's config if it belongs to this task, since that one knows where callbacks have got to."""
    config = var_child_runnable_config.get()
    return config if config and config.get("configurable", {}).get(TASK) is task else task.config


def _first_line(error: str | None) -> str:
    lines = [line for line in (error or "").splitlines() if "JSON" in line]
    return lines[-1][:200] if lines else "the JSON is malformed"
