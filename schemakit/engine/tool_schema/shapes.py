"""Reading a JSON schema: the shapes that it allows, and its rules in words.

What comes out may accept more than what went in, never less. A rule that is dropped moves into the description.
"""

import json
from collections.abc import Iterable
from typing import Any

from schemakit.errors import quoted

Schema = dict[str, Any]
Path = tuple[str | int, ...]

SCALARS = ("boolean", "integer", "number", "string")
CONTAINERS = ("object", "array")
# Narrowest first. Where Gemini's adapter keeps one branch of a union, it keeps the last that is not null.
TYPES = (*SCALARS, *CONTAINERS, "null")

_TYPE_OF = dict(zip((bool, int, float, str, dict, list, type(None)), TYPES, strict=True))
_SHAPING = {"type", "properties", "items", "prefixItems", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}

_PHRASES: dict[tuple[str, ...], dict[str, str]] = {
    ("integer", "number"): {
        "minimum": "At least {}.",
        "maximum": "At most {}.",
        "exclusiveMinimum": "Greater than {}.",
        "exclusiveMaximum": "Less than {}.",
        "multipleOf": "A multiple of {}.",
    },
    ("string",): {
        "minLength": "Length at least {}.",
        "maxLength": "Length at most {}.",
        "pattern": "Pattern: {}",
        "format": "Format: {}.",
    },
    ("array",): {
        "minItems": "Item count at least {}.",
        "maxItems": "Item count at most {}.",
        "uniqueItems": "Items must be unique.",
    },
    ("object",): {
        "minProperties": "Key count at least {}.",
        "maxProperties": "Key count at most {}.",
        "propertyNames": "Keys must match {}.",
        "patternProperties": "Values by key pattern: {}.",
    },
    TYPES: {"not": "Must not match {}.", "examples": "Examples: {}."},
}
_PHRASE_OF = {key: (kinds, phrase) for kinds, phrases in _PHRASES.items() for key, phrase in phrases.items()}
_QUOTED = {"if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas", "contains"}
_QUOTED |= {"minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"}


def merge(first: Schema, second: Schema) -> Schema:
    """One schema for the values that fit both."""
    both = {**second, **first}
    clashes = {}
    for key, theirs in second.items():
        if (ours := both[key]) == theirs or key in ("title", "default", "examples"):
            continue
        if key == "properties":
            both[key] = ours | {name: merge(ours.get(name, {}), each) for name, each in theirs.items()}
        elif key == "required":
            both[key] = list(dict.fromkeys(ours + theirs))
        elif key == "type":
            both[key] = [kind for kind in TYPES if _allows(first, kind) and _allows(second, kind)]
        elif key == "description":
            both[key] = prose([ours, theirs])
        else:
            clashes[key] = theirs
    return noted(both, f"Must also match {spell(clashes)}.") if clashes else both


def shapes(schema: Schema) -> list[Schema]:
    """The alternatives that an inlined schema allows, each free of combinators and of one type, or none for any."""
    if schema.get("not") in ({}, True):
        return []
    if key := "anyOf" if "anyOf" in schema else "oneOf" if "oneOf" in schema else None:
        return _alternatives(without(schema, key), key, schema[key])
    if "const" in schema:
        schema = {**without(schema, "const"), "enum": [schema["const"]]}
    if "enum" in schema:
        groups: dict[str, list[Any]] = {}
        for value in schema["enum"]:
            groups.setdefault(type_of(value), []).append(value)
        return [{**schema, "type": kind, "enum": values} for kind, values in groups.items() if _allows(schema, kind)]
    if isinstance(schema.get("type"), list):
        kinds = [kind for kind in schema["type"] if kind != "integer" or "number" not in schema["type"]]
        return [{**schema, "type": kind} for kind in kinds]
    if "type" not in schema and schema.keys() & {"properties", "items", "prefixItems"}:
        return [{**schema, "type": "object" if "properties" in schema else "array"}]
    return [schema]


def _alternatives(shared: Schema, key: str, branches: list[Schema]) -> list[Schema]:
    amount = "exactly one" if key == "oneOf" else "at least one"
    if all(branch.keys() == {"required"} for branch in branches):
        sets = " or ".join(" with ".join(map(repr, branch["required"])) for branch in branches)
        return shapes(noted(shared, f"Give {amount} of: {sets}."))
    if not any(branch.keys() & _SHAPING for branch in branches):
        return shapes(noted(shared, f"Must match {amount} of {spell(branches)}."))
    return distinct(shape for branch in branches for shape in shapes(merge(branch, shared)))


