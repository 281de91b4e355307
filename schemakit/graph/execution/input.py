"""The parts of a run's input: its live values, what a child takes from its parent, and the answers of a resume."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeGuard

from schemakit.graph.definition import Opened
from schemakit.schema.changes import DEFERRED, Change, Replace, Validated
from schemakit.schema.fields import FieldSpec
from schemakit.schema.layout import OUTBOX, Layout, Values
from schemakit.schema.reducers import messages
from schemakit.writes.draft import Draft
from schemakit.writes.updates import unwrapped

_is_pause_id = re.compile(r"[0-9a-f]{32}").fullmatch


@dataclass(frozen=True)
class Inheritance:
    """The parent's values that a child starts from, and the fields whose writes the parent wants back."""

    layout: Layout
    values: Values
    hand_up: Collection[str] = ()

    def write_to(self, draft: Draft) -> None:
        for name, value in self.values.items():
            mine, theirs = draft.layout.held[name], self.layout.held[name]
            if _asks_no_more(mine, theirs) or value is mine.info.default is None:  # Pydantic lets that default pass.
                draft.apply(Change(mine, "set", value, DEFERRED))
            else:
                draft.write({name: Replace(Validated(value, theirs.rules))})
        if self.hand_up or draft.values.get(OUTBOX.name):
            draft.record(**{OUTBOX.name: [sorted(self.hand_up)] if self.hand_up else None})


def _asks_no_more(mine: FieldSpec, theirs: FieldSpec) -> bool:
    """Whether every value that their field holds is valid in this one."""
    if mine.annotation != theirs.annotation or mine.constraints or not mine.rules <= theirs.rules:
        return mine is theirs
    if mine.lenient or (mine.reducer is theirs.reducer is messages and not mine.narrows_messages):
        return True
    return not theirs.lenient and mine.config == theirs.config


def split_live(layout: Layout, update: Mapping[str, object]) -> tuple[Values, Values]:
    """The writes that may be stored, and the live values that came with them."""
    kept, live = {}, {}
    for name, value in update.items():
        if (spec := layout.live.get(layout.aliases.get(name, name))) is None:
            kept[name] = value
        elif not spec.owner:
            live[spec.name] = value
    return kept, {name: value for name, value in unwrapped(live).items() if value is not None}


def is_by_id(resume: object) -> TypeGuard[Values]:
    return isinstance(resume, dict) and all(_is_pause_id(str(key)) for key in resume)


def answers_in(resume: object, opened: Opened) -> Mapping[str, object]:
    """`Command(resume=...)` holds answers by the ids of their pauses, or the answer to the only one."""
    if is_by_id(resume) and resume:
        return resume
    return {opened.pauses[0].id: resume} if len(opened.pauses) == 1 else {}
