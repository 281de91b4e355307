"""Reading a `Tool` out of a function, a pydantic class or a LangChain tool."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import SkipJsonSchema

from schemakit.engine.tools.injection import Injection, injection_for
from schemakit.engine.tools.tool import Tool, arguments_model, is_freeform, own_doc
from schemakit.errors import SchemaError

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

_HIDDEN = SkipJsonSchema[Any]
_ENTRANCES = ("invoke", "ainvoke", "run", "arun", "_parse_input", "_to_args_and_kwargs")
OPTIONS = ("callbacks", "tags", "metadata", "verbose", "handle_tool_error")
"""With `response_format`, the settings of a LangChain tool that act around its function."""


def as_tool(thing: Any) -> Tool:
    """Describe a function, a LangChain tool, or a pydantic class with `__call__`."""
    from langchain_core.tools import BaseTool

    if isinstance(thing, Tool):
        return thing
    if isinstance(thing, BaseTool):
        return _from_langchain(thing)
    if isinstance(thing, type) and issubclass(thing, BaseTool):
        raise SchemaError(f"{thing.__name__} is a class of LangChain tools. Did you mean {thing.__name__}()?")
    if isinstance(thing, type) and issubclass(thing, BaseModel):
        return _from_class(thing)
    if callable(thing) and not isinstance(thing, type):
        return _from_function(thing)
    raise SchemaError(
        f"{thing!r} is not a tool. Pass a function, a LangChain tool, or a pydantic class with __call__; "
        "an agent goes in subagents=."
    )


def _from_function(function: Callable[..., Any]) -> Tool:
    inner = function.func if isinstance(function, partial) else function
    name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    bound = function.keywords if isinstance(function, partial) else {}
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise SchemaError(f"tool {name!r} yields, but a call has one result. Return a list.")
    hints = _hints(function, name)
    fields, injected, open_ended = {}, {}, False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise SchemaError(f"tool {name!r} takes {parameter.name!r} by position; a model passes arguments by name.")
        annotation = hints.get(parameter.name, Any)
        if parameter.kind is parameter.VAR_KEYWORD:
            open_ended = True
        elif parameter.name in bound:
            continue
        elif injection := injection_for(parameter.name, annotation):
            injected[parameter.name] = injection
        else:
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[parameter.name] = (_described(annotation), default)
    injected |= dict.fromkeys(bound, Injection("unfilled"))  # Nor may a model replace one through **kwargs.
    model = arguments_model(name, fields, open_ended=open_ended)
    about = vars(function).get("__doc__") if isinstance(function, partial) else None
    about = about or inspect.getdoc(inner) or _routine(inner).__doc__ or ""
    return Tool(name, inspect.cleandoc(about), "function", function, model, injected, function)


def _described(annotation: Any) -> Any:
    """As in LangChain, a string in `Annotated` describes the parameter."""
    marks = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    text = next((mark for mark in marks if isinstance(mark, str)), None)
    return Annotated[annotation, Field(description=text)] if text else annotation


def _from_class(model: type[BaseModel]) -> Tool:
    name = model.__name__
    if not any("__call__" in vars(base) for base in model.__mro__):
        raise SchemaError(f"tool {name!r} has no __call__. Add one, or pass the class as output_schema=.")
    hints = _hints(model.__call__, name)
    injected = {}
    for parameter in list(inspect.signature(model.__call__).parameters)[1:]:
        if not (injection := injection_for(parameter, hints.get(parameter, Any))):
            raise SchemaError(f"{name}.__call__ takes {parameter!r}. Make it a field, so that the model can send it.")
        injected[parameter] = injection
    return Tool(name, own_doc(model), "pydantic_tool", model, model, injected)


def _from_langchain(tool: BaseTool) -> Tool:
    """Where it can be, the tool's function is called with validated arguments.

    LangChain's own `invoke` would validate them again, and dump whatever state is injected among them.
    """
    from langchain_core.tools import Tool as SingleInputTool
    from langchain_core.utils.function_calling import convert_to_openai_function

    function, coroutine = _bodies(tool)
    body = function or coroutine
    model: Any = tool.args_schema if isinstance(tool.args_schema, dict) else tool.get_input_schema()
    is_model = isinstance(model, type) and issubclass(model, BaseModel)
    fields = {name: info.rebuild_annotation() for name, info in model.model_fields.items()} if is_model else {}
    hints = [*fields.items(), *(_hints(body, tool.name).items() if body else ())]
    injected = {name: found for name, hint in hints if (found := injection_for(name, hint, foreign=True))}
    if isinstance(tool, SingleInputTool) and tool.args_schema is None:
        model = arguments_model(tool.name, {"__arg1" if is_freeform(tool) else "tool_input": (str, ...)})
    elif hidden := injected.keys() & fields.keys():
        blanks: dict[str, Any] = dict.fromkeys(hidden, (_HIDDEN, None))
        model = create_model(model.__name__, __base__=model, **blanks)
    elif not is_model and not isinstance(model, dict):
        model = convert_to_openai_function(tool)["parameters"]
    about = partial(Tool, tool.name, tool.description, "langchain_tool", tool, model, return_direct=tool.return_direct)
    signatures = {tuple(inspect.signature(each).parameters) for each in (function, coroutine) if each}
    has_own_ways = len(signatures) != 1 or _has_own_entrance(tool) or fields.keys() & {"args", "kwargs", "v__args"}
    if has_own_ways or not (is_model or isinstance(tool.args_schema, dict)):
        return about(injected)
    managers = {"run_manager", "callbacks"}.intersection(*signatures) - fields.keys()
    injected |= dict.fromkeys(managers, Injection("unfilled"))
    bare = tool.response_format == "content" and not managers and not any(getattr(tool, name) for name in OPTIONS)
    return about(injected, body, coroutine, bare)


def _bodies(tool: Any) -> tuple[Any, Any]:
    """The sync and async functions that do a LangChain tool's work."""
    if hasattr(tool, "func") and hasattr(tool, "coroutine") and not _overrides(tool, "_run", "_arun"):
        return tool.func, tool.coroutine
    return tool._run, tool._arun if _overrides(tool, "_arun") else None


def _has_own_entrance(tool: BaseTool) -> bool:
    from langchain_core.tools import Tool as SingleInputTool

    return isinstance(tool, SingleInputTool) or _overrides(tool, *_ENTRANCES)


def _overrides(tool: BaseTool, *methods: str) -> bool:
    return any(not getattr(tool, name).__module__.startswith("langchain_core.tools.") for name in methods)


def _routine(function: Any) -> Any:
    """The function that a partial, a decorator or a callable object stands for."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _routine(function.func)
    return function if inspect.isroutine(function) else type(function).__call__


def _hints(function: Any, name: str) -> dict[str, Any]:
    """The annotations of the parameters. That of the result may be known only to a type checker."""
    routine = _routine(function)
    given = {key: hint for key, hint in getattr(routine, "__annotations__", {}).items() if key != "return"}
    try:
        holder = SimpleNamespace(__annotations__=given)
        return get_type_hints(holder, getattr(routine, "__globals__", {}), include_extras=True)
    except NameError as error:
        raise SchemaError(
            f"tool {name!r} has an annotation that cannot be resolved: {error}. Define it at module level."
        ) from error
