"""Reading a function's parameters. From Python 3.14 the plain way evaluates every annotation, and one may fail."""

import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, get_type_hints

from typing_extensions import Format, get_annotations

_LAZILY: dict[str, Any] = {"annotation_format": Format.FORWARDREF} if sys.version_info >= (3, 14) else {}


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    return inspect.signature(function, **_LAZILY)


def parameter_hints(function: Callable[..., object]) -> dict[str, Any]:
    """The parameters' annotations, or `NameError`. That of the result may be known only to a type checker."""
    given = {
        name: hint for name, hint in get_annotations(function, format=Format.FORWARDREF).items() if name != "return"
    }
    names = getattr(inspect.unwrap(function), "__globals__", {})
    return get_type_hints(SimpleNamespace(__annotations__=given), names, include_extras=True)
