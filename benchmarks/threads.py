"""Stored threads: one more turn on a long one, their size, and what opening, paging and listing them take."""

import gc
import os
import sqlite3
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle, product
from statistics import median
from typing import Any

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks.interfaces import INTERFACES, ours, theirs
from benchmarks.loop import PLENTY, guards
from benchmarks.measure import OURS, Row, compare, peak
from benchmarks.workload import LOOP, Model, make_tools, new_path, peers, said, sqlite_saver, unique
from schemakit import Agent, Engine
from tests.postgres import slow_link, temporary_server

LENGTHS = (20, 200, 2000)
DELTA = "create_agent, DeltaChannel"


def _agent(target: str, **options: Any) -> Any:
    return Agent(Engine(Model(), tools=make_tools()), checkpointer=target, max_steps=PLENTY, **options)


def _peer(name: str, saver: Any) -> Any:
    return peers(Model(), make_tools(), lambda: saver)[name]


def _savers(target: str, stack: ExitStack) -> tuple[Any, Any, Any]:
    """A sync saver, an async one, and another sync one, all on one database."""
    kind, async_kind = (PostgresSaver, AsyncPostgresSaver) if "://" in target else (SqliteSaver, AsyncSqliteSaver)
    first, second = (stack.enter_context(kind.from_conn_string(target)) for _ in range(2))
    first.setup()
    context = async_kind.from_conn_string(target)
    stack.callback(lambda: LOOP.run_until_complete(context.__aexit__(None, None, None)))
    return first, LOOP.run_until_complete(context.__aenter__()), second


def _workers(name: str, target: str, length: int, stack: ExitStack) -> list[Any]:
    """A worker, one for async calls, and a second worker, on a thread of this length."""
    if name == OURS:
        agent, other = (stack.enter_context(_agent(target)) for _ in range(2))
        workers = [agent, agent, other]
    else:
        workers = [_peer(name, saver) for saver in _savers(target, stack)]
    (ours if name == OURS else theirs)(workers[0], "run", str(length), "t")
    if "://" in target:
        with psycopg.connect(target) as connection:
            connection.execute("ANALYZE")  # As a server does by itself, a minute or so later.
    return workers


def _names(length: int) -> tuple[str, ...]:
    return (OURS, DELTA, "create_agent")[: 3 if length <= 200 else 2]  # At 2,000 turns the last stores 6 GB.


def _turn(name: str, interface: str, workers: Iterator[Any]) -> Any:
    messages = (ours if name == OURS else theirs)(next(workers), interface, "1", "t")
    return len(messages), said(messages[-4:])


def one_more_turn_on(database: str, new_target: Callable[[], str], length: int) -> Iterator[Row]:
    with ExitStack() as stack:
        workers = {name: _workers(name, new_target(), length, stack) for name in _names(length)}
        for interface, how in (*((name, "") for name in INTERFACES), ("run", " on two workers by turns")):
            places = slice(None, None, -2) if how else slice(1, 2) if interface == "arun" else slice(1)
            contenders = {name: partial(_turn, name, interface, cycle(each[places])) for name, each in workers.items()}
            label = f"{database}, {length:,} turns, `{interface}`{how}"
            yield compare(label, contenders, rounds=9 if length < 1000 else 5, goal=2)


def one_more_turn() -> Iterator[Row]:
    """A user's message, a tool call and the answer."""
    with temporary_server(options="") as server:
        for database, new_target in (("SQLite", new_path), ("PostgreSQL", server.new_database)):
            for length in LENGTHS:
                yield from one_more_turn_on(database, new_target, length)


def over_link(new_database: Callable[[], str], length: int, *, is_new: bool) -> Row:
    def turn(name: str, workers: Iterator[Any]) -> Any:
        counter = links[name][1]
        before, result = counter.value, _turn(name, "run", workers)
        trips[name].append(counter.value - before)
        return result

    with ExitStack() as stack:
        links = {name: stack.enter_context(slow_link(new_database())) for name in _names(length)}
        trips: dict[str, list[int]] = {name: [] for name in links}
        workers = {name: _workers(name, url, length, stack)[::-2] for name, (url, _) in links.items()}
        if is_new:  # One for each round. The peer's workers remember nothing, so theirs are as good as new.
            workers[OURS] = [stack.enter_context(_agent(links[OURS][0])) for _ in range(22)]
            for agent in workers[OURS]:
                agent.run("0", thread=unique())
        contenders = {name: partial(turn, name, cycle(each)) for name, each in workers.items()}
        who = "a worker that is new to the thread" if is_new else "two workers by turns"
        label = f"PostgreSQL over a link of 1 ms, {length:,} turns, {who}"
        row = compare(label, contenders, rounds=21, goal=2)
    row.notes.append(f"A turn takes {median(trips[OURS]):.0f} round trips, against {median(trips[row.peer]):.0f}.")
    return row


