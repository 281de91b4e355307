"""`threads` and `inspect`."""

import asyncio
import operator
import sqlite3
import sys
from argparse import Namespace
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import Annotated, Any, TypedDict

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import StateGraph as PlainGraph

from schemakit import Agent, Engine, StateGraph, StateSchema, migration
from schemakit.reducers import append
from schemakit.testing import ScriptedModel, call
from tests.cli.shop import NASTY, SHOWN, down, orders, shop

NOTE = call("note", text="first")


def clerk(customer, *calls):
    return call("clerk", task=orders(*calls), customer=customer)


@pytest.fixture
def agent(database):
    with shop.with_options(checkpointer=database) as agent:
        yield agent


def writers_of(field, report):
    return [author for step in report["steps"] for author, fields in step["authors"].items() if field in fields]


def test_threads_are_listed_with_how_they_stand(cli, agent, database):
    done = agent.run(orders(NOTE), thread="done")
    agent.run(orders(*[call("where")] * 9), thread="stuck")
    agent.run(orders(call("refund", amount=1)), thread="waiting")
    with down.with_options(checkpointer=database) as broken, pytest.raises(ConnectionError):
        broken.run("hi", thread="broken")
    listed = cli("threads", database, "--json").json
    statuses = [("broken", "failed"), ("waiting", "paused"), ("stuck", "stalled"), ("done", "completed")]
    assert [(each["thread"], each["status"]) for each in listed] == statuses
    assert listed[-1]["usage"] == done.usage.model_dump()
    assert cli("threads", database).row("done", "completed", "2 model calls, 1 tool call,")


def test_each_step_shows_what_changed_and_who_wrote_it(cli, agent, database):
    agent.run(orders(NOTE, [call("note", text="second"), call("where")]), thread="t")
    agent.graph.update_state({"configurable": {"thread_id": "t"}}, {"city": "Bergen"})
    agent.run({"messages": ["bye"], "city": "Bodø"}, thread="t")
    report = cli("inspect", database, "t", "--json").json
    assert [step["changes"]["notes"] for step in report["steps"][1:] if "notes" in step["changes"]] == [
        {"added": ["first"]},
        {"added": ["second"]},
    ]
    assert writers_of("notes", report) == ["the input", "tool 'note'", "tool 'note'"]
    assert [author.split(" (")[0] for author in writers_of("city", report)] == [
        "the input",
        "update_state",
        "the input",
    ]
    assert writers_of("final_output", report)[-1] == "node 'model'"
    shown = cli("inspect", database, "t")
    assert shown.row("tool 'note'", "messages + tool note: first")
    assert shown.row('notes + ["second"]', "by tool 'note'")
    assert shown.row('city = "Bodø"')


def test_children_by_key_pauses_and_usage(cli, agent, database):
    agent.run(orders([clerk("ann", NOTE), clerk("bob:2", NOTE)], clerk("ann", NOTE)), thread="t")
    paused = agent.run(orders([clerk("ann", call("refund", amount=5)), clerk("cy", NOTE)]), thread="t")
    report = cli("inspect", database, "t", "--json").json
    children = [(each["child"], each["key"], each["usage"]["model_calls"]) for each in report["children"]]
    assert children == [("clerk", "ann", 4), ("clerk", "bob:2", 2), ("clerk", "cy", 2)]
    [pause] = paused.pending
    assert report["pending"] == [
        {"id": pause.id, "path": ["shop", "clerk:ann"], "tool": "refund", "value": pause.value}
    ]
    assert report["usage"]["model_calls"] == 3 + 6 + paused.usage.model_calls
    assert [task["author"] for task in report["unfinished_step"]] == ["tool 'clerk'"]
    shown = cli("inspect", database, "t")
    assert shown.row(pause.id, "shop > clerk:ann", '"amount": 5')
    assert shown.row("Thread t > clerk:bob:2", "completed")


