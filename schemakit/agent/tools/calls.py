"""A reply's calls, on their way from the `model` node to the dispatcher."""

from typing import Any

from langgraph.types import Command, Send

from schemakit.agent.runtime.turn import Turn
from schemakit.agent.runtime.waiting import STAND_IN
from schemakit.agent.tools.dispatcher import Dispatcher
from schemakit.agent.tools.foreign import guarded, pausing
from schemakit.events import ToolCall, ToolResult
from schemakit.schema.layout import Values
from schemakit.writes.commands import AnyCommand


def send_calls(turn: Turn) -> AnyCommand | None:
    """Each of several calls is a task of its own, so that it can pause, and be stored, by itself."""
    calls = turn.run.open_calls(turn.values)
    for call in calls.values() if turn.run.streams else ():
        turn.run.emit(ToolCall(turn.run.path, call.get("name") or "", call["args"], call["id"]))
    if len(calls) < 2:
        return Command(goto="tools") if calls else None
    return Command(goto=[Send("tools", call_id) for call_id in calls])


async def run_calls(turn: Turn, dispatcher: Dispatcher, sent: object) -> None:
    """Run the call that this task was `sent`, or else every call that has no result."""
    if turn.run.waiting and sent == STAND_IN:
        turn.task.pause_again(list(turn.run.waiting.pauses.values()))
    task, calls = turn.task, turn.run.open_calls(turn.values)
    for call in _calls_in(sent, calls) if task.context.was_sent else calls.values():
        task.draft.author = f"tool {call.get('name')!r}"
        config = turn.config | {"metadata": {**turn.config.get("metadata", {}), "lc_tool_call_id": call["id"]}}
        result = await pausing(turn, dispatcher.answer(Turn(turn.mode, task, guarded(config)), call))
        turn.run.emit(ToolResult(turn.run.path, result))
        task.emit_changes()


def _calls_in(sent: Any, open_calls: Values) -> list[Values]:
    """A `Send` names its call. In a thread that `create_agent` left paused, it holds the calls themselves."""
    if isinstance(sent, str):
        return [open_calls[sent]] if sent in open_calls else []  # An edit may have answered or removed it.
    return sent if isinstance(sent, list) else [sent["tool_call"]]
