"""Hypothesis's tables of strategies by type. The one module that uses its private names."""

from typing import Any


def add_resolver(module: str, resolve: Any) -> None:
    """Hypothesis asks `resolve` about each unregistered type, once `module` is imported."""
    _table("_global_extra_lookup")[module] = resolve


def is_registered(cls: type) -> bool:
    return cls in _table("_global_type_lookup")


def _table(name: str) -> dict[Any, Any]:
    """If a release of Hypothesis moves the table, only inference is lost, and importing Hypothesis still works."""
    try:
        from hypothesis.strategies._internal import types
    except ImportError:
        return {}
    return getattr(types, name, {})
