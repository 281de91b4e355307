"""Limits on which tools run, and on which of them write a field."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from inspect import iscoroutinefunction
from typing import Any

from schemakit.agent.protocol.plugin import Blueprint, Call, Deny, Plugin
from schemakit.errors import SchemaError, quoted
from schemakit.plugins import options

log = logging.getLogger("schemakit")


class Guard(Plugin):
    """A plugin that withholds tools and children, and limits which of them write a field.

    Args:
        deny: The names of the tools and children that are neither offered nor run.
        writers: For each guarded field, the only tools and children that may write it.
        when: A sync function of the state that says whether the guard applies. If it raises, the guard holds.

    Raises:
        SchemaError: If an option is invalid. When the agent is built, if it lacks a tool or field that is named.
    """

    def __init__(
        self,
        deny: Iterable[str] = (),
        *,
        writers: Mapping[str, Iterable[str]] | None = None,
        when: Callable[[Any], bool] | None = None,
    ) -> None:
        self.deny = options.names("deny", deny)
        if not isinstance(writers, Mapping | None):
            raise SchemaError(f"writers takes a dict of each field's writers, not {writers!r}.")
        self.writers = {field: options.names("writers", names) for field, names in (writers or {}).items()}
        if when is not None and (not callable(when) or iscoroutinefunction(when)):
            raise SchemaError("when= takes a plain function of the state.")
        self.when = when

    def check(self, agent: Blueprint) -> None:
        agent.require_tools(self, sorted(self.deny.union(*self.writers.values())))
        agent.require_fields(self, self.writers)

    def allows(self, state: Any, tool: str) -> bool:
        return tool not in self.deny or not self._holds(state)

    def before_write(self, state: Any, call: Call, fields: Collection[str]) -> Deny | None:
        for field, writers in self.writers.items():
            if field in fields and call.name not in writers and self._holds(state):
                return Deny(
                    f"{call.name!r} may not write {field!r}. Only these may: {quoted(sorted(writers)) or 'none'}."
                )
        return None

    def _holds(self, state: Any) -> bool:
        try:
            return self.when is None or bool(self.when(state))
        except Exception:
            log.warning("when= of a Guard raised, so the guard holds", exc_info=True)
            return True
