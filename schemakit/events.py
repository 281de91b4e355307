"""The events that an agent's `stream` yields before its `Result`."""

from schemakit.agent.events import Custom, Event, Pause, StateChange, Token, ToolCall, ToolResult

__all__ = ["Custom", "Event", "Pause", "StateChange", "Token", "ToolCall", "ToolResult"]
