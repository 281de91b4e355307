"""The rows of docs/benchmarks.md: a few from each group, under names that stand alone."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice

from benchmarks import (
    children,
    features,
    graphs,
    handoffs,
    large_values,
    loop,
    moved,
    savers,
    serving,
    threads,
    wide_steps,
)
from benchmarks.measure import Row
from benchmarks.workload import new_path, sqlite_saver
from tests.postgres import temporary_server


def _named(name: str, row: Row) -> Row:
    return replace(row, workload=name)


def _nth(rows: Iterator[Row], place: int) -> Row:
    with closing(rows):
        return next(islice(rows, place, None))


def _stored_agents() -> Iterator[Row]:
    with temporary_server(options="") as server:
        row = threads.over_link(server.new_database, 200, is_new=False)
    yield _named("A user's turn after 200, PostgreSQL over a 1 ms link", row)
    for length in (20, 2000):
        *_, row = threads.one_more_turn_on("SQLite", new_path, length)
        yield _named(f"A user's turn after {length:,}, SQLite", row)
    yield loop.turns("A turn with 1 call, SQLite", store="sqlite")
    yield loop.turns("A turn with 8 calls, SQLite", store="sqlite", calls=8)
    yield loop.turns("A turn of 200 with three guards, SQLite", number=200, store="sqlite", plugins=loop.guards)
    for interface, how in (("run", "sync"), ("arun", "async")):
        name, config = f"A turn with a callback, {how}, SQLite", {"callbacks": [features.Listener()]}
        yield loop.turns(name, store="sqlite", interface=interface, config=config)
    yield _named("A turn of 200, a bare SqliteSaver", savers.row("SQLite", sqlite_saver, 200))
    yield _named("A hand-off, SQLite", handoffs.row("run", 20, stored=True))
    yield _named("One of 100 keyed sub-agents, SQLite", children.fan_out(100, "run", keyed=True))
    yield _nth(wide_steps.approvals(), 0)


def _unstored_agents() -> Iterator[Row]:
    yield loop.turns("A turn with 1 call, no store")
    yield _named("A turn beside pydantic-ai, async, no store", _nth(loop.other_frameworks(), 0))
    yield loop.turns("A whole run with no call, no store", number=0)
    yield _named("A streamed token", _nth(serving.tokens(), 3))


def _graphs() -> Iterator[Row]:
    for stored in (True, False):
        for size in (1000, 10):
            row = moved.row(size, stored=stored, observed=False, goal=None)
            yield _named(f"A TypedDict's step, {row.workload}", row)
    for work, size in ((large_values.retitle, 2000), (large_values.search, 200)):
        row = large_values.row(work, size, stored=True)
        yield _named(f"A step with {row.workload}", row)
    yield _named("A StateSchema's step, 20,000 items, no store", graphs.step_cost(10_000, 500, "invoke", 1.5)[1])
    step, with_input = graphs.whole_value(2000, has_reducer=False)
    yield _named("A step that writes 2,000 models whole, no store", step)
    yield _named("The same, with a 20th of the input's checks", with_input)


def summary() -> Iterable[Row]:
    yield from _stored_agents()
    yield from _unstored_agents()
    yield from _graphs()
