"""A package's public names, imported when they are first used.

Hypothesis loads `schemakit.testing.inference` in every program that uses it, and that must not load LangGraph.
"""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def on_first_use(package: dict[str, Any], homes: Mapping[str, str]) -> tuple[Callable[[str], Any], Callable[[], Any]]:
    """The package's `__getattr__` and `__dir__`. `homes` has the names that each of its modules gives."""
    modules = {name: f"{package['__name__']}.{home}" for home, names in homes.items() for name in names.split()}

    def attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        return package.setdefault(name, getattr(import_module(modules[name]), name))

    return attribute, lambda: sorted({*package, *modules})
