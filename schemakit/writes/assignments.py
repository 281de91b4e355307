"""What becomes of an assignment to a field, or to a private attribute, of the state that a node was given."""

from copy import copy
from typing import Any

from pydantic import BaseModel

from schemakit.errors import UpdateError
from schemakit.schema.changes import Edit, Replace
from schemakit.schema.fields import FieldSpec
from schemakit.schema.layout import Values
from schemakit.schema.lending.parts import is_same
from schemakit.schema.reducers import add, append, messages
from schemakit.schema.state import StateSchema
from schemakit.writes.draft import Draft, warn


def reassigned(draft: Draft, given: Values, now: Values, *, returned: bool) -> Values:
    """The writes for the fields that were assigned to on a plain state, which may have been `returned` itself."""
    update: Values = {}
    for name, value in now.items():
        spec, old = draft.layout.fields.get(name), given.get(name, update)
        if spec and spec.live and (old is value or not returned):
            continue
        if old is value or (spec is None and not returned):
            if not draft.layout.is_plain:
                continue
            if returned and spec and name in draft.base:
                draft.echoes[name] = draft.base[name]
            elif returned and spec:  # A default, which the state now holds.
                update[name] = value
        elif spec and not draft.layout.is_plain:
            update[name] = Replace(value)
        elif spec is None or spec.reducer is None:
            update[name] = value if returned else Edit(value)
        elif returned and spec.reducer is add and isinstance(value, int | float):
            update[name] = _step_to(draft, name, value)
        elif _builds_on(spec, old, value):
            is_tail = spec.reducer in (append, messages) and isinstance(value, list) and returned
            update[name] = value[len(draft.base.get(name, ())) :] if is_tail else (Replace if returned else Edit)(value)
        elif returned:  # In LangGraph, this is a way to write to the reducer.
            update[name] = value
        else:
            warn(f"{draft.author} assigned to {name!r} and did not return it, so its reducer is given nothing.")
    return update


def _step_to(draft: Draft, name: str, new: float) -> object:
    """The write that takes a sum to a new value. Where a difference is exact, parallel tasks' differences add up."""
    if not (old := draft.values.get(name)):
        return new
    warn(
        f"{draft.author} assigned to {name!r} and returned the state, which sets it. LangGraph would add that to its "
        f"old value. To add to it, return {{{name!r}: amount}}."
    )
    return new - old if isinstance(new, int) and isinstance(old, int) else Replace(new)


def _builds_on(spec: FieldSpec, old: Any, new: Any) -> bool:
    """Whether a new value for a field with a reducer holds the old one already."""
    if isinstance(old, list | tuple | str) and isinstance(new, type(old)):
        return (
            len(new) > len(old)
            and is_same(new[: len(old)], old)
            and (bool(old) or spec.reducer in (append, add, messages))
        )
    return spec.reducer is add and isinstance(new, int | float)


def check_private(state: BaseModel, author: str) -> None:
    """A private attribute is no field, so the next task would find it reset."""
    held = state.__pydantic_private__ or {}
    fresh = _as_made(state) if held else {}
    if names := [name for name, value in held.items() if not is_same(value, fresh.get(name))]:
        problem = f"{author} set the private attribute {names[0]!r}, which is never stored. Make it a field."
        if isinstance(state, StateSchema):
            raise UpdateError(problem)
        warn(problem)


def _as_made(state: BaseModel) -> Values:
    """The private attributes of a new state with the same fields. Those that differ for each are taken as they are."""
    made = []
    for _ in range(2):
        object.__setattr__(twin := copy(state), "__pydantic_private__", None)
        twin.model_post_init(None)
        made.append(twin.__pydantic_private__ or {})
    held = state.__pydantic_private__ or {}
    return {name: value if is_same(value, made[1].get(name)) else held.get(name) for name, value in made[0].items()}
