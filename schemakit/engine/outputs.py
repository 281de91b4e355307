"""An engine's `output_schema`: the tools that carry an answer, or the format that a provider holds its text to."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Union, cast, get_args, get_origin

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, create_model
from pydantic_core import from_json
from typing_extensions import TypeAliasType
from typing_inspection.introspection import is_union_origin

from schemakit.engine.tool_schema.names import unused
from schemakit.engine.tool_schema.references import Inliner
from schemakit.engine.tool_schema.shapes import shapes
from schemakit.engine.tools.tool import BadArguments, Tool, own_doc
from schemakit.errors import SchemaError

FINAL_ANSWER = "Call this with your final answer."
BOX_FIELD = "value"


class Box(BaseModel):
    """The arguments of a tool that carries an answer which is not an object, such as a list."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


class Output:
    """What an engine's answer must be, and how a model gives it."""

    def __init__(self, schema: Any) -> None:
        kinds = {cls.__name__ for cls in type(schema).__mro__}  # Importing LangChain's classes needs its extra.
        strategy = schema if kinds & {"ToolStrategy", "ProviderStrategy", "AutoStrategy"} else None
        schema = strategy.schema if strategy else schema
        options = [str] if schema is None else _options_of(schema)
        self.takes_text = str in options
        """Whether prose is an answer."""
        self.tools = {tool.name: tool for tool in _tools_for([option for option in options if option is not str])}
        self.retries = True
        """Whether the model is asked again after an invalid answer."""
        self.native: Tool | None = None
        """The tool whose arguments the model is to write as its text, if the provider enforces the schema."""
        if "ProviderStrategy" in kinds:
            self._use_provider(strategy)
        elif "ToolStrategy" in kinds:
            self._use_tools(strategy)
        self.annotation = schema
        if isinstance(schema, dict):  # To a state, the answer is a dict that goes by the schema's name.
            self.annotation = cast("Any", TypeAliasType)(next(iter(self.tools)), dict[str, Any])

    def from_text(self, text: str) -> object:
        """The answer in a reply's text, under the provider's format. Raises `BadArguments`."""
        assert self.native is not None
        try:
            data = json.loads(text)
        except ValueError as error:
            raise BadArguments(f"it is not JSON ({error})") from None
        return unboxed(self.native.parse(data))

    def so_far(self, name: str, text: str) -> object:
        """What has arrived of an answer, as JSON data, or None if nothing has. `text` is the start of its JSON."""
        tool = self.tools[name]
        try:
            data = from_json(text, allow_partial="trailing-strings")
        except ValueError:
            return None
        if not isinstance(data, dict) or not data:
            return None
        data = data if self.native else tool.portable.restore(data)
        return data.get(BOX_FIELD) if isinstance(tool.arguments, type) and issubclass(tool.arguments, Box) else data

    def _use_provider(self, strategy: Any) -> None:
        (tool,) = self.tools.values()
        about = {"name": tool.name, "schema": {**tool.json_schema, "title": tool.name}}
        strict = {"strict": True} if strategy.schema_spec.strict else {}
        self.native = replace(tool, response_format={"type": "json_schema", "json_schema": about | strict})
        self.tools[tool.name] = self.native

    def _use_tools(self, strategy: Any) -> None:
        from langchain.agents.structured_output import StructuredOutputValidationError

        handling = strategy.handle_errors
        if isinstance(handling, bool):
            self.retries, handling = handling, None
        elif isinstance(handling, type | tuple):
            self.retries, handling = issubclass(StructuredOutputValidationError, handling), None
        for name, tool in self.tools.items():
            self.tools[name] = replace(tool, receipt=strategy.tool_message_content or tool.receipt, on_error=handling)


def unboxed(parsed: object) -> object:
    return getattr(parsed, BOX_FIELD) if isinstance(parsed, Box) else parsed


def output_tool(schema: Any) -> Tool:
    """The tool that carries an answer, from a class with fields or a JSON schema."""
    if isinstance(schema, dict):
        name, description = schema.get("title", "Answer"), schema.get("description")
    else:
        name, description = output_name(schema), own_doc(_generic_of(schema))
    return Tool(name, description or FINAL_ANSWER, "parse_output", schema, schema)


def output_name(kind: Any) -> str:
    """The class's name. `Page[Item]` is `Page_Item`, since no provider takes brackets."""
    return re.sub(r"[^\w-]+", "_", kind.__name__).rstrip("_")[:64] if "[" in kind.__name__ else str(kind.__name__)


def _generic_of(kind: Any) -> Any:
    about: Mapping[str, Any] = getattr(kind, "__pydantic_generic_metadata__", {})
    return get_origin(kind) or about.get("origin") or kind


def _options_of(schema: Any) -> list[Any]:
    if isinstance(schema, TypeAliasType) or type(schema).__name__ == "TypeAliasType":
        return _options_of(schema.__value__) if is_union_origin(get_origin(schema.__value__)) else [schema]
    if get_origin(schema) is Annotated and all(getattr(mark, "discriminator", None) for mark in get_args(schema)[1:]):
        return _options_of(get_args(schema)[0])
    if is_union_origin(get_origin(schema)):
        return [option for member in get_args(schema) for option in _options_of(member)]
    return [schema]


def _tools_for(options: list[Any]) -> list[Tool]:
    """A tool for each kind of object, and one for all that is left."""
    tools: list[Tool] = []
    rest = []
    for option in options:
        if isinstance(option, dict) or _is_object(option):
            tool = output_tool(option)
            name = unused(tool.name, [each.name for each in tools])
            tools.append(tool if name == tool.name else replace(tool, name=name))
        else:
            rest.append(option)
    if rest:
        name = unused("Answer", [tool.name for tool in tools])
        fields: dict[str, Any] = {BOX_FIELD: (cast("Any", Union)[tuple(rest)], ...)}
        box = create_model(name, __base__=Box, **fields)
        tools.append(Tool(name, FINAL_ANSWER, "parse_output", box, box))
    return tools


def _is_object(kind: Any) -> bool:
    if not (isinstance(kind, type) or get_origin(kind) or hasattr(kind, "__value__") or hasattr(kind, "__supertype__")):
        raise SchemaError(f"output_schema takes a type, a JSON schema or one of LangChain's strategies, not {kind!r}.")
    if get_origin(kind) is Annotated or not isinstance(get_origin(kind) or kind, type):
        return False
    try:
        schema = TypeAdapter(kind).json_schema()
    except PydanticUserError as error:
        raise SchemaError(f"output_schema has a type that a model cannot send: {error}") from error
    if "type" not in schema:
        return all(shape.get("type") == "object" for shape in shapes(Inliner(kind.__name__, schema).inline(schema)))
    return bool(schema["type"] == "object")
