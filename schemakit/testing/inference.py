"""Teaches `st.from_type` about states. As a Hypothesis entry point, it loads no state until asked about one."""

import sys
from typing import Any

from schemakit.testing.registry import add_resolver


def install() -> None:
    """`register_type_strategy` would not do: it covers one class, and not its subclasses."""
    add_resolver("schemakit.schema.state", _resolve)


def _resolve(thing: Any) -> Any:
    base = getattr(sys.modules["schemakit.schema.state"], "StateSchema", None)
    if base is None or not isinstance(thing, type(base)) or not issubclass(thing, base):
        return None
    from schemakit.testing.strategies import states

    return states(thing)
