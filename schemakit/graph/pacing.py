"""Keeping a step of thousands of tasks linear.

Each time that a task ends, LangGraph goes through all those that have not. A rest between two looks lets more end.
"""

from time import monotonic

from schemakit.graph.execution.run import GraphRun
from schemakit.graph.streams import owned
from schemakit.schema.layout import Values

UNREAD: Values = {"stream_mode": "updates", "lend": owned}
"""The options of an `invoke` whose caller reads the run, and not the output. Without chunks it could not rest."""

_WIDE = 200
"""With fewer tasks than this left, a look costs less than a task."""
_REST = 40e-6
"""Seconds for each task that is left. Ending them takes longer than that, so the step as a whole loses no time."""
_LOOK = 300e-6
"""A chunk that comes sooner than this after it was asked for was waiting already."""


def rest_after(run: GraphRun, asked: float, given: float) -> float:
    """How long to wait before asking for the next chunk, when the last was `asked` for and `given` at these times."""
    if given - asked < _LOOK or (left := run.sends_left) < _WIDE:
        return 0
    return max(0, given + left * _REST - monotonic())
