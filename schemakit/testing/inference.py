"""Teaches `st.from_type` about states. The one module that uses Hypothesis's private names.

It is a Hypothesis entry point, so it imports nothing until it is asked about a state.
"""

from __future__ import annotations

import sys
from typing import Any


def install() -> None:
    """Hypothesis asks this resolver about each unregistered type, once the module that defines states is imported.

    `register_type_strategy` would not do: it covers one class, and not its subclasses.
    """
    _table("_global_extra_lookup")["schemakit.schema.state"] = _resolve


def is_registered(cls: type) -> bool:
    return cls in _table("_global_type_lookup")


def _resolve(thing: Any) -> Any:
    base = getattr(sys.modules["schemakit.schema.state"], "StateSchema", None)
    if base is None or not isinstance(thing, type(base)) or not issubclass(thing, base):
        return None
    from schemakit.testing.strategies import states

    return states(thing)


def _table(name: str) -> dict[Any, Any]:
    """If a release of Hypothesis moves the table, only inference is lost, and importing Hypothesis still works."""
    try:
        from hypothesis.strategies._internal import types
    except ImportError:
        return {}
    return getattr(types, name, {})
