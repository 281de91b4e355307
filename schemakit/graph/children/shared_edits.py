"""A subgraph's changes in place to a dict with a reducer. They are made again on the copy that a plain step shares.

Parallel subgraphs can then fill one nested dict, as they can in LangGraph, where they hold the same object.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from schemakit.errors import UpdateError
from schemakit.graph.execution.task import Task
from schemakit.schema.changes import Amend
from schemakit.schema.layout import Values
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.parts import Opaque, is_same
from schemakit.schema.readonly import kind_of

_ABSENT = object()


def share_edits(task: Task, updates: list[Values]) -> Values:
    """Take the dicts that were only changed in place out of the child's updates. Gives them for the node to return."""
    base, edited = task.draft.base, Values()
    written = {name for update in updates for name, value in update.items() if type(value) is not Amend}
    for update in updates:
        for name in [name for name in update if name not in written and isinstance(base.get(name), dict)]:
            edited[name] = update.pop(name).value.value
    with task.loan.settling():
        shared = {name: task.loan.lend(name, base[name]) for name in edited}
        for holder, key, value in list(_edits(task.draft.author, shared, {n: base[n] for n in edited}, edited, "")):
            if value is _ABSENT:
                del holder[key]
            else:
                holder[key] = clone(value)
    return shared


def _edits(author: str, shared: Any, old: Any, new: Any, path: str) -> Iterator[tuple[Any, object, object]]:
    """The assignments that give `shared` what `new` has changed since `old`."""
    for key in {**old, **new}:
        now, before, after = (each.get(key, _ABSENT) for each in (shared, old, new))
        if _is_unchanged(before, after):
            continue
        place, kinds = f"{path}[{key!r}]" if path else key, (now, before, after)
        if all(isinstance(each, dict) for each in kinds):
            yield from _edits(author, now, before, after, place)
        elif all(isinstance(each, list) for each in kinds) and _is_unchanged(before, after[: len(before)]):
            yield now, slice(len(now), None), after[len(before) :]
        elif _is_unchanged(before, now):
            yield shared, key, after
        else:
            raise UpdateError(
                f"{author} and another task both changed {place} in one step, so one change would be lost. Write a "
                "change to the field's reducer, or make it in one place."
            )


def _is_unchanged(old: Any, new: Any) -> bool:
    """Unlike `==`, it tells 1 from True, and knows a copy of an array or of NaN."""
    if old is new or kind_of(old) is not kind_of(new):
        return old is new
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(_is_unchanged(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_is_unchanged, old, new))
    with suppress(Exception):  # With no checkpointer, a value may be one that cannot be pickled.
        return is_same(old, new) or Opaque(new) == Opaque(old).copy()
    return False
