"""Tool schemas in a form that every provider takes, and the conversion of arguments to and from it.

Most of a schema passes through. What some provider refuses or empties travels in another form:

    dict[str, X]                             [{"key": "a", "value": x}]
    dict[str, Any], list[Any], recursion     a string that holds the JSON
    Any                                      a scalar, or {"as_json": "..."}
    list[A | B]                              objects with the fields of both
    list[A | str], list[A | None]            [{"item": a}]
    a field named "content-type"             "content_type"
"""

import json
from dataclasses import replace
from typing import Any, Literal

from schemakit.engine.tool_schema.forms import (
    AS_TEXT,
    Portable,
    as_entries,
    boxed,
    by_field,
    by_item,
    by_kind,
    only_objects,
    unquoting,
    wrapped,
)
from schemakit.engine.tool_schema.names import check_tool_name, field_names, unused
from schemakit.engine.tool_schema.references import Inliner
from schemakit.engine.tool_schema.shapes import (
    CONTAINERS,
    TYPES,
    Schema,
    flatten,
    headed,
    merge,
    noted,
    one_of,
    rules,
    shapes,
    spell,
    without,
)

__all__ = ["Portable", "check_tool_name", "portable"]

# Gemini's adapter reads a schema differently in each of these places.
_Place = Literal["root", "field", "item"]

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_COUNTS = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}
_MAX_COUNT = 1000  # llama.cpp unrolls a count into its grammar, and fails on a large one.
_MAX_DEPTH = 10  # A level takes up to three in the portable form, and Gemini allows 32.


def portable(tool_name: str, schema: dict[str, Any]) -> Portable:
    """Rewrite a tool's JSON schema. The result accepts more, so validate restored arguments against the original."""
    inliner = Inliner(tool_name, schema)
    whole = inliner.inline(schema)
    variants = shapes(merge(without(whole, "description"), {"type": "object"}))
    if not variants or any("$ref" in variant for variant in variants):
        raise inliner.error((), "a tool's arguments must be an object. Put the value in a field of one.")
    root = variants[0] if len(variants) == 1 else flatten(variants)
    if not root.get("properties") and (root.get("additionalProperties") or root.get("patternProperties")):
        form = boxed(_shape(root, "field", 1), "arguments")
    else:
        form = _described(_object(root, "root", 0), root)
    result = noted(headed(whole.get("description"), form.schema), *inliner.glossary())
    return Portable(result, form.express, only_objects(form.restore))


def _form(schema: Schema, place: _Place, depth: int) -> Portable:
    found = shapes(without(schema, "description", "default"))
    form = _shape(found[0], place, depth) if len(found) == 1 else _union(found, place, depth)
    result = headed(schema.get("description"), form.schema)
    if "default" in schema:
        # The trip through text copies the default, and turns an infinity, which JSON lacks, into null.
        default = json.loads(spell(schema["default"]), parse_constant=lambda _: None)
        result["default"] = None if default is None else form.express(default)
    return Portable(result, form.express, form.restore)


def _shape(shape: Schema, place: _Place, depth: int) -> Portable:
    kind = shape.get("type")
    if kind is None or "$ref" in shape or (kind in CONTAINERS and depth >= _MAX_DEPTH):
        return _opaque([shape], place)
    if kind == "object" and shape.get("properties"):
        form: Portable | None = _object(shape, place, depth)
    elif kind in CONTAINERS:
        form = _entries(shape, depth) if kind == "object" else _array(shape, depth)
    else:
        form = Portable(_kept(shape))
    return _described(form, shape) if form else _opaque([shape], place)


def _described(form: Portable, shape: Schema) -> Portable:
    return Portable(headed(shape.get("description"), form.schema), form.express, form.restore).saying(*rules(shape))


def _kept(shape: Schema) -> Schema:
    """A shape's type, with the constraints that no provider refuses."""
    kind = shape["type"]
    kept = {"type": kind}
    if kind in ("integer", "number"):
        kept |= {key: shape[key] for key in ("minimum", "maximum") if key in shape}
    if kind == "string" and "enum" in shape:
        kept["enum"] = list(shape["enum"])
    if kind == "string" and shape.get("format") in _FORMATS:
        kept["format"] = shape["format"]
    return kept | {key: shape[key] for key in _COUNTS.get(kind, ()) if key in shape and shape[key] <= _MAX_COUNT}


def _object(shape: Schema, place: _Place, depth: int) -> Portable:
    needed, declared = shape.get("required", []), shape.get("properties", {})
    fields = declared | {name: {} for name in needed if name not in declared}
    names = field_names(list(fields))
    forms, blanks = {}, set()
    for name, field in fields.items():
        form = forms[name] = _form(field, "field", depth + 1)
        if names[name] != name:
            form = forms[name] = form.saying(f"Stands for {name!r}.")
        # Gemini's adapter requires every nested field that has no default. A model may send that default back.
        if place == "field" and name not in needed and "default" not in form.schema:
            form.schema["default"] = None
            if not any(each.get("type") in ("null", None) for each in shapes(field)):
                blanks.add(names[name])
    schema: Schema = {"type": "object", "properties": {names[name]: form.schema for name, form in forms.items()}}
    if needed:
        schema["required"] = [names[name] for name in dict.fromkeys(needed)]
    if others := shape.get("additionalProperties"):
        schema["description"] = "Other fields are allowed" + ("." if others is True else f": {spell(others)}.")
    changed = {name: form for name, form in forms.items() if form.converts or names[name] != name}
    outward = {name: (names[name], form.express) for name, form in changed.items()}
    inward = {key: (name, form.restore) for name, form in changed.items() for key in (name, names[name])}
    return Portable(schema, by_field(outward), by_field(inward, blanks))


