"""The agent that plans first. It is the ordinary loop in four phases, so plugins, keys and resumes work as ever."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from langchain_core.messages import ToolMessage
from langgraph.store.base import BaseStore
from typing_extensions import TypeVar

from schemakit.agent.agent import Agent
from schemakit.agent.answers import AGAIN, Next, say
from schemakit.agent.base import AnyAgent
from schemakit.agent.build.assembly import Assembly
from schemakit.agent.build.state import AgentState
from schemakit.agent.loop import Loop
from schemakit.agent.protocol.plans import (
    Blocked,
    Plan,
    PlanPlugin,
    Replan,
    Step,
    StepResult,
    ToolOutcome,
    needs_replan,
)
from schemakit.agent.result import OutputT
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.runtime.turn import Turn
from schemakit.agent.tools.conversation import restore_progress
from schemakit.agent.tools.permissions import allowed
from schemakit.engine.engine import Engine
from schemakit.engine.outputs import output_tool
from schemakit.engine.providers.replies import last_exchange
from schemakit.engine.tools.tool import BadArguments, Tool
from schemakit.errors import SchemaError, suggest
from schemakit.modes import SYNC, drive
from schemakit.schema.changes import Validated
from schemakit.schema.markers import RUNTIME, PerRun, Private
from schemakit.schema.reducers import append
from schemakit.schema.state import ByRuntime
from schemakit.storage.backends.store import Target

if TYPE_CHECKING:
    from schemakit.agent.middleware.host import MiddlewareHost


class PlanState(AgentState):
    """The fields of a `PlanAgent`."""

    plan: Annotated[Plan | None, PerRun, ByRuntime] = None
    """The current plan. After a revision: the steps that were run, then the new ones."""
    step_results: Annotated[list[StepResult], append, PerRun, ByRuntime] = []
    """The result of each step that this run has finished."""
    revisions: Annotated[int, PerRun, ByRuntime] = 0
    """How often this run has revised its plan."""
    plan_phase: Annotated[Literal["plan", "step", "replan", "answer"] | None, PerRun, Private, ByRuntime] = None
    plan_verdict: Annotated[Plan | Replan | Blocked | None, PerRun, Private, ByRuntime] = None
    """What the model has just said through a tool, until the loop acts on it."""
    plan_calls: Annotated[list[ToolOutcome], PerRun, Private, ByRuntime] = []
    """The calls of the step that is running."""


StateT = TypeVar("StateT", default=PlanState)


class PlanAgent(Agent[StateT, OutputT]):
    """An agent that plans, runs each step with the agent loop, replans when a step goes wrong, and then answers.

    Args:
        engine: The model that plans, works and answers, with its tools.
        max_revisions: How often a run may revise its plan. One more stops it with `max_revisions`.
        name: What events and parents call the agent.
        description: What a parent's model is told of it.
        state: A class with your own fields, which join those of `PlanState`.
        plugins: Plugins and LangChain middleware. `ReplanTrigger` says when the plan is reviewed.
        subagents: Agents that the model may call as tools.
        engines: More engines, for `state.engines` and for children to inherit.
        checkpointer: A SQLite path, a PostgreSQL URL or a LangGraph saver. Without one, threads live in memory.
        store: A LangGraph store, for memory across threads.
        max_steps: The most model calls that one run may make, the planner's too.

    Raises:
        SchemaError: As for `Agent`, or if `max_revisions` is not a whole number from 0.
    """

    loop_state = PlanState

    def __init__(
        self,
        engine: Engine[OutputT],
        *,
        max_revisions: int = 2,
        name: str = "agent",
        description: str = "",
        state: type[StateT] | None = None,
        plugins: Sequence[object] = (),
        subagents: Sequence[AnyAgent] = (),
        engines: Sequence[Engine[Any]] = (),
        checkpointer: Target | None = None,
        store: BaseStore | None = None,
        max_steps: int = 50,
    ) -> None:
        if type(max_revisions) is not int or max_revisions < 0:
            raise SchemaError(f"max_revisions must be a whole number from 0, not {max_revisions!r}.")
        self.max_revisions = max_revisions
        super().__init__(
            engine,
            name=name,
            description=description,
            state=state,
            plugins=plugins,
            subagents=subagents,
            engines=engines,
            checkpointer=checkpointer,
            store=store,
            max_steps=max_steps,
        )

    def _tools(self) -> list[Tool]:
        return [output_tool(kind) for kind in (Plan, Replan, Blocked)]

    def new_loop(self, assembly: Assembly, host: "MiddlewareHost | None") -> Loop:
        return PlanLoop(assembly, host, self.max_revisions)


class PlanLoop(Loop):
    """The loop of a `PlanAgent`, which offers the model other tools in each phase."""

    def __init__(self, assembly: Assembly, host: "MiddlewareHost | None", max_revisions: int) -> None:
        super().__init__(assembly, host)
        self.max_revisions = max_revisions
        self.triggers = [plugin for plugin in self.hooks.plugins if isinstance(plugin, PlanPlugin)]
        self.expected = {"plan": ["Plan"], "replan": ["Replan"], "answer": [*self.output.tools]}

    def on_offer(self, task: AgentTask) -> Collection[str]:
        if (phase := task.draft.values["plan_phase"]) == "step":
            return [*self.tools, "Blocked"]
        return self.expected.get(phase, ())

    def expected_output(self, turn: Turn) -> Collection[str]:
        phase = turn.values["plan_phase"]
        return super().expected_output(turn) if phase == "answer" else self.expected.get(phase, ())

    def ask_for_answer(self, turn: Turn, request: str) -> None:
        self._enter(turn, "answer", request)

    def accept_output(self, task: AgentTask, output: Any) -> None:
        if task.draft.values["plan_phase"] == "answer":
            return super().accept_output(task, output)
        steps = output.steps if isinstance(output, Plan) or getattr(output, "decision", None) == "revise" else ()
        for at, name in ((at, name) for at, step in enumerate(steps) for name in step.tools):
            if name not in self.tools:
                advice = suggest(name, drive(allowed(SYNC, task, self.tools)))
                raise BadArguments(f"steps[{at}].tools: there is no tool {name!r}. {advice}".rstrip("."))
        return task.draft.write({"plan_verdict": Validated(output)}, owner=RUNTIME)

    async def take_stock(self, turn: Turn, results: list[ToolMessage]) -> str | None:
        if restore_progress(turn.run.inheritance, turn.draft):
            results = last_exchange(turn.values["messages"])[1]
        values = turn.values
        phase, verdict = values["plan_phase"], values["plan_verdict"]
        if phase == "answer":
            return await super().take_stock(turn, results)
        if phase is None:
            names = await allowed(turn.mode, turn.task, self.tools)
            tools = "".join(f"\n- {name}: {self.entries[name].tool.description}" for name in names)
            self._enter(turn, "plan", f"Plan this task by calling Plan. The steps can use:{tools or ' no tools.'}")
        elif phase == "step":
            outcomes = [ToolOutcome(name=r.name or "", ok=r.status != "error") for r in results if r.name != "Blocked"]
            turn.draft.record(plan_calls=[*values["plan_calls"], *outcomes])
            if verdict:
                await self._end_step(turn, verdict.reason, blocked=True)
        elif verdict:
            return self._follow(turn, verdict)
        elif results:
            return self.count_bad_output(turn)
        return None

    def _follow(self, turn: Turn, verdict: Plan | Replan) -> str | None:
        values = turn.values
        if isinstance(verdict, Plan):
            turn.draft.record(plan=verdict)
        elif verdict.decision == "revise":
            if values["revisions"] >= self.max_revisions:
                return "max_revisions"
            steps = [*values["plan"].steps[: len(values["step_results"])], *verdict.steps]
            turn.draft.record(plan=Plan(thought=verdict.reason, steps=steps), revisions=values["revisions"] + 1)
        self._next_step(turn, finish=isinstance(verdict, Replan) and verdict.decision == "finish")
        return None

    async def on_prose(self, turn: Turn, text: str) -> Next:
        if turn.values["plan_phase"] == "answer":
            return await super().on_prose(turn, text)
        await self._end_step(turn, text, blocked=False)
        return AGAIN

    async def _end_step(self, turn: Turn, summary: str, *, blocked: bool) -> None:
        values = turn.values
        step: Step = values["plan"].steps[len(values["step_results"])]
        result = StepResult(step=step, summary=summary, tool_calls=list(values["plan_calls"]), blocked=blocked)
        turn.draft.record(step_results=[result], plan_calls=[])
        result = turn.values["step_results"][-1]  # The state's own, which is read-only.
        votes = [await turn.mode.resolve(plugin.should_replan(turn.task.peek(), result)) for plugin in self.triggers]
        if not (any(votes) if votes else needs_replan(result)):
            return self._next_step(turn, finish=False)
        left = "".join(f"\n- {each.description}" for each in values["plan"].steps[len(values["step_results"]) + 1 :])
        return self._enter(
            turn, "replan", f"Review the plan by calling Replan. The steps that remain:{left or ' none.'}"
        )

    def _next_step(self, turn: Turn, *, finish: bool) -> None:
        steps, done = turn.values["plan"].steps, len(turn.values["step_results"])
        if finish or done >= len(steps):
            return self._enter(turn, "answer", "The work is over. Give your final answer to the task.")
        brief = (
            f"Do step {done + 1} of {len(steps)}, and only that: {steps[done].description}\n"
            f"Expected outcome: {steps[done].expected_outcome}\n"
            "When it is done, reply with a summary. If it cannot be done, call Blocked."
        )
        return self._enter(turn, "step", brief)

    @staticmethod
    def _enter(turn: Turn, phase: str, brief: str) -> None:
        turn.draft.record(plan_phase=phase, plan_verdict=None)
        turn.note(bad_outputs=0)
        say(turn, brief)
