"""What `stream` yields before its `Result`.

`path` names the agents from the root to the one that the event is about. A keyed child is `"child:key"`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from langchain_core.messages import ToolMessage

from schemakit.json_data import json_data

__all__ = ["Custom", "Discard", "Event", "Partial", "Pause", "StateChange", "Token", "ToolCall", "ToolResult"]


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

    def to_dict(self) -> dict[str, Any]:
        """The event as JSON data. Its `type` is the name of its class, as in `tool_call`."""
        kind = re.sub(r"\B(?=[A-Z])", "_", type(self).__name__).lower()
        return {"type": kind, "agent": self.agent, **{name: json_data(value) for name, value in self._data().items()}}

    def _data(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(self)}


@dataclass(frozen=True, slots=True)
class Token(Event):
    """A piece of a reply's text."""

    text: str
    message_id: str
    """The id that the reply has in the state."""


@dataclass(frozen=True, slots=True)
class Partial(Event):
    """All that has arrived of an answer for `output_schema`, as JSON data that is not validated yet."""

    output: Any
    message_id: str


@dataclass(frozen=True, slots=True)
class Discard(Event):
    """The reply with this id has failed or been replaced, so its `Token`s and `Partial`s no longer stand."""

    message_id: str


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

    def _data(self) -> dict[str, object]:
        """Without the artifact, which is for your code alone."""
        about = {"name": self.name, "id": self.message.tool_call_id, "content": self.content, "ok": self.ok}
        return {"path": self.path, **about}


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
