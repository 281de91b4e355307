"""A reply's calls, on their way from the `model` node to the dispatcher."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langgraph.types import Command, Send

from schemakit.agent.events import ToolCall, ToolResult
from schemakit.agent.runtime.task import Turn
from schemakit.agent.tools.dispatcher import Dispatcher
from schemakit.engine.providers.replies import calls_of, last_exchange


def send_calls(turn: Turn) -> Command[Any] | None:
    """Each of several calls is a task of its own, so that it can pause, and be stored, by itself."""
    calls = _open_calls(turn.values["messages"])
    for call in calls.values() if turn.frame.streams else ():
        turn.frame.emit(ToolCall(turn.frame.path, call.get("name") or "", call["args"], call["id"]))
    if len(calls) < 2:
        return Command(goto="tools") if calls else None
    return Command(goto=[Send("tools", call_id) for call_id in calls])


async def run_calls(turn: Turn, dispatcher: Dispatcher, sent: Any) -> None:
    """Run the call that this task was `sent`, or else every call that has no result."""
    task, notes = turn.task, turn.task.step.notes
    calls = notes.get("calls") or notes.setdefault("calls", _open_calls(turn.values["messages"]))
    for call in _calls_in(sent, calls) if task.parts.was_sent else calls.values():
        task.draft.author = f"tool {call.get('name')!r}"
        result = await dispatcher.answer(turn.mode, task, call)
        if turn.frame.streams:
            turn.frame.emit(ToolResult(turn.frame.path, result))
            turn.frame.emit_changes(task)


def _calls_in(sent: Any, open_calls: Mapping[str, Any]) -> list[Any]:
    """A `Send` names its call. In a thread that `create_agent` left paused, it holds the calls themselves."""
    if isinstance(sent, str):
        return [open_calls[sent]]
    return sent if isinstance(sent, list) else [sent["tool_call"]]


def _open_calls(messages: list[Any]) -> Mapping[str, Any]:
    reply, results = last_exchange(messages)
    answered = {result.tool_call_id for result in results}
    return {call["id"]: call for call in calls_of(reply) if call["id"] not in answered} if reply else {}
