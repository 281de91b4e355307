"""Invoking a LangChain tool as it is at the time of the call. All that is private to LangChain's tools is here."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from copy import copy
from functools import wraps
from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig

from schemakit.engine.tools.tool import Tool
from schemakit.modes import SYNC, Mode, drive

Intercept = Callable[[Awaitable[object]], Coroutine[object, object, object]]
"""Awaits a tool's function, and gives or raises what LangChain and its callbacks are to see."""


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
    theirs, given = (
        tool.target,
        {name: value for name, value in injected.items() if tool.injected[name].kind != "config"},
    )
    args = {name: value for name, value in call["args"].items() if name not in tool.injected}
    if tool.is_parsed and not _is_own(
        theirs, "invoke", "ainvoke", "run", "arun", "_parse_input", "_to_args_and_kwargs"
    ):
        theirs = _twin(theirs, tool.keywords(parsed) | given, intercept)
    else:
        args |= {name: value for name, value in given.items() if tool.injected[name].kind != "call_id"}
    call = call | {"args": args}
    if getattr(theirs, "coroutine", None) and not theirs.func:
        return await mode.resolve(theirs.ainvoke(call, config))
    if getattr(theirs, "coroutine", None) or _is_own(tool.target, "_arun", "ainvoke", "arun"):
        return await mode.method(theirs, "invoke", call, config)
    return await mode.call(theirs.invoke, call, config)  # LangChain's own `ainvoke` has only a handful of threads.


def body_of(theirs: Any) -> Callable[..., object]:
    """The function that does the tool's work."""
    function = getattr(theirs, "func", None) or getattr(theirs, "coroutine", None)
    return function if function and not _is_own(theirs, "_run", "_arun") else theirs._run  # type: ignore[no-any-return]


def _is_own(theirs: object, *methods: str) -> bool:
    """Whether a subclass or a patch has replaced any of these methods."""
    codes = (getattr(getattr(theirs, name), "__code__", None) for name in methods if hasattr(theirs, name))
    return any(code is None or "langchain_core" not in code.co_filename for code in codes)


def _twin(theirs: Any, keywords: dict[str, object], intercept: Intercept) -> Any:
    """A copy that does not validate the arguments again, which would also dump the state that is injected."""

    @wraps(theirs._run)
    def run(*args: object, **kwargs: object) -> object:
        return drive(intercept(SYNC.call(theirs._run, *args, **kwargs)))

    @wraps(theirs._arun)
    async def arun(*args: object, **kwargs: object) -> object:
        return await intercept(theirs._arun(*args, **kwargs))

    twin = copy(theirs)
    vars(twin).update(_run=run, _arun=arun, _to_args_and_kwargs=lambda *_: ((), keywords.copy()))
    return twin
