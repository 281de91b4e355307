"""Telling whether two agents have the same tool, whatever each calls it."""

from functools import partial
from inspect import ismethod


def is_same_object(one: object, other: object) -> bool:
    """A bound method is a new object each time it is looked up."""
    return one is other or (ismethod(one) and ismethod(other) and one == other)


def run_the_same(one: object, other: object) -> bool:
    """Whether both lead to one function, through LangChain's wrappers, decorators and partials.

    Two partials that bind different arguments are different tools, as for GET and POST.
    """
    mine, theirs = _layers(one), _layers(other)
    bound = [[(each.args, each.keywords) for each in layers if isinstance(each, partial)] for layers in (mine, theirs)]
    if all(bound) and repr(bound[0]) != repr(bound[1]):
        return False
    return any(is_same_object(a, b) for a in mine for b in theirs)


def _layers(target: object) -> list[object]:
    """The target and all that it wraps."""
    layers = [target]
    for layer in layers:
        for name in () if ismethod(layer) else ("func", "coroutine", "__wrapped__"):
            if callable(inner := getattr(layer, name, None)) and not any(inner is known for known in layers):
                layers.append(inner)
        if len(layers) > 32:  # A proxy may answer every name with a new object.
            break
    return layers
