"""What agents keep open, what a forked process inherits, and how often a turn waits for the database."""

import asyncio
import gc
import os
import signal
import threading
import time
import traceback
from contextlib import ExitStack, suppress

import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import END, START, MessagesState

from schemakit import StateGraph, ThreadBusy
from schemakit.storage.format.records import SPAN
from schemakit.testing import call
from tests.postgres import counted
from tests.storage.support import FORK, agent_with, ask, die, exit_code_of, on, plain_saver, said, sql
from tests.storage.workers import first_turn, running, wait_until

either_way = pytest.mark.parametrize("passed_in", [False, True], ids=["by address", "saver passed in"])


def test_a_turn_takes_three_round_trips(postgres_url, drive):
    with (
        counted(postgres_url) as (url, trips),
        agent_with(checkpointer=url) as one,
        agent_with(checkpointer=f"{url}?application_name=other") as other,
    ):
        for agent in [one, other] * 10:  # The driver prepares a statement after five uses.
            trips.clear()
            drive(agent).run("hi", thread="t")
        assert len(trips) == 3


@pytest.mark.parametrize("padding", [0, 10_000], ids=["records in rows", "records in blobs"])
def test_a_turn_after_another_workers_takes_three_round_trips_at_any_length(postgres_url, monkeypatch, padding):
    monkeypatch.setattr("schemakit.storage.format.records.SPAN", 4)
    texts, counts = [str(at).ljust(padding) for at in range(24)], []
    with (
        counted(postgres_url) as (url, trips),
        agent_with(checkpointer=url) as one,
        agent_with(checkpointer=url) as two,
    ):
        for text, agent in zip(texts, [one, two] * 12, strict=True):
            trips.clear()
            state = agent.run(text, thread="t").state
            counts.append(len(trips))
    assert (said(state), set(counts[12:])) == (texts, {3})


def test_a_long_thread_that_is_new_to_a_worker_is_read_in_three_round_trips(postgres_url, drive):
    def step(state):
        return {"messages": [("ai", str(len(state["messages"])))]}

    builder = StateGraph(MessagesState).add_node(step).add_edge(START, "step")
    builder.add_conditional_edges("step", lambda state: "step" if len(state["messages"]) < 5 * SPAN + 10 else END)
    values = builder.compile(postgres_url).invoke({"messages": []}, on("t") | {"recursion_limit": 1000})
    with counted(postgres_url) as (url, trips):
        graph = drive(builder.compile(url))
        graph.get_state(on("another"))
        trips.clear()
        assert (graph.get_state(on("t")).values, len(trips)) == (values, 3)


@either_way
def test_an_agent_for_each_request_piles_nothing_up(database, passed_in):
    agents = []

    async def serve(target):
        agents.append(agent := agent_with(checkpointer=target))
        await agent.arun("hi", thread=str(len(agents)))
        return len(os.listdir("/dev/fd")), threading.active_count()

    async def main(target):
        return [await serve(target) for _ in range(20)]

    with ExitStack() as stack:
        (files, threads), *_, last = asyncio.run(
            main(stack.enter_context(plain_saver(database)) if passed_in else database)
        )
        for agent in agents:
            agent.close()
    assert last[0] <= files
    assert last[1] <= threads + 4  # An executor may start a thread just before another becomes idle.


def test_overlapping_agents_on_one_saver_share_a_connection_for_their_locks(postgres_url):
    with plain_saver(postgres_url) as saver, running(saver, "a"), running(saver, "b"), running(saver, "c"):
        holders = "SELECT count(*), count(DISTINCT pid) FROM pg_locks WHERE locktype = 'advisory'"
        assert sql(postgres_url, holders) == [(3, 1)]


def test_runs_share_the_connections_that_the_server_allows(postgres_url):
    first_turn(postgres_url)
    sql(postgres_url, "DROP ROLE IF EXISTS few; CREATE ROLE few LOGIN CONNECTION LIMIT 1 IN ROLE postgres")
    url = postgres_url.replace("postgres@", "few@")
    with running(url, "a"), running(url, "b"):
        assert sql(postgres_url, "SELECT count(*) FROM pg_stat_activity WHERE usename = 'few'") == [(1,)]


