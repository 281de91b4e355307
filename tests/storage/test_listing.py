"""`Threads.list` and `Threads.expire`."""

import asyncio
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from typing import TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from schemakit import Agent, Engine, StateGraph, StoredStateError, ThreadBusy, Threads, UpdateError
from schemakit.storage.backends import sql_catalog
from schemakit.storage.backends.bridge import Bridge
from schemakit.storage.backends.store import Store
from schemakit.testing import ScriptedModel, call
from tests.postgres import find_pgbouncer, pgbouncer
from tests.storage.fixtures import make
from tests.storage.support import agent_with, ask, die, exit_code_of, on, plain_saver, raw_bytes, said, sql, yes_to
from tests.storage.test_hosted import as_role


@pytest.fixture(params=["own", "memory", "other saver", "sqlite", "postgres", "sqlite saver", "postgres saver"])
def target(request, tmp_path):
    kind, _, is_saver = request.param.partition(" ")
    if kind in ("own", "memory", "other"):
        yield {"own": None, "memory": InMemorySaver(), "other": Bridge(InMemorySaver())}[kind]
        return
    database = str(tmp_path / "t.db") if kind == "sqlite" else request.getfixturevalue("postgres_url")
    with plain_saver(database) as saver:
        yield saver if is_saver else database


def desk(checkpointer, *tools, **options):
    """It calls the tool that the user names, and fails if it is told to."""

    def reply(prompt):
        text = prompt[-1].text
        return ConnectionError() if text == "fail" else call(text) if text in ("ask", "during") else "done"

    return Agent(Engine(ScriptedModel(reply), tools=[ask, *tools]), checkpointer=checkpointer, **options)


def labelled(**metadata):
    return {"metadata": metadata}


def names(found):
    return [each.thread for each in found]


def test_threads_are_listed_newest_first_with_how_they_stand(target, drive):
    start = datetime.now(UTC)
    with desk(target) as agent:
        threads = drive(agent.threads)
        assert threads.list() == []
        agent.run("hi", thread="done", config=labelled(user="ann", rank=1))
        agent.run("ask", thread="waiting", config=labelled(user="bob"))
        with pytest.raises(ConnectionError):
            agent.run("fail", thread="broken", config=labelled(user="ann", urgent=True))
        found = threads.list()
        assert [(each.thread, each.status, each.metadata) for each in found] == [
            ("broken", "failed", {"user": "ann", "urgent": True}),
            ("waiting", "paused", {"user": "bob"}),
            ("done", "completed", {"user": "ann", "rank": 1}),
        ]
        assert start < found[2].updated_at < found[1].updated_at < found[0].updated_at < datetime.now(UTC)
        for each in found:
            assert threads.list(status=each.status) == threads.list(metadata=each.metadata) == [each]
        assert names(threads.list(metadata={"user": "ann"})) == ["broken", "done"]
        assert threads.list(metadata={"user": "ann"}, before=found[0].updated_at) == found[2:]
        assert threads.list(metadata={"user": "ann"}, status="paused") == threads.list(metadata={"rank": "1"}) == []
        assert (threads.list(limit=2), threads.list(limit=0)) == (found[:2], [])
        assert threads.list(before=found[1].updated_at.astimezone().replace(tzinfo=None)) == found[2:]
        assert (threads.list(before=datetime.max), threads.list(before=datetime.min)) == (found, [])
        threads.delete("waiting")
        assert names(threads.list()) == ["broken", "done"]


def test_metadata_outlives_a_run_that_has_none_and_the_latest_value_counts(target):
    odd = 'it\'s "odd" %s ?'
    with desk(target) as agent:
        paused = agent.run("ask", thread="t", config={"metadata": {"user": "ann", "desk": "a", odd: odd}})
        assert names(agent.threads.list(status="paused")) == ["t"]
        agent.resume("t", yes_to(paused))
        agent.run("hi", thread="t", config=labelled(desk="b"))
        [found] = agent.threads.list(metadata={"user": "ann", "desk": "b", odd: odd})
        assert found.metadata == {"user": "ann", "desk": "b", odd: odd}
        assert agent.threads.list(metadata={"desk": "a"}) == agent.threads.list(status="paused") == []


def test_pages_cover_every_thread_once_whichever_way_the_search_goes(database, monkeypatch):
    monkeypatch.setattr(sql_catalog, "_BATCH", 3)
    monkeypatch.setattr(sql_catalog, "_FEW", 10)
    with desk(database) as agent:
        for n in [*range(12), 4, 0]:
            agent.run("ask" if n % 3 else "hi", thread=str(n), config=labelled(even=n % 2 == 0, rare=n < 2))
        order = [0, 4, 11, 10, 9, 8, 7, 6, 5, 3, 2, 1]
        for filters, fits in [
            ({}, lambda n: True),
            ({"status": "paused"}, lambda n: n % 3),
            ({"metadata": {"even": True}}, lambda n: n % 2 == 0),
            ({"metadata": {"even": True, "rare": True}}, lambda n: n == 0),
            ({"metadata": {"even": True}, "status": "paused"}, lambda n: n % 3 and n % 2 == 0),
        ]:
            seen = []
            while page := agent.threads.list(limit=2, before=seen[-1].updated_at if seen else None, **filters):
                seen += page
            assert names(seen) == [str(n) for n in order if fits(n)]


