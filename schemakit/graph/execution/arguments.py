"""Copying the arguments of a step's `Send`s. A value that several of them hold is copied once."""

from typing import Any

from schemakit.schema.lending.copies import ATOMS, clone, contents_of, tree_copy, with_contents
from schemakit.schema.state import StateSchema, copied_by

Copies = dict[int, tuple[object, object]]
"""By id, each value that has been copied, and its copy."""

_DEPTH = 2
"""How far inside an argument's fields shared values are looked for."""


def copy_of(arg: object, copies: Copies, *, objects: bool) -> object:
    """A copy that may share its parts with the other `copies`, and so is no task's to change."""

    def field(name: object, value: object) -> object:
        try:
            return _shared(value, copies, objects, _DEPTH)
        except RecursionError:  # It contains itself, which only a run with no checkpointer allows.
            return copies.setdefault(id(value), (value, value))[1]

    if isinstance(arg, StateSchema):
        return copied_by(arg, field)
    if type(fields := contents_of(arg)) is dict:
        return with_contents(arg, {name: field(name, value) for name, value in fields.items()})
    return clone(arg, objects=objects)


def _shared(value: Any, copies: Copies, objects: bool, depth: int) -> object:
    if type(value) in ATOMS:
        return value
    if id(value) not in copies:
        contents = contents_of(value) if depth else None
        if type(contents) is dict:
            twin = with_contents(value, {key: _shared(it, copies, objects, depth - 1) for key, it in contents.items()})
        elif type(contents) is list and not ATOMS.issuperset(map(type, value)):
            twin = [_shared(item, copies, objects, 0) for item in value]  # Pydantic puts them in a list of its own.
        else:
            twin = tree_copy(value, objects)
        copies[id(value)] = value, twin
    return copies[id(value)][1]
