"""The types in a `PlanAgent`'s state, and its rule for replanning."""

from schemakit.agent.planner import PlanState
from schemakit.agent.protocol.plans import Plan, PlanPlugin, Replan, Step, StepResult, ToolOutcome, needs_replan

__all__ = ["Plan", "PlanPlugin", "PlanState", "Replan", "Step", "StepResult", "ToolOutcome", "needs_replan"]
