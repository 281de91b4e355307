"""NumPy's arrays and scalars. NumPy is imported only to load one."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from schemakit.schema.codec.base import Misfit, each, tagged


def is_numpy(value: Any) -> bool:
    """Whether this is an array or a scalar that its dtype, shape and items describe in full."""
    kind = type(value)
    if kind.__module__ != "numpy" or not (numpy := sys.modules.get("numpy")):
        return False
    is_plain = kind is numpy.ndarray or issubclass(kind, numpy.generic)
    return is_plain and (value.dtype.kind == "O" or not value.dtype.hasobject)


def dump_numpy(value: Any, dump: Callable[[Any], Any]) -> dict[str, Any]:
    numpy = sys.modules["numpy"]
    array = numpy.asarray(value)
    return {
        **tagged("numpy", each(dump, array.flat) if array.dtype.hasobject else array.tobytes()),
        "dtype": dump(numpy.lib.format.dtype_to_descr(array.dtype)),
        "shape": list(array.shape) if array is value else None,
    }


def load_numpy(plain: dict[str, Any], load: Callable[[Any], Any]) -> Any:
    try:
        numpy = import_module("numpy")
    except ImportError:
        raise Misfit("a stored NumPy value needs numpy, which is not installed") from None
    items = each(load, plain["v"]) if type(plain["v"]) is list else None
    try:
        if items is None:
            array = numpy.frombuffer(plain["v"], numpy.lib.format.descr_to_dtype(load(plain["dtype"])))
        else:
            array = numpy.fromiter(items, object, len(items))
        array = array.reshape(plain["shape"] or ()).copy()
    except (ValueError, TypeError):
        raise Misfit("not a valid NumPy value") from None
    return array[()] if plain["shape"] is None else array
