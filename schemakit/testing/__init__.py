"""Test any schema or agent. Only `ScriptedModel` and `call` work without Hypothesis."""

from schemakit.testing.scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call"]