def test_agents_that_are_dropped_leave_no_connection(postgres_url):
    agent_with(checkpointer=f"{postgres_url}?application_name=dropped").run("hi", thread="t")
    gc.collect()
    wait_until(lambda: not sql(postgres_url, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'dropped'"))


def test_closing_one_agent_does_not_disturb_anothers_run(database):
    with running(database):
        with agent_with(checkpointer=database) as agent:
            agent.run("hi", thread="other")
        with pytest.raises(ThreadBusy):
            first_turn(database)


def test_a_new_file_at_the_same_path_is_a_new_database(tmp_path):
    with agent_with(checkpointer=tmp_path / "t.db") as old:
        old.run("old", thread="t")
        for file in tmp_path.glob("t.db*"):
            if file.is_file():
                file.unlink()
        with agent_with(checkpointer=tmp_path / "t.db") as new:
            assert said(new.run("new", thread="t").state) == ["new"]


def test_a_saver_in_pipeline_mode_locks_its_threads(postgres_url):
    first_turn(postgres_url)
    with PostgresSaver.from_conn_string(postgres_url, pipeline=True) as saver, running(saver) as agent:
        with pytest.raises(ThreadBusy):
            first_turn(postgres_url)
        assert said(agent.get_state("t")) == ["one", "held"]


def test_quotes_and_percent_signs_are_saved_as_they_are(postgres_url):
    odd = "'); \\' %s %(a)s $$ é😀 \\x00 --"
    with agent_with(checkpointer=postgres_url) as agent:
        agent.run(odd * 1000, thread=odd, config={"metadata": {"note": odd}})
    with agent_with(checkpointer=postgres_url) as agent:
        assert said(agent.get_state(odd)) == [odd * 1000]
    assert sql(postgres_url, "SELECT DISTINCT thread_id, metadata->>'note' FROM checkpoints") == [(odd, odd)]


@either_way
def test_a_dead_process_frees_its_thread_although_its_forked_worker_lives(database, passed_in):
    worker = FORK.Value("i", lock=False)

    def crunch() -> str:
        """Fork a worker, and get killed."""
        if not (pid := os.fork()):
            time.sleep(60)
            os._exit(0)
        worker.value = pid
        return die()

    def work():
        with ExitStack() as stack:
            target = stack.enter_context(plain_saver(database)) if passed_in else database
            agent_with(call("crunch"), tools=[crunch], checkpointer=target).run("one", thread="t")

    (process := FORK.Process(target=work, daemon=True)).start()
    wait_until(lambda: process.exitcode is not None)
    assert (process.exitcode, worker.value > 0) == (-signal.SIGKILL, True)
    try:
        with agent_with(checkpointer=database) as agent:
            wait_until(lambda: resumed(agent))
            assert said(agent.get_state("t")) == ["one"]
    finally:
        os.kill(worker.value, signal.SIGKILL)


def resumed(agent):
    with suppress(ThreadBusy):
        return agent.resume("t")


def test_a_forked_process_that_ends_its_copy_of_a_run_frees_nothing(database):
    def end(events):
        with suppress(psycopg.OperationalError):  # Without the lock, it cannot save.
            events.close()

    with agent_with(checkpointer=database) as agent:
        events = agent.stream("one", thread="t")
        next(events)
        assert exit_code_of(lambda: end(events)) == 0
        with pytest.raises(ThreadBusy):
            first_turn(database)
        assert list(events)[-1].output == "done"


def test_an_abandoned_run_that_is_collected_during_anothers_save_frees_its_thread(database, monkeypatch):
    streams, dump = [], JsonPlusSerializer.dumps_typed

    def drop_the_stream(serde, value):
        if any(frame.name == "put_writes" for frame in traceback.extract_stack()):
            streams.clear()
        return dump(serde, value)

    def work():
        with agent_with(checkpointer=database) as agent, ExitStack() as others:
            streams.append(agent.stream("one", thread="t"))
            next(streams[0])
            monkeypatch.setattr(JsonPlusSerializer, "dumps_typed", drop_the_stream)
            assert others.enter_context(agent_with(call("ask"), tools=[ask], checkpointer=database)).run("hi").pending
            assert not streams
            wait_until(lambda: resumed(agent))

    monkeypatch.setattr("schemakit.storage.backends.postgres.store.MAX_CONNECTIONS", 1)
    assert exit_code_of(work) == 0  # In a process of its own, since the failure is a deadlock.
