"""Between the checkpoints and pending writes that LangGraph works with, and those that a saver is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import START
from langgraph.types import Interrupt, Send

from schemakit.errors import StoredStateError, UpdateError, quoted
from schemakit.graph.channels import Entry
from schemakit.graph.gate import EMPTY, Batch, combine
from schemakit.graph.program import Program
from schemakit.graph.sends import Envelope
from schemakit.graph.storage.log import STATE, Link
from schemakit.graph.storage.writes import dump_changes, load_changes
from schemakit.graph.upstream import ERROR, INTERRUPT, NO_TASK, RESUME, TASKS, TRIGGER, read_task_statuses
from schemakit.schema.layout import Values
from schemakit.schema.plain.base import Misfit, SecretMisfit
from schemakit.schema.plain.containers import pack, unpack

_MARK = "$schemakit"


@dataclass(frozen=True)
class Opened:
    """A thread as a run finds it."""

    values: Values = field(default_factory=lambda: EMPTY)
    """With the updates of earlier `Command` inputs applied, as LangGraph applies them before all else."""
    finished: list[Batch] = field(default_factory=list)
    """The writes of the tasks that finished in a step that did not."""
    pauses: list[Interrupt] = field(default_factory=list)
    exists: bool = False


class Codec:
    """Converts one channel's value, or one write to it. `link` is the state that it belongs with, if that is known."""

    def __init__(self, program: Program, mask: Callable[[str], str] = str) -> None:
        self.program, self.mask = program, mask

    def dump(self, channel: str, value: Any, link: Link | None) -> Any:
        if isinstance(value, Batch | Entry):
            batch = value.batch() if isinstance(value, Entry) else value
            layout = self.program.layout
            state = link.plain if link and link.version == layout.version else None
            return pack([layout.version, batch.author, dump_changes(batch.changes, state)])
        if channel == TASKS:
            return self._each(self._dump_send, value)
        if channel == INTERRUPT:
            return self._each(lambda pause: _with_value(pause, self._dump_loose(pause.value)), value)
        if channel == RESUME:
            return self._dump_loose(value)
        return self.mask(repr(value)) if channel == ERROR else value

    def load(self, channel: str, value: Any, link: Link | None) -> Any:
        if channel in (STATE, START) and isinstance(value, bytes):
            version, author, writes = unpack(value)
            return Batch(author, load_changes(self.program.layout, writes, version, link.plain if link else {}))
        if channel == TASKS:
            return self._each(self._load_send, value)
        if channel == INTERRUPT:
            return self._each(lambda pause: _with_value(pause, self._load_loose(pause.value)), value)
        return self._load_loose(value) if channel == RESUME else value

    @staticmethod
    def _each(convert: Callable[[Any], Any], value: Any) -> Any:
        return [convert(item) for item in value] if isinstance(value, list | tuple) else convert(value)

    def _dump_send(self, send: Send) -> Any:
        arg = send.arg
        if isinstance(arg, Envelope):
            arg = {_MARK: pack(self.program.loose.dump([arg.arg, arg.key, arg.live])), "envelope": True}
        elif not (type(arg) is str and arg.isascii()):
            arg = self._dump_loose(arg)
        return Send(send.node, arg, timeout=send.timeout) if send.timeout else {"to": send.node, "arg": arg}

    def _load_send(self, send: Any) -> Send:
        node, stored, timeout = (send["to"], send["arg"], None) if isinstance(send, dict) else _parts(send)
        arg = self._load_loose(stored)
        return Send(node, Envelope(*arg) if arg is not stored and "envelope" in stored else arg, timeout=timeout)

    def _dump_loose(self, value: Any) -> Any:
        """A pause's value or answer may be of a class that the graph never names. LangGraph then stores it its way."""
        try:
            return {_MARK: pack(self.program.loose.dump(value))}
        except SecretMisfit as misfit:
            raise UpdateError(f"a pause, or its answer, would be stored with a secret in it: {misfit}.") from None
        except Misfit:
            return value

    def _load_loose(self, value: Any) -> Any:
        if not (isinstance(value, dict) and isinstance(value.get(_MARK), bytes)):
            return value
        try:
            return self.program.loose.load(unpack(value[_MARK]))
        except Misfit as misfit:
            raise StoredStateError(f"a stored Send, pause or answer no longer fits: {misfit}.") from None


def _parts(send: Send) -> tuple[str, Any, Any]:
    return send.node, send.arg, send.timeout


def _with_value(pause: Interrupt, value: Any) -> Interrupt:
    return Interrupt(value, pause.id, response_schema=pause.response_schema)


def opened(program: Program, saved: CheckpointTuple) -> tuple[CheckpointTuple, Opened]:
    """Check a checkpoint that is about to be continued, and drop what could only do harm."""
    _refuse_missing_nodes(program, saved.checkpoint["channel_values"])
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
    return saved._replace(pending_writes=writes), Opened(values, list(finished.values()), pauses, exists=True)


def _refuse_missing_nodes(program: Program, channels: dict[str, Any]) -> None:
    waiting = [name.removeprefix(TRIGGER) for name in channels if name.startswith(TRIGGER)]
    waiting += [send.node for send in channels.get(TASKS, ())]
    if gone := sorted(set(waiting) - program.nodes):
        raise StoredStateError(
            f"the thread is paused at {quoted(gone)}, which the graph no longer has. "
            "Keep a node of that name until such threads have finished."
        )
