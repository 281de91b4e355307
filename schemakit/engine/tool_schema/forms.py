"""The forms that a value can travel in, each with its conversion to and from the original."""

from __future__ import annotations

import json
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from schemakit.engine.tool_schema.shapes import Schema, noted, spell, type_of

Convert = Callable[[Any], Any]


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True, slots=True)
class Portable:
    """A schema that every provider takes, with the conversion of values to and from it."""

    schema: Schema
    express: Convert = _same
    """Turns a value that the original schema accepts into one that `schema` accepts."""
    restore: Convert = _same
    """Turns what a model sent into the original's form. What it does not recognise is left for validation."""

    @property
    def converts(self) -> bool:
        return self.express is not _same or self.restore is not _same

    def saying(self, *sentences: str | None) -> Portable:
        return Portable(noted(self.schema, *sentences), self.express, self.restore) if any(sentences) else self


def boxed(form: Portable, key: str) -> Portable:
    """A value as the one field of an object, where it survives what would empty it elsewhere."""
    return Portable(
        {"type": "object", "properties": {key: form.schema}, "required": [key]},
        lambda value: {key: form.express(value)},
        lambda value: form.restore(value[key] if isinstance(value, dict) and value.keys() == {key} else value),
    )


def as_entries(form: Portable) -> Portable:
    """A dict as a list of keys and values."""

    def express(value: Any) -> Any:
        is_dict = isinstance(value, dict)
        return [{"key": key, "value": form.express(each)} for key, each in value.items()] if is_dict else value

    def restore(value: Any) -> Any:
        if isinstance(value, list) and all(map(_is_entry, value)):
            value = {entry["key"]: entry["value"] for entry in value}
        return {key: form.restore(each) for key, each in value.items()} if isinstance(value, dict) else value

    fields = {"key": {"type": "string"}, "value": form.schema}
    entry = {"type": "object", "properties": fields, "required": ["key", "value"]}
    return Portable({"type": "array", "items": entry, "description": "A mapping, one entry per key."}, express, restore)


def _is_entry(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"key", "value"} and isinstance(value["key"], str)


def wrapped(scalars: Sequence[str]) -> Portable:
    """Any value. Where a string is valid too, a wrapper keeps "12" from being taken for 12."""
    wrapper = boxed(Portable({"type": "string", "description": "The value, written as JSON."}, spell), "as_json")

    def express(value: Any) -> Any:
        return value if scalars and isinstance(value, str | int | float) else wrapper.express(value)

    def restore(value: Any) -> Any:
        is_wrapped = isinstance(value, dict) and value.keys() == {"as_json"} and isinstance(value["as_json"], str)
        return json_or_text(value["as_json"]) if is_wrapped else value

    branches = [*({"type": kind} for kind in scalars), wrapper.schema]
    return Portable({"anyOf": branches} if scalars else wrapper.schema, express, restore)


def by_kind(schema: Schema, forms: dict[str, Portable]) -> Portable:
    """A union in which the JSON type of a value tells which form converts it."""
    if not forms:
        return Portable(schema)
    return Portable(
        schema,
        lambda value: forms[kind].express(value) if (kind := type_of(value)) in forms else value,
        lambda value: forms[kind].restore(value) if (kind := type_of(value)) in forms else value,
    )


def unquoting(places: list[Schema], restore: Convert) -> Convert:
    """Gemini is shown a mixed tuple as a list of strings, so a number may come back quoted."""
    bare = {index for index, each in enumerate(places) if each.get("type") in ("boolean", "integer", "number")}

    def unquote(value: Any) -> Any:
        if isinstance(value := restore(value), list):
            return [json_or_text(each) if index in bare else each for index, each in enumerate(value)]
        return value

    return unquote if bare else restore


def json_or_text(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def by_item(convert: Convert) -> Convert:
    return _same if convert is _same else lambda value: list(map(convert, value)) if isinstance(value, list) else value


def by_field(table: dict[str, tuple[str, Convert]], blanks: Container[str] = ()) -> Convert:
    """Rename and convert the fields in `table`, and drop those of `blanks` that are null."""

    def convert(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        result = {}
        for key, each in value.items():
            if each is not None or key not in blanks:
                name, change = table.get(key, (key, _same))
                if name != key and name in value:  # Both spellings were sent, and neither may overwrite the other.
                    name, change = key, _same
                result[name] = change(each)
        return result

    return convert if table or blanks else _same


def only_objects(restore: Convert) -> Convert:
    return _same if restore is _same else lambda args: found if isinstance(found := restore(args), dict) else args


AS_TEXT = Portable({"type": "string"}, spell, json_or_text)
