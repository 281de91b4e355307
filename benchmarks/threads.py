"""Stored threads: one more turn on a long one, their size, and what opening one takes."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from typing import Any

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks.interfaces import INTERFACES, ours, theirs
from benchmarks.loop import PLENTY, guards
from benchmarks.measure import OURS, Row, compare, peak
from benchmarks.workload import LOOP, Model, make_tools, new_path, peers, said, sqlite_saver
from schemakit import Agent, Engine
from tests.postgres import temporary_server

LENGTHS = (20, 200, 2000)
DELTA = "create_agent, DeltaChannel"


def _agent(target: str, **options: Any) -> Any:
    return Agent(Engine(Model(), tools=make_tools()), checkpointer=target, max_steps=PLENTY, **options)


def _peer(name: str, saver: Any) -> Any:
    return peers(Model(), make_tools(), lambda: saver)[name]


def _savers(target: str, stack: ExitStack) -> tuple[Any, Any]:
    """A sync and an async saver on one database."""
    if "://" in target:
        sync, opening = stack.enter_context(PostgresSaver.from_conn_string(target)), AsyncPostgresSaver
        sync.setup()
    else:
        sync, opening = sqlite_saver(target), AsyncSqliteSaver
    context = opening.from_conn_string(target)
    stack.callback(lambda: LOOP.run_until_complete(context.__aexit__(None, None, None)))
    return sync, LOOP.run_until_complete(context.__aenter__())


def _one_more_turn(database: str, new_target: Callable[[], str], length: int) -> Iterator[Row]:
    with ExitStack() as stack:
        targets = [new_target()]
        agent, other = (stack.enter_context(_agent(targets[0])) for _ in range(2))
        agent.run(str(length), thread="t")
        graphs = {}
        for name in (DELTA, "create_agent") if length <= 200 else (DELTA,):  # At 2,000 turns the second stores 6 GB.
            targets.append(new_target())
            graphs[name] = [_peer(name, saver) for saver in _savers(targets[-1], stack)]
            theirs(graphs[name][0], "run", str(length), "t")

        for target in (target for target in targets if "://" in target):
            with psycopg.connect(target) as connection:
                connection.execute("ANALYZE")  # As a server does by itself, a minute or so later.

        def turn(play: Any, target: Any, interface: str) -> Any:
            messages = play(target, interface, "1", "t")
            return len(messages), said(messages[-4:])

        def by_turns(_: Any, *args: Any) -> Any:
            return ours(next(workers), *args)

        workers, rounds = cycle([other, agent]), 9 if length < 1000 else 5
        for interface, how in (*((name, "") for name in INTERFACES), ("run", "on two workers by turns")):
            contenders = {
                name: partial(turn, theirs, pair[interface == "arun"], interface) for name, pair in graphs.items()
            }
            contenders[OURS] = partial(turn, by_turns if how else ours, agent, interface)
            label = f"{database}, {length:,} turns, `{interface}` {how}".strip()
            yield compare(label, contenders, rounds=rounds, goal=2)


def one_more_turn() -> Iterator[Row]:
    """A user's message, a tool call and the answer."""
    with temporary_server(options="") as server:
        for database, new_target in (("SQLite", new_path), ("PostgreSQL", server.new_database)):
            for length in LENGTHS:
                yield from _one_more_turn(database, new_target, length)


def _megabytes(path: str) -> str:
    return f"{os.path.getsize(path) / 1e6:.2f} MB"


def opening() -> Iterator[Row]:
    for length in LENGTHS[1:]:
        mine, guarded, other = new_path(), new_path(), new_path()
        for path, plugins in ((mine, []), (guarded, guards())):
            with _agent(path, plugins=plugins) as agent:
                agent.run(str(length), thread="t")
        theirs(_peer(DELTA, saver := sqlite_saver(other)), "run", str(length), "t")
        saver.conn.close()
        sizes = f"{_megabytes(mine)} ({_megabytes(guarded)} with three guards), against {_megabytes(other)}"
        graph = _peer(DELTA, sqlite_saver(other))
        with _agent(mine) as agent:
            contenders = {
                OURS: lambda: said(agent.get_state("t").messages),
                DELTA: lambda: said(graph.get_state({"configurable": {"thread_id": "t"}}).values["messages"]),  # noqa: B023
            }
            row = compare(f"SQLite, {length:,} turns", contenders, goal=2)
            memory = f"{peak(contenders[OURS])}, against {peak(contenders[DELTA])}"
        row.notes += [f"{length:,} turns take {sizes}.", f"Opening {length:,} turns peaks at {memory}."]
        yield row
