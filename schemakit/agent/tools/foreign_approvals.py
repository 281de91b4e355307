"""Asking about the calls that another library makes within a task, and running each approved one once.

LangGraph gives answers to a task's pauses by their order, and on a resume makes all the calls of a `ToolNode` again, or
of a whole graph that has no checkpoints. So here a pause's id comes from the call itself, and its result is stored.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from itertools import count

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphInterrupt
from langgraph.types import Command, Interrupt

from schemakit.agent.protocol.plugin import Call, Deny
from schemakit.agent.runtime.failures import error_text, is_fatal
from schemakit.agent.runtime.pauses import (
    Answer,
    Edit,
    Reject,
    approval_for,
    asked_at,
    checked_answer,
    with_edit_notice,
)
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.tools.outcome import are_commands, result_for
from schemakit.agent.tools.permissions import Denied, rejection
from schemakit.engine.tools.tool import Tool
from schemakit.graph import BadAnswer, StoredResult, note_refusal
from schemakit.json_data import json_data, json_text
from schemakit.modes import Mode

Work = Callable[[], Awaitable[object]]


class Approvals:
    """The approvals of one attempt at a task."""

    def __init__(self, task: AgentTask) -> None:
        self._task = task
        self._taken: set[str] = set()
        """The ids of the pauses that calls have."""
        self._left: dict[str, str] = {}
        """Those whose calls have raised, each with its call's id. A retry has the same pause, and so its answer."""
        self._made: set[str] = set()
        """Those whose calls this attempt has made."""
        self._answers: dict[str, object] = {}
        self._waiting: dict[str, Interrupt] = {}
        self._refusal: BadAnswer | None = None
        self._running: list[Future[None]] = []
        self._is_pausing = False

    def pause_for(self, call: Call, place: object) -> Interrupt:
        """The same in every attempt that makes this call at this place, whatever id a model has given the call."""
        about = json.dumps([self._task.id, place, call.name, json_data(call.args)], sort_keys=True)
        with self._task.lock:
            pauses = (approval_for(call, f"{about}{number}") for number in count())
            pause = next(each for each in pauses if each.id not in self._taken or self._left.get(each.id) == call.id)
            self._taken.add(pause.id)
            self._left.pop(pause.id, None)
        return pause

    def answer_to(self, pause: Interrupt, tool: Tool) -> Answer | None:
        task, standing = self._task, self._task.run.standing
        with task.lock:
            task.asked.append(pause.id)
            standing.offer_to([pause])
            if pause.id in standing.by_id:
                self._answers[pause.id] = standing.by_id[pause.id]
            elif any(shown.id == pause.id for shown in task.run.opened.pauses):
                self._answers.setdefault(pause.id, task.context.take_bare_answer())
        if self._answers.get(pause.id) is None and pause.id not in standing.by_id:
            return None
        try:
            return checked_answer(self._answers[pause.id], tool)
        except BadAnswer as refusal:
            note_refusal(refusal, pause.id)
            self._refusal = refusal
            raise

    async def carry_out(self, pause: Interrupt, call: Call, answer: Answer | None, mode: Mode, work: Work) -> object:
        """What the call gave in an earlier attempt, or else what its answer leads to."""
        stored, running = StoredResult(self._task, pause.id), Future[None]()
        running.set_running_or_notify_cancel()
        with self._task.lock:
            if self._task.has_committed:
                raise Denied(Deny(f"{call.name!r} needs approval, and the tool that would ask for it has ended."))
            if self._is_pausing or self._task.ended:  # Its graph stops here, and the resume comes to the call again.
                raise self._signed(pause, call)
            self._running.append(running)
        try:
            if pause.id not in self._made and (earlier := await stored.read(mode)):
                return _addressed_to(call, earlier[0])
            if answer is None:
                self._waiting[pause.id] = pause
                raise self._signed(pause, call)
            self._made.add(pause.id)
            once = self._once(mode, stored, call, answer, work)
            return await (self._outlasting_pauses(once) if mode.is_async else once)
        except Exception:
            self._left[pause.id] = call.id
            raise
        finally:
            running.set_result(None)

    async def raise_pauses(self, mode: Mode, raised: GraphInterrupt | None) -> None:
        """Pause for every call that waits. A `ToolNode` raises only its first pause, and a tool may catch that."""
        if not (self._waiting or self._refusal or raised):
            return
        with self._task.lock:
            self._is_pausing = True
        if not mode.is_async:
            wait(self._running)
        elif self._running:  # An async `ToolNode` leaves its other calls running.
            await asyncio.wait(map(asyncio.wrap_future, self._running))
        if self._refusal:
            raise self._refusal
        pauses = {pause.id: pause for pause in (raised.args[0] if raised else ())}
        if missed := [pause for pause in (*self._waiting.values(), *self._not_reached()) if pause.id not in pauses]:
            self._task.sign(GraphInterrupt(missed), None)
            raise GraphInterrupt([*pauses.values(), *missed])

    def _signed(self, pause: Interrupt, call: Call) -> GraphInterrupt:
        self._task.sign(raised := GraphInterrupt([pause]), call.name)
        return raised

    async def _outlasting_pauses(self, call: Awaitable[object]) -> object:
        """A `TaskGroup` cancels an approved call when another one pauses, and the resume would make it again."""
        running = asyncio.ensure_future(call)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            if not self._waiting:
                running.cancel()
            await asyncio.gather(running, return_exceptions=True)
            raise

    def _not_reached(self) -> list[Interrupt]:
        """The unanswered pauses that were shown with one that still waits. A `ToolNode` may not get to their calls."""
        run = self._task.run
        shown = [pause for pause in run.opened.unanswered if pause.id not in run.standing.by_id]
        together = asked_at((pause for pause in shown if pause.id in self._waiting), len(run.path))
        return [pause for pause in shown if pause.id in together and pause.id not in {*self._waiting, *self._made}]

    async def _once(self, mode: Mode, stored: StoredResult, call: Call, answer: Answer, work: Work) -> object:
        try:
            if isinstance(answer, Reject):
                raise rejection(call, answer)
            value = await work()
        except Exception as error:
            if call.id and not is_fatal(error, self._task):
                await stored.write(mode, failure(self._task, call, error))
            raise
        if not call.id or (are_commands(value) and not isinstance(value, ToolMessage)):
            await stored.write(mode, value, json_text(value))
            return value
        result = result_for(call, value)
        result = with_edit_notice(result, answer.args) if isinstance(answer, Edit) else result
        await stored.write(mode, result, result.model_copy(update={"artifact": None}))
        return result


def failure(task: AgentTask, call: Call, error: Exception) -> ToolMessage:
    text = str(error) if isinstance(error, Denied) else f"{call.name!r} raised {type(error).__name__}: {error}."
    return result_for(call, "Error: " + error_text(task.run, text), ok=False)


def _addressed_to(call: Call, result: object) -> object:
    """A model that is asked again gives the same call another id."""
    if isinstance(result, ToolMessage) and call.id:
        return result.model_copy(update={"tool_call_id": call.id})
    if isinstance(result, list):
        return [_addressed_to(call, part) for part in result]
    if isinstance(result, Command) and isinstance(result.update, dict):
        return replace(result, update={name: _addressed_to(call, value) for name, value in result.update.items()})
    return result
