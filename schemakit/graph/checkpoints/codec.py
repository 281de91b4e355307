"""Between the checkpoints and pending writes that LangGraph works with, and those that a saver is given."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from langgraph.checkpoint.base import PendingWrite
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, TASKS
from langgraph.constants import START
from langgraph.types import Command, Interrupt, Send, TimeoutPolicy

from schemakit.graph.channels import RunInput
from schemakit.graph.checkpoints.sent_states import migrated_send, versions_in
from schemakit.graph.definition import GraphDefinition
from schemakit.graph.sends import Envelope
from schemakit.schema.codec.base import Shape
from schemakit.schema.layout import Values
from schemakit.storage.format.call_start import CALLED_WITH
from schemakit.storage.format.payloads import Series, dump_payload, load_payload
from schemakit.storage.format.records import STATE, Link
from schemakit.storage.format.steps import STEP, load_batches
from schemakit.storage.format.writes import dump_batch
from schemakit.writes.commands import targets_of
from schemakit.writes.draft import EMPTY, Batch


class Codec:
    """The converter of a channel's value, or of a write to it. `link` is the state that it belongs with, if known."""

    def __init__(self, definition: GraphDefinition, mask: Callable[[str], str] = str) -> None:
        self.definition, self.mask = definition, mask
        self._sent = Series(definition.payloads)
        self._written: dict[int, tuple[Send, object]] = {}
        """By id, the `Send`s that have been stored as a task's writes, and are yet to be stored in a checkpoint."""

    def dump(self, channel: str, value: object, link: Link | None, known: Values = EMPTY) -> object:
        """`known` holds values whose form is in the link."""
        if value is None:
            return None
        if isinstance(value, Batch | RunInput):
            batch = value.batch() if isinstance(value, RunInput) else value
            return dump_batch(self.definition.layout, batch.author, batch.changes, link, known)
        if channel == START and isinstance(value, Command):  # Its update is stored apart, as a write.
            return {"goto": [to if isinstance(to, str) else self._dump_send(to) for to in targets_of(value)]}
        if channel == TASKS and isinstance(value, Send):
            self._written[id(value)] = value, (stored := self._dump_send(value))
            return stored
        if channel == TASKS:
            written, self._written = self._written, {}
            return _each(lambda send: written[id(send)][1] if id(send) in written else self._dump_send(send), value)
        if channel == INTERRUPT:
            return _each(self._dump_pause, value)
        return self.mask(repr(value)) if channel == ERROR else self._dump_payload(value)

    def load(self, channel: str, value: object, link: Link | None) -> object:
        if channel in (STATE, START) and isinstance(value, bytes):
            return Batch(*load_batches(self.definition.layout, [value], link, [])[0])
        if channel == START and isinstance(value, dict):
            return Command(goto=[to if isinstance(to, str) else self._load_send(to, link) for to in value["goto"]])
        if channel == TASKS:
            return _each(lambda send: self._load_send(send, link), value)
        if channel == INTERRUPT:
            return _each(self._load_pause, value)
        return self._load_payload(value)

    def load_pending(self, writes: list[PendingWrite], link: Link | None) -> list[PendingWrite]:
        """The writes to the state are loaded together, since a migration must see each on top of the others."""
        stored = [value for _, channel, value in writes if channel == STATE]
        notes = [value for _, channel, value in writes if channel == STEP]
        batches = (Batch(*each) for each in load_batches(self.definition.layout, stored, link, notes))
        return [
            (task, channel, next(batches) if channel == STATE else self.load(channel, value, link))
            for task, channel, value in writes
            if channel not in (STEP, CALLED_WITH)
        ]

    def _dump_send(self, send: Send) -> object:
        given, storable = send.arg, self.definition.without_untracked
        if isinstance(given, Envelope):
            arg = self._dump_payload([storable(given.arg), given.key, given.live], self._sent) | {"envelope": True}
        else:
            arg = self._dump_payload(storable(given), self._sent)
        stored = {"to": send.node, "arg": arg} | versions_in(self.definition, arg)
        return stored | ({"timeout": asdict(send.timeout)} if send.timeout else {})

    def _load_send(self, send: object, link: Link | None) -> Any:
        if not isinstance(send, dict):  # Plain LangGraph stored it.
            return send
        arg = self._load_payload(stored := migrated_send(self.definition, send, link))
        arg = Envelope(*arg) if arg is not stored and "envelope" in stored else arg
        return Send(send["to"], arg, timeout=TimeoutPolicy(**send["timeout"]) if "timeout" in send else None)

    def _dump_pause(self, pause: Interrupt) -> Interrupt:
        return _converted(pause, self._dump_payload, self.definition.stored_schema)

    def _load_pause(self, pause: Interrupt | Values) -> Interrupt:
        if isinstance(pause, dict):  # LangGraph's server reads every stored object as JSON.
            pause = Interrupt(pause["value"], pause["id"], response_schema=pause.get("response_schema"))
        return _converted(pause, self._load_payload, self.definition.loaded_schema)

    def _dump_payload(self, value: object, shape: Shape | None = None) -> Any:
        is_plain_text = type(value) is str and value.isascii() and "\0" not in value
        return value if is_plain_text else dump_payload(shape or self.definition.payloads, value)

    def _load_payload(self, value: object) -> Any:
        return load_payload(self.definition.payloads, value) if isinstance(value, dict) else value


def _each(convert: Callable[[Any], object], value: object) -> object:
    return [convert(item) for item in value] if isinstance(value, list | tuple) else convert(value)


def _converted(pause: Interrupt, value: Callable[[object], object], schema: Callable[[Values], Values]) -> Interrupt:
    given = pause.response_schema
    return Interrupt(value(pause.value), pause.id, response_schema=schema(given) if type(given) is dict else given)
