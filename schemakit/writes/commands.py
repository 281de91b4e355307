"""`Command`s and lists of them, which can hold several writes to one field."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langgraph.errors import ParentCommand
from langgraph.types import Command, Overwrite, Send

from schemakit.errors import UpdateError, quoted
from schemakit.schema.changes import Replace
from schemakit.schema.layout import Layout, Values
from schemakit.writes.updates import as_update, unwrapped

AnyCommand = Command[Any]
ToParent = dict[tuple[object, ...], list[AnyCommand]]
"""The commands for the parent graph that the tasks of one step gave, by each task's path."""


def targets_of(command: AnyCommand) -> Sequence[str | Send]:
    return [command.goto] if isinstance(command.goto, str | Send) else command.goto or ()  # A server gives None.


def updates_of(
    command: AnyCommand, author: str, seen: Values | None = None, *, plain: bool = False
) -> list[Mapping[str, Any]]:
    """A command's update may be a list of pairs, in which a field can appear more than once."""
    if isinstance(command.update, list | tuple) and all(map(_is_pair, command.update)):
        return [{name: value} for name, value in command.update]
    return [] if command.update is None else [as_update(command.update, author, seen=seen, plain=plain)]


def writes_of(command: AnyCommand) -> list[tuple[str, Any]]:
    """Each field that a command writes, with the value."""
    return [write for update in updates_of(command, "a Command") for write in unwrapped(update).items()]


def refuse_lost_writes(updates: Iterable[Mapping[str, Any]], layout: Layout, author: str) -> None:
    """Updates that are given together are parallel, like those of a `ToolNode`: only one may set a whole value."""
    whole = Counter(
        spec.name
        for update in updates
        for name, value in update.items()
        if (spec := layout.held.get(layout.aliases.get(name, name)))
        and (spec.reducer is None or isinstance(value, Overwrite | Replace))
    )
    if repeated := sorted(name for name, count in whole.items() if count > 1):
        raise UpdateError(
            f"{author} wrote {quoted(repeated)} more than once, so a write would be lost. "
            "Give it a reducer and write changes to that, or write it from one place."
        )


def with_all_commands(raised: ParentCommand, given: ToParent) -> ParentCommand:
    """LangGraph passes on one of a step's commands to the parent, and drops the others. This holds them all."""
    commands = [command for path in sorted(given) for command in given[path]]
    if len(commands) < 2:
        return raised
    update = [pair for command in commands for pair in writes_of(command)]
    goto = [target for command in commands for target in targets_of(command)]
    return ParentCommand(replace(raised.args[0], update=update, goto=goto))


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)
