"""Telling LangChain's own methods from those that a subclass, a patch or a tracing library has put in their place."""

from types import FunctionType, MethodType


def is_replaced(thing: object, *methods: str) -> bool:
    """Whether any of these methods is not the one that LangChain wrote."""
    for name in methods:
        # A proxy such as wrapt's passes for what it wraps in all but its `type`.
        if type(method := getattr(thing, name)) is not MethodType or type(method.__func__) is not FunctionType:
            return True
        if "langchain_core" not in method.__func__.__code__.co_filename:
            return True
    return False
