"""`show`: a snapshot as tables, or as a picture."""

import re
from collections.abc import Iterator
from itertools import count

from schemakit.cli.snapshot import Field, SchemaSnapshot
from schemakit.cli.terminal import Screen, one_line
from schemakit.schema.display import COLUMNS


def print_tables(screen: Screen, snapshot: SchemaSnapshot) -> None:
    fields = [_row(name, field) for name, field in snapshot.fields.items()]
    screen.table(f"{snapshot.name}, version {snapshot.version}", COLUMNS, fields)
    family = list(snapshot.family())
    engines = [
        (".".join((*path[1:], name)), engine.model, ", ".join(engine.tools), engine.output or "")
        for path, each in family
        for name, engine in each.engines.items()
    ]
    children = [
        (".".join(path[1:]), f"{each.name}, version {each.version}", ", ".join(_keys(each)), ", ".join(each.plugins))
        for path, each in family[1:]
    ]
    transfers = [
        (".".join((*path[1:], name)), ", ".join(targets))
        for path, each in family
        for name, targets in each.transfers.items()
    ]
    for title, header, rows in (
        ("Engines", ("engine", "model", "tools", "output"), engines),
        ("Tools", ("tool", "route"), list(snapshot.tool_routes.items())),
        ("Children", ("child", "state", "key", "plugins"), children),
        ("Transfers", ("from", "to"), transfers),
    ):
        if rows:
            screen.table(title, header, rows)
    if snapshot.plugins:
        screen.line(f"Plugins: {', '.join(snapshot.plugins)}")


def _row(name: str, field: Field) -> tuple[str, ...]:
    """What the runtime declares is cut short, to leave the room to the user's fields."""
    kind = one_line(field.type, 28 if field.owner and field.stored is None else None)
    default = one_line(field.default, 10 if field.owner else 60)
    return name, kind, default, field.reducer, ", ".join(field.markers), field.source


def mermaid(snapshot: SchemaSnapshot) -> str:
    """A flowchart of an agent with its engines, tools and children."""
    ids = (f"n{number}" for number in count())
    return "\n    ".join(["flowchart LR", *_chart(snapshot, next(ids), ids)])


def _chart(agent: SchemaSnapshot, own: str, ids: Iterator[str]) -> Iterator[str]:
    yield f"{own}[{_label(f'{agent.agent}: {agent.name}')}]"
    drawn = set(agent.children)
    for name, engine in agent.engines.items():
        yield f"{own} --> {(at := next(ids))}({_label(f'{name}: {engine.model}')})"
        for tool in filter(None, [*engine.tools, engine.output]):
            drawn.add(tool)
            yield f"{at} --> {next(ids)}([{_label(tool)}])"
    for tool in (tool for tool in agent.tool_routes if tool not in drawn):
        yield f"{own} --> {next(ids)}([{_label(tool)}])"
    places = {name: next(ids) for name in agent.children}
    for name, child in agent.children.items():
        yield from _chart(child, at := places[name], ids)
        yield f"{own} ==>|{_label('by ' + ', '.join(keys))}| {at}" if (keys := _keys(child)) else f"{own} ==> {at}"
    for name, targets in agent.transfers.items():
        yield from (f"{places[name]} -.->|transfer| {places[target]}" for target in targets)


def _keys(snapshot: SchemaSnapshot) -> list[str]:
    return [name for name, field in snapshot.fields.items() if "Key" in field.markers]


def _label(text: str) -> str:
    return '"' + re.sub(r"[^\w .,:'()/-]", lambda found: f"#{ord(found[0])};", text) + '"'
