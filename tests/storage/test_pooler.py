"""PostgreSQL behind PgBouncer in transaction mode."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
import pytest

from schemakit import ThreadBusy
from schemakit.cli import main
from schemakit.testing import call
from tests.postgres import counted, find_pgbouncer, pgbouncer
from tests.storage.support import FORK, agent_with, said, sql
from tests.storage.workers import every_way, first_turn, reached, running, wait_until

LOCKS = "SELECT pid FROM pg_locks WHERE locktype = 'advisory'"


@pytest.fixture(autouse=True)
def _needs_pgbouncer():
    if find_pgbouncer() is None:
        if os.environ.get("SCHEMAKIT_REQUIRE_POSTGRES"):
            pytest.fail("PgBouncer is required, and was not found")
        pytest.skip("PgBouncer is not installed, so its tests are skipped")


@pytest.fixture
def pooled(postgres_url):
    with pgbouncer(postgres_url) as url:
        yield url


@contextmanager
def killed_afterwards(url, way):
    started = FORK.Event()

    def work():
        with reached(url, way) as target, running(target):
            started.set()
            time.sleep(60)

    (process := FORK.Process(target=work, daemon=True)).start()
    try:
        assert started.wait(30)
        yield
    finally:
        process.kill()
        process.join()


@every_way
def test_a_thread_has_one_writer_until_that_one_is_killed(postgres_url, pooled, way):
    first_turn(pooled)
    with killed_afterwards(pooled, way):
        for url in (pooled, postgres_url):
            with reached(url, way) as target, agent_with(checkpointer=target) as agent, pytest.raises(ThreadBusy):
                agent.run("intruder", thread="t")
    wait_until(lambda: not sql(postgres_url, LOCKS))
    with reached(pooled, way) as target, agent_with(checkpointer=target) as agent:
        assert said(agent.resume("t").state) == ["one", "held"]
        for _ in range(6):  # Enough for the driver to prepare its statements.
            agent.run("more", thread="t")
        assert sql(postgres_url, LOCKS) == []
        assert sql(postgres_url, "SELECT pid FROM pg_stat_activity WHERE state = 'idle in transaction'") == []


def test_twenty_runs_overlap_on_one_server_connection(postgres_url):
    async def overlap(url):
        everyone = asyncio.Barrier(20)

        async def meet() -> int:
            """Wait for all the other runs."""
            return await asyncio.wait_for(everyone.wait(), 30)

        async with agent_with(call("meet"), tools=[meet], checkpointer=url) as agent:
            return await asyncio.gather(*(agent.arun("go", thread=str(n)) for n in range(20)))

    with pgbouncer(postgres_url, default_pool_size=1) as url:
        assert [result.output for result in asyncio.run(overlap(url))] == ["done"] * 20


def test_workers_that_compete_lose_and_double_no_turn(pooled):
    def work(worker):
        with agent_with(checkpointer=f"{pooled}?application_name={worker}") as agent:
            for turn in range(5):
                wait_until(lambda turn=turn: took(agent, f"{worker}{turn}"))

    def took(agent, text):
        with suppress(ThreadBusy):
            return agent.run(text, thread="t")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, "abc"))
    with agent_with(checkpointer=pooled) as agent:
        assert sorted(said(agent.get_state("t"))) == [f"{worker}{turn}" for worker in "abc" for turn in range(5)]


def test_a_long_step_outlasts_idle_timeouts_and_holds_nothing_back(postgres_url):
    quick = "SET idle_in_transaction_session_timeout = 300"
    with pgbouncer(postgres_url, idle_transaction_timeout=1.2) as url:
        sql(url, quick)  # It stays on the pooler's only server connection.
        with running(url) as agent:
            assert said(agent.get_state("t")) == ["held"]
            time.sleep(1.7)
            sql(postgres_url, "SET lock_timeout = 100; ALTER TABLE checkpoints SET (fillfactor = 90)")
            snapshots = f"SELECT backend_xmin FROM pg_stat_activity WHERE pid IN ({LOCKS})"
            wait_until(lambda: sql(postgres_url, snapshots) == [(None,)])


def test_one_runs_failed_save_leaves_the_others_their_locks(postgres_url, pooled):
    with running(pooled), agent_with(checkpointer=pooled) as agent:
        sql(postgres_url, "ALTER TABLE checkpoints ADD CHECK (thread_id != 'bad')")
        with pytest.raises(psycopg.errors.CheckViolation):
            agent.run("hi", thread="bad")
        agent.graph.checkpointer.prune(["bad"])
        assert len(sql(postgres_url, LOCKS)) == 1
        with pytest.raises(ThreadBusy):
            agent.run("intruder", thread="t")


def test_the_command_leaves_the_poolers_connections_writable(pooled):
    first_turn(pooled)
    assert main(["threads", pooled]) == 0
    assert sql(pooled, "SHOW default_transaction_read_only") == [("off",)]


def test_a_turn_takes_three_round_trips_through_a_pooler_too(pooled, monkeypatch):
    monkeypatch.setattr("schemakit.storage.backends.postgres.connection.HEARTBEAT", 60)
    with counted(pooled) as (url, trips), agent_with(checkpointer=url) as agent:
        for _ in range(3):
            trips.clear()
            agent.run("hi", thread="t")
        assert len(trips) == 3