def test_a_call_that_finished_beside_a_pause_shows_what_it_wrote(cli, agent, database):
    agent.run(orders([call("move", city="Bergen"), call("refund", amount=5)]), thread="t")
    [task] = cli("inspect", database, "t", "--json").json["unfinished_step"]
    assert (task["author"], task["writes"]["city"]) == ("tool 'move'", "Bergen")


def test_a_long_thread_is_read_across_spans_and_a_fork_shows_its_own_past(cli):
    with shop.with_options(checkpointer="t.db") as agent:
        agent.run(orders(*(call("note", text=str(number)) for number in range(40))), thread="t")
        assert cli("inspect", "t.db", "t", "--json").json["state"]["notes"] == [*map(str, range(40))]
        early = next(point for point in agent.history("t") if len(point.state.notes) == 1)
        agent.run(orders(NOTE), thread="t", checkpoint=early.checkpoint)
    report = cli("inspect", "t.db", "t", "--json").json
    assert (report["state"]["notes"], len(writers_of("notes", report))) == (["0", "first"], 3)


def test_a_hand_built_graph_shows_its_nodes_and_any_stored_value(cli):
    class State(StateSchema):
        log: Annotated[list[str], append] = []
        odd: Any = None

    odd = {(1, 2): {date(2030, 1, 31)}, "big": 2**70, "nan": float("nan"), "raw": b"\xff", "name": "\udce9"}
    builder = StateGraph(State)
    builder.add_node("left", lambda state: {"log": ["l"]}).add_node("right", lambda state: {"odd": odd})
    builder.add_edge("__start__", "left").add_edge("__start__", "right")
    builder.compile(checkpointer="t.db").invoke({"log": ["start"]}, {"configurable": {"thread_id": "t"}})
    report = cli("inspect", "t.db", "t", "--json").json
    assert [step["authors"] for step in report["steps"]] == [
        {"the input": ["log", "odd"]},
        {"node 'left'": ["log"], "node 'right'": ["odd"]},
    ]
    expected = {"[1, 2]": ["2030-01-31"], "big": 2**70, "nan": "nan", "raw": "_w==", "name": "\udce9"}
    assert report["state"]["odd"] == expected
    assert cli("inspect", "t.db", "t").row("odd =", r"\udce9")


def test_the_step_that_stores_a_migration_says_so(cli):
    class Old(StateSchema):
        euros: int = 2

    class New(StateSchema, version=2):
        cents: int = 0

        @migration(to=2)
        def to_cents(cls, old):
            return {"cents": old["euros"] * 100}

    for state in (Old, New):
        builder = StateGraph(state).add_node("work", lambda state: {}).add_edge("__start__", "work")
        builder.compile(checkpointer="t.db").invoke({}, {"configurable": {"thread_id": "t"}})
    steps = cli("inspect", "t.db", "t", "--json").json["steps"]
    assert [step["version"] for step in steps if "euros" in step["changes"]] == [1, 2]
    assert cli("inspect", "t.db", "t").out.count("includes the migration from version 1 to 2") == 1


def test_a_thread_of_plain_langgraph_is_shown_too(cli):
    class State(TypedDict):
        log: Annotated[list[str], operator.add]

    builder = PlainGraph(State).add_node("work", lambda state: {"log": ["b"]}).add_edge("__start__", "work")
    with SqliteSaver.from_conn_string("t.db") as saver:
        builder.compile(checkpointer=saver).invoke({"log": ["a"]}, {"configurable": {"thread_id": "t"}})
    assert cli("inspect", "t.db", "t").row("node 'work'", "log", '"b"')


def test_stored_text_takes_no_effect(cli):
    with shop.with_options(checkpointer="t.db") as agent:
        agent.run(orders(clerk(NASTY, call("note", text=NASTY)), call("ask", question=NASTY)), thread=NASTY)
    for args in (["threads", "t.db"], ["inspect", "t.db", NASTY]):
        assert SHOWN in cli(*args).out
        assert not set(cli(*args).out + cli(*args, "--json").out) & set("\x1b\x07\x9b\r\u202e")