def distinct(found: Iterable[Schema]) -> list[Schema]:
    """Join the shapes that differ only in their descriptions, or in the values that they list."""
    kept: list[Schema] = []
    for shape in found:
        for index, other in enumerate(kept):
            if _essence(other) == _essence(shape):
                kept[index] = noted(other, shape.get("description"))
                if "enum" in shape:
                    kept[index]["enum"] = other["enum"] + [each for each in shape["enum"] if each not in other["enum"]]
                break
        else:
            kept.append(shape)
    return kept


def _essence(shape: Schema) -> tuple[Schema, bool]:
    return without(shape, "description", "default", "enum"), "enum" in shape


def flatten(variants: list[Schema]) -> Schema:
    """One object with the fields of every variant. Its description says which fields go together."""
    options: dict[str, list[Schema]] = {}
    for variant in variants:
        for name, field in variant.get("properties", {}).items():
            options.setdefault(name, []).append(field)
    needed = [variant.get("required", []) for variant in variants]
    forms = " ".join(f"({number}) {_variant(variant)}" for number, variant in enumerate(variants, 1))
    return {
        "type": "object",
        "description": f"Use the fields of one of these forms. {forms}",
        "properties": {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in options.items()},
        "required": [name for name in needed[0] if all(name in names for names in needed)],
    }


def _variant(variant: Schema) -> str:
    fields, needed = variant.get("properties", {}), variant.get("required", [])
    listed = {name: [field["const"]] if "const" in field else field.get("enum", []) for name, field in fields.items()}
    tags = {name: values[0] for name, values in listed.items() if len(values) == 1}
    required = [name for name in needed if name not in tags]
    optional = [name for name in fields if name not in tags and name not in needed]
    parts = [f"{name!r} is {spell(value)}" for name, value in tags.items()]
    parts += [f"{verb} {quoted(names)}" for verb, names in (("needs", required), ("may have", optional)) if names]
    heading = f"{variant['title']}: " if "title" in variant else ""
    return prose([f"{heading}{'; '.join(parts)}.", variant.get("description"), *rules(variant)])


def rules(shape: Schema) -> list[str]:
    """A shape's constraints as sentences, since some client or server drops each of their keywords."""
    kind, said = shape.get("type"), []
    for key, value in shape.items():
        if key in _PHRASE_OF and value is not False and (kind is None or kind in _PHRASE_OF[key][0]):
            if value is True and key.startswith("exclusive"):  # Draft 4 makes this a flag on the plain bound.
                value = shape.get(key.removeprefix("exclusive").lower())
            said.append(_PHRASE_OF[key][1].format(value if isinstance(value, str) else spell(value)))
        elif key == "enum" and kind not in ("string", "null"):
            said.append(one_of(value))
    if rest := {key: value for key, value in shape.items() if key in _QUOTED}:
        said.append(f"Must also match {spell(rest)}.")
    return said


def one_of(values: list[Any]) -> str:
    return f"One of: {', '.join(map(spell, values))}."


def noted(schema: Schema, *sentences: str | None) -> Schema:
    """A copy of the schema with sentences added to its description."""
    text = prose([schema.get("description"), *sentences])
    return {**schema, "description": text} if text else {**schema}


def headed(text: str | None, schema: Schema) -> Schema:
    """A copy of the schema with text put before its description."""
    return {**schema, "description": prose([text, schema.get("description")])} if text else {**schema}


def prose(sentences: Iterable[str | None]) -> str:
    return "\n".join(dict.fromkeys(str(sentence) for sentence in sentences if sentence))


def spell(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def without(schema: Schema, *keys: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keys}


def type_of(value: Any) -> str:
    """The JSON type of a value, or "string" for an object that JSON would hold as text."""
    return _TYPE_OF.get(type(value), "string")


def _allows(schema: Schema, kind: str) -> bool:
    declared = schema.get("type", TYPES)
    kinds = [declared] if isinstance(declared, str) else declared
    return kind in kinds or (kind == "integer" and "number" in kinds)
