"""A saver that is passed in, so that each checkpoint stands alone, beside `create_agent` as it comes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from langchain.agents import create_agent
from langgraph.checkpoint.postgres import PostgresSaver

from benchmarks.interfaces import ours, theirs
from benchmarks.loop import PLENTY
from benchmarks.measure import OURS, Row, compare
from benchmarks.workload import Model, make_tools, said, sqlite_saver, unique
from schemakit import Agent, Engine
from tests.postgres import temporary_server

_BYTES = {
    "SQLite": """SELECT (SELECT sum(length(checkpoint) + length(metadata)) FROM checkpoints)
    + (SELECT coalesce(sum(length(value)), 0) FROM writes) AS size""",
    "PostgreSQL": """SELECT (SELECT sum(octet_length(checkpoint::text || metadata::text)) FROM checkpoints)
    + (SELECT sum(length(blob)) FROM checkpoint_blobs)
    + (SELECT coalesce(sum(length(blob)), 0) FROM checkpoint_writes) AS size""",
}


def row(database: str, new_saver: Callable[[], Any], length: int) -> Row:
    def play(turn: Any, target: Any) -> Any:
        return said(turn(target, "run", str(length), unique()))

    def kilobytes(saver: Any) -> str:
        row = saver.conn.execute(_BYTES[database]).fetchone()
        return f"{(row['size'] if isinstance(row, dict) else row[0]) / (rounds + 1) / 1000:,.0f} kB"

    mine, other, rounds = new_saver(), new_saver(), 11 if length <= 20 else 2
    with Agent(Engine(Model(), tools=make_tools()), max_steps=PLENTY, checkpointer=mine) as agent:
        peer = create_agent(Model(), make_tools(), checkpointer=other)
        contenders = {OURS: partial(play, ours, agent), "create_agent": partial(play, theirs, peer)}
        row = compare(f"A bare {database} saver, {length} turns", contenders, per=length, rounds=rounds, goal=2)
    row.notes.append(f"A thread stores {kilobytes(mine)}, against {kilobytes(other)}.")
    return row


def bare_saver() -> Iterator[Row]:
    def on_postgres() -> PostgresSaver:
        (saver := stack.enter_context(PostgresSaver.from_conn_string(server.new_database()))).setup()
        return saver

    def on_sqlite() -> Any:
        stack.enter_context(closing((saver := sqlite_saver()).conn))
        return saver

    with temporary_server(options="") as server, ExitStack() as stack:
        for database, new_saver in (("SQLite", on_sqlite), ("PostgreSQL", on_postgres)):
            for length in (20, 200):
                yield row(database, new_saver, length)