def test_a_sqlite_file_is_left_as_it_was(cli):
    with shop.with_options(checkpointer="odd #?%.db") as agent:
        agent.run("hi", thread="t")
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    assert [cli("threads", "odd #?%.db").code, cli("inspect", "odd #?%.db", "t").code] == [0, 0]
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


def test_a_damaged_thread_hides_no_other(cli):
    with shop.with_options(checkpointer="t.db") as agent:
        for thread in ("good", "bad"):
            agent.run(orders(NOTE), thread=thread)
    with closing(sqlite3.connect("t.db", isolation_level=None)) as connection:
        first = "SELECT min(checkpoint_id) FROM checkpoints WHERE thread_id = 'bad'"
        connection.execute(f"DELETE FROM checkpoints WHERE checkpoint_id = ({first})")
    shown = cli("threads", "t.db")
    assert (shown.row("good", "completed"), shown.row("bad", "unreadable")) == (True, True)
    assert "is gone" in cli("inspect", "t.db", "bad").error
    assert "Did you mean 'good'" in cli("inspect", "t.db", "god").error


@pytest.mark.parametrize("content", [None, b"", b"not a database, though long enough to look like one"])
def test_what_is_no_database_is_refused_and_not_made_one(cli, content):
    if content is not None:
        Path("t.db").write_bytes(content)
    assert "database" in cli("threads", "t.db").error
    assert [path.read_bytes() for path in Path().iterdir()] == ([] if content is None else [content])


def test_an_empty_postgres_database_gets_no_tables_and_its_password_is_not_shown(cli, postgres_url):
    import psycopg

    error = cli("threads", f"{postgres_url}{'&' if '?' in postgres_url else '?'}password=hunter2").error
    assert ("holds no threads" in error, "hunter2" in error) == (True, False)
    with psycopg.connect(postgres_url) as connection:
        assert connection.execute("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").fetchone() == (0,)


def test_arrays_are_shown_as_lists_and_a_serializers_objects_by_their_class(cli, monkeypatch):
    numpy = pytest.importorskip("numpy")
    values = {
        "grid": numpy.arange(4.0).reshape(2, 2),
        "one": numpy.int8(3),
        "mixed": numpy.array([[{"a": 1}, None]], object),
        "pairs": numpy.array([(1, 2.0)], [("a", "<i4"), ("b", "<f8")]),
        "day": numpy.datetime64("2026-01-31"),
        "held": Namespace(a=1),
    }
    with closing(sqlite3.connect("t.db", check_same_thread=False)) as connection:
        saver = SqliteSaver(connection, serde=JsonPlusSerializer(pickle_fallback=True))
        builder = StateGraph(TypedDict("Loose", {"values": Any})).add_node("n", lambda state: {"values": values})
        builder.set_entry_point("n").compile(saver).invoke({}, {"configurable": {"thread_id": "t"}})
    shown = cli("inspect", "t.db", "t", "--json").json["state"]["values"]
    assert shown.pop("held").startswith("<Namespace: ")
    expected = {"grid": [[0, 1], [2, 3]], "one": 3, "mixed": [[{"a": 1}, None]], "pairs": [[1, 2]], "day": "2026-01-31"}
    assert shown == expected
    monkeypatch.setitem(sys.modules, "numpy", None)
    assert cli("inspect", "t.db", "t", "--json").json["state"]["values"]["grid"] == "<NumPy <f8 of shape (2, 2)>"


def test_a_cancelled_tools_model_call_is_counted(cli, database):
    async def work() -> str:
        await ScriptedModel(["Aside."]).ainvoke("Hi.")
        running.cancel()
        await asyncio.Event().wait()

    async def main():
        nonlocal running
        async with Agent(Engine(ScriptedModel([call("work")]), tools=[work]), checkpointer=database) as agent:
            await asyncio.wait([running := asyncio.create_task(agent.arun("Go.", thread="t"))])

    running = None
    asyncio.run(main())
    assert cli("inspect", database, "t", "--json").json["usage"]["model_calls"] == 2
