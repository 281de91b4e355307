"""Putting a pause to the person at the terminal."""

from __future__ import annotations

import json
from typing import Any

from schemakit.agent.events import Pause
from schemakit.cli.terminal import Screen, as_json, one_line


def answer_to(screen: Screen, pause: Pause) -> dict[str, Any] | None:
    """What to resume with, or None if the input has ended. A call is shown in full, on one line."""
    value, asker = pause.value, one_line(" > ".join(pause.path))
    if not (isinstance(value, dict) and value.keys() == {"tool", "args"} and value["tool"] == pause.tool):
        screen.line(f"{asker} asks: {value if isinstance(value, str) else as_json(value)}", "yellow")
        text = screen.ask("Answer (JSON or text): ")
        return None if text is None else {pause.id: _json_or_text(text)}
    screen.line(f"{asker} wants to call {pause.tool} with {as_json(value['args'])}", "yellow")
    while (text := screen.ask("Approve? y | n [reason] | e <arguments as JSON>: ")) is not None:
        word, _, rest = text.partition(" ")
        match word.lower():
            case "y" | "yes" | "approve" if not rest:
                return {pause.id: {"type": "approve"}}
            case "n" | "no" | "reject":
                return {pause.id: {"type": "reject", "message": rest.strip()}}
            case "e" | "edit":
                return {pause.id: {"type": "edit", "args": _json_or_text(rest or screen.ask("Arguments: ") or "")}}
    return None


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
