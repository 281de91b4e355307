"""Models, dataclasses and typed dicts: reading their fields, and drawing those until they are valid together."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from hypothesis import reject, strategies as st
from pydantic import ValidationError

from schemakit.errors import SchemaError, problems
from schemakit.testing.scalars import Node, Strategy

_REDRAWS = 8
_HOPELESS = 30
"""Rejected examples before a record is given up. Hypothesis gives up at 50, and would not say on what."""


def records(
    name: str, fields: Mapping[Any, Strategy], optional: Collection[Any], build: Callable[[dict[Any, Any]], Any]
) -> Strategy:
    """`build` on drawn fields. When it refuses, only the fields that it blames are drawn again."""
    if any(strategy.is_empty and field not in optional for field, strategy in fields.items()):
        return st.nothing()
    fields = {field: strategy for field, strategy in fields.items() if not strategy.is_empty}
    is_given, rejected, ever_built = st.booleans(), 0, False

    @st.composite
    def record(draw: st.DrawFn) -> Any:
        nonlocal rejected, ever_built
        drawn: dict[str, Any] = {}
        blamed: Collection[str] = fields
        for _ in range(_REDRAWS):
            for field in blamed:
                drawn.pop(field, None)
                if field not in optional or draw(is_given):
                    drawn[field] = draw(fields[field])
            try:
                built, ever_built = build(unshared(drawn)), True
                return built
            except Exception as error:
                refusal = error
            found = refusal.errors() if isinstance(refusal, ValidationError) else ()
            places = {each["loc"][0] for each in found if each["loc"]}
            blamed = [field for field in fields if field in places] or fields
        rejected += 1
        if rejected >= _HOPELESS and not ever_built:
            reason = problems(refusal) if isinstance(refusal, ValidationError) else repr(refusal)
            raise SchemaError(
                f"no valid {name} was drawn ({reason}). Give the field a strategy that meets its validators, as in "
                f"states(State, {next(iter(blamed), 'field')}=...), or use st.register_type_strategy({name}, ...)."
            )
        return reject()

    return record()


def unshared(value: Any) -> Any:
    """A copy of the plain containers, which a validator may change in place before it refuses them."""
    if type(value) is dict:
        return {key: unshared(item) for key, item in value.items()}
    return [unshared(item) for item in value] if type(value) is list else value


def inside(node: Node) -> Node:
    """The node without the validator functions around it."""
    return inside(node["schema"]) if node["type"].startswith("function-") and "schema" in node else node


def fields_of(record: Node) -> dict[str, Node]:
    declared = inside(record.get("schema", record))["fields"]
    fields = declared if isinstance(declared, dict) else {each["name"]: each for each in declared}
    live = getattr(getattr(record.get("cls"), "__layout__", None), "live", ())
    return {name: each for name, each in fields.items() if each.get("init", True) and name not in live}


def is_optional(field: Node) -> bool:
    return field["schema"]["type"] == "default" or not field.get("required", True)


def key_of(name: str, field: Node, config: Mapping[str, Any]) -> str | tuple[Any, ...]:
    """Where validation looks for a field: at its name, at its alias, or along the first of its alias's paths."""
    alias = field.get("validation_alias", name) if config.get("validate_by_alias", True) else name
    path = [alias] if isinstance(alias, str) else alias[0] if isinstance(alias[0], list) else alias
    return tuple(path) if len(path) > 1 else str(path[0])


def nested(drawn: dict[Any, Any]) -> dict[Any, Any]:
    """Put each value that is keyed by a path at the end of that path. Pydantic looks an index up in a dict too."""
    for path in [key for key in drawn if isinstance(key, tuple)]:
        holder = drawn
        for step in path[:-1]:
            holder = holder.setdefault(step, {})
        holder[path[-1]] = drawn.pop(path)
    return drawn
