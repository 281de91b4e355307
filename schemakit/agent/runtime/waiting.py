"""The calls that a resume does not start. LangGraph would prepare them all, and run each that has not finished."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from langchain_core.messages import ToolMessage
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Interrupt, Send

from schemakit.agent.runtime.pauses import call_awaiting
from schemakit.graph import Opened, TaskPath, command_writes_at, sends_at, with_sends
from schemakit.writes.draft import Batch

STAND_IN = ":waiting"
"""What is sent to the one task that pauses for all the calls which wait, and so keeps their step from ending."""


@dataclass(frozen=True)
class Waiting:
    """The calls of a step that have finished, and those that wait for an approval, by the places of their `Send`s."""

    finished: Mapping[int, Batch]
    pauses: Mapping[int, Interrupt]

    @classmethod
    def at(cls, saved: CheckpointTuple, opened: Opened, answers: Mapping[str, object], depth: int) -> Self | None:
        """None if every call must start: the step may end, or an edit may bear on the calls that wait."""
        places = {send.arg: at for at, send in enumerate(sends_at(saved)) if type(send.arg) is str}
        unanswered = (pause for pause in opened.unanswered if pause.id not in answers)
        pauses = {places[call]: pause for pause in unanswered if (call := call_awaiting(pause, depth)) in places}
        if not pauses or opened.left_over or command_writes_at(saved):
            return None
        finished = {}
        for batch in opened.finished:
            if len(calls := set(_answered_by(batch))) != 1 or (at := places.get(calls.pop())) is None:
                return None
            finished[at] = batch
        return cls(finished, pauses)

    def left_out_of(self, saved: CheckpointTuple) -> CheckpointTuple:
        """The checkpoint with the stand-in, and without these calls."""
        left_out = {*self.finished, *self.pauses}
        sends = [None if at in left_out else send for at, send in enumerate(sends_at(saved))]
        return with_sends(saved, [*sends, Send("tools", STAND_IN)])

    def finished_with(self, others: Mapping[TaskPath, Batch]) -> list[Batch]:
        """These writes and those of the tasks that did start, in the order of their calls."""
        batches = {**self.finished, **{path[1]: batch for path, batch in others.items()}}
        return [batches[at] for at in sorted(batches)]

    def pauses_with(self, others: Mapping[TaskPath, Sequence[Interrupt]]) -> list[Interrupt]:
        """The same for pauses. Those of the stand-in are not listed twice."""
        pauses = {path[1]: asked for path, asked in others.items()} | {at: [each] for at, each in self.pauses.items()}
        return list({pause.id: pause for at in sorted(pauses) for pause in pauses[at]}.values())


def _answered_by(batch: Batch) -> Iterator[str]:
    for change in batch.changes:
        if change.spec.name == "messages" and change.reducer:
            yield from (each.tool_call_id for each in change.value if isinstance(each, ToolMessage))
