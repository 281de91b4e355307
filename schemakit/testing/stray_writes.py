"""Noticing a tool's write to a field that does not exist, which in a run is only an error result for the model."""

from collections.abc import Callable, Collection
from typing import Any

from schemakit.agent.protocol.plugin import Blueprint, Call, Plugin
from schemakit.errors import suggest


class StrayWrites(Plugin):
    """The plugin of one twin that reports each such write."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report

    def check(self, agent: Blueprint) -> None:
        self._schema = agent.schema

    def before_write(self, state: Any, call: Call, fields: Collection[str]) -> None:
        known = self._schema.model_fields
        for field in sorted(set(fields).difference(known)):
            lacks = f"which {self._schema.__name__} does not have"
            self._report(f"tool {call.name!r} wrote {field!r}, {lacks}. {suggest(field, known)}")
