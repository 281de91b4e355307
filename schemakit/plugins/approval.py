"""Asking a person before a tool runs."""

from collections.abc import Iterable
from typing import Any

from schemakit.agent.protocol.plugin import Ask, Blueprint, Call, Plugin
from schemakit.plugins import options


class Approval(Plugin):
    """A plugin that pauses for a person's approval before each call of a listed tool or child.

    The pause has `value={"tool": ..., "args": ...}`. Answer `{"type": "approve"}`, `{"type": "edit", "args": ...}` or
    `{"type": "reject", "message": ...}`.

    Args:
        tools: The names of the tools and children that need approval.

    Raises:
        SchemaError: When the agent is built, if it lacks one of them.
    """

    def __init__(self, tools: Iterable[str]) -> None:
        self.tools = options.names("Approval", tools)

    def check(self, agent: Blueprint) -> None:
        agent.require_tools(self, sorted(self.tools))

    def before_tool(self, state: Any, call: Call) -> Ask | None:
        return Ask() if call.name in self.tools else None
