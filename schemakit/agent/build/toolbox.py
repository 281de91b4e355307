"""An agent's tools by name, checked against its state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from typing_extensions import is_typeddict
from typing_inspection.introspection import is_union_origin

from schemakit.engine.engine import Engine, refuse_duplicates
from schemakit.engine.tools.sources import current
from schemakit.engine.tools.tool import Tool
from schemakit.errors import SchemaError, quoted
from schemakit.schema.compose.sources import declarations_of
from schemakit.schema.compose.subtypes import is_narrower
from schemakit.schema.fields import type_name
from schemakit.schema.layout import Layout
from schemakit.schema.markers import Key
from schemakit.schema.prebuilt import ToolMetadata
from schemakit.schema.state import layout_of


@dataclass(frozen=True, eq=False)
class ToolEntry:
    """One of an agent's tools, with the name of the engine that has it."""

    given: Tool
    engine: str

    @property
    def tool(self) -> Tool:
        return current(self.given)

    def metadata(self) -> ToolMetadata:
        tool = self.tool

        def parse(args: Mapping[str, object]) -> dict[str, object]:
            parsed = tool.parse(tool.portable.restore(dict(args)))
            return tool.keywords(parsed) if isinstance(parsed, BaseModel) else dict(parsed)

        fields = layout_of(tool.target.schema).held if tool.route == "agent" else {}
        keys = tuple(name for name, spec in fields.items() if Key in spec.markers)
        return ToolMetadata(tool.description, self.engine, tool.json_schema, parse, keys)


def own_entries(
    name: str, layout: Layout, engines: Mapping[str, Engine[Any]], main: str | None, extra: Sequence[Tool]
) -> dict[str, ToolEntry]:
    """The tools that need no parent. Whatever is wrong with them, or with the inherited names, is refused here."""
    found: list[ToolEntry] = []
    for label, engine in engines.items():
        # An agent parses only its own engine's output, and a tool that two engines share is one tool.
        tools = [tool for tool in engine.tools if tool.route != "parse_output" or main in (label, None)]
        known = {(entry.tool.name, id(entry.tool.target)) for entry in found}
        found += [ToolEntry(tool, label) for tool in tools if (tool.name, id(tool.target)) not in known]
    found += [ToolEntry(tool, main or "") for tool in extra]
    inherited = {tool for engine in engines.values() for tool in engine.inherited_tools}
    refuse_duplicates([*(entry.tool.name for entry in found), *inherited], f"tools of {name!r}")
    for entry in found:
        check_state_parameter(entry.tool, layout)
    return {entry.tool.name: entry for entry in found}


def wanted_state(annotation: object) -> Any:
    """The class that a `state` parameter asks for, or None if any state will do."""
    if is_union_origin(get_origin(annotation)):
        options = [option for option in get_args(annotation) if option is not type(None)]
        return wanted_state(options[0]) if len(options) == 1 else None
    is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel) and annotation is not BaseModel
    return annotation if is_model or is_typeddict(annotation) or hasattr(annotation, "__dataclass_fields__") else None


def check_state_parameter(tool: Tool, layout: Layout) -> None:
    """Refuse a tool that would read a field which the state does not have."""
    for injection in tool.injected.values():
        if injection.kind == "injected_state" and injection.field and injection.field not in layout.fields:
            raise SchemaError(f"tool {tool.name!r} injects {injection.field!r}, which {layout.name} does not have.")
        if injection.kind != "state":
            continue
        if (wanted := wanted_state(injection.annotation)) is None or wanted in layout.cls.__mro__:
            continue
        needs = declarations_of(wanted)
        if missing := [spec.name for spec in needs if spec.name not in layout.fields]:
            raise SchemaError(
                f"tool {tool.name!r} takes a {wanted.__name__}, but {layout.name} lacks {quoted(missing)}. "
                f"Pass state={wanted.__name__}, or add the fields."
            )
        for spec in needs:
            if not is_narrower(found := layout.fields[spec.name].annotation, spec.annotation):
                both = f"{type_name(spec.annotation)} for tool {tool.name!r} and {type_name(found)} in {layout.name}"
                raise SchemaError(f"{spec.name!r} is {both}. Make them agree.")
