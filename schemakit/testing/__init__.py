"""Test any schema or agent. Only `ScriptedModel` and `call` work without Hypothesis, which nothing else imports."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from schemakit.lazy import on_first_use

if TYPE_CHECKING:
    from schemakit.testing.agents import check_agent
    from schemakit.testing.schemas import check_schema
    from schemakit.testing.scripted_model import ScriptedModel, call
    from schemakit.testing.strategies import states, updates
else:
    _NEED_HYPOTHESIS = {"agents": "check_agent", "schemas": "check_schema", "strategies": "states updates"}
    _load, __dir__ = on_first_use(globals(), {"scripted_model": "ScriptedModel call", **_NEED_HYPOTHESIS})

    def __getattr__(name: str) -> Any:
        if name in " ".join(_NEED_HYPOTHESIS.values()).split() and not find_spec("hypothesis"):
            raise ImportError(f"{name} needs Hypothesis, which comes with schemakit's 'testing' extra.")
        return _load(name)


__all__ = ["ScriptedModel", "call", "check_agent", "check_schema", "states", "updates"]
