"""Lasting memory for children."""

import json
from collections import defaultdict
from collections.abc import Callable, Set
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from schemakit.agent.protocol.plugin import Blueprint, Call, Deny, Plugin, Remember
from schemakit.errors import SchemaError
from schemakit.schema.markers import Key, PerRun, Private


class Keys(Plugin):
    """A plugin that gives an agent's children lasting memory, one for each key.

    Args:
        by: What a key is. By default, the values of the child's `Key` fields. `"name"` gives each child a single
            memory. A function of the call returns the key, or None for a call that starts fresh.

    Raises:
        SchemaError: When the agent is built, if it has no children, or if they need a `Key` field and have none.
    """

    class State(BaseModel, defer_build=True):
        """The ids of this turn's calls that would share a memory."""

        key_clashes: Annotated[set[str], PerRun, Private] = set()

    def __init__(self, by: Literal["name"] | Callable[[Call], str | None] | None = None) -> None:
        if not (by is None or by == "name" or callable(by)):
            raise SchemaError(
                f"Keys takes by='name' or a function of the call, not {by!r}. To key by a field, mark it Key."
            )
        self.by = by

    def check(self, agent: Blueprint) -> None:
        if not agent.children:
            raise SchemaError(f"Keys gives children memory, and {agent.name!r} has none.")
        specs = (spec for child in agent.children.values() for spec in child.field_specs().values())
        if self.by is None and not any(Key in spec.markers for spec in specs):
            raise SchemaError(
                f"Keys() finds no Key field in the children of {agent.name!r}. "
                "Mark one, as in `module: Annotated[str, Key]`, or use Keys(by='name')."
            )

    def after_model(self, state: Any) -> dict[str, Any] | None:
        """Find the calls that would share a memory, while all of them are in view and none has run."""
        calls = defaultdict(list)
        for call in state.pending_tool_calls:
            with suppress(Exception):  # The call fails in the same way when it is run, and the model is told then.
                if (key := self._key(state, Call(call["name"], call["args"], call["id"]))) is not None:
                    calls[call["name"], key].append(call["id"])
        clashes = {call for ids in calls.values() if len(ids) > 1 for call in ids}
        return {"key_clashes": clashes} if clashes != state.key_clashes else None

    def before_tool(self, state: Any, call: Call) -> Deny | Remember | None:
        if (key := self._key(state, call)) is None:
            return None
        if self.by != "name" and not (isinstance(key, str) and key):
            return Deny(f"the key for {call.name!r} must be a non-empty string, not {key!r}.")
        if call.caller == "model" and call.id in state.key_clashes:
            same = f" with the key {key!r}" if key else ""
            return Deny(f"{call.name!r} was called more than once{same} in one turn. Make one call, or one a turn.")
        return Remember(key)

    def _key(self, state: Any, call: Call) -> Any:
        if state.tool_routes.get(call.name) != "agent":
            return None
        if self.by is not None:
            return self.by(call) if callable(self.by) else ""
        about = state.tool_metadata[call.name]
        args = about.parse(call.args) if about.keys else {}
        # A Key that is also Shared is no parameter: the child reads the parent's value.
        values = [_plain(args[name] if name in args else state[name]) for name in about.keys]
        if all(value is None for value in values):
            return None
        key = values[0] if len(values) == 1 else values
        return (
            key if isinstance(key, str) else json.dumps(key, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        )


def _plain(value: Any) -> Any:
    """The order of a set differs from one process to the next, and a key must not."""
    plain = to_jsonable_python(value)
    return sorted(plain, key=repr) if isinstance(value, Set) else plain
