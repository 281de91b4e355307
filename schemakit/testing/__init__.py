"""Test any schema or agent. Only `ScriptedModel` and `call` work without Hypothesis, which nothing else imports."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from schemakit.testing.inference import install as _teach_hypothesis
from schemakit.testing.scripted import ScriptedModel, call

if TYPE_CHECKING:
    from schemakit.testing.agents import check_agent
    from schemakit.testing.schemas import check_schema
    from schemakit.testing.strategies import states, updates

__all__ = ["ScriptedModel", "call", "check_agent", "check_schema", "states", "updates"]

_HOMES = {"check_agent": "agents", "check_schema": "schemas", "states": "strategies", "updates": "strategies"}

if sys.modules.get("hypothesis"):
    _teach_hypothesis()

if not TYPE_CHECKING:  # A type checker would take this to mean that any name can be imported.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            import_module("hypothesis")
        except ImportError as error:
            raise ImportError(
                f"{name} needs Hypothesis, which comes with the 'testing' extra: pip install 'schemakit[testing]'"
            ) from error
        _teach_hypothesis()
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
