"""The hints of a class that promises nothing, with `Any` for each name that cannot be resolved."""

import sys
from typing import Any

from typing_extensions import get_type_hints

from schemakit.schema.hints import names_near, own_annotations


def loose_hints(cls: type, *, with_locals: bool) -> dict[str, Any]:
    """A function's locals can be seen only while it runs, so hints that must always read alike go without them."""
    parameters = {each.__name__: each for each in getattr(cls, "__type_params__", ())}
    names = names_near(cls) if with_locals else {**parameters, cls.__name__: cls}
    return {
        name: _resolved(hint, getattr(sys.modules.get(base.__module__), "__dict__", {}), names)
        for base in reversed(cls.__mro__)
        for name, hint in own_annotations(base).items()
    }


def _resolved(hint: Any, module: dict[str, Any], names: dict[str, Any]) -> Any:
    holder = type("Holder", (), {"__annotations__": {"value": hint}})
    try:
        return get_type_hints(holder, module, names, include_extras=True)["value"]
    except NameError as error:
        return Any if not error.name or error.name in names else _resolved(hint, module, names | {error.name: Any})
    except Exception:  # A hint in quotes is an expression, and may raise anything.
        return Any
