"""What a node or router has returned or assigned, as updates."""

from collections.abc import Sequence
from typing import Any

from langgraph.types import Command
from pydantic import BaseModel

from schemakit.graph.views import View
from schemakit.schema.layout import Values
from schemakit.schema.lending.loan import Loan
from schemakit.schema.state import StateSchema, lent_from
from schemakit.writes.assignments import check_private, reassigned
from schemakit.writes.commands import refuse_lost_writes, updates_of
from schemakit.writes.draft import Draft
from schemakit.writes.edits import Update

Given = tuple[View, Any, Values]
"""A state that the user's code was given, with its view, and its fields as they were."""


def returned_writes(
    draft: Draft, loan: Loan, returned: Sequence[object], given: Given | None
) -> tuple[list[Update], bool]:
    """The updates, and whether the state itself was returned."""
    view, state, before = given or (None, None, {})
    plain, is_returned = draft.layout.is_plain, False
    updates: list[Update] = []
    if isinstance(state, BaseModel) and state.__pydantic_private__:
        check_private(state, draft.author)
    for item in returned:
        if type(item) is dict and item is not state:
            updates.append(item)
        elif isinstance(item, StateSchema):
            is_returned |= lent_from(item) == loan.lend
            seen = draft.base | {replica.name: replica.value for replica in loan.held}
            updates += updates_of(Command(update=item), draft.author, seen)
        elif view and (item is state or (type(item) is type(state) and not plain)):
            is_returned = True
            updates.append(reassigned(draft, before, view.fields_of(item), returned=True))
        else:
            updates += updates_of(Command(update=item), draft.author, plain=plain)
    if len(updates) > 1:
        refuse_lost_writes(updates, draft.layout, draft.author)
    if view and plain and not is_returned:
        now = view.fields_of(state)
        now = {n: v for n, v in now.items() if v is not before.get(n, now) and not any(n in each for each in updates)}
        updates = [reassigned(draft, before, now, returned=False), *updates] if now else updates
    return updates, is_returned
