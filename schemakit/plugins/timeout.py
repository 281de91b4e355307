"""A time limit on a tool's calls."""

from collections.abc import Iterable

from schemakit.agent.protocol.plugin import Blueprint, Call, Plugin
from schemakit.errors import SchemaError
from schemakit.plugins import options


class Timeout(Plugin):
    """A plugin that gives an error result for a tool call that takes too long.

    An async tool is cancelled. A sync one cannot be, so it is left to end by itself, and its result is dropped.

    Args:
        seconds: The limit for one call.
        tools: The names of the tools to limit. By default, all.

    Raises:
        SchemaError: If `seconds` is not positive. When the agent is built, if a name is not that of a tool.
    """

    def __init__(self, seconds: float, tools: Iterable[str] | None = None) -> None:
        self.seconds = options.amount("seconds", seconds)
        if not self.seconds:
            raise SchemaError("seconds must be more than 0, or no call could finish.")
        self.tools = None if tools is None else options.names("tools", tools)

    def check(self, agent: Blueprint) -> None:
        agent.require_tools(self, sorted(self.tools or ()))
        if others := sorted(name for name in self.tools or () if agent.tools[name] in ("agent", "parse_output")):
            raise SchemaError(
                f"Timeout limits tools, and {others[0]!r} is a child or an output. "
                "Give a child a Timeout for its own tools, and max_steps or a Budget."
            )
        if agent.is_team and set(agent.tools.values()) <= {"agent"}:
            raise SchemaError(f"team {agent.name!r} has no tools, so give Timeout to its agents.")

    def time_limit(self, call: Call) -> float | None:
        return self.seconds if self.tools is None or call.name in self.tools else None
