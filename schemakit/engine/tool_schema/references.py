"""Unfolding a JSON schema's references, and refusing one that is malformed."""

from collections.abc import Iterator
from functools import reduce
from typing import Any
from urllib.parse import unquote

from schemakit.engine.tool_schema.shapes import CONTAINERS, SCALARS, TYPES, Path, Schema, merge, spell, without
from schemakit.errors import SchemaError, path_of, suggest

_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SINGLES = {"items", "additionalItems", "additionalProperties", "propertyNames", "contains"}
_SINGLES |= {"not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
_UNSAID = {"$defs", "definitions", "$schema", "$id", "$comment", "discriminator"}
_NUMBERS = {"minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"}
# Models that refer to each other unfold factorially, so references past these counts stay folded.
_MAX_UNFOLDED = 300
_MAX_UNFOLDED_IF_RECURSIVE = 3


class Inliner:
    """A copier of one schema that unfolds its references. One that leads back to itself keeps its `$ref`."""

    def __init__(self, tool_name: str, root: Schema) -> None:
        self._tool_name = tool_name
        self._root = root
        self._unfolded: list[str] = []
        self._folded: dict[str, Path] = {}

    def inline(self, schema: Any, path: Path = (), trail: tuple[str, ...] = ("#",)) -> Schema:
        if isinstance(schema, bool):
            return {} if schema else {"not": {}}
        if not isinstance(schema, dict):
            raise self.error(path, f"{schema!r} is not a JSON schema. Use one such as {{'type': 'string'}}.")
        copy = {
            key: self._keyword(key, value, (*path, key), trail)
            for key, value in schema.items()
            # A model's title names its variant of a union. A field's title only repeats the field's name.
            if key not in _UNSAID and (key != "title" or "properties" in schema)
        }
        if "discriminator" in schema and "oneOf" in copy:  # The tags already keep the branches apart.
            copy["anyOf"] = copy.pop("oneOf")
        if "$ref" in copy:
            copy["allOf"] = [self._follow(copy.pop("$ref"), path, trail), *copy.get("allOf", ())]
        return reduce(merge, copy.pop("allOf", ()), copy)

    def glossary(self) -> list[str]:
        """A sentence for each reference that stayed folded, and for those that it mentions in turn."""
        pending, said = list(self._folded.items()), dict[str, str]()
        for ref, path in pending:
            if ref not in said:
                target = self._resolve(ref, path)
                target = without(target, *_UNSAID) if isinstance(target, dict) else target
                said[ref] = f"The schema {ref} is {spell(target)}."
                pending += [(inner, path) for inner in _references(target)]
        return list(said.values())

    def error(self, path: Path, problem: str) -> SchemaError:
        return SchemaError(f"tool {self._tool_name!r}, at {path_of(path) or 'the root'} of its schema: {problem}")

    def _keyword(self, key: str, value: Any, path: Path, trail: tuple[str, ...]) -> Any:
        if key == "type":
            for kind in value if isinstance(value, list) else [value]:
                if kind not in TYPES:
                    raise self.error(path, f"{kind!r} is not a JSON type. {suggest(kind, TYPES)}")
        elif key in _MAPS:
            if not isinstance(value, dict):
                raise self.error(path, "this must be a dict of schemas.")
            return {name: self.inline(each, (*path, name), trail) for name, each in value.items()}
        elif key in _LISTS or (key == "items" and isinstance(value, list)):
            if not isinstance(value, list):
                raise self.error(path, "this must be a list of schemas.")
            return [self.inline(each, (*path, index), trail) for index, each in enumerate(value)]
        elif key in _SINGLES and not isinstance(value, bool):
            return self.inline(value, path, trail)
        elif key in ("required", "enum") and not isinstance(value, list):
            raise self.error(path, f"this must be a list, not {value!r}.")
        elif key in _NUMBERS and not isinstance(value, int | float):
            raise self.error(path, f"this must be a number, not {value!r}.")
        return value

    def _follow(self, ref: Any, path: Path, trail: tuple[str, ...]) -> Schema:
        target = self._resolve(ref, path)
        kind = target.get("type") if isinstance(target, dict) else None
        if ref not in trail and (kind in SCALARS or self._has_room(ref)):
            self._unfolded += [] if kind in SCALARS else [ref]
            return self.inline(target, path, (*trail, ref))
        self._folded.setdefault(ref, path)
        return {"$ref": ref, "type": kind} if kind in CONTAINERS else {"$ref": ref}

    def _has_room(self, ref: str) -> bool:
        is_worn = ref in self._folded and self._unfolded.count(ref) >= _MAX_UNFOLDED_IF_RECURSIVE
        return not is_worn and len(self._unfolded) < _MAX_UNFOLDED

    def _resolve(self, ref: Any, path: Path) -> Schema | bool:
        if not isinstance(ref, str) or not (ref == "#" or ref.startswith("#/")):
            raise self.error(path, f"$ref {ref!r} is not a path in this schema. Copy its target into $defs.")
        target: Any = self._root
        for part in unquote(ref).split("/")[1:]:
            steps = {str(index): each for index, each in enumerate(target)} if isinstance(target, list) else target
            target = steps.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(steps, dict) else None
        if not isinstance(target, dict | bool):
            raise self.error(path, f"$ref {ref!r} points at no schema. Add its target to $defs.")
        return target


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _references(inner)
