"""How a run of the loop ends: with the model's answer, with a stop, or not yet, since the answer will not do."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Literal

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.types import Command

from schemakit.agent.build.assembly import Assembly
from schemakit.agent.runtime.failures import error_text
from schemakit.agent.runtime.meter import LimitReached
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.runtime.turn import Turn
from schemakit.agent.tools.calls import send_calls
from schemakit.engine.outputs import unboxed
from schemakit.engine.providers.replies import answer_in, last_exchange
from schemakit.engine.tools.tool import BadArguments
from schemakit.errors import UpdateError
from schemakit.writes.commands import AnyCommand

if TYPE_CHECKING:
    from schemakit.agent.middleware.host import MiddlewareHost

RETRIES = 3
Next = AnyCommand | None
"""Where to go, or None if the run has ended."""

AGAIN: AnyCommand = Command(goto="model")


class Answers:
    """The part of the loop that takes the model's answer or asks for it again."""

    def __init__(self, assembly: Assembly, host: MiddlewareHost | None) -> None:
        assert assembly.main is not None
        self.engine, self.entries, self.host = assembly.own[assembly.main], assembly.entries, host
        self.output = self.engine.output
        source, fields = f"engine {self.engine.name!r}", assembly.layout.held.values()
        self._output_fields = ["final_output", *(f.name for f in fields if f.owner and f.sources == (source,))]
        """A state that was composed from the engine also has a field named after it."""

    # A subclass changes what the model is asked for by overriding these five.

    def expected_output(self, turn: Turn) -> Collection[str]:
        """The tools of which one must carry the answer, if prose will not do."""
        return () if self.output.takes_text or self.output.native else self.output.tools

    def ask_for_answer(self, turn: Turn, request: str) -> None:
        say(turn, request)

    def accept_output(self, task: AgentTask, output: object) -> None:
        task.give_output(unboxed(output), self._output_fields)

    async def take_stock(self, turn: Turn, results: list[ToolMessage]) -> str | None:
        """Look at the last turn's results before the model is called again, and perhaps give a reason to stop."""
        if not results:
            return None
        outputs = [result for result in results if result.name in self.output.tools]
        if any(result.status != "error" for result in outputs):
            return "completed"
        direct = all(
            r.status != "error" and r.name in self.entries and self.entries[r.name].tool.return_direct for r in results
        )
        if self.output.takes_text and (direct or any(result.response_metadata.get("ends_run") for result in results)):
            turn.task.give_output("\n".join(str(result.text) for result in results))
            return "completed"
        return self.count_bad_output(turn) if outputs else None

    async def on_prose(self, turn: Turn, text: str) -> Next:
        try:
            if self.output.native:
                self.accept_output(turn.task, self.output.from_text(text))
            else:
                turn.task.give_output(text)
        except (BadArguments, UpdateError) as error:
            fault, form = error_text(turn.run, str(error)).rstrip("."), ", as JSON" if self.output.native else ""
            return await self._ask_again(turn, f"Your answer is invalid: {fault}. Give it again{form}.")
        return await self.finish(turn, "completed")

    # The rest is the same for every loop.

    def count_bad_output(self, turn: Turn) -> str | None:
        turn.note(bad_outputs=(count := turn.values["run_record"].bad_outputs + 1))
        return "invalid_output" if count > (RETRIES if self.output.retries else 0) else None

    async def finish(self, turn: Turn, reason: str, *, only: Literal["shared"] | None = None) -> Next:
        limit = turn.values["run_record"].limit
        if self.host:  # Middleware may rewrite an answer, or send the model back to work, but it undoes no stop.
            in_prose = reason == "completed" and self.output.takes_text and new_reply(turn)
            try:
                jump = await self.host.run(turn, "after_agent", only=only)
            except LimitReached as reached:  # The hook may have been about to check the answer.
                reason = reached.stop.reason if reason == "completed" else reason
                turn.draft.record(final_output=None, stop_reason=reason)
                return None
            if reason == "completed" and jump in ("model", "tools"):
                turn.draft.record(final_output=None)
                if not limit:
                    return await self._jump(turn, jump)
            elif in_prose:
                reason = self._take_answer(turn)
        turn.draft.record(stop_reason=limit or reason)
        return None

    async def _ask_again(self, turn: Turn, complaint: str) -> Next:
        reason = turn.values["run_record"].limit or self.count_bad_output(turn)
        return await self.finish(turn, reason) if reason else say(turn, complaint)

    async def _jump(self, turn: Turn, to: str) -> Next:
        if to == "tools" and self.host and self.host.gates.must_ask(turn):
            turn.note(unreviewed=True)  # A step of its own, so that a resume runs the very calls that were shown.
            return Command(goto="review")
        if to != "end":
            return (send_calls(turn) or AGAIN) if to == "tools" else AGAIN
        return await self.finish(turn, self._take_answer(turn) if self.output.takes_text else "ended_by_middleware")

    @staticmethod
    def _take_answer(turn: Turn) -> str:
        """The output is the reply as middleware has left it."""
        if reply := new_reply(turn):
            turn.task.give_output(answer_in(reply))
            return "completed"
        turn.draft.record(final_output=None)
        return "ended_by_middleware"


def say(turn: Turn, text: str) -> Next:
    """Tell the model something, as the user, and ask it again."""
    turn.draft.write({"messages": HumanMessage(text)})
    return AGAIN


def new_reply(turn: Turn) -> AIMessage | None:
    """This step's reply. None if a hook has removed it, so that the last one is an earlier step's."""
    reply = last_exchange(turn.values["messages"])[0]
    return reply if reply and reply.id != turn.values["run_record"].settled else None
