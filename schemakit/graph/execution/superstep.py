"""One step of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from langgraph.errors import GraphInterrupt

from schemakit.schema.layout import Values
from schemakit.schema.lending.commons import Commons
from schemakit.schema.lending.loan import Replicas
from schemakit.schema.lending.sent import SentObjects
from schemakit.writes.commands import ToParent
from schemakit.writes.draft import Batch
from schemakit.writes.step import edits_of

TaskPath = tuple[Any, ...]


@dataclass
class Superstep:
    """What the tasks of one step share."""

    checkpoint: str
    commons: Commons | None = None
    """For a plain state, the objects that they share."""
    is_resumed: bool = False
    """Whether an earlier run may have begun it."""
    finished: dict[TaskPath, Batch] = field(default_factory=dict)
    to_parent: ToParent = field(default_factory=dict)
    memories: dict[str, str] = field(default_factory=dict)
    """For each keyed memory that the step has used, the id of the task."""
    arguments: dict[int, object] = field(default_factory=dict)
    """What the first attempts at its `Send`s were given, by the id of the stored argument."""
    keys_checked: bool = False
    sends_left: int = 0
    """About how many of its `Send`s have yet to end. None count once a task has failed."""
    has_progressed: bool = False
    """Whether a task has ended since the run last rested. One whose writes are cached never does."""
    on_failure: Callable[[], object] | None = None

    def note_end(self, error: BaseException | None = None) -> None:
        """An attempt at a task has ended, paused or failed."""
        self.sends_left, self.has_progressed = self.sends_left - 1, True
        if not isinstance(error, GraphInterrupt | None):
            self.sends_left = 0
            if self.on_failure:
                self.on_failure()


def commons_at(base: Values, finished: Sequence[Batch], pool: Replicas, sent: SentObjects) -> Commons:
    """A step that is resumed shares what its `finished` tasks have changed."""
    edits = edits_of(finished)
    edited = {change.spec.name: change.value for _, changes in edits for change in changes}
    return Commons(pool, sent, base, edited, edits[-1][0] if edits else 0)
