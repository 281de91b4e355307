"""`run`: an agent at the terminal."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from langchain_core.messages import HumanMessage
from langgraph.errors import is_invalid_resume

from schemakit.agent.base import BaseAgent
from schemakit.agent.result import Result
from schemakit.cli.targets import BadInput, read_json
from schemakit.cli.terminal import Screen, as_json, one_line, usage_line
from schemakit.engine.tool_schema.forms import json_or_text
from schemakit.events import Custom, Event, Pause, StateChange, Token, ToolCall, ToolResult
from schemakit.plugins import StallGuard
from schemakit.schema.state import layout_of

DEFAULT_DB = "schemakit.db"
INTERRUPTED = 130
_GRACE_SECONDS = 2
_WIDTH = 160


def configured(agent: BaseAgent[Any, Any], db: str | None, steps: int | None, stall: int | None) -> BaseAgent[Any, Any]:
    changes: dict[str, Any] = {"checkpointer": db, "max_steps": steps}
    if stall is not None:
        changes["plugins"] = [*(each for each in agent.plugins if not isinstance(each, StallGuard)), StallGuard(stall)]
    return agent.with_options(**{name: value for name, value in changes.items() if value is not None})


def input_of(agent: BaseAgent[Any, Any], text: str | None, file: Path | None) -> tuple[Any, dict[str, Any] | None]:
    """The run's input, and its context: the file's live fields, which each resume needs again."""
    if file is None:
        return text, None
    data = read_json(file)
    if not isinstance(data, dict | list | str):
        raise BadInput(f"{file} must hold an object of fields, a list of messages or a string.")
    if isinstance(data, str) and text is None:
        return data, None
    fields, layout = data if isinstance(data, dict) else {"messages": data}, layout_of(agent.schema)
    context = {name: fields.pop(name) for name in layout.live if name in fields and not layout.live[name].owner}
    if text is not None and fields:
        earlier = fields.get("messages", [])
        fields["messages"] = [*(earlier if isinstance(earlier, list) else [earlier]), HumanMessage(text)]
    return fields or text or (None if context else fields), context or None


class Conversation:
    """A run at the terminal, shown as it goes and resumed with each answer until it ends or nobody answers."""

    def __init__(self, agent: BaseAgent[Any, Any], screen: Screen, thread: str, context: Any) -> None:
        self.agent, self.screen, self.thread, self.context = agent, screen, thread, context
        self._said = ""
        """The root agent's latest words, as they were streamed."""

    def run(self, input: Any) -> Result[Any, Any]:
        result = self._follow(input, None)
        while result.pending and (answers := _answer_to(self.screen, result.pending[0])):
            try:
                result = self._follow(None, answers)
            except Exception as error:
                if not is_invalid_resume(error):
                    raise
                self.screen.line(one_line(error), "red")
        self.screen.line(f"{result.stop_reason}: {usage_line(result.usage.model_dump())}", "dim")
        return result

    def has_shown(self, output: Any) -> bool:
        return self.screen.is_terminal and output == self._said

    def _follow(self, input: Any, answers: dict[str, Any] | None) -> Result[Any, Any]:
        for event in self.agent.stream(input, thread=self.thread, answers=answers, context=self.context):
            if isinstance(event, Event):
                self._show(event)
        assert isinstance(event, Result)
        return event

    def _show(self, event: Event) -> None:
        match event:
            case Token() if len(event.path) == 1:  # The words of children that run side by side would be a jumble.
                self._said += event.text
                return self.screen.write(event.text)
            case ToolCall():
                text, style = f"call {event.name} {as_json(event.args)}", "cyan"
            case ToolResult():
                text, style = f"{event.name}: {event.content}", "dim" if event.ok else "red"
            case StateChange():
                text, style = f"wrote {as_json(event.update)}", "green"
            case Custom():
                text, style = as_json(event.data), "dim"
            case _:
                return None
        if not isinstance(event, StateChange):
            self._said = ""
        return self.screen.line(one_line(f"{' > '.join(event.path)}: {text}", _WIDTH), style)


def _answer_to(screen: Screen, pause: Pause) -> dict[str, Any] | None:
    """What to resume with, or None if the input has ended. A call is shown in full, on one line."""
    value, asker = pause.value, one_line(" > ".join(pause.path))
    if not (isinstance(value, dict) and value.keys() == {"tool", "args"} and value["tool"] == pause.tool):
        screen.line(f"{asker} asks: {value if isinstance(value, str) else as_json(value)}", "yellow")
        text = screen.ask("Answer (JSON or text): ")
        return None if text is None else {pause.id: json_or_text(text)}
    screen.line(f"{asker} wants to call {pause.tool} with {as_json(value['args'])}", "yellow")
    while (text := screen.ask("Approve? y | n [reason] | e <arguments as JSON>: ")) is not None:
        word, _, rest = text.partition(" ")
        match word.lower():
            case "y" | "yes" | "approve" if not rest:
                return {pause.id: {"type": "approve"}}
            case "n" | "no" | "reject":
                return {pause.id: {"type": "reject", "message": rest.strip()}}
            case "e" | "edit":
                return {pause.id: {"type": "edit", "args": json_or_text(rest or screen.ask("Arguments: ") or "")}}
    return None


def as_report(result: Result[Any, Any]) -> dict[str, Any]:
    public = layout_of(type(result.state)).outputs
    return {
        "thread": result.thread,
        "stop_reason": result.stop_reason,
        "output": result.output if result.stop_reason == "completed" else None,
        "usage": result.usage,
        "pending": result.pending,
        "state": {name: value for name, value in result.state if name in public},
    }


@contextmanager
def interruptible(farewell: str) -> Iterator[None]:
    """On Ctrl-C, give the running calls a moment to end, and then leave without them.

    Python cannot stop a thread that blocks in a tool. Every finished step is stored, so leaving loses nothing.
    """
    leave = threading.Timer(_GRACE_SECONDS, os._exit, [INTERRUPTED])
    leave.daemon = True

    def interrupt(number: int, frame: object) -> NoReturn:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
        os.write(2, f"\n{farewell}\n".encode(errors="backslashreplace"))
        leave.start()
        raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        leave.cancel()
        signal.signal(signal.SIGINT, before)
