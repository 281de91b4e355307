"""The fields that every agent's state has."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict

from schemakit.engine.usage import Usage
from schemakit.schema.layout import Values
from schemakit.schema.markers import PerRun, Private
from schemakit.schema.prebuilt import MultiAgentState, ReactAgentState
from schemakit.schema.state import ByRuntime


class RunRecord(BaseModel):
    """What the loop keeps track of during one run."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    usage_before: Usage = Usage()
    empty_replies: int = 0
    bad_outputs: int = 0
    begun: bool = False
    settled: str | None = None
    """The id of the last reply that the loop has finished with. Kept only if a hook could bring the loop back to it."""
    unreviewed: bool = False
    """Whether a hook has yet to see the last reply, since it pauses."""
    heard: tuple[int, str] | None = None
    """For a member with a memory, the length and fingerprint of the conversation that it has been told."""
    reviewed: tuple[str, ...] | None = None
    """A digest of each call of the last reply that a human in the loop has let pass. None if nothing has kept track."""
    limit: str | None = None
    """The limit that has stopped the run, once the model has been asked for its last answer."""


class AgentState(ReactAgentState):
    """The base of every agent's schema."""

    run_record: Annotated[RunRecord, Private, ByRuntime] = RunRecord()


class TeamState(AgentState, MultiAgentState):
    """The base of every team's schema."""

    team_round: Annotated[list[str], PerRun, Private, ByRuntime] = []
    """The members that are at work, or that were last."""


def run_usage(values: Values) -> Usage:
    usage: Usage = values["usage"] - values["run_record"].usage_before
    return usage