def test_a_page_takes_sqlite_the_same_work_however_many_threads_there_are(tmp_path):
    with desk(path := tmp_path / "t.db") as agent:
        agent.run("hi", thread="old", config=labelled(user="bob"))
        agent.run("ask", thread="ann's", config=labelled(user="ann"))

    def instructions(start, stop):
        numbers = f"WITH RECURSIVE n(i) AS (SELECT {start} UNION ALL SELECT i + 1 FROM n WHERE i < {stop})"
        columns = "checkpoint_ns, checkpoint_id, parent_checkpoint_id, type, checkpoint, metadata"
        sql(path, f"{numbers} INSERT INTO checkpoints SELECT i, {columns} FROM n, checkpoints WHERE thread_id = 'old'")
        with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
            threads, counts = Threads(SqliteSaver(connection)), []
            for filters in ({}, {"status": "paused"}, {"metadata": {"user": "ann"}}, {"metadata": {"user": "bob"}}):
                threads.list(limit=5, **filters)
                ticks = []
                connection.set_progress_handler(lambda ticks=ticks: ticks.append(1), 10)
                assert threads.list(limit=5, **filters)
                counts.append(len(ticks))
            return counts

    few, many = instructions(1, 2000), instructions(2001, 20000)
    assert all(more < 1.2 * less for less, more in zip(few, many, strict=True))


def test_a_role_without_create_lists_compacts_and_expires(postgres_url):
    with desk(postgres_url) as agent:
        agent.run("ask", thread="t", config=labelled(user="ann"))
    indexes = "SELECT count(*) FROM pg_indexes WHERE indexname LIKE 'schemakit%'"
    with Threads(as_role(postgres_url, "SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public")) as threads:
        threads.compact("t")
        found = threads.list(status="paused", metadata={"user": "ann"})
        assert (names(found), sql(postgres_url, indexes)) == (["t"], [(0,)])
        assert Threads(postgres_url).list(status="paused", metadata={"user": "ann"}) == found
        assert sql(postgres_url, indexes) == [(3,)]
        assert threads.expire(before=datetime.now(UTC)) == ["t"]


def test_an_index_whose_making_was_cut_short_is_made_again(postgres_url):
    with Threads(postgres_url) as threads:
        threads.list()
        sql(postgres_url, "UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'schemakit_latest'::regclass")
        threads.list()
    assert sql(postgres_url, "SELECT count(*) FROM pg_index WHERE NOT indisvalid") == [(0,)]


@pytest.mark.skipif(not find_pgbouncer(), reason="PgBouncer is not installed")
def test_threads_are_operated_through_a_pooler(postgres_url):
    with pgbouncer(postgres_url) as url, desk(url) as agent:
        agent.run("hi", thread="t")
        agent.threads.compact("t")
        assert (names(agent.threads.list()), len(agent.history("t"))) == (["t"], 1)
        assert agent.threads.expire(before=datetime.now(UTC)) == ["t"]


def test_async_savers_are_operated_on_their_own_loop(database):
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

    async def main():
        async with (AsyncPostgresSaver if "://" in database else AsyncSqliteSaver).from_conn_string(database) as saver:
            await saver.setup()
            agent = desk(saver)
            await agent.arun("hi", thread="t")
            await agent.threads.acompact("t")
            assert (names(await agent.threads.alist()), len(await agent.ahistory("t"))) == (["t"], 1)
            assert await agent.threads.aexpire(before=datetime.now(UTC)) == ["t"]

    asyncio.run(main())


def test_threads_of_the_first_format_are_listed(tmp_path):
    with Threads(shutil.copy(make.FOLDER / "format-1-paused.sqlite", tmp_path)) as threads:
        assert {each.thread: each.status for each in threads.list()} == {"audit": "paused", "nested": "paused"}


def test_a_damaged_thread_hides_no_other_and_can_expire(database):
    with desk(database) as agent:
        for thread in ("bad", "good"):
            agent.run("hi", thread=thread)
        sql(database, "DELETE FROM checkpoints WHERE checkpoint_id = (SELECT min(checkpoint_id) FROM checkpoints)")
        assert [each.status for each in agent.threads.list()] == ["completed", "unreadable"]
        assert agent.threads.expire(before=datetime.now(UTC)) == ["bad", "good"]


def test_a_thread_that_is_stored_under_a_digest_answers_to_its_listed_id(target):
    with desk(target) as agent:
        agent.run("hi", thread="x" * 2000)
        [found] = agent.threads.list()
        assert said(agent.run("again", thread=found.thread).state) == ["hi", "again"]
        agent.threads.delete(found.thread)
        assert agent.threads.list() == []


