"""Between the checkpoints and pending writes that LangGraph works with, and those that a saver is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import START
from langgraph.types import Command, Interrupt, Send, TimeoutPolicy

from schemakit.errors import UpdateError
from schemakit.graph.channels import Entry
from schemakit.graph.definition import Program
from schemakit.graph.sends import Envelope
from schemakit.graph.upstream import ERROR, INTERRUPT, NO_TASK, RESUME, TASKS, read_task_statuses
from schemakit.schema.layout import Values
from schemakit.storage.format.payloads import dump_loose, load_loose
from schemakit.storage.format.records import STATE, Link
from schemakit.storage.format.writes import dump_batch, load_batches
from schemakit.writes.commands import targets_of
from schemakit.writes.draft import EMPTY, Batch
from schemakit.writes.step import combine

ANSWERS = "00000000-0000-0000-0000-0000000000a5"
"""The task under which a resume keeps its answers while it runs. LangGraph stores one only once it has been used."""


@dataclass(frozen=True)
class Opened:
    """A thread as a run finds it."""

    values: Values = field(default_factory=lambda: EMPTY)
    """With the updates of earlier `Command` inputs applied, as LangGraph applies them before all else."""
    finished: list[Batch] = field(default_factory=list)
    """The writes of the tasks that finished in a step that did not."""
    pauses: list[Interrupt] = field(default_factory=list)
    exists: bool = False
    answers: dict[str, Any] = field(default_factory=dict)
    """The answers to those pauses that a run had been given when its process died."""


class Codec:
    """Converts one channel's value, or one write to it. `link` is the state that it belongs with, if that is known."""

    def __init__(self, program: Program, mask: Callable[[str], str] = str) -> None:
        self.program, self.mask = program, mask

    def dump(self, channel: str, value: Any, link: Link | None) -> Any:
        if value is None:
            return None
        if isinstance(value, Batch | Entry):
            batch = value.batch() if isinstance(value, Entry) else value
            return dump_batch(self.program.layout, batch.author, batch.changes, link)
        if channel == START and isinstance(value, Command):  # Its update is stored apart, as a write.
            return {"goto": [to if isinstance(to, str) else self._dump_send(to) for to in targets_of(value)]}
        if channel == TASKS:
            return _each(self._dump_send, value)
        if channel == INTERRUPT:
            return _each(lambda pause: _with_value(pause, self._dump_loose(pause.value)), value)
        return self.mask(repr(value)) if channel == ERROR else self._dump_loose(value)

    def load(self, channel: str, value: Any, link: Link | None) -> Any:
        if channel in (STATE, START) and isinstance(value, bytes):
            return Batch(*load_batches(self.program.layout, [value], link)[0])
        if channel == START and isinstance(value, dict):
            return Command(goto=[to if isinstance(to, str) else self._load_send(to) for to in value["goto"]])
        if channel == TASKS:
            return _each(self._load_send, value)
        if channel == INTERRUPT:
            return _each(self._load_pause, value)
        return self._load_loose(value)

    def load_pending(self, writes: list[Any], link: Link | None) -> list[Any]:
        """The writes to the state are loaded together, since a migration must see each on top of the others."""
        stored = [value for _, channel, value in writes if channel == STATE]
        batches = (Batch(*each) for each in load_batches(self.program.layout, stored, link))
        return [
            (task, channel, next(batches) if channel == STATE else self.load(channel, value, link))
            for task, channel, value in writes
        ]

    def _dump_send(self, send: Send) -> Any:
        arg = send.arg
        if isinstance(arg, Envelope):
            arg = self._dump_loose([arg.arg, arg.key, arg.live]) | {"envelope": True}
        else:
            arg = self._dump_loose(arg)
        return {"to": send.node, "arg": arg} | ({"timeout": asdict(send.timeout)} if send.timeout else {})

    def _load_send(self, send: Any) -> Any:
        if not isinstance(send, dict):  # Plain LangGraph stored it.
            return send
        arg = self._load_loose(stored := send["arg"])
        arg = Envelope(*arg) if arg is not stored and "envelope" in stored else arg
        return Send(send["to"], arg, timeout=TimeoutPolicy(**send["timeout"]) if "timeout" in send else None)

    def _load_pause(self, pause: Any) -> Interrupt:
        if isinstance(pause, dict):  # LangGraph's server reads every stored object as JSON.
            pause = Interrupt(pause["value"], pause["id"], response_schema=pause.get("response_schema"))
        return _with_value(pause, self._load_loose(pause.value))

    def _dump_loose(self, value: Any) -> Any:
        is_plain_text = type(value) is str and value.isascii() and "\0" not in value
        return value if is_plain_text else dump_loose(self.program.loose, value)

    def _load_loose(self, value: Any) -> Any:
        return load_loose(self.program.loose, value) if isinstance(value, dict) else value


def _each(convert: Callable[[Any], Any], value: Any) -> Any:
    return [convert(item) for item in value] if isinstance(value, list | tuple) else convert(value)


def _with_value(pause: Interrupt, value: Any) -> Interrupt:
    return Interrupt(value, pause.id, response_schema=pause.response_schema)


def opened(program: Program, saved: CheckpointTuple) -> tuple[CheckpointTuple, Opened]:
    """Sum up a checkpoint that is about to be continued, and drop what could only do harm."""
    # An answer that names no pause stays stored after it is used, and would be given to the next question too.
    writes = [write for write in saved.pending_writes or () if write[:2] != (NO_TASK, RESUME)]
    values = saved.checkpoint["channel_values"][STATE]
    if inputs := [value for task, channel, value in writes if channel == STATE and task == NO_TASK]:
        values = combine(program.layout, values, inputs, None)
    finished = {task: value for task, channel, value in writes if channel == STATE and task != NO_TASK}
    try:
        if finished:
            combine(program.layout, values, list(finished.values()), program.salvage)
    except UpdateError:  # The step was refused as a whole, so its tasks count as not having run.
        writes, finished = [write for write in writes if write[0] not in finished], {}
    pauses = [pause for status in read_task_statuses(writes).values() for pause in status.pending_interrupts]
    given: dict[str, Any] = next((value for task, _, value in writes if task == ANSWERS), {})
    answers = {pause.id: given[pause.id] for pause in pauses if pause.id in given}
    return saved._replace(pending_writes=writes), Opened(values, list(finished.values()), pauses, True, answers)
