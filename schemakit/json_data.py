"""Any value as JSON, for a model or a browser to read."""

import json
from base64 import b64encode
from contextlib import suppress
from typing import Any

from pydantic_core import to_json


def json_text(value: object) -> str:
    """Bytes are text, or base64 if they are not UTF-8. What has no form in JSON is its `str`."""
    with suppress(ValueError):
        return to_json(value, fallback=_simpler).decode()
    try:
        return to_json(_mended(value), fallback=_simpler, bytes_mode="base64").decode()
    except (ValueError, RecursionError):  # It contains itself, or half of a surrogate pair.
        return json.dumps(str(value))


def json_data(value: object) -> Any:
    """The value as `json.loads` would give it, with None for NaN and the infinities, which browsers refuse."""
    return json.loads(json_text(value), parse_constant=lambda name: None)


def _mended(value: object) -> object:
    """The slow way, for a value that pydantic has failed on: it holds binary data, or pandas' missing time."""
    if isinstance(value, dict):
        return {key: _mended(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_mended, value))
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return b64encode(value).decode()
    if type(value).__name__ == "NaTType":
        return None
    return _mended(_simpler(value)) if hasattr(value, "to_numpy") and hasattr(value, "ndim") else value


def _simpler(value: Any) -> object:
    """NumPy's and pandas' values are told by their classes' names, so that neither is imported."""
    kinds = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(value).__mro__}
    if ("pandas", "DataFrame") in kinds:
        is_labelled = any(value.index.names) or value.index.dtype.kind != "i"
        return (value.reset_index(allow_duplicates=True) if is_labelled else value).to_dict("records")
    if ("pandas", "Series") in kinds:
        return value.to_dict()
    if ("pandas", "NAType") in kinds:
        return None
    if kinds & {("numpy", "ndarray"), ("numpy", "generic"), ("pandas", "Index"), ("pandas", "ExtensionArray")}:
        if value.dtype.kind in "mM":  # A time in nanoseconds would become a bare number.
            value = value.astype(str)
        return float(value) if ("numpy", "floating") in kinds else value.tolist()
    return bytes(value) if isinstance(value, memoryview) else str(value)
