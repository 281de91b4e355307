"""Migrating the states that wait in a `Send`'s argument, at any depth: instances, and dicts of all the fields."""

from collections.abc import Mapping
from typing import Any

from schemakit.graph.definition import GraphDefinition
from schemakit.schema.codec.anything import simplified
from schemakit.schema.codec.base import TAG, Shape, tag_of, unmarked
from schemakit.schema.codec.containers import checksum, pack, unpack
from schemakit.schema.layout import Layout
from schemakit.schema.state import StateSchema, layout_of
from schemakit.storage.format.marks import defaults_in, owned_in
from schemakit.storage.format.payloads import MARK
from schemakit.storage.format.records import Link, Plain
from schemakit.storage.format.values import loaded_value, migrate

_CLASS = pack({TAG: "class"})[1:]


def versions_in(definition: GraphDefinition, arg: object) -> dict[str, object]:
    """What a stored `Send` says of the graph's version, and of each state class in its stored argument."""
    if not isinstance(packed := arg.get(MARK) if isinstance(arg, dict) else None, bytes):
        return {}
    found: dict[str, object] = {"version": version} if (version := definition.layout.version) > 1 else {}
    if _CLASS in packed:
        classes = _state_classes(definition).items()
        states = [[at, layout_of(cls).version, cls is definition.state] for at, cls in classes if pack(at) in packed]
        found |= {"states": states} if states else {}
    return found


def migrated_send(definition: GraphDefinition, send: Mapping[str, Any], link: Link | None) -> Any:
    """The stored argument of a stored `Send`, at today's versions."""
    arg, layout = send["arg"], definition.layout
    version = send.get("version", link.version if link else 1)
    if not (isinstance(arg, dict) and MARK in arg and (version != layout.version or "states" in send)):
        return arg
    return arg | {
        MARK: pack(_Migrator(definition, send, version, link.plain if link else {}).convert(unpack(arg[MARK])))
    }


class _Migrator:
    """The converter of one `Send`'s plain argument. `state` is the plain state of the checkpoint that it waits in."""

    def __init__(self, definition: GraphDefinition, send: Mapping[str, Any], version: int, state: Plain) -> None:
        self.definition, self.version, self.classes = definition, version, _state_classes(definition)
        self.stated = {member: (stored, is_own) for member, stored, is_own in send.get("states", ())}
        self.fields = {name for name in state if name[0] != "$"} - owned_in(state)
        self.defaults = defaults_in(state)

    def convert(self, plain: Any) -> Any:
        if type(plain) is list:
            return [self.convert(item) for item in plain]
        if type(plain) is not dict:
            return plain
        if tag_of(plain) == "class" and (found := self._class_of(plain)):
            return self._instance(plain, *found)
        if TAG in plain and type(parts := plain.get("v")) is dict:  # Another class's fields are no state.
            return plain | {"v": {key: self.convert(item) for key, item in parts.items()}}
        is_old = self.version != self.definition.layout.version
        if is_old and TAG not in plain and self.fields and plain.keys() >= self.fields:
            return self._dict(plain)
        return {key: self.convert(item) for key, item in plain.items()}

    def _class_of(self, plain: dict[str, Any]) -> tuple[type, int] | None:
        """Today's class for a stored instance, and the version that it was stored at. None unless it is a state."""
        own, cls = self.definition.state, self.classes.get(plain["member"])
        if plain["member"] in self.stated:
            version, is_own = self.stated[plain["member"]]
            cls = own if is_own else cls
            return (cls, version) if cls else None
        # The `Send` is from a worker that stated no versions, so only the graph's own state has a known one.
        has_its_fields = type(plain["v"]) is dict and bool(self.fields) and plain["v"].keys() >= self.fields
        was_renamed = has_its_fields and plain["member"] not in map(checksum, self.definition.payloads.known.values())
        return (own, self.version) if not self.stated and (cls is own or was_renamed) else None

    def _instance(self, plain: dict[str, Any], cls: type, version: int) -> Any:
        layout, shape = layout_of(cls), self.definition.payloads.known[cls]
        fields = unmarked(plain["v"])
        if version != layout.version:
            fields = migrate(layout, fields, version)
        unknown = self.defaults - layout.fields.keys()
        if version == layout.version and not unknown & fields.keys():
            return plain | {"member": checksum(shape)}
        fields = {name: _checked(layout, name, item) for name, item in fields.items() if name not in unknown}
        return plain | {"v": fields, "member": checksum(shape)}

    def _dict(self, plain: dict[str, Any]) -> dict[str, Any]:
        """Keys that are not fields stay as they are, and so do the fields that the migration leaves alone."""
        layout, payloads = self.definition.layout, self.definition.payloads
        old = {name: _untagged(plain[name]) for name in plain if name in self.fields}
        had_models = _CLASS in pack(plain)
        result = {key: item for key, item in plain.items() if key not in old}
        for name, item in migrate(layout, old, self.version).items():
            if name in old and item == old[name]:
                result[name] = plain[name]
            else:
                value = loaded_value(layout, name, item, migrated=True)
                result[name] = payloads.dump(value if had_models else simplified(value))
        return result


def _state_classes(definition: GraphDefinition) -> dict[int, type]:
    known: Mapping[type, Shape] = definition.payloads.known
    return {checksum(shape): cls for cls, shape in known.items() if issubclass(cls, StateSchema)}


def _checked(layout: Layout, name: str, plain: Any) -> Any:
    """A migration may return anything that pydantic would take."""
    if name not in layout.fields and name in layout.cls.__private_attributes__:
        return plain
    value = loaded_value(layout, name, plain, migrated=True)
    return layout.held[name].shape.dump(value)


def _untagged(plain: Any) -> Any:
    """A value that was stored under `Any`, in the form that its field's annotation would have given it."""
    if type(plain) is list:
        return [_untagged(item) for item in plain]
    if type(plain) is not dict:
        return plain
    if tag_of(plain) in ("dict", "int", "str", "one of", "defaultdict"):
        return plain | {"v": _untagged(plain["v"])}
    if type(tag_of(plain)) is str:
        return plain["v"] if plain[TAG] == "message" else _untagged(plain["v"])
    return {key: _untagged(item) for key, item in unmarked(plain).items()}