def over_a_link() -> Iterator[Row]:
    """One more turn, on a database that is not on the worker's machine."""
    with temporary_server(options="") as server:
        for is_new, length in product((False, True), LENGTHS[:2]):
            yield over_link(server.new_database, length, is_new=is_new)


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


def _cost(work: Callable[[], object]) -> str:
    """The least CPU time of a few tries, and the peak of memory."""
    times = []
    for _ in range(4):
        gc.collect()
        gc.freeze()  # What earlier work left behind is not this work's garbage.
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    gc.unfreeze()
    return f"{min(times) * 1000:,.1f} ms of CPU and {peak(work)}"


def _histories(length: int) -> Iterator[str]:
    config: Any = {"configurable": {"thread_id": "t"}}
    with _agent(new_path()) as agent:
        agent.run(str(length), thread="t")
        graph, after = agent.graph, agent.history("t", limit=20)[-1].checkpoint
        before: Any = {"configurable": {"checkpoint_id": after}}
        ways: dict[str, Callable[[], object]] = {
            "`get_state`": lambda: agent.get_state("t"),
            "`history`": lambda: agent.history("t"),
            "`history`, a page of 20 with its states": lambda: [
                each.state for each in agent.history("t", limit=20, before=after)
            ],
            "`get_state_history`": lambda: list(graph.get_state_history(config)),
            "`get_state_history`, a page of 20 with its values": lambda: [
                each.values for each in graph.get_state_history(config, limit=20, before=before)
            ],
        }
        for name, work in ways.items():
            yield f"SQLite, {length:,} turns, {name}: {_cost(work)}."


def history() -> Iterator[str]:
    for length in (1000, 4000):
        yield from _histories(length)


_COPIES = {
    "SQLite": """INSERT INTO checkpoints (thread_id, checkpoint_ns, checkpoint_id, type, checkpoint, metadata)
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})
    SELECT 'copy' || i, '', checkpoint_id, type, checkpoint, metadata FROM n, checkpoints WHERE thread_id = 'first'""",
    "PostgreSQL": """INSERT INTO checkpoints (thread_id, checkpoint_ns, checkpoint_id, checkpoint, metadata)
    SELECT 'copy' || i, '', checkpoint_id, checkpoint, metadata FROM generate_series(1, {count}) i, checkpoints
    WHERE thread_id = 'first'; ANALYZE""",
}


def _listings(database: str, target: str, count: int) -> Iterator[str]:
    """The newest 200 threads are run, and the others are copies of an older one."""
    with _agent(target) as agent:
        agent.run("0", thread="first", config={"metadata": {"user": "old"}})
        with closing((psycopg if "://" in target else sqlite3).connect(target)) as connection:
            connection.execute(_COPIES[database].format(count=count - 201))
            connection.commit()
        for at in range(200):
            agent.run("0", thread=str(at), config={"metadata": {"user": str(at % 2)}})
        for name, filters in (("", {}), (" by metadata", {"metadata": {"user": "1"}})):
            page = partial(agent.threads.list, **filters)
            if len(page()) != 100:  # This makes the indexes.
                raise AssertionError(f"{database}: the page{name} is not full")
            wall = min(timeit.repeat(page, number=1, repeat=5)) * 1000
            yield f"{database}, {count:,} threads, a page of 100{name}: {wall:,.1f} ms, with {_cost(page)}."


def listing() -> Iterator[str]:
    with temporary_server(options="") as server:
        for database, new_target in (("SQLite", new_path), ("PostgreSQL", server.new_database)):
            for count in (1000, 100_000):
                yield from _listings(database, new_target(), count)
