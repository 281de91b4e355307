"""Reading a `Tool` out of a function, a pydantic class or a LangChain tool."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin
from weakref import WeakKeyDictionary, finalize

from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import SkipJsonSchema

from schemakit.engine.tools.injection import Injection, injection_for
from schemakit.engine.tools.langchain_tool import body_of
from schemakit.engine.tools.tool import Tool, arguments_model, is_freeform, own_doc
from schemakit.errors import SchemaError
from schemakit.signatures import parameter_hints, signature_of

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

_HIDDEN = SkipJsonSchema[Any]
_latest: WeakKeyDictionary[Tool, Tool] = WeakKeyDictionary()
_descriptions: dict[int, tuple[object, Tool]] = {}
"""For each living LangChain tool by its id, what was last read from it, and the description that came of that."""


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


def current(tool: Tool) -> Tool:
    """The tool, described again if it is LangChain's and has been given another schema or description since."""
    if not tool.read_from or tool.read_from == (settings := _settings_of(tool.target)):
        return tool
    if (latest := _latest.get(tool)) is None or latest.read_from != settings:
        latest = _latest[tool] = _from_langchain(tool.target)
    return latest


def _from_function(function: Callable[..., Any]) -> Tool:
    inner = function.func if isinstance(function, partial) else function
    name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    bound = function.keywords if isinstance(function, partial) else {}
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise SchemaError(f"tool {name!r} yields, but a call has one result. Return a list.")
    hints = _hints(function, name)
    fields, injected, open_ended = {}, {}, False
    for parameter in signature_of(function).parameters.values():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise SchemaError(f"tool {name!r} takes {parameter.name!r} by position; a model passes arguments by name.")
        is_plain = parameter.name == "state" and isinstance(parameter.default, str | int)  # As in `state="open"`.
        annotation = hints.get(parameter.name, type(parameter.default) if is_plain else Any)
        if parameter.kind is parameter.VAR_KEYWORD:
            open_ended = True
        elif parameter.kind is parameter.VAR_POSITIONAL or parameter.name in bound:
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
    return Tool(name, inspect.cleandoc(about), "function", function, model, injected)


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
    _, *parameters = signature_of(model.__call__).parameters.values()
    for parameter in (each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)):
        if not (injection := injection_for(parameter, hints.get(parameter, Any))):
            raise SchemaError(f"{name}.__call__ takes {parameter!r}. Make it a field, so that the model can send it.")
        injected[parameter] = injection
    return Tool(name, own_doc(model), "pydantic_tool", model, model, injected)


def _from_langchain(tool: BaseTool) -> Tool:
    """Making the schemas is slow, so agents that are built for each request share them."""
    from langchain_core.tools import BaseTool

    parameters = _hints(body_of(tool), tool.name)
    if type(tool).get_input_schema is not BaseTool.get_input_schema:  # It may give another schema each time.
        return _description_of(tool, parameters).standing_for(tool)
    content = repr(getattr(tool.args_schema, "model_fields", tool.args_schema))
    read = tool.name, is_freeform(tool), parameters, _settings_of(tool), content
    if (known := _descriptions.get(id(tool))) is None:
        finalize(tool, _descriptions.pop, id(tool), None)
    if known is None or known[0] != read:
        known = _descriptions[id(tool)] = read, _description_of(tool, parameters)
    return known[1].standing_for(tool)


def _description_of(tool: BaseTool, parameters: dict[str, Any]) -> Tool:
    """It has no target, and so does not keep the tool alive."""
    from langchain_core.tools import Tool as SingleInputTool
    from langchain_core.utils.function_calling import convert_to_openai_function

    model: Any = tool.args_schema if isinstance(tool.args_schema, dict) else tool.get_input_schema()
    is_model = isinstance(model, type) and issubclass(model, BaseModel)
    fields = {name: info.rebuild_annotation() for name, info in model.model_fields.items()} if is_model else {}
    hints = [*fields.items(), *parameters.items()]
    injected = {name: found for name, hint in hints if (found := injection_for(name, hint, foreign=True))}
    if isinstance(tool, SingleInputTool) and tool.args_schema is None:
        model = arguments_model(tool.name, {"__arg1" if is_freeform(tool) else "tool_input": (str, ...)})
    elif hidden := injected.keys() & fields.keys():
        blanks: dict[str, Any] = dict.fromkeys(hidden, (_HIDDEN, None))
        model = create_model(model.__name__, __base__=model, **blanks)
    elif not is_model and not isinstance(model, dict):
        model = convert_to_openai_function(tool)["parameters"]
    is_parsed = (is_model or isinstance(tool.args_schema, dict)) and not isinstance(tool, SingleInputTool)
    is_parsed &= not fields.keys() & {"args", "kwargs", "v__args"}
    if is_parsed and is_model and _drops_strays(model):
        model = create_model(model.__name__, __base__=model, __doc__=model.__doc__, __cls_kwargs__={"extra": "forbid"})
    return Tool(
        tool.name,
        tool.description,
        "langchain_tool",
        None,
        model,
        injected,
        is_parsed,
        tool.return_direct,
        read_from=_settings_of(tool),
    )


def _drops_strays(model: type[BaseModel]) -> bool:
    """Whether unknown arguments would be ignored though nobody chose that, so that a misspelt one gets its default."""
    validators = model.__pydantic_decorators__.model_validators.values()
    reads_raw = any(each.info.mode != "after" for each in validators) or model.__pydantic_custom_init__
    return "extra" not in model.model_config and not reads_raw and not model.__pydantic_root_model__


def _settings_of(tool: BaseTool) -> tuple[object, ...]:
    return tool.args_schema, tool.description, tool.return_direct, tool.extras


def _routine(function: Any) -> Any:
    """The function that a partial, a decorator or a callable object stands for."""
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _routine(function.func)
    return function if inspect.isroutine(function) else type(function).__call__


def _hints(function: Any, name: str) -> dict[str, Any]:
    try:
        return parameter_hints(_routine(function))
    except NameError as error:
        raise SchemaError(
            f"tool {name!r} has an annotation that cannot be resolved: {error}. Define it at module level."
        ) from error
