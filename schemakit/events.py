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
    """The base class of what `stream` yields before its `Result`."""

    path: tuple[str, ...]
    """The agents from the root to the one that the event is about. A keyed child is `"child:key"`."""

    @property
    def agent(self) -> str:
        """The name of the agent that the event is about."""
        return self.path[-1].partition(":")[0]

    @property
    def key(self) -> str | None:
        """That agent's key, if it is a keyed child."""
        return self.path[-1].partition(":")[2] or None

    def to_dict(self) -> dict[str, Any]:
        """Convert the event to JSON data.

        Returns:
            Its fields, its `agent`, and a `type` that is the name of its class, as in `tool_call`.
        """
        kind = re.sub(r"\B(?=[A-Z])", "_", type(self).__name__).lower()
        return {"type": kind, "agent": self.agent, **{name: json_data(value) for name, value in self._data().items()}}

    def _data(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(self)}


@dataclass(frozen=True, slots=True)
class Token(Event):
    """A piece of a reply's text."""

    text: str
    """The text that has just arrived."""
    message_id: str
    """The id that the reply has in the state."""


@dataclass(frozen=True, slots=True)
class Partial(Event):
    """All that has arrived of an answer for `output_schema`."""

    output: Any
    """The answer so far, as JSON data that is not validated yet."""
    message_id: str
    """The id of the reply."""


@dataclass(frozen=True, slots=True)
class Discard(Event):
    """A notice that a reply has failed or been replaced, so its `Token`s and `Partial`s no longer stand."""

    message_id: str
    """The id of the reply."""


@dataclass(frozen=True, slots=True)
class ToolCall(Event):
    """A call that the model has asked for."""

    name: str
    """The name of the tool or child."""
    args: Any
    """The arguments that the model gave."""
    id: str
    """The call's id."""


@dataclass(frozen=True, slots=True)
class ToolResult(Event):
    """A call's result. If its update then clashes with an earlier call's, an error follows, which stands."""

    message: ToolMessage
    """The result as a message, with its `tool_call_id` and any artifact."""

    @property
    def name(self) -> str:
        """The name of the tool or child."""
        return self.message.name or ""

    @property
    def content(self) -> str:
        """The result's text."""
        return str(self.message.text)

    @property
    def ok(self) -> bool:
        """False for an error result."""
        return self.message.status != "error"

    def _data(self) -> dict[str, object]:
        """Without the artifact, which is for your code alone."""
        about = {"name": self.name, "id": self.message.tool_call_id, "content": self.content, "ok": self.ok}
        return {"path": self.path, **about}


@dataclass(frozen=True, slots=True)
class StateChange(Event):
    """One step's validated writes, without the messages, counts and output that other events carry."""

    update: Mapping[str, Any]
    """The writes, by field."""


@dataclass(frozen=True, slots=True)
class Pause(Event):
    """A question that waits for `resume(thread, {pause.id: answer})`."""

    id: str
    """The id to answer it by."""
    value: Any = field(hash=False)
    """The question: what was passed to `interrupt()`, or the call that needs approval."""
    tool: str | None = None
    """The name of the tool whose call is paused, if there is one."""


@dataclass(frozen=True, slots=True)
class Custom(Event):
    """What a tool wrote to LangGraph's stream writer."""

    data: Any
    """The value, as it was written."""
