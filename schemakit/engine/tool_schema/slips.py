"""Two slips of models whose meaning is plain: an object or list sent as JSON text, and null for "leave it out"."""

from typing import Any

from schemakit.engine.tool_schema.forms import Convert, json_or_text
from schemakit.engine.tool_schema.shapes import CONTAINERS, Schema, shapes, type_of

_ANYTHING: Schema = {}


class Slips:
    """A converter that mends a value for an inlined schema. It reads only the parts that a value reaches."""

    def __init__(self, schemas: list[Schema], *, drops_nulls: bool) -> None:
        self._shapes = [shape for schema in schemas for shape in shapes(schema)]
        self._kinds = {shape.get("type") for shape in self._shapes}
        self._drops_nulls = drops_nulls
        self._objects = [shape for shape in self._shapes if shape.get("type") == "object"]
        self._names = {name for shape in self._objects for name in shape.get("properties", ())}
        self._required = {name for shape in self._objects for name in shape.get("required", ())}
        self._parts: dict[object, Slips] = {}

    def __call__(self, value: Any) -> Any:
        if None in self._kinds:  # It takes anything.
            return value
        if type(value) is str and "string" not in self._kinds and value.lstrip()[:1] in ("[", "{"):
            decoded = json_or_text(value)
            value = decoded if type_of(decoded) in self._kinds.intersection(CONTAINERS) else value
        if type(value) is list and "array" in self._kinds:
            return list(map(self._part(list), value))
        if type(value) is dict and self._objects:
            return {
                key: self._field(key)(each)
                for key, each in value.items()
                if each is not None or not self._is_left_out(key)
            }
        return value

    def _is_left_out(self, key: str) -> bool:
        """Where null is a valid value, it is meant."""
        is_optional = self._drops_nulls and key in self._names and key not in self._required
        return is_optional and self._field(key)._kinds.isdisjoint(("null", None))

    def _field(self, key: str) -> "Slips":
        return self._parts.get(key) or self._part(key if key in self._names else dict)

    def _part(self, place: object) -> "Slips":
        """For a field by its name, for the other values of a `dict`, or for the items of a `list`."""
        if place not in self._parts:
            if place is list:
                arrays = [shape for shape in self._shapes if shape.get("type") == "array"]
                found = [each for shape in arrays for each in (*shape.get("prefixItems", ()), shape.get("items"))]
            elif place is dict:
                found = [shape.get("additionalProperties") for shape in self._objects]
            else:
                found = [shape.get("properties", {}).get(place) for shape in self._objects]
            schemas: list[Schema] = [each for each in found if isinstance(each, dict)]
            self._parts[place] = Slips(schemas or [_ANYTHING], drops_nulls=self._drops_nulls)
        return self._parts[place]


def forgiving(restore: Convert, shown: Schema, original: Schema) -> Convert:
    """`restore`, with the slips mended both in the form that the model was shown and in the original."""
    before, after = Slips([shown], drops_nulls=False), Slips([original], drops_nulls=True)
    return lambda args: after(restore(before(args)))
