"""The two channels of a graph: its whole state, and its input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

from langgraph.channels import BaseChannel, EphemeralValue
from langgraph.types import Command

from schemakit.errors import UpdateError
from schemakit.graph.definition import Program
from schemakit.schema.layout import Values, visible
from schemakit.writes.draft import EMPTY, INPUT, Batch
from schemakit.writes.step import combine


class StateChannel(BaseChannel[dict[str, Any], Batch, Values]):
    """One channel for all fields, so that a step's writes are judged together."""

    __slots__ = ("program", "refused", "values")

    def __init__(self, program: Program, values: Values = EMPTY) -> None:
        super().__init__(dict)
        self.program, self.values, self.refused = program, values, False

    @property
    def ValueType(self) -> Any:
        return self.program.layout.output_model

    @property
    def UpdateType(self) -> Any:
        return self.program.layout.input_model

    def from_checkpoint(self, checkpoint: Any) -> Self:
        return type(self)(self.program, checkpoint if isinstance(checkpoint, dict) else EMPTY)

    def checkpoint(self) -> Values:
        return self.values

    def get(self) -> dict[str, Any]:
        return visible(self.values)

    def is_available(self) -> bool:
        return True

    def update(self, values: Sequence[Batch | Entry]) -> bool:
        layout, before = self.program.layout, self.values
        if values:
            batches = [value.batch() if isinstance(value, Entry) else value for value in values]
            try:
                self.values = combine(layout, before, batches, self.program.salvage)
            except UpdateError:
                self.refused = True
                raise
            for batch in batches:
                batch.draft = None  # A consumer may keep the update that it was streamed, but not these states.
        if layout.fleeting and self.values:
            stale = {name for name in layout.fleeting if not any(name in batch for batch in values)}
            self.values = {name: value for name, value in self.values.items() if name not in stale}
            layout.fill_defaults(self.values)
        return bool(values) or (self.values is not before and self.values != before)


class Entry(dict[str, Any]):
    """A run's input, without its live values. It can be validated only once the thread has been read."""

    __slots__ = ("_admit", "_batch")

    def __init__(self, shown: Any, admit: Callable[[], Batch] = lambda: Batch(INPUT, ())) -> None:
        """The repr of a `Command` copies each dict in it, by calling its class with the items alone."""
        super().__init__(shown)
        self._admit = admit
        self._batch: Batch | None = None

    def batch(self) -> Batch:
        if self._batch is None:
            self._batch = self._admit()
        return self._batch

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class InputChannel(EphemeralValue[Any]):
    """LangGraph updates it after reading the thread and before storing anything, which is the moment to refuse."""

    def update(self, values: Sequence[Any]) -> bool:
        return super().update([_as_input(value) for value in values])


def _as_input(value: Any) -> Any:
    if isinstance(value, Command):  # On a new thread it is the input too, and its update has been applied already.
        return replace(value, update=None)
    return value.batch() if isinstance(value, Entry) else value
