"""What a run must not show or store: its live values, and whatever its rules redact."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from types import SimpleNamespace
from typing import TypeVar

from langgraph.errors import GraphInterrupt

from schemakit.graph.definition import GraphDefinition
from schemakit.graph.execution.input import split_live
from schemakit.schema.layout import Values
from schemakit.schema.lending.copies import ATOMS
from schemakit.writes.live_marks import LiveMarks
from schemakit.writes.mask import Mask
from schemakit.writes.masked_errors import masked_error
from schemakit.writes.redacted import Redact, in_turn, masked_failure
from schemakit.writes.reports import Reports
from schemakit.writes.secrets import OnlyDeclared, attributes_in, is_data
from schemakit.writes.suspects import Credentials

T = TypeVar("T")
_FEW = 64


class Privacy:
    """The part of a run that knows its secrets, and those of the runs above it."""

    marks = LiveMarks({})
    """The user's live values, to be taken out of what is stored."""
    reports: Reports | None = None
    """None if the run has no secret."""
    handed_down: Redact | None = None
    """The rules that came with the run's config."""

    def __init__(self, definition: GraphDefinition) -> None:
        self.definition, self.layout = definition, definition.layout
        self.parent: Privacy | None = None
        self.given: Values = {}
        """The live values that came in an input, this run's or an ancestor's."""
        self.context: object = None
        self.live: Values = {name: definition.supplied.get(name) for name in self.layout.live}

    def secrets(self) -> Iterator[object]:
        """The values whose text no error may show."""
        own = [(n, v) for n, v in self.live.items() if v is not None and not self.layout.live[n].owner]
        own += self.given.items()
        for name, value in own:  # A field's name may say that its text is a credential.
            yield SimpleNamespace(**{name: value}) if type(value) in (str, bytes) else value
        for part in _parts_of(self.context):
            if type(part) not in ATOMS and not any(part is value for _, value in own):
                yield OnlyDeclared(part)
        yield from self.parent.secrets() if self.parent else ()

    def watch_reports(self) -> Reports | None:
        """Begin to mask failure reports, once the run has its live values."""
        if secrets := list(self.secrets()):
            self.reports = Reports(partial(Mask, secrets, self._credentials))
        return self.reports

    def reported(self, value: T) -> T:
        """What the user's code has made, with the credentials masked wherever it reports a failure."""
        return self.reports.masked(value) if self.reports else value

    @cached_property
    def _credentials(self) -> Credentials:
        return self.parent._credentials if self.parent else Credentials()

    def redaction(self) -> Redact | None:
        """What is done to each message before it is stored, by this graph's rules and its callers'."""
        masking = partial(masked_failure, self.new_mask) if self.live_in_reach() else None
        return in_turn([masking, self.shared_redaction()])

    def shared_redaction(self) -> Redact | None:
        """The rules alone. A graph that is a node, and writes to this run's `messages`, follows them too."""
        return in_turn([self.definition.redact, self.handed_down or self._redaction_above()])

    def redaction_below(self) -> Redact | None:
        """What is done to the messages of this run's other children, by its rules and its callers'."""
        return in_turn([self.definition.redact_below, self._redaction_above()])

    def _redaction_above(self) -> Redact | None:
        return self.parent.redaction_below() if self.parent else None

    def live_in_reach(self) -> list[object]:
        """All that a node, or a child that it calls, may take live values from. Empty if there is none."""
        context = self.definition.live_part(self.context)
        own = [part for part in (self.marks.live, context) if part]
        return own + (self.parent.live_in_reach() if self.parent else [])

    def new_mask(self) -> Mask:
        """A client may renew its token during a run, so a mask is not kept."""
        return Mask(self.secrets())

    def mask(self, text: str) -> str:
        return self.new_mask()(text)

    def mask_error(self, error: BaseException) -> None:
        """Mask an error that is about to be raised again. If it cannot be changed, raise a stand-in."""
        if isinstance(error, GraphInterrupt) and self.marks and self.layout.is_plain:
            for pause in error.args[0]:  # It may show the state, whose class does not leave live fields out.
                pause.value = self.marks.taken(pause.value, spares=lambda value: True)[0]
        for pause in error.args[0] if self.reports and isinstance(error, GraphInterrupt) else ():
            pause.value = self.reported(pause.value)
        if (shown := masked_error(error, self.new_mask())) is not error:
            raise shown from shown.__cause__

    def _without_live(self, update: Mapping[str, object]) -> Values:
        kept, live = split_live(self.layout, update)
        self.given |= live
        return kept


def _parts_of(context: object) -> Iterable[object]:
    """A context is taken apart, so that one of plain values costs nothing, and a live value is searched once."""
    parts = context if type(context) is dict else attributes_in(context) if is_data(context) else None
    return list(parts.values()) if parts is not None and len(parts) <= _FEW else [context]