def _entries(shape: Schema, depth: int) -> Portable | None:
    """A dict as a list of keys and values, if its values have a type to show."""
    values = shape.get("additionalProperties")
    if not isinstance(values, dict) or _is_free(values) or shape.keys() & {"patternProperties", "required"}:
        return None
    return as_entries(_form(values, "field", depth + 1))


def _array(shape: Schema, depth: int) -> Portable | None:
    """An array with one schema for all its items, if they have a type to show."""
    places, rest = shape.get("prefixItems", []), shape.get("items", True)
    if isinstance(rest, list):  # Before draft 2020, this is how a tuple is written.
        places, rest = rest, shape.get("additionalItems", True)
    is_closed = rest is False or (places and shape.get("maxItems", len(places) + 1) <= len(places))
    options = places if is_closed else [*places, {} if rest is True else rest]
    items = options[0] if len(options) == 1 else {"anyOf": options}
    if not options or _is_free(items):
        return None
    item = _form(items, "item", depth + 1)
    form = Portable({**_kept(shape), "items": item.schema}, by_item(item.express), by_item(item.restore))
    if not places:
        return form
    order = ", ".join(each.get("title") or spell(each) for each in places)
    form = form.saying(f"In this order: {order}{'' if is_closed else ', then any number of ' + spell(rest)}.")
    return replace(form, restore=unquoting(places, form.restore)) if "anyOf" in item.schema else form


def _is_free(schema: Schema) -> bool:
    return any("type" not in shape for shape in shapes(schema))


def _union(found: list[Schema], place: _Place, depth: int) -> Portable:
    if not found:
        return Portable({"type": "string", "description": "No value is valid here, so leave this out."})
    if any("type" not in shape for shape in found):
        return _opaque(found, place)
    # Among items, or beside null, Gemini's adapter keeps only one branch.
    is_narrowed = place == "item" or any(shape["type"] == "null" for shape in found)
    found = sorted(found, key=lambda shape: TYPES.index(shape["type"]))
    objects = [shape for shape in found if shape["type"] == "object" and shape.get("properties")]
    if len(objects) > 1 and is_narrowed:
        return _flattened(found, objects, place, depth)
    if place == "item" and any(shape["type"] in CONTAINERS for shape in found):
        fields = {name for shape in objects for name in shape["properties"]}
        return boxed(_union(found, "field", depth), unused("item", fields))
    # The adapter reads `required` in the branches of a union that it keeps whole, as it does in an item.
    forms = [_shape(shape, place if is_narrowed else "item", depth) for shape in found]
    by_type = _by_type(found, forms)
    if by_type is None:
        return _flattened(found, objects, place, depth) if len(objects) > 1 else _opaque(found, place)
    branches = [form.schema for form in forms]
    schema = _hoisted(branches, place) if is_narrowed else {"anyOf": branches}
    return by_kind(schema, by_type)


def _flattened(found: list[Schema], objects: list[Schema], place: _Place, depth: int) -> Portable:
    others = [shape for shape in found if shape not in objects]
    return _union([*others, flatten(objects)], place, depth) if others else _shape(flatten(objects), place, depth)


def _by_type(found: list[Schema], forms: list[Portable]) -> dict[str, Portable] | None:
    """The branch that converts each JSON type, or None if the type of a value does not tell its branch."""
    claims = [{shape["type"], form.schema["type"]} for shape, form in zip(found, forms, strict=True)]
    table = {kind: form for kinds, form in zip(claims, forms, strict=True) if form.converts for kind in kinds}
    return table if all(sum(kind in kinds for kinds in claims) == 1 for kind in table) else None


def _hoisted(branches: list[Schema], place: _Place) -> Schema:
    """A union described as a whole, since Gemini's adapter lets one branch's description replace the rest."""
    real = [branch for branch in branches if branch["type"] != "null"]
    said = []
    for branch in real:
        listed = one_of(branch["enum"]) if "enum" in branch and (place == "item" or len(real) > 1) else None
        if text := noted(branch, listed).get("description"):
            said.append(text if len(real) == 1 else f"If {branch['type']}: {text}")
    return noted({"anyOf": [without(branch, "description") for branch in branches]}, *said)


def _opaque(found: list[Schema], place: _Place) -> Portable:
    """A value whose structure no portable schema can hold. It travels as JSON text, and its schema as prose."""
    is_one = len(found) == 1
    wanted = without(found[0], "description") if is_one else {"anyOf": found}
    about = found[0].get("description") if is_one else None
    kinds = {shape.get("type") for shape in found}
    if kinds.isdisjoint(("string", None)):
        return AS_TEXT.saying(about, f"A string that holds JSON, which must match {spell(wanted)}.")
    form = wrapped(() if place == "item" else ("string", "number", "boolean"))
    return form.saying(about, f"The value must match {spell(wanted)}." if wanted else None)
