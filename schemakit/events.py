"""What `stream` yields before its `Result`.

`path` names the agents from the root to the one that the event is about. A keyed child is `"child:key"`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import ToolMessage

__all__ = ["Custom", "Event", "Pause", "StateChange", "Token", "ToolCall", "ToolResult"]


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened in a run."""

    path: tuple[str, ...]

    @property
    def agent(self) -> str:
        return self.path[-1].partition(":")[0]

    @property
    def key(self) -> str | None:
        return self.path[-1].partition(":")[2] or None


@dataclass(frozen=True, slots=True)
class Token(Event):
    """A piece of a reply's text."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall(Event):
    """A call that the model has asked for."""

    name: str
    args: Any
    id: str


@dataclass(frozen=True, slots=True)
class ToolResult(Event):
    """A call's result. If its update then clashes with an earlier call's, an error follows, which stands."""

    message: ToolMessage

    @property
    def name(self) -> str:
        return self.message.name or ""

    @property
    def content(self) -> str:
        return str(self.message.text)

    @property
    def ok(self) -> bool:
        return self.message.status != "error"


@dataclass(frozen=True, slots=True)
class StateChange(Event):
    """One step's validated writes, without the messages, counts and output that other events carry."""

    update: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Pause(Event):
    """A question that waits for `resume(thread, {pause.id: answer})`."""

    id: str
    value: Any = field(hash=False)
    tool: str | None = None


@dataclass(frozen=True, slots=True)
class Custom(Event):
    """What a tool wrote to LangGraph's stream writer."""

    data: Any
