"""The agent loop. It has two nodes, `model` and `tools`, and hooks run inside them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import END, START
from langgraph.errors import GraphInterrupt
from langgraph.types import Command, TracePolicy

from schemakit.agent.answers import AGAIN, RETRIES, Answers, Next, new_reply, say
from schemakit.agent.build.assembly import Assembly
from schemakit.agent.protocol.plugin import Stop
from schemakit.agent.runtime.meter import LimitReached
from schemakit.agent.runtime.model_call import ask_model
from schemakit.agent.runtime.side_calls import charging
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.runtime.turn import Turn
from schemakit.agent.tools.calls import run_calls
from schemakit.agent.tools.dispatcher import Dispatcher
from schemakit.agent.tools.foreign import guarding, pausing
from schemakit.agent.tools.injection import as_traced
from schemakit.agent.tools.permissions import allowed
from schemakit.engine.prompts import system_message, with_system
from schemakit.engine.providers.clients import clients_of
from schemakit.engine.providers.pipelines import is_pipeline
from schemakit.engine.providers.replies import (
    answer_in,
    calls_of,
    cut_short,
    is_empty,
    is_suspended,
    last_exchange,
    unanswered_ids,
)
from schemakit.events import ToolResult
from schemakit.graph import GraphBuilder, TaskNode, ungrouped
from schemakit.modes import Mode
from schemakit.writes.draft import MODEL

if TYPE_CHECKING:
    from schemakit.agent.middleware.host import MiddlewareHost


Node = Callable[[Mode, AgentTask, object, RunnableConfig], Awaitable[Next]]


def add_nodes(graph: GraphBuilder, nodes: Mapping[str, Node], *, reviews: bool) -> None:
    add_node = partial(graph.add_node, trace_policy=TracePolicy(process_inputs=as_traced))
    add_node("model", TaskNode(nodes["model"]), destinations=("review" if reviews else "tools", "model", END))
    add_node("tools", TaskNode(nodes["tools"]), destinations=("model",))
    if reviews:  # A hook that may pause cannot share a node with the model call, which would be made again.
        add_node("review", TaskNode(nodes["review"]), destinations=("tools", "model", END))
    graph.add_edge(START, "model")


class Loop(Answers):
    """The nodes of an agent's graph: ask the model, run its calls, and go on until it answers or is stopped."""

    def __init__(self, assembly: Assembly, host: MiddlewareHost | None) -> None:
        super().__init__(assembly, host)
        self.hooks = assembly.hooks
        own = {*(tool.name for tool in self.engine.tools), *self.engine.inherited_tools}
        offered = {name: e for name, e in self.entries.items() if name in own or e.engine == assembly.main}
        self.tools = dict.fromkeys(name for name, e in offered.items() if e.tool.route != "parse_output")
        self._all = self.tools | dict.fromkeys(self.output.tools)
        self._hooked = bool(self.hooks.plugins or self.host) or any(map(is_pipeline, clients_of(self.engine.model)))
        self._revisits = bool(self.host or self.hooks.after_model)
        wrap = host.wrap_tool if host and host.wraps_tools else None
        self.dispatcher = Dispatcher(assembly, self.on_offer, self.accept_output, wrap)
        self.reviews = bool(host and host.reviews)
        self.nodes: dict[str, Node] = {
            "model": self._model_node,
            "tools": self._tools_node,
            "review": self._review_node,
        }
        self.hand_over: Callable[[Turn], Awaitable[bool]] | None = None
        """In a hand-off, it is asked before each model call whether another agent's loop has taken over."""

    def on_offer(self, task: AgentTask) -> Collection[str]:
        """The names of the tools for the next model call. A subclass may override it."""
        return self.output.tools if self.hooks.last_request and task.draft.values["run_record"].limit else self._all

    async def _model_node(self, mode: Mode, task: AgentTask, input: object, config: RunnableConfig) -> Next:
        return await self._run(self._think, Turn(mode, task, config))

    async def _review_node(self, mode: Mode, task: AgentTask, input: object, config: RunnableConfig) -> Next:
        work = self._review_jump if task.draft.values["run_record"].unreviewed else self._review
        return await self._run(work, Turn(mode, task, config))

    async def _review_jump(self, turn: Turn) -> Next:
        turn.note(unreviewed=False)
        return await self._jump(turn, await self.host.ask_humans(turn) if self.host else "tools")

    async def _run(self, work: Callable[[Turn], Awaitable[Next]], turn: Turn) -> Next:
        with turn.task.reporting(None):
            if not (self._hooked or turn.run.metered):
                return await work(turn)
            async with charging(turn.mode, turn.task):
                with turn.off_the_stream(), guarding(turn.task):
                    return await self._within_limits(work, turn)

    async def _within_limits(self, work: Callable[[Turn], Awaitable[Next]], turn: Turn) -> Next:
        try:
            with ungrouped():
                return await pausing(turn, work(turn))
        except LimitReached as reached:
            turn.draft.record(final_output=None)
            if self._wraps_up(turn, reached.stop):
                return await self._ask_unless(turn, None)
            return await self.finish(turn, reached.stop.reason)

    async def _think(self, turn: Turn) -> Next:
        if turn.values["run_record"].unreviewed:
            turn.note(unreviewed=False)
            return await self._review(turn)
        if self.host:
            self.host.gates.forget(turn)
        reason = await self.take_stock(turn, self._new_results(turn))
        if turn.values["run_record"].limit or (reason and reason != "max_revisions"):
            return await self.finish(turn, reason or "")
        messages = turn.values["messages"]
        if self.hand_over and await self.hand_over(turn):
            return await self._after_transfer(turn, messages)
        if reason or turn.values["step_count"] >= turn.run.max_steps:
            return await self._ask_unless(turn, Stop(reason or "max_steps", is_limit=True))
        if not (run := turn.run).metered:
            return await self._ask_unless(turn, None)
        run.catch_up(turn.values)
        try:
            return await self._ask_unless(turn, await run.meter.reserve(turn.mode, turn.task))
        finally:
            run.meter.release(turn.task)

    async def _after_transfer(self, turn: Turn, before: list[BaseMessage]) -> Next:
        """The member's middleware has ended its part. Calls that it has put back, as for a front end, end the run."""
        if (now := turn.values["messages"]) is before or unanswered_ids(now) <= unanswered_ids(before):
            return AGAIN
        return await self.finish(turn, "ended_by_middleware", only="shared")

    def _ends(self, stop: Stop | None) -> bool:
        """Whether a stop leaves the model no last answer."""
        return stop is not None and not (stop.is_limit and self.hooks.last_request)

    def _wraps_up(self, turn: Turn, stop: Stop) -> bool:
        """Ask the model for its last answer, if the stop leaves it one."""
        if self._ends(stop):
            return False
        turn.note(limit=stop.reason)
        self.ask_for_answer(turn, self.hooks.last_request)
        return True

    async def _ask_unless(self, turn: Turn, stop: Stop | None) -> Next:
        """Every plugin sees the state before the model does, even when that is for its last answer."""
        for plugin in self.hooks.before_model:
            if not self._ends(stop) and (own := await turn.run_hooks("before_model", [plugin])):
                stop = own if stop is None or self._ends(own) else stop
        if stop and not self._wraps_up(turn, stop):
            return await self.finish(turn, stop.reason)
        if self.host and (jump := await self.host.before_model(turn)):
            return await self._jump(turn, jump)
        await self._call_model(turn)
        turn.draft.record(step_count=turn.values["step_count"] + 1)
        if self.reviews:
            return Command(goto="review")
        return await (self._review_or_defer(turn) if self.hooks.after_model else self._review(turn))

    def _new_results(self, turn: Turn) -> list[ToolMessage]:
        """The results of this run's last reply, once: a hook may jump back, or remove the reply after it."""
        reply, results = last_exchange(turn.values["messages"])
        if reply is None or reply.id == turn.values["run_record"].settled:
            return []
        if self._revisits:
            turn.note(settled=reply.id)
        if not turn.values["step_count"]:
            return []
        for result in results if turn.run.streams else ():
            if result.response_metadata.get("clashed"):
                turn.run.emit(ToolResult(turn.run.path, result))
        return results

    async def _call_model(self, turn: Turn) -> None:
        task, engine = turn.task, self.engine
        names = self.on_offer(task)
        if self.hooks.allows or task.run.is_overseen:
            names = await allowed(turn.mode, task, names)
        tools = tuple([self.entries[name].tool for name in names])
        system = system_message(engine.instructions(task.peek()) if engine.system else "", self.hooks.instructions)
        if self.host and self.host.wraps_model:
            await self.host.wrap_model(turn, engine, system, tools)
            return
        prompt = with_system(system, turn.run.history.sendable(turn.values["messages"]))
        bound = engine.bound_to(tools, is_last=bool(turn.values["run_record"].limit), earlier=turn.run.binding)
        reply = await ask_model(
            turn.mode, turn, engine.model, bound, prompt, self.output if self.output.tools else None
        )
        turn.draft.write({"messages": reply}, author=MODEL)

    async def _review_or_defer(self, turn: Turn) -> Next:
        """A resume would call the model again, so a hook that pauses does so in a step of its own."""
        try:
            with turn.draft.all_or_nothing():
                return await self._review(turn)
        except GraphInterrupt:
            turn.note(unreviewed=True)
            return AGAIN

    async def _review(self, turn: Turn) -> Next:
        """Decide what the reply calls for."""
        jump = self.host and await self._ask_middleware(self.host, turn)
        if stop := await turn.run_hooks("after_model", self.hooks.after_model):
            if self._ends(stop) or turn.values["run_record"].limit:
                return await self.finish(turn, stop.reason)
            return await self._ask_unless(turn, stop)
        reply = new_reply(turn) or AIMessage("")
        if (cut := cut_short(reply)) and not is_suspended(reply):
            return await self.finish(turn, cut)
        if jump:
            return await self._jump(turn, jump)
        record = turn.values["run_record"]
        if not cut and is_empty(reply):
            if record.empty_replies >= RETRIES or record.limit:
                return await self.finish(turn, "empty_response")
            turn.note(empty_replies=record.empty_replies + 1)
            return say(turn, "Your reply was empty. Call a tool, or give your answer.")
        if record.empty_replies:
            turn.note(empty_replies=0)
        if cut or calls_of(reply):  # A provider continues a turn that it suspended when it is sent the reply.
            return await self._jump(turn, "tools")
        if expected := self.expected_output(turn):
            return await self._ask_again(
                turn, f"Give your answer by calling the tool {' or '.join(expected)}, not as text."
            )
        return await self.on_prose(turn, answer_in(reply))

    @staticmethod
    async def _ask_middleware(host: MiddlewareHost, turn: Turn) -> str | None:
        """Middleware that takes all of a reply's calls, as for a front end to run, ends the run."""
        before = new_reply(turn)
        jump, after = await host.run(turn, "after_model"), new_reply(turn)
        is_taken = before and after and after.id == before.id and calls_of(before) and not calls_of(after)
        return jump or ("end" if is_taken else None)

    async def _tools_node(self, mode: Mode, task: AgentTask, input: object, config: RunnableConfig) -> Next:
        async with charging(mode, task):
            with guarding(task):
                await run_calls(Turn(mode, task, config), self.dispatcher, input)
        return None if task.commands else AGAIN
