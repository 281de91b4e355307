"""From a type to a strategy for what its validation takes.

The type is read as pydantic's core schema, in which generics, aliases, references and constraints are resolved. What is
drawn has yet to meet the type's own validators, so whoever validates it runs each of them once.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePath
from typing import Any

from hypothesis import strategies as st
from langchain_core.messages import BaseMessage
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, to_json

from schemakit.schema.internals import TYPE_BY_VALIDATOR
from schemakit.testing.conversations import messages_of
from schemakit.testing.records import fields_of, inside, is_optional, key_of, nested, records, unshared
from schemakit.testing.registry import is_registered
from schemakit.testing.scalars import SCALARS, WORDS, Node, Strategy, Unknown

_CONSTRAINTS = {"ge", "gt", "le", "lt", "multiple_of", "min_length", "max_length", "pattern", "max_digits"}
_COLLECTIONS: dict[str, Any] = {"list": list, "set": set, "frozenset": frozenset, "deque": deque, "generator": list}
_MAPPINGS: dict[str, Any] = {"dict": dict, "frozendict": dict, "ordered-dict": OrderedDict, "counter": Counter}
_RECORDS = ("model", "dataclass", "typed-dict", "named-tuple")
_SPARE_ITEMS = (8, 3, 2)
"""How far a collection may grow past its least size, by how many collections are around it."""
_MAX_RECURSION = 3


@dataclass(frozen=True)
class _Place:
    """Where in a type a value is drawn: how deep, and under which config."""

    nesting: int = 0
    recursion: int = 0
    needs_instance: bool = False
    config: Any = field(default=None, compare=False)


def values_of(annotation: Any, config: Any = None, *, instances: bool = False, text: str | None = None) -> Strategy:
    """With `instances`, no model is left as a dict. `text` stands for every string that is free to be it."""
    config = ConfigDict(arbitrary_types_allowed=True) | (config or {}) | {"defer_build": False}
    # A bare model would refuse a config.
    schema = TypeAdapter(tuple[annotation], config=config).core_schema
    drawn = _Reader(text=text).read(schema, _Place(needs_instance=instances or config.get("strict"), config=config))
    return drawn.map(lambda one: one[0])


def json_of(annotation: Any) -> Strategy:
    """What a model would send for the type, though not yet spelled as JSON."""
    return _Reader(as_json=True).read(TypeAdapter(annotation).core_schema, _Place(config={}))


@dataclass
class _Reader:
    """A reader of one core schema, which makes a strategy of each node."""

    as_json: bool = False
    text: str | None = None
    _definitions: dict[str, Node] = field(default_factory=dict)
    _followed: dict[tuple[str, _Place], Strategy] = field(default_factory=dict)
    _trail: list[str] = field(default_factory=list)

    def read(self, node: Node, place: _Place) -> Strategy:
        kind = node["type"]
        if kind in SCALARS:
            return self._scalar(node, place)
        if kind in _COLLECTIONS:
            return self._collection(node, node.get("items_schema"), _COLLECTIONS[kind], place)
        if kind in _MAPPINGS:
            return self._mapping(node, place)
        if kind in _RECORDS:
            return self._record(node, node, place)
        if kind.startswith("function-"):
            return self._function(node, place)

        def inner(child: Node) -> Strategy:
            return self.read({**child, **_constraints(node)}, place)

        match kind:
            case "definitions":
                self._definitions |= {each["ref"]: each for each in node["definitions"]}
                return inner(node["schema"])
            case "definition-ref":
                return self._follow(node, place)
            case "default" | "custom-error":
                return inner(node["schema"])
            case "nullable":
                return st.none() | inner(node["schema"])
            case "union" | "tagged-union":
                choices = node["choices"].values() if kind == "tagged-union" else node["choices"]
                return st.one_of(_known(inner, [each[0] if isinstance(each, tuple) else each for each in choices]))
            case "lax-or-strict":
                return _known(inner, [node["strict_schema"], node["lax_schema"]])[0]
            case "json-or-python":
                return _known(inner, [node["python_schema"], node["json_schema"]][:: -1 if self.as_json else 1])[0]
            case "chain":
                first, *later = [step for step in node["steps"] if not _only_checks(step)] or node["steps"]
                return inner({**first, **{k: v for s in later for k, v in _constraints(s.get("schema", s)).items()}})
            case "tuple":
                return self._tuple(node, place)
            case "json":
                return inner(node.get("schema", {"type": "any"})).map(lambda value: to_json(value).decode())
            case "is-instance":
                return _instances(node["cls"])
        raise Unknown(f"pydantic's {kind!r}")

    def _scalar(self, node: Node, place: _Place) -> Strategy:
        if node["type"] == "str":
            node = {k.removeprefix("str_"): v for k, v in place.config.items() if k.startswith("str_")} | dict(node)
        if self.text and node["type"] in ("str", "bytes", "any"):
            fixed = self.text.encode() if node["type"] == "bytes" else self.text
            if SchemaValidator(dict(node)).isinstance_python(fixed):
                return st.just(fixed)
        if self.as_json and node["type"] == "bytes":
            return SCALARS["str"]({**node, "type": "str"})
        return SCALARS[node["type"]](node)

    def _follow(self, node: Node, place: _Place) -> Strategy:
        """A recursive type unfolds a few times, and then only its ways out remain."""
        ref = node["schema_ref"]
        place = replace(place, recursion=place.recursion + (ref in self._trail))
        if place.recursion > _MAX_RECURSION:
            return st.nothing()
        if (ref, place) not in self._followed or _constraints(node):
            self._trail.append(ref)
            try:
                drawn = self.read({**self._definitions[ref], **_constraints(node)}, place)
            finally:
                self._trail.pop()
            return drawn if _constraints(node) else self._followed.setdefault((ref, place), drawn)
        return self._followed[ref, place]

    def _function(self, node: Node, place: _Place) -> Strategy:
        function = node["function"]["function"]
        if (name := getattr(function, "__qualname__", "")) in TYPE_BY_VALIDATOR:
            return SCALARS[TYPE_BY_VALIDATOR[name]](node)
        core = inside(node)
        if core["type"] in _RECORDS and "ref" in node:  # These are the record's own model validators.
            return self._record(node, core, place)
        takes = node.get("json_schema_input_schema") or {"type": "any"}
        if takes["type"] == "any":
            declared = node.get("serialization", {}).get("schema") if "schema" not in node else node["schema"]
            if declared is None:
                raise Unknown(name.partition(".")[0] or repr(function))
            takes = declared
        # Pydantic applies a constraint that follows a validator as a partial function.
        bounds = _constraints(node) | _constraints(getattr(function, "keywords", {}))
        return self.read({**takes, **bounds}, place)

    def _item(self, node: Node | None, place: _Place, *, hashed: bool = False) -> Strategy:
        """An item that a validator would refuse is left out here, so that it does not cost the whole collection."""
        node = node or {"type": "any"}
        within = replace(place, nesting=place.nesting + 1, needs_instance=place.needs_instance or hashed)
        items = self.read(node, within)
        if node["type"].startswith("function-") and "ref" not in node and not self.as_json:
            items = items.filter(partial(_passes, self._validator(node)))
        return items.filter(_is_hashable) if hashed and not self.as_json else items

    def _collection(self, node: Node, item: Node | None, kind: Any, place: _Place) -> Strategy:
        hashed = kind in (set, frozenset)
        items = self._item(item, place, hashed=hashed)
        if items.is_empty:
            return st.nothing() if node.get("min_length") else st.builds(kind)
        drawn = st.lists(items, unique=hashed and not self.as_json, **_sizes(node, place))
        return drawn if kind is list or self.as_json else drawn.map(kind)

    def _mapping(self, node: Node, place: _Place) -> Strategy:
        keys = self._item(node.get("keys_schema"), place, hashed=True)
        if (node.get("keys_schema") or {"type": "any"})["type"] == "any":
            keys = SCALARS["str"]({})
        values, kind = self._item(node.get("values_schema"), place), _MAPPINGS[node["type"]]
        if values.is_empty:
            return st.nothing() if node.get("min_length") else st.builds(kind)
        drawn = st.dictionaries(keys, values, **_sizes(node, place))
        return drawn if kind is dict else drawn.map(kind)

    def _tuple(self, node: Node, place: _Place) -> Strategy:
        if "variadic_item_index" in node:
            return self._collection(node, node["items_schema"][node["variadic_item_index"]], tuple, place)
        return st.tuples(*(self.read(item, place) for item in node["items_schema"]))

    def _record(self, whole: Node, core: Node, place: _Place) -> Strategy:
        """`whole` is `core` inside its model validators."""
        cls: Any = core.get("cls", dict)
        if cls is not dict and not self.as_json:
            if is_registered(cls):
                return st.from_type(cls)
            if issubclass(cls, BaseMessage):
                return messages_of(cls)
        config = core.get("config", place.config)
        within = replace(place, config=config, needs_instance=config.get("strict", False))
        declared = {"root": core} if core.get("root_model") else fields_of(core)
        keys = {name: key_of(name, each, config) for name, each in declared.items()}
        fields = {keys[name]: self.read(each["schema"], within) for name, each in declared.items()}
        optional = {keys[name] for name, each in declared.items() if is_optional(each)}
        # Pydantic runs these validators on an instance too, so an instance would meet them twice.
        rechecked = whole is not core or core.get("revalidate_instances") == "always" or core["type"] == "named-tuple"
        stays_raw = self.as_json or core["type"] == "typed-dict" or (rechecked and not place.needs_instance)
        validate = self._validator(whole)

        def build(drawn: dict[str, Any]) -> Any:
            raw = drawn["root"] if core.get("root_model") else nested(drawn)
            if self.as_json:
                return raw
            built = validate(unshared(raw) if stays_raw else raw)
            return raw if stays_raw else built

        return records(cls.__name__, fields, optional, build)

    def _validator(self, node: Node) -> Callable[[Any], Any]:
        others = list(self._definitions.values())
        bare = {key: value for key, value in node.items() if key != "ref"}
        validator = SchemaValidator({"type": "definitions", "schema": bare, "definitions": others})
        return lambda raw: validator.validate_python(raw, strict=False)


def _constraints(node: Node) -> dict[str, Any]:
    return {key: node[key] for key in _CONSTRAINTS & node.keys()}


def _only_checks(node: Node) -> bool:
    return bool(node.get("python_schema", node)["type"] == "is-instance")


def _sizes(node: Node, place: _Place) -> dict[str, Any]:
    least = node.get("min_length", 0)
    room = least + _SPARE_ITEMS[min(place.nesting, len(_SPARE_ITEMS) - 1)]
    return {"min_size": least, "max_size": min(node.get("max_length", room), room if place.nesting else 4 * room)}


def _known(read: Callable[[Node], Strategy], options: Iterable[Node]) -> list[Strategy]:
    found, unknown = [], []
    for option in options:
        try:
            found.append(read(option))
        except Unknown as error:
            unknown.append(error)
    if not found:
        raise unknown[0]
    return found


def _instances(cls: Any) -> Strategy:
    """A class is never called with drawn arguments: it may be a client, and they a path or an address."""
    if issubclass(cls, PurePath):
        return st.lists(WORDS, min_size=1, max_size=3).map(lambda parts: cls(*parts))
    if is_registered(cls) or cls.__module__ in ("builtins", "collections.abc"):
        return st.from_type(cls)
    with suppress(Exception):
        cls()
        return st.builds(cls)
    raise Unknown(cls.__name__)


def _passes(validate: Callable[[Any], Any], item: Any) -> bool:
    try:
        validate(unshared(item))
    except Exception as error:  # Any other error may come from reading fields that are not here.
        return not isinstance(error, ValidationError)
    return True


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
