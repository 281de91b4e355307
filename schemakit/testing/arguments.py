"""The arguments that a model might send to a tool."""

from collections.abc import Mapping
from typing import Any

from hypothesis import strategies as st
from pydantic_core import to_jsonable_python

from schemakit.engine.tool_schema.references import Inliner
from schemakit.engine.tools.tool import Tool
from schemakit.testing.scalars import ANYTHING, WORDS, Strategy, Unknown
from schemakit.testing.values import json_of


def arguments_of(tool: Tool) -> Strategy:
    """JSON that fits the tool's schema and, unless a few draws in a row all fail them, its validators too."""
    fitting = _fitting(tool)

    @st.composite
    def arguments(draw: st.DrawFn) -> Any:
        for _ in range(5):
            if if_valid(tool, args := draw(fitting)) is not None:
                break
        return args

    return arguments()


def if_valid(tool: Tool, args: dict[str, Any]) -> dict[str, Any] | None:
    try:
        tool.parse(args)
    except Exception:
        return None
    return args


def _fitting(tool: Tool) -> Strategy:
    if isinstance(tool.arguments, dict):
        return _from_json_schema(tool)
    try:
        drawn = json_of(tool.arguments)
    except Unknown:
        return _from_json_schema(tool)
    objects = drawn.map(to_jsonable_python).filter(lambda args: isinstance(args, dict))
    return objects.map(lambda args: {name: value for name, value in args.items() if name not in tool.injected})


def spoiled(arguments: Strategy) -> Strategy:
    """Arguments with one of a model's mistakes: a value of any type, a key left out, or a key made up."""

    def spoil(args: Mapping[str, Any], at: int, mistake: str, key: str, value: Any) -> dict[str, Any]:
        if mistake == "extra" or not args:
            return {**args, key: value}
        victim = list(args)[at % len(args)]
        return {**args, victim: value} if mistake == "wrong" else {k: v for k, v in args.items() if k != victim}

    mistakes = st.sampled_from(["wrong", "missing", "extra"])
    return st.builds(spoil, arguments, st.integers(0, 7), mistakes, WORDS, ANYTHING)


def _from_json_schema(tool: Tool) -> Strategy:
    from hypothesis_jsonschema import from_schema

    unfolded = Inliner(tool.name, tool.json_schema).inline(tool.json_schema)
    return from_schema({"type": "object", "additionalProperties": False, **_without_references(unfolded)})


def _without_references(schema: Any) -> Any:
    """`from_schema` cannot follow a recursive reference, so nothing is allowed where one is left."""
    if isinstance(schema, dict):
        is_reference = isinstance(schema.get("$ref"), str)
        return {"not": {}} if is_reference else {key: _without_references(part) for key, part in schema.items()}
    return list(map(_without_references, schema)) if isinstance(schema, list) else schema
