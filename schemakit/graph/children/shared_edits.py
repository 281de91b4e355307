"""A subgraph's changes in place to a dict with a reducer. They are made again on the copy that a plain step shares.

Parallel subgraphs can then fill one nested dict, as they can in LangGraph, where they hold the same object.
"""

from collections.abc import Iterator
from typing import Any

from schemakit.errors import UpdateError
from schemakit.graph.execution.task import Task
from schemakit.schema.changes import Amend
from schemakit.schema.layout import Values
from schemakit.schema.lending.copies import clone
from schemakit.schema.lending.parts import is_same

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
        if is_same(before, after):
            continue
        place, kinds = f"{path}[{key!r}]" if path else key, (now, before, after)
        if all(isinstance(each, dict) for each in kinds):
            yield from _edits(author, now, before, after, place)
        elif all(isinstance(each, list) for each in kinds) and is_same(after[: len(before)], before):
            yield now, slice(len(now), None), after[len(before) :]
        elif is_same(now, before):
            yield shared, key, after
        else:
            raise UpdateError(
                f"{author} and another task both changed {place} in one step, so one change would be lost. Write a "
                "change to the field's reducer, or make it in one place."
            )
