"""The channels of a graph: its whole state, its input, and its joins."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Self

from langgraph.channels import BaseChannel, EphemeralValue, NamedBarrierValue, NamedBarrierValueAfterFinish
from langgraph.types import Command

from schemakit.errors import SchemaWarning, UpdateError, log_refusal
from schemakit.graph.definition import GraphDefinition
from schemakit.schema.layout import Values
from schemakit.schema.lending.loan import LazyValues, Lend, gift
from schemakit.schema.lending.parts import is_same
from schemakit.writes.draft import EMPTY, INPUT, Batch
from schemakit.writes.step import combine


class StateChannel(BaseChannel[Values, Batch, Values]):
    """The one channel that holds all fields, so that a step's writes are judged together."""

    __slots__ = ("definition", "refused", "show", "values")

    def __init__(self, definition: GraphDefinition, values: Values = EMPTY) -> None:
        super().__init__(dict)
        self.definition, self.values, self.refused = definition, values, False
        self.show: Lend = gift
        """Copies a value for whoever reads the channel. In a run, those are its callbacks."""

    @property
    def ValueType(self) -> type:
        return self.definition.layout.output_model

    @property
    def UpdateType(self) -> type:
        return self.definition.input_model

    def from_checkpoint(self, checkpoint: object) -> Self:
        return type(self)(self.definition, checkpoint if isinstance(checkpoint, dict) else EMPTY)

    def checkpoint(self) -> Values:
        return self.values

    def get(self) -> Values:
        layout, values = self.definition.layout, self.values
        return LazyValues(
            {name: values[name] for name in layout.held if name in values} or layout.starting(), self.show
        )

    def is_available(self) -> bool:
        return True

    def update(self, values: Sequence[Batch | RunInput]) -> bool:
        layout, before = self.definition.layout, self.values
        batches = [value.batch() if isinstance(value, RunInput) else value for value in values]
        if batches:
            try:
                self.values = combine(layout, before, batches, self.definition.salvage)
            except UpdateError as error:
                self.refused = True
                log_refusal(error)
                raise
            for batch in batches:
                batch.draft = None  # A consumer may keep the update that it was streamed, but not these states.
        if (layout.fleeting or layout.by_channel) and self.values:
            self.values = layout.after_step(self.values, {c.spec.name for batch in batches for c in batch.changes})
        return bool(batches) or (self.values is not before and not is_same(self.values, before))


class RunInput(dict[str, object]):
    """A run's input, without its live values. It can be validated only once the thread has been read."""

    __slots__ = ("_admit", "_batch")

    def __init__(self, shown: Mapping[str, object], admit: Callable[[], Batch] = lambda: Batch(INPUT, ())) -> None:
        """The repr of a `Command` copies each dict in it, by calling its class with the items alone."""
        super().__init__(shown)
        self._admit = admit
        self._batch: Batch | None = None

    def batch(self) -> Batch:
        if self._batch is None:
            try:
                self._batch = self._admit()
            except (UpdateError, SchemaWarning) as error:
                log_refusal(error)
                raise
        return self._batch

    def __reduce__(self) -> tuple[type, tuple[Values]]:
        return dict, (dict(self),)


class InputChannel(EphemeralValue[object]):
    """The channel of a run's input. LangGraph updates it after it has read the thread and before it stores anything."""

    def update(self, values: Sequence[object]) -> bool:
        return super().update([_as_input(value) for value in values])


def _as_input(value: object) -> object:
    if isinstance(value, Command):  # On a new thread it is the input too, and its update has been applied already.
        return replace(value, update=None)
    return value.batch() if isinstance(value, RunInput) else value


class Join(NamedBarrierValue[str]):
    """An edge that waits for several nodes.

    LangGraph's own goes on changing the set that it gave to a checkpoint. One that is saved in the background can then
    show a node as finished before it has run, and a resume would start the join without it.
    """

    def checkpoint(self) -> set[str]:
        return self.seen.copy()


class DeferredJoin(NamedBarrierValueAfterFinish[str]):
    """The same, for a deferred node."""

    def checkpoint(self) -> tuple[set[str], bool]:
        return self.seen.copy(), self.finished


def with_safe_join(channel: object) -> object:
    if type(channel) is NamedBarrierValue:
        return Join(str, channel.names)
    return DeferredJoin(str, channel.names) if type(channel) is NamedBarrierValueAfterFinish else channel
