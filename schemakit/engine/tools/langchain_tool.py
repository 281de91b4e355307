"""Invoking a LangChain tool as it is at the time of the call. With `twins`, it has their private names."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from copy import deepcopy
from functools import partial, wraps
from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig

from schemakit.engine.replaced import is_replaced
from schemakit.engine.tools.tool import Tool
from schemakit.engine.tools.twins import Methods, as_usual, for_one_call, for_started_call, without_twin
from schemakit.modes import ASYNC, SYNC, Mode, drive

Intercept = Callable[[Awaitable[object]], Coroutine[object, object, object]]
"""Awaits a tool's function, and gives or raises what LangChain and its callbacks are to see."""

Instead = Callable[[Mode, Callable[[], Awaitable[object]]], Coroutine[object, object, object]]
"""Runs in place of a tool's function, which it may call."""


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
    theirs = without_twin(tool.target)
    given = {name: value for name, value in injected.items() if tool.injected[name].kind != "config"}
    unasked = {name: value for name, value in given.items() if tool.injected[name].kind != "call_id"}
    args = {name: value for name, value in call["args"].items() if name not in tool.injected}

    def arguments(input: object, call_id: str | None) -> object:
        """Validating again would also dump the state that is injected, so it takes a reason."""
        if tool.is_parsed and input == args and not is_replaced(theirs, "_parse_input", "_to_args_and_kwargs"):
            return (), tool.keywords(parsed) | given
        return theirs._to_args_and_kwargs(unasked | input if isinstance(input, dict) else input, call_id)

    call = call | {"args": deepcopy(args)}
    with for_one_call(tool.target, _methods(theirs, arguments, intercept)) as target:
        if getattr(theirs, "coroutine", None) and not theirs.func:
            return await mode.resolve(target.ainvoke(call, config))
        if getattr(theirs, "coroutine", None) or is_replaced(theirs, "_arun", "ainvoke", "arun"):
            return await mode.method(target, "invoke", call, config)
        return await mode.call(target.invoke, call, config)  # LangChain's own `ainvoke` has only a handful of threads.


def take_over(tool: Any, edit: Callable[[Any], object], instead: Instead) -> None:
    """From a callback that hears a tool start, change that one call: its input, and what runs once that is valid."""
    theirs = without_twin(tool)
    usual_run, usual_arun, usual_arguments = theirs._run, theirs._arun, theirs._to_args_and_kwargs

    def arguments(input: object, call_id: str | None) -> object:
        try:
            return usual_arguments(edit(input), call_id)
        except BaseException:
            give_back()
            raise

    @wraps(usual_run)
    def run(*args: object, **kwargs: object) -> object:
        give_back()
        return drive(instead(SYNC, partial(SYNC.call, usual_run, *args, **kwargs)))

    @wraps(usual_arun)
    def arun(*args: object, **kwargs: object) -> object:
        give_back()
        return instead(ASYNC, partial(usual_arun, *args, **kwargs))

    give_back = for_started_call(tool, {"_run": run, "_arun": arun, "_to_args_and_kwargs": arguments})


def body_of(theirs: Any) -> Callable[..., object]:
    """The function that does the tool's work. A wrapper around LangChain's `_run` still leads to `func`."""
    theirs = without_twin(theirs)
    function = getattr(theirs, "func", None) or getattr(theirs, "coroutine", None)
    owners = (next(cls for cls in type(theirs).__mro__ if name in vars(cls)) for name in ("_run", "_arun"))
    is_called = function and all(owner.__module__.startswith("langchain_core.") for owner in owners)
    return function if is_called else theirs._run  # type: ignore[return-value]


def _methods(theirs: Any, arguments: Callable[[object, str | None], object], intercept: Intercept) -> Methods:
    @wraps(theirs._run)
    def run(*args: object, **kwargs: object) -> object:
        with as_usual():
            return drive(intercept(SYNC.call(theirs._run, *args, **kwargs)))

    @wraps(theirs._arun)
    async def arun(*args: object, **kwargs: object) -> object:
        with as_usual():
            return await intercept(theirs._arun(*args, **kwargs))

    return {"_run": run, "_arun": arun, "_to_args_and_kwargs": arguments}
