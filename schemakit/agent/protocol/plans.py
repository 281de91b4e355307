"""Plans, what their steps came to, and when to think again."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from schemakit.agent.protocol.plugin import Blueprint, MaybeAwaitable, Plugin
from schemakit.errors import SchemaError


class _Frozen(BaseModel):
    """A part of a plan, which nothing changes."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Step(_Frozen):
    """One step of a plan."""

    description: str = Field(min_length=1)
    expected_outcome: str
    tools: list[str] = Field(default=[], description="The tools that the step is likely to need.")


class Plan(_Frozen):
    """The steps that will do the task, in order."""

    thought: str
    steps: list[Step] = Field(min_length=1)


class Replan(_Frozen):
    """Whether to continue with the plan, revise it, or finish now."""

    decision: Literal["continue", "revise", "finish"]
    reason: str
    steps: list[Step] = Field(default=[], description="For `revise`: all the work that remains.")

    @model_validator(mode="after")
    def _revision_has_steps(self) -> Self:
        if self.decision == "revise" and not self.steps:
            raise ValueError("a revision needs at least one step; with no work left, finish")
        return self


class Blocked(_Frozen):
    """Call this if the current step cannot be done."""

    reason: str


class ToolOutcome(_Frozen):
    """Whether one call of a step succeeded."""

    name: str
    ok: bool


class StepResult(_Frozen):
    """What a step came to."""

    summary: str = ""
    tool_calls: list[ToolOutcome] = []
    blocked: bool = False
    step: Step | None = None


def needs_replan(result: StepResult) -> bool:
    """The failure rule: the step was blocked, or a tool failed with no later success of the same tool."""
    last_call_ok = {call.name: call.ok for call in result.tool_calls}
    return result.blocked or not all(last_call_ok.values())


class PlanPlugin(Plugin):
    """A plugin with one more hook, which only a `PlanAgent` calls."""

    def check(self, agent: Blueprint) -> None:
        if agent.tools.get("Replan") != "parse_output":
            raise SchemaError(f"{type(self).__name__} works on a PlanAgent, and {agent.name!r} is not one.")

    def should_replan(self, state: Any, result: StepResult) -> MaybeAwaitable[bool]:
        """Decide, after each step, whether to ask the replanner. It is asked if any plugin says so."""
        return needs_replan(result)
