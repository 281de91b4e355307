"""Stopping a run that makes no progress."""

from typing import Annotated, Any

from pydantic import BaseModel

from schemakit.agent.protocol.plugin import Blueprint, Plugin, Stop
from schemakit.errors import SchemaError
from schemakit.plugins import options
from schemakit.schema.markers import PerRun, Private, Progress, Tally


class StallGuard(Plugin):
    """A plugin that stops a run with `stalled` when its `Progress` fields stop changing.

    Args:
        steps: How many steps in a row with no change stop the run. 0 turns the guard off.

    Raises:
        SchemaError: If `steps` is negative. When the agent is built, if its state has no `Progress` field.
    """

    class State(BaseModel, defer_build=True):
        """The count of changes to `Progress` fields, and of the steps since the last."""

        stall_changes: Annotated[int, Tally(Progress), PerRun, Private] = 0
        stall_changes_seen: Annotated[int, PerRun, Private] = 0
        stall_steps: Annotated[int, PerRun, Private] = 0

    def __init__(self, steps: int = 8) -> None:
        self.steps = options.count("steps", steps, 0)

    def check(self, agent: Blueprint) -> None:
        if self.steps and not any(Progress in spec.markers for spec in agent.schema.field_specs().values()):
            raise SchemaError(
                f"StallGuard needs a field that shows progress, and {agent.schema.__name__} has none. "
                "Mark one, as in `findings: Annotated[list[Finding], append, Progress]`."
            )

    def before_model(self, state: Any) -> dict[str, int] | Stop | None:
        if not self.steps or not state.step_count:
            return None
        if state.stall_changes != state.stall_changes_seen:
            return {"stall_changes_seen": state.stall_changes} | ({"stall_steps": 0} if state.stall_steps else {})
        results = state.last_tool_results
        if results and all(result.response_metadata.get("skipped") for result in results):
            return None  # Whatever held these calls back reports the loop itself.
        steps = state.stall_steps + 1
        return Stop("stalled", is_limit=True) if steps >= self.steps else {"stall_steps": steps}
