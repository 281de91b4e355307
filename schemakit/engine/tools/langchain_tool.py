"""Invoking a LangChain tool as it is at the time of the call. All that is private to LangChain's tools is here."""

from abc import ABCMeta
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from copy import deepcopy
from functools import lru_cache, wraps
from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig
from pydantic import BaseModel

from schemakit.engine.replaced import is_replaced
from schemakit.engine.tools.tool import Tool
from schemakit.modes import SYNC, Mode, drive

Intercept = Callable[[Awaitable[object]], Coroutine[object, object, object]]
"""Awaits a tool's function, and gives or raises what LangChain and its callbacks are to see."""

_ENTRIES = ("invoke", "ainvoke", "run", "arun")


async def invoke_tool(
    mode: Mode,
    tool: Tool,
    call: ToolCall,
    parsed: object,
    injected: Mapping[str, object],
    config: RunnableConfig,
    intercept: Intercept,
) -> object:
    """The tool's own `invoke` runs, so whatever patches or wraps it applies."""
    theirs = tool.target
    given = {name: value for name, value in injected.items() if tool.injected[name].kind != "config"}
    unasked = {name: value for name, value in given.items() if tool.injected[name].kind != "call_id"}
    args = {name: value for name, value in call["args"].items() if name not in tool.injected}

    def arguments(input: object, call_id: str | None) -> object:
        """Validating again would also dump the state that is injected, so it takes a reason."""
        if tool.is_parsed and input == args and not is_replaced(theirs, "_parse_input", "_to_args_and_kwargs"):
            return (), tool.keywords(parsed) | given
        return theirs._to_args_and_kwargs(unasked | input if isinstance(input, dict) else input, call_id)

    if vars(theirs).keys().isdisjoint(_ENTRIES):
        target, call = _twin(theirs, arguments, intercept), call | {"args": deepcopy(args)}
    else:  # A method that is set on the object is bound to it, and would never reach a twin.
        target, call = theirs, call | {"args": deepcopy(args) | unasked}
    if getattr(theirs, "coroutine", None) and not theirs.func:
        return await mode.resolve(target.ainvoke(call, config))
    if getattr(theirs, "coroutine", None) or is_replaced(theirs, "_arun", "ainvoke", "arun"):
        return await mode.method(target, "invoke", call, config)
    return await mode.call(target.invoke, call, config)  # LangChain's own `ainvoke` has only a handful of threads.


def body_of(theirs: Any) -> Callable[..., object]:
    """The function that does the tool's work. A wrapper around LangChain's `_run` still leads to `func`."""
    function = getattr(theirs, "func", None) or getattr(theirs, "coroutine", None)
    owners = (next(cls for cls in type(theirs).__mro__ if name in vars(cls)) for name in ("_run", "_arun"))
    is_called = function and all(owner.__module__.startswith("langchain_core.") for owner in owners)
    return function if is_called else theirs._run  # type: ignore[return-value]


def _for_one_call(name: str) -> property:
    """A copy that is made of a twin has no methods of its own, and so acts as a copy of the tool."""
    return property(lambda twin: getattr(twin, "_methods", {}).get(name) or getattr(super(Twin, twin), name))


class Twin:
    """A tool as one call sees it. It shares the tool's attributes, and has three methods of its own."""

    __slots__ = ()
    _run, _arun, _to_args_and_kwargs = map(_for_one_call, ("_run", "_arun", "_to_args_and_kwargs"))

    def __init_subclass__(cls) -> None:
        """The tool's class is not told of this subclass, which it might register or refuse."""


@lru_cache(maxsize=256)
def _twin_class(cls: type) -> type:
    """It has no fields of its own, so pydantic need not build it."""
    about = {"__slots__": ("_methods",), "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    metaclass: Any = type(cls)
    return ABCMeta.__new__(metaclass, cls.__name__, (Twin, cls), about)  # type: ignore[no-any-return]


def _twin(theirs: Any, arguments: Callable[[object, str | None], object], intercept: Intercept) -> Any:
    @wraps(theirs._run)
    def run(*args: object, **kwargs: object) -> object:
        return drive(intercept(SYNC.call(theirs._run, *args, **kwargs)))

    @wraps(theirs._arun)
    async def arun(*args: object, **kwargs: object) -> object:
        return await intercept(theirs._arun(*args, **kwargs))

    twin: object = object.__new__(_twin_class(theirs.__class__))
    for name in BaseModel.__slots__:
        object.__setattr__(twin, name, getattr(theirs, name))
    object.__setattr__(twin, "_methods", {"_run": run, "_arun": arun, "_to_args_and_kwargs": arguments})
    return twin
