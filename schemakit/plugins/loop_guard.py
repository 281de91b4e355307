"""Stopping a model that repeats a call."""

import json
from hashlib import blake2b
from typing import Annotated, Any

from pydantic import BaseModel

from schemakit.agent.protocol.plugin import Blueprint, Call, Deny, Plugin, Stop
from schemakit.plugins import options
from schemakit.schema.markers import PerRun, Private
from schemakit.schema.reducers import merge


class LoopGuard(Plugin):
    """A plugin that refuses a repeated tool call, and stops with `degenerate_loop` if the model persists.

    Args:
        repeats: How often a run may call a tool with the same arguments. Further calls get an error result.
        skips: How many such errors a run may have before it is stopped.

    Raises:
        SchemaError: If `repeats` is less than 1, or `skips` is negative.
    """

    class State(BaseModel, defer_build=True):
        """How often each call was made, and which were held back."""

        loop_counts: Annotated[dict[str, int], merge, PerRun, Private] = {}
        loop_held_back: Annotated[list[str], PerRun, Private] = []
        loop_skips: Annotated[int, PerRun, Private] = 0

    def __init__(self, repeats: int = 3, skips: int = 15) -> None:
        self.repeats = options.count("repeats", repeats, 1)
        self.skips = options.count("skips", skips, 0)

    def check(self, agent: Blueprint) -> None:
        agent.require_model(self)

    def before_model(self, state: Any) -> Stop | None:
        return Stop("degenerate_loop", is_limit=True) if state.loop_skips > self.skips else None

    def after_model(self, state: Any) -> dict[str, Any]:
        """Count here, where the calls are still in order. They will run side by side."""
        counts: dict[str, int] = {}
        held_back = []
        for call in state.pending_tool_calls:
            if state.tool_routes.get(call["name"]) != "parse_output":
                text = json.dumps([call["name"], call["args"]], sort_keys=True, default=repr)
                mark = blake2b(text.encode(), digest_size=8).hexdigest()
                counts[mark] = counts.get(mark, state.loop_counts.get(mark, 0)) + 1
                if counts[mark] > self.repeats:
                    held_back.append(call["id"])
        update: dict[str, Any] = {"loop_counts": counts} if counts else {}
        if held_back or state.loop_held_back:
            update |= {"loop_held_back": held_back, "loop_skips": state.loop_skips + len(held_back)}
        return update

    def before_tool(self, state: Any, call: Call) -> Deny | None:
        if call.caller != "model" or call.id not in state.loop_held_back:
            return None
        repeated = f"{call.name!r} was already called {self.repeats} times with these arguments."
        return Deny(f"{repeated} Use those results, or try another way.", skipped=True)
