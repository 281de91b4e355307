"""The answers to a thread's pauses. Each stands from the moment it is given, unless its pause refuses it."""

from collections.abc import Container, Iterable, Mapping

from langgraph.checkpoint.base import CheckpointTuple, PendingWrite
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.errors import is_invalid_resume
from langgraph.types import Interrupt

from schemakit.schema.codec.containers import unpack
from schemakit.schema.layout import Values
from schemakit.storage.format.payloads import MARK

ANSWERS = "00000000-0000-0000-0000-0000000000a5"
"""The task under which a resume stores its answers before it runs. LangGraph stores one when its task ends."""

LEFT_OVER = "00000000-0000-0000-0000-0000000000a6"
"""The task under which a run that is cut short stores what the next must know of its unfinished tasks."""

_REFUSED = "_schemakit_refused_pause"


class Answers:
    """The answers that a run and its children have, by the ids of their pauses."""

    def __init__(self) -> None:
        self.by_id: Values = {}
        """LangGraph's tasks look their answers up here."""
        self._recalled: set[str] = set()
        self._earlier: Mapping[str, object] = {}

    def recall(self, stored: Mapping[str, object], given: Mapping[str, object]) -> None:
        """Note those that an earlier run was given, but for the pauses that this one answers."""
        self._earlier = {pause: answer for pause, answer in stored.items() if pause not in given}

    def offer_to(self, pauses: Iterable[Interrupt]) -> None:
        """Add the earlier answers to these pauses. A child may still wait at one that its caller no longer shows."""
        found = {pause.id: self._earlier[pause.id] for pause in pauses if pause.id in self._earlier}
        self.by_id.update({pause: answer for pause, answer in found.items() if pause not in self._recalled})
        self._recalled.update(found)

    def leave_to(self, child: CheckpointTuple) -> None:
        """Forget those that a plain LangGraph child stored when it failed. It would use each for two questions."""
        writes = child.pending_writes or []
        failed = {task for task, channel, _ in writes if channel == ERROR}
        told = failed & {task for task, channel, value in writes if channel == RESUME and value}
        for pause in self._recalled & _asked_by(told, child):
            self.by_id.pop(pause, None)


def answers_at(writes: Iterable[PendingWrite]) -> Values:
    return next((value for task, _, value in writes if task == ANSWERS), None) or {}


def waiting_at(saved: CheckpointTuple, answers: Mapping[str, object]) -> Values:
    """Those of the answers whose pauses are stored at a checkpoint."""
    asked = _asked_by({task for task, _, _ in saved.pending_writes or ()}, saved)
    return {pause: answers[pause] for pause in asked & answers.keys()}


def left_over_at(writes: Iterable[PendingWrite], finished: Container[str]) -> Values:
    """The writes may be loaded, or as they are stored."""
    stored = next((value for task, _, value in writes if task == LEFT_OVER), None) or {}
    notes = unpack(stored[MARK]) if MARK in stored else stored
    return {task: note for task, note in notes.items() if task not in finished}


def note_refusal(error: BaseException, pause: str) -> None:
    """Say which pause's answer an error refuses, since it may pass through tasks that have several."""
    vars(error).setdefault(_REFUSED, pause)


def refused_by(task: str, error: BaseException, resumed: CheckpointTuple) -> set[str]:
    """The pauses whose answers a task's error refuses. All of the task's, if the error does not say."""
    asked = _asked_by({task}, resumed) if is_invalid_resume(error) else set()
    return {pause for pause in asked if vars(error).get(_REFUSED, pause) == pause}


def _asked_by(tasks: set[str], saved: CheckpointTuple) -> set[str]:
    found = (value for task, channel, value in saved.pending_writes or () if channel == INTERRUPT and task in tasks)
    pauses = (pause for each in found for pause in (each if isinstance(each, list | tuple) else [each]))
    return {pause["id"] if isinstance(pause, dict) else pause.id for pause in pauses}
