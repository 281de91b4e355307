"""One description for every kind of tool: its name, its route, its arguments and what it wants injected."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import to_json

from schemakit.engine.injection import Injection, injection_for
from schemakit.engine.portable import Portable, check_tool_name, portable
from schemakit.errors import SchemaError, path_of, problems

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

Route = Literal["function", "langchain_tool", "pydantic_tool", "parse_output", "agent"]


class Update:
    """What a tool returns to write to the state: `Update("Recorded.", findings=[finding])`."""

    __slots__ = ("content", "fields")

    def __init__(self, content: Any, /, **fields: Any) -> None:
        self.content = content
        self.fields = fields

    def __repr__(self) -> str:
        return f"Update({self.content!r}, fields={list(self.fields)})"


class BadArguments(ValueError):
    """A call's arguments do not fit the tool."""


@dataclass(frozen=True, eq=False, repr=False)
class Tool:
    name: str
    description: str
    route: Route
    target: Any
    """What the user passed: a function, a LangChain tool, a class or an agent."""
    arguments: Any
    """The type that validates the arguments, or their JSON schema."""
    injected: Mapping[str, Injection] = field(default_factory=dict)
    function: Callable[..., Any] | None = None
    """Set if the tool runs by calling this with the validated arguments."""
    return_direct: bool = False

    def __post_init__(self) -> None:
        check_tool_name(self.name)
        try:
            _ = self.portable
        except PydanticUserError as error:
            raise SchemaError(f"tool {self.name!r} has an argument that a model cannot send: {error}") from error

    def __repr__(self) -> str:
        return f"Tool({self.name!r}, route={self.route!r})"

    @cached_property
    def json_schema(self) -> dict[str, Any]:
        return self.arguments if isinstance(self.arguments, dict) else self._adapter.json_schema()

    @cached_property
    def portable(self) -> Portable:
        return portable(self.name, self.json_schema)

    @cached_property
    def definition(self) -> dict[str, Any]:
        """The tool as a model is shown it, in the form that every LangChain client takes."""
        about = {"name": self.name, "description": self.description or self.name, "parameters": self.portable.schema}
        return {"type": "function", "function": about}

    def parse(self, args: Mapping[str, Any]) -> Any:
        """Validate arguments against the tool's own model. Raises `BadArguments`."""
        if isinstance(self.arguments, dict):
            if errors := [f"{path_of(e.path) or 'arguments'}: {e.message}" for e in self._checker.iter_errors(args)]:
                raise BadArguments("; ".join(errors[:10]))
            return args
        try:
            if _is_json(args):  # JSON rules let a strict model take a list for a tuple, or a string for a date.
                return self._adapter.validate_json(to_json(args))
            return self._adapter.validate_python(args)
        except ValidationError as error:
            raise BadArguments(problems(error)) from None

    def keywords(self, parsed: BaseModel) -> dict[str, Any]:
        """The validated arguments under the function's parameter names."""
        values = {**parsed.__dict__, **(parsed.__pydantic_extra__ or {})}
        return {name.removeprefix(_SAFE): value for name, value in values.items() if name not in self.injected}

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.arguments)

    @cached_property
    def _checker(self) -> Any:
        from jsonschema import Draft202012Validator, validators
        from referencing import Registry

        # An empty registry keeps a `$ref` from being fetched over the network.
        kind = validators.validator_for(self.arguments, default=Draft202012Validator)
        return kind(self.arguments, registry=Registry())


_SAFE = "argument__"
_HIDDEN = SkipJsonSchema[Any]


def as_tool(thing: Any) -> Tool:
    """Describe a function, a LangChain tool, or a pydantic class with `__call__`."""
    from langchain_core.tools import BaseTool

    if isinstance(thing, Tool):
        return thing
    if isinstance(thing, BaseTool):
        return _from_langchain(thing)
    if isinstance(thing, type) and issubclass(thing, BaseModel):
        return _from_class(thing)
    if callable(thing) and not isinstance(thing, type):
        return _from_function(thing)
    raise SchemaError(
        f"{thing!r} is not a tool. Pass a function, a LangChain tool, or a pydantic class with __call__; "
        "an agent goes in subagents=."
    )


