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
    """What to do."""
    expected_outcome: str
    """What the step should achieve."""
    tools: list[str] = Field(default=[], description="The tools that the step is likely to need.")
    """The names of the tools that the step is likely to need."""


class Plan(_Frozen):
    """The steps that will do the task, in order."""

    thought: str
    """The model's reasoning."""
    steps: list[Step] = Field(min_length=1)
    """At least one step."""


class Replan(_Frozen):
    """Whether to continue with the plan, revise it, or finish now."""

    decision: Literal["continue", "revise", "finish"]
    """What to do with the plan."""
    reason: str
    """Why the model decided so."""
    steps: list[Step] = Field(default=[], description="For `revise`: all the work that remains.")
    """For `revise`, all the work that remains."""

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
    """The tool's name."""
    ok: bool
    """False if the call gave an error result."""


class StepResult(_Frozen):
    """What a step came to."""

    summary: str = ""
    """The model's account of the step, or its reason for being blocked."""
    tool_calls: list[ToolOutcome] = []
    """The step's calls, in order."""
    blocked: bool = False
    """Whether the model said that the step cannot be done."""
    step: Step | None = None
    """The step that was run."""


def needs_replan(result: StepResult) -> bool:
    """Decide whether a step failed. This is the default rule for reviewing a plan.

    Args:
        result: The step's result.

    Returns:
        True if the step was blocked, or a tool failed with no later success of the same tool.
    """
    last_call_ok = {call.name: call.ok for call in result.tool_calls}
    return result.blocked or not all(last_call_ok.values())


class PlanPlugin(Plugin):
    """A plugin with one more hook, which only a `PlanAgent` calls."""

    def check(self, agent: Blueprint) -> None:
        """Check that the agent plans. An override should call this too.

        Args:
            agent: The agent that is being built.

        Raises:
            SchemaError: If it is not a `PlanAgent`.
        """
        if agent.tools.get("Replan") != "parse_output":
            raise SchemaError(f"{type(self).__name__} works on a PlanAgent, and {agent.name!r} is not one.")

    def should_replan(self, state: Any, result: StepResult) -> MaybeAwaitable[bool]:
        """Decide, after each step, whether the model reviews the plan. It does if any plugin says so.

        Args:
            state: The agent's state.
            result: The result of the step that has just ended.

        Returns:
            True to review the plan. By default, `needs_replan(result)`.
        """
        return needs_replan(result)
