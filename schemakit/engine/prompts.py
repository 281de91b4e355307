"""System prompts: templates, and the message that starts a prompt."""

import re
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage, SystemMessage

System = str | SystemMessage

# What follows the colon in `{name: "x"}` or `{id: 1}` is no format, though that in `{total: .2f}` is.
_FIELD = re.compile(
    r"\{([^\W\d]\w*)(?:\.\w+|\[[^\]{}]+\])*(?:![rsa])?(?::(?:[^\s{}\"'][^{}\"']*| [<>^]\d+| [\d,._]*[defg%]|))?\}"
)


class Template:
    """Text with `{field}`s. Braces that cannot be a field are text, and a doubled brace stands for one."""

    def __init__(self, text: str) -> None:
        self.fields: list[str] = []
        self._format = ""
        opened: list[int] = []  # For each brace of the text that is still open, how many characters spelled it.
        at = 0
        while found := re.compile(r"[{}]").search(text, at):
            self._format += text[at : found.start()]
            at, brace = found.start(), found[0]
            if field := _FIELD.match(text, at):
                self.fields += [] if field[1] in self.fields else [field[1]]
                self._format, at = self._format + field[0], field.end()
                continue
            width = 2 if text.startswith(brace * 2, at) else 1
            if brace == "{":
                opened.append(width)
            elif opened:  # The two that end `{"a": {"b": 1}}` are not a doubled one.
                width = min(width, opened.pop())
            self._format, at = self._format + brace * 2, at + width
        self._format += text[at:]

    def filled(self, state: Any) -> str:
        """Values are inserted as text, and never read as templates themselves."""
        return self._format.format_map({name: state[name] for name in self.fields})


def system_message(system: System, additions: Sequence[str] = ()) -> SystemMessage | None:
    """None if it would say nothing. A message's own blocks stay as they are, so that what it caches stays cached."""
    content = system if isinstance(system, str) else system.content
    if additions and isinstance(content, str):
        content = "\n\n".join(filter(None, [content, *additions]))
    elif additions:
        content = [*content, {"type": "text", "text": "\n\n".join(additions)}]
    if not (content.strip() if isinstance(content, str) else content):
        return None
    if isinstance(system, str):
        return SystemMessage(content)
    return system.model_copy(update={"content": content}) if additions else system


def with_system(system: SystemMessage | None, history: list[BaseMessage]) -> list[BaseMessage]:
    if system is not None:
        history.insert(0, system)
    return history