def output_tool(schema: type) -> Tool:
    description = _own_doc(schema) or "Call this with your final answer."
    return Tool(schema.__name__, description, "parse_output", schema, schema)


def arguments_model(name: str, fields: Mapping[str, tuple[Any, Any]], *, open_ended: bool = False) -> type[BaseModel]:
    """A model of `name: (annotation, default)` pairs, which may use names that pydantic keeps for itself."""
    safe: dict[str, Any] = {}
    for parameter, (annotation, default) in fields.items():
        if parameter.startswith("_") or hasattr(BaseModel, parameter):
            safe[_SAFE + parameter] = (Annotated[annotation, Field(alias=parameter)], default)
        else:
            safe[parameter] = (annotation, default)
    config = ConfigDict(extra="allow" if open_ended else "forbid", protected_namespaces=(), defer_build=True)
    return create_model(name, __config__=config, **safe)


def _from_function(function: Callable[..., Any]) -> Tool:
    inner = function.func if isinstance(function, partial) else function
    name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    bound = function.keywords if isinstance(function, partial) else {}
    hints = _hints(inner if inspect.isroutine(inner) else type(inner).__call__, name)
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
            fields[parameter.name] = (annotation, ... if parameter.default is parameter.empty else parameter.default)
    model = arguments_model(name, fields, open_ended=open_ended)
    return Tool(name, inspect.getdoc(inner) or "", "function", function, model, injected, function)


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
    return Tool(name, _own_doc(model), "pydantic_tool", model, model, injected)


def _from_langchain(tool: BaseTool) -> Tool:
    from langchain_core.tools import StructuredTool
    from langchain_core.tools import Tool as SingleInputTool
    from langchain_core.utils.function_calling import convert_to_openai_function

    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
    hints = _hints(function, tool.name) if inspect.isroutine(function) else {}
    model: Any = tool.args_schema if isinstance(tool.args_schema, dict) else tool.get_input_schema()
    is_model = isinstance(model, type) and issubclass(model, BaseModel)
    if is_model:
        hints = {name: info.rebuild_annotation() for name, info in model.model_fields.items()} | hints
    found = {name: injection_for(name, hint, foreign=True) for name, hint in hints.items() if name != "return"}
    injected = {name: injection for name, injection in found.items() if injection}
    if isinstance(tool, SingleInputTool) and tool.args_schema is None:
        model = arguments_model(tool.name, {"tool_input": (str, ...)})
    elif is_model and (hidden := injected.keys() & model.model_fields.keys()):
        blanks: dict[str, Any] = dict.fromkeys(hidden, (_HIDDEN, None))
        model = create_model(model.__name__, __base__=model, **blanks)
    elif not is_model and not isinstance(model, dict):
        model = convert_to_openai_function(tool)["parameters"]
    # A tool that only wraps a function is called as one, which spares it a second validation.
    bare = (
        is_model
        and type(tool) is StructuredTool
        and not (tool.func and tool.coroutine)
        and tool.response_format == "content"
        and not (tool.callbacks or tool.tags or tool.metadata or tool.handle_tool_error or tool.handle_validation_error)
        and function is not None
        and set(inspect.signature(function).parameters) == {*model.model_fields, *injected}
    )
    direct = function if bare else None
    return Tool(tool.name, tool.description, "langchain_tool", tool, model, injected, direct, tool.return_direct)


def _hints(function: Any, name: str) -> dict[str, Any]:
    try:
        return get_type_hints(function, include_extras=True)
    except NameError as error:
        raise SchemaError(
            f"tool {name!r} has an annotation that cannot be resolved: {error}. Define it at module level."
        ) from error


def _own_doc(cls: type) -> str:
    return inspect.cleandoc(vars(cls).get("__doc__") or "")


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is str:
        return value.isascii() or not any("\ud800" <= character <= "\udfff" for character in value)
    return value is None or type(value) in (int, float, bool)
