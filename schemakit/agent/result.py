"""What a run leaves behind."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

from schemakit.engine.usage import Usage
from schemakit.errors import RunStopped
from schemakit.events import Pause
from schemakit.json_data import json_data
from schemakit.schema.display import html_table
from schemakit.schema.prebuilt import ReactAgentState

StateT = TypeVar("StateT", default=ReactAgentState, covariant=True)
OutputT = TypeVar("OutputT", default=str, covariant=True)


def has_answer(reason: str, output: object) -> bool:
    """A run that was stopped has an output only if it wrapped up."""
    return reason == "completed" or (reason != "paused" and output is not None)


def why_stopped(reason: str, errors: Mapping[str, str]) -> str:
    return f"stopped with {reason!r}" + "".join(f"; {child} {error}" for child, error in errors.items())


@dataclass(frozen=True)
class Result(Generic[StateT, OutputT]):
    """How a run ended, and the state that it left."""

    state: StateT = field(repr=False)
    """The state that the run left, whatever stopped it."""
    stop_reason: str
    """Why the run ended: `completed`, `paused`, or another reason such as `max_steps`."""
    usage: Usage
    """What this run used, with its resumes and its children. `state.usage` is the whole thread's."""
    thread: str
    """The thread's id."""
    pending: list[Pause]
    """The pauses that wait for an answer."""

    @property
    def output(self) -> OutputT:
        """The answer: text, or a value of the engine's `output_schema`.

        Raises:
            RunStopped: Unless the run completed, or `WrapUp` got an answer.
        """
        state: Any = self.state
        if not self._has_output():
            why = why_stopped(self.stop_reason, state.get("agent_errors", {}))
            way_out = "Answer result.pending with resume()." if self.pending else "Its work so far is in result.state."
            raise RunStopped(f"the run has no output, since it {why}. {way_out}")
        return state.final_output  # type: ignore[no-any-return]

    def to_dict(self) -> dict[str, Any]:
        """Convert the result to JSON data, like an event.

        Returns:
            A `type` of `result`, and all but the state. `output` is None if there is none.
        """
        return {
            "type": "result",
            "stop_reason": self.stop_reason,
            "output": json_data(self.output) if self._has_output() else None,
            "usage": self.usage.model_dump(),
            "thread": self.thread,
            "pending": [pause.to_dict() for pause in self.pending],
        }

    def _has_output(self) -> bool:
        state: Any = self.state
        return has_answer(self.stop_reason, state.get("final_output"))

    def _repr_html_(self) -> str:
        state: Any = self.state
        rows = {"stop_reason": self.stop_reason, "thread": self.thread, "usage": self.usage, "pending": self.pending}
        return html_table("Result", ("", ""), [*rows.items(), *((f"state.{name}", value) for name, value in state)])


@dataclass(frozen=True)
class Snapshot(Generic[StateT]):
    """A point in a thread's history. `run(..., checkpoint=snapshot.checkpoint)` forks from it."""

    checkpoint: str
    """The id of this point."""
    state: StateT = field(repr=False)
    """The state after the step. It is built when it is first read."""
    step: int
    """LangGraph's number for the step."""
    created_at: str
    """When the step was stored, in ISO 8601."""
    next: tuple[str, ...]
    """The nodes that were to run next. Empty where a run ended."""
    pending: list[Pause] = field(default_factory=list)
    """The questions that wait for an answer. Only the newest snapshot has any."""
    parent: str | None = None
    """The checkpoint of the snapshot that this one follows. Two with the same parent are a fork."""

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    if not TYPE_CHECKING:  # A type checker would take this to mean that any attribute exists.

        def __getattr__(self, name: str) -> Any:
            if name != "state" or "_build_state" not in vars(self):
                return object.__getattribute__(self, name)
            return vars(self).setdefault(name, self._build_state())


def with_state_from(build: Callable[[], StateT], snapshot: Snapshot[Any]) -> Snapshot[StateT]:
    """The same snapshot, whose state is built when it is first read."""
    del vars(snapshot)["state"]
    vars(snapshot)["_build_state"] = build
    return snapshot
