"""One description for every kind of tool: its name, its route, its arguments and what it wants injected."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal

from langchain_core.messages.tool import ToolOutputMixin
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic_core import to_json

from schemakit.engine.tool_schema.names import check_tool_name
from schemakit.engine.tool_schema.portable import Portable, portable
from schemakit.engine.tool_schema.references import Inliner
from schemakit.engine.tool_schema.slips import forgiving
from schemakit.engine.tools.injection import Injection
from schemakit.errors import SchemaError, path_of, problems

Route = Literal["function", "langchain_tool", "pydantic_tool", "parse_output", "agent"]


class Update(ToolOutputMixin):
    """What a tool returns to write to the state: `Update("Recorded.", findings=[finding])`.

    Args:
        content: The tool's result, which the model gets.
        **fields: The writes, which are validated and go through the fields' reducers.
    """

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
    """Anything that a model can call, with the means to validate its arguments."""

    name: str
    description: str
    route: Route
    target: Any
    """What the user passed: a function, a LangChain tool, a class or an agent."""
    arguments: Any
    """The type that validates the arguments, or their JSON schema."""
    injected: Mapping[str, Injection] = field(default_factory=dict)
    is_parsed: bool = True
    """False for a LangChain tool that reads its input in a way of its own."""
    return_direct: bool = False
    receipt: str = "Accepted."
    """For an output, the result that the model is given."""
    on_error: str | Callable[[Exception], str] | None = None
    """What to say of invalid arguments, in place of the list of their faults."""
    response_format: Mapping[str, Any] | None = None
    """For an output that the provider enforces, what is sent in place of the tool."""
    read_from: tuple[object, ...] = ()
    """For a LangChain tool, the settings that it had when it was described."""

    def __post_init__(self) -> None:
        check_tool_name(self.name)
        try:
            _ = self.portable
        except PydanticUserError as error:
            raise SchemaError(f"tool {self.name!r} has an argument that a model cannot send: {error}") from error

    def __repr__(self) -> str:
        return f"Tool({self.name!r}, route={self.route!r})"

    def standing_for(self, target: object) -> "Tool":
        """A copy with a target. Unlike `replace`, this keeps the schemas that have been made."""
        object.__setattr__(twin := copy(self), "target", target)
        return twin

    @cached_property
    def json_schema(self) -> dict[str, Any]:
        return self.arguments if isinstance(self.arguments, dict) else self._adapter.json_schema()

    @cached_property
    def portable(self) -> Portable:
        form, schema = portable(self.name, self.json_schema), self.json_schema
        return replace(form, restore=forgiving(form.restore, form.schema, Inliner(self.name, schema).inline(schema)))

    @cached_property
    def definition(self) -> Any:
        """The tool as a model is shown it."""
        return self.shown_as(self.target if self.route == "langchain_tool" else None)

    def shown_as(self, theirs: Any) -> Any:
        """The portable schema, under the name, description and provider's options of a LangChain tool."""
        name, description = (self.name, self.description) if theirs is None else (theirs.name, theirs.description)
        about: dict[str, Any] = {"name": name, "description": description or name}
        if theirs is not None and is_freeform(theirs):
            return theirs
        if theirs is not None and theirs.extras:  # Clients read these only from a tool object.
            from langchain_core.tools import StructuredTool

            return StructuredTool(**about, args_schema=self.portable.schema, extras=theirs.extras)
        return {"type": "function", "function": about | {"parameters": self.portable.schema}}

    def parse(self, args: Mapping[str, Any]) -> Any:
        """Validate arguments against the tool's own model. Raises `BadArguments`."""
        if self.injected and self.route == "langchain_tool":  # As in `create_agent`, these are ignored.
            args = {name: value for name, value in args.items() if name not in self.injected}
        if isinstance(self.arguments, dict):
            if errors := [f"{path_of(e.path) or 'arguments'}: {e.message}" for e in self._checker.iter_errors(args)]:
                raise self._refusal(ValueError(text := "; ".join(errors[:10])), text)
            return args
        try:
            if _is_json(args):  # JSON rules let a strict model take a list for a tuple, or a string for a date.
                return self._adapter.validate_json(to_json(args))
            return self._adapter.validate_python(args)
        except ValidationError as error:
            raise self._refusal(error, problems(error)) from None

    def _refusal(self, error: Exception, faults: str) -> BadArguments:
        own = self.on_error or getattr(self.target, "handle_validation_error", None)
        return BadArguments(own(error) if callable(own) else own if isinstance(own, str) else faults)

    def keywords(self, parsed: Any) -> dict[str, Any]:
        """The validated arguments under the function's parameter names."""
        values = parsed if isinstance(parsed, dict) else {**parsed.__dict__, **(parsed.__pydantic_extra__ or {})}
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
        match = kind.VALIDATORS["pattern"]

        def pattern(*args: Any) -> Any:
            with suppress(re.error):  # JavaScript's patterns, such as \p{L}, are left to the tool.
                yield from match(*args)

        lenient = validators.extend(kind, {"pattern": pattern})  # type: ignore[no-untyped-call]
        return lenient(self.arguments, registry=Registry())


_SAFE = "argument__"


def is_freeform(theirs: Any) -> bool:
    """Whether a LangChain tool is one of OpenAI's custom tools, which take text and have no schema."""
    return bool(theirs.metadata and theirs.metadata.get("type") == "custom_tool")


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


def own_doc(cls: type) -> str:
    return inspect.cleandoc(vars(cls).get("__doc__") or "")


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is str:
        return value.isascii() or not any("\ud800" <= character <= "\udfff" for character in value)
    return value is None or type(value) in (int, float, bool)
