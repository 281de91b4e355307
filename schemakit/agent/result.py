"""What a run leaves behind."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from schemakit.engine.usage import Usage
from schemakit.errors import RunStopped
from schemakit.events import Pause
from schemakit.schema.display import html_table
from schemakit.schema.prebuilt import ReactAgentState

StateT = TypeVar("StateT", default=ReactAgentState, covariant=True)
OutputT = TypeVar("OutputT", default=str, covariant=True)


def why_stopped(reason: str, errors: Mapping[str, str]) -> str:
    return f"stopped with {reason!r}" + "".join(f"; {child} {error}" for child, error in errors.items())


@dataclass(frozen=True)
class Result(Generic[StateT, OutputT]):
    """How a run ended, and the state that it left."""

    state: StateT = field(repr=False)
    stop_reason: str
    usage: Usage
    """Of this run, its resumes and its children. `state.usage` is the whole thread's."""
    thread: str
    pending: list[Pause]

    @property
    def output(self) -> OutputT:
        """The answer. Raises `RunStopped` unless the run completed."""
        state: Any = self.state
        if self.stop_reason != "completed":
            why = why_stopped(self.stop_reason, state.get("agent_errors", {}))
            way_out = "Answer result.pending with resume()." if self.pending else "Its work so far is in result.state."
            raise RunStopped(f"the run has no output, since it {why}. {way_out}")
        return state.final_output  # type: ignore[no-any-return]

    def _repr_html_(self) -> str:
        state: Any = self.state
        rows = {"stop_reason": self.stop_reason, "thread": self.thread, "usage": self.usage, "pending": self.pending}
        return html_table("Result", ("", ""), [*rows.items(), *((f"state.{name}", value) for name, value in state)])


@dataclass(frozen=True)
class Snapshot(Generic[StateT]):
    """A point in a thread's history. `run(..., checkpoint=snapshot.checkpoint)` forks from it."""

    checkpoint: str
    state: StateT = field(repr=False)
    step: int
    created_at: str
    next: tuple[str, ...]
    """The nodes that were to run next. Empty where a run ended."""
    pending: list[Pause] = field(default_factory=list)
    """The questions that wait for an answer. Only the newest snapshot has any."""