def test_a_hand_built_graph_has_threads_too(checkpointer):
    class Count(TypedDict):
        n: int

    builder = StateGraph(Count).add_node("add", lambda state: {"n": state["n"] + 1}).set_entry_point("add")
    graph = builder.compile(checkpointer)
    graph.invoke({"n": 1}, on("t") | labelled(user="ann"))
    assert [(each.status, each.metadata) for each in graph.threads.list()] == [("completed", {"user": "ann"})]
    with pytest.raises(StoredStateError, match="no checkpointer"):
        builder.compile().threads.list()


@pytest.mark.parametrize(
    "filters",
    [{"before": "2024"}, {"limit": -1}, {"status": ["paused"]}, {"metadata": "ann"}, {"metadata": {"tags": ["a"]}}],
)
def test_a_bad_filter_is_refused(filters):
    with pytest.raises(UpdateError, match=next(iter(filters))):
        Threads(":memory:").list(**filters)


def test_expiry_needs_a_time():
    with pytest.raises(UpdateError, match="datetime"):
        Threads(":memory:").expire(before=None)


def test_expiry_spares_recent_and_running_threads(target, drive):
    def during() -> str:
        assert [each.status for each in agent.threads.list(limit=1)] == ["unfinished"]
        with pytest.raises(ThreadBusy):
            agent.threads.compact("running")
        return repr(agent.threads.expire(before=datetime.now(UTC) + timedelta(days=1)))

    with desk(target, during) as agent:
        for thread in ("old", "revived", "waiting"):
            agent.run("ask" if thread == "waiting" else "hi", thread=thread)
        cutoff = datetime.now(UTC)
        agent.run("hi", thread="revived")
        assert drive(agent.threads).expire(before=cutoff) == ["old", "waiting"]
        assert agent.history("old") == []
        assert said(agent.run("during", thread="running").state, "tool") == ["['revived']"]
        assert names(agent.threads.list()) == ["running"]


def test_a_thread_that_has_a_turn_after_it_was_found_does_not_expire(database, monkeypatch):
    with desk(database) as agent:
        agent.run("hi", thread="t")
        cutoff, take = datetime.now(UTC), Store.take

        def late(*args):
            monkeypatch.setattr(Store, "take", take)
            agent.run("again", thread="t")
            return take(*args)

        monkeypatch.setattr(Store, "take", late)
        assert agent.threads.expire(before=cutoff) == []
        assert said(agent.get_state("t")) == ["hi", "again"]


def test_a_kill_during_expiry_leaves_each_thread_whole_or_gone(database):
    with agent_with(call("ask"), tools=[ask], checkpointer=database) as agent:
        for thread in ("first", "second", "third"):
            agent.run(f"from the {thread}", thread=thread)
    cutoff = datetime.now(UTC)

    def killed():
        threads = Threads(database)
        if "://" in database:
            delete = threads.store.delete_thread
            threads.store.delete_thread = lambda thread: die() if thread == "second" else delete(thread)
        else:  # Between the two statements that delete a thread.
            doomed = "DELETE FROM writes WHERE thread_id = 'second'"
            threads.store.inner.conn.set_trace_callback(lambda statement: statement == doomed and die())
        threads.expire(before=cutoff)

    assert exit_code_of(killed) == -9
    with Threads(database) as threads:
        assert [(each.thread, each.status) for each in threads.list()] == [("third", "paused"), ("second", "paused")]
        assert threads.expire(before=cutoff) == ["second", "third"]
    assert "://" not in database or raw_bytes(database) == b""


def test_a_boolean_label_is_no_number(checkpointer):
    with agent_with(checkpointer=checkpointer) as agent:
        for thread, value in (("flag", True), ("count", 1)):
            agent.run("hi", thread=thread, config={"metadata": {"n": value}})
        found = [[each.thread for each in agent.threads.list(metadata={"n": value})] for value in (True, 1, 1.0)]
    assert found == [["flag"], ["count"], ["count"]]


def test_a_listed_thread_can_be_compacted_and_deleted_and_a_list_of_them_is_refused(drive):
    agent = agent_with()
    agent.run("hi", thread="t")
    [listed] = agent.threads.list()
    for bad in (None, ["t"], {"configurable": {"thread_id": "t"}}):
        with pytest.raises(UpdateError, match="one thread"):
            drive(agent.threads).delete(bad)
    drive(agent.threads).compact(listed)
    assert len(agent.history("t")) == 1
    drive(agent.threads).delete(listed)
    assert agent.threads.list() == []


def test_a_graph_deletes_its_thread_whose_id_looks_like_a_digest():
    graph = agent_with(checkpointer=":memory:").graph
    graph.invoke({"messages": ["hi"]}, {"configurable": {"thread_id": "$id:x"}})
    graph.threads.compact("$id:x")
    graph.threads.delete("$id:x")
    assert graph.threads.list() == []
