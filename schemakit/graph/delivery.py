"""A run that a server delivers again, with the same id and input, because the worker that had it died.

LangGraph knows a repeated input if the latest checkpoint has its run id, but would apply a repeated `Command` twice. So
a command's first delivery leaves a receipt beside the checkpoint that it finds. A run marks each checkpoint that it
makes with a digest of its input, which tells a repeat from a new run whose caller has used the id before.
"""

import json
from dataclasses import dataclass, replace
from typing import Self
from uuid import NAMESPACE_OID, uuid5

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.types import Command, Interrupt

from schemakit.errors import UpdateError
from schemakit.graph.calls.fingerprint import fingerprint
from schemakit.graph.checkpoints.memory import DELIVERY
from schemakit.graph.checkpoints.reader import command_writes_at, pauses_at
from schemakit.graph.checkpoints.saver import ThreadSaver
from schemakit.graph.definition import Opened
from schemakit.graph.execution.input import answers_in
from schemakit.graph.execution.run import GraphRun
from schemakit.modes import Mode
from schemakit.storage.format.records import listed
from schemakit.writes.commands import AnyCommand

_RECEIPT = "__receipt__"


@dataclass(frozen=True)
class Delivery:
    """One try at a run that has an id."""

    mode: Mode
    saver: ThreadSaver
    thread: str
    run_id: str

    @classmethod
    def of(cls, mode: Mode, run: GraphRun) -> Self | None:
        """None for a run without an id, a child's, `agent.resume`, and a fork, which starts over as in LangGraph."""
        where = run.around.configurable
        if not (run.saver and isinstance(run_id := where.get("run_id"), str)) or run.answers is not None:
            return None
        if run.around.in_task or where.get("checkpoint_id") or where.get("checkpoint_ns"):
            return None
        return cls(mode, run.saver, run.thread, run_id)

    async def remainder(self, input: object) -> object:
        """What no earlier try has applied of the input. None if the run has only to go on."""
        where = {"configurable": {"thread_id": self.thread, "checkpoint_ns": ""}}
        own = await listed(self.mode, self.saver.storage, where, filter={"run_id": self.run_id}, limit=1)
        digest = fingerprint(self.run_id, input, ())
        if own and own[0].metadata.get(DELIVERY) != digest:  # The caller uses one id for several runs.
            return input
        self.saver.run_marks = {DELIVERY: digest}
        if not (own or isinstance(input, Command)):
            return input
        latest: CheckpointTuple | None = await self.saver.forward(self.mode, "get_tuple", where)
        if own and latest and (later := latest.metadata.get("run_id") or self.run_id) != self.run_id:
            raise UpdateError(
                f"run {self.run_id!r} has already written to thread {self.thread!r}, and run {later!r} has gone on "
                "from there, so it is not repeated. Give each new run an id of its own."
            )
        if not isinstance(input, Command):
            return input
        if own:
            return None
        return await self._within_step(input, latest, str(uuid5(NAMESPACE_OID, digest))) if latest else input

    async def _within_step(self, command: AnyCommand, saved: CheckpointTuple, own_task: str) -> AnyCommand | None:
        """No try has ended the step, but one may have stored the command's update and used some of its answers."""
        writes = [
            (task, channel, self.saver.codec.load(channel, value, None) if channel == INTERRUPT else value)
            for task, channel, value in saved.pending_writes or ()
        ]
        waiting = [pause.id for pause in pauses_at(saved._replace(pending_writes=writes))]
        written = command_writes_at(saved)
        if (receipt := next((value for task, _, value in writes if task == own_task), None)) is None:
            receipt = json.dumps([written, waiting])
            await self.saver.forward(self.mode, "put_writes", saved.config, [(_RECEIPT, receipt)], own_task, "")
            return command
        written_before, asked = json.loads(str(receipt))
        left = replace(command, resume=_unused(command.resume, asked, waiting))
        if written > written_before:
            left = replace(left, update=None, goto=[])
        return left if left.resume is not None or left.update or left.goto else None


def _unused(resume: object, asked: list[str], waiting: list[str]) -> object:
    """The answers that still have their pauses. One that names no pause is for the one that was `asked` at first."""
    answers = answers_in(resume, Opened(pauses=[Interrupt(None, pause) for pause in asked]))
    if resume is None or not answers or (answers is not resume and len(asked) > 1):
        return resume
    used = set(asked).difference(waiting)
    return {pause: answer for pause, answer in answers.items() if pause not in used} or None
