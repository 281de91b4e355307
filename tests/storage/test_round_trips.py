"""On PostgreSQL a run's first read comes with its lock, and its last save frees that."""

import asyncio
import signal
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg
import pytest
from langgraph.checkpoint.serde.types import RESUME
from langgraph.types import interrupt

from schemakit import Agent, Engine, StoredStateError
from schemakit.graph.checkpoints.run_saver import RunSaver
from schemakit.modes import SYNC, drive as run_sync
from schemakit.storage.backends.hold import Hold
from schemakit.storage.backends.postgres.locks import connections_to
from schemakit.storage.backends.postgres.store import _Routed
from schemakit.storage.backends.recent import Gap
from schemakit.testing import ScriptedModel, call
from tests.postgres import find_pgbouncer, pgbouncer
from tests.storage.support import agent_with, on, said, sql
from tests.storage.workers import first_turn, running, wait_until

LOCKS = """SELECT count(*) FROM pg_locks JOIN pg_database ON oid = database
WHERE locktype = 'advisory' AND datname = current_database()"""


@pytest.fixture(params=["direct", "pooled"])
def url(request, postgres_url):
    if request.param == "direct":
        yield postgres_url
    elif find_pgbouncer() is None:
        pytest.skip("PgBouncer is not installed")
    else:
        with pgbouncer(postgres_url) as pooled:
            yield pooled


def at_the_last_save(database, statement, when):
    sql(database, f"CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {statement}; RETURN NULL; END'")
    is_last = "new.metadata->>'source' = 'loop'"
    trigger = f"AFTER INSERT ON checkpoints INITIALLY {when} FOR EACH ROW WHEN ({is_last}) EXECUTE FUNCTION f()"
    sql(database, f"CREATE CONSTRAINT TRIGGER last {trigger}")


def test_the_lock_is_held_until_the_last_save_is_committed(postgres_url, url):
    first_turn(url)
    at_the_last_save(postgres_url, "LOCK checkpoint_migrations", "DEFERRED")
    with agent_with(checkpointer=url) as agent, ThreadPoolExecutor() as pool, psycopg.connect(postgres_url) as blocker:
        blocker.execute("LOCK checkpoint_migrations IN ACCESS SHARE MODE")
        run = pool.submit(agent.run, "again", thread="t")
        wait_until(lambda: sql(postgres_url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        held = sql(postgres_url, LOCKS)
        blocker.rollback()
        assert (held, run.result().output, sql(postgres_url, LOCKS)) == ([(1,)], "done", [(0,)])


def test_a_last_save_that_fails_frees_its_own_lock_and_no_other(postgres_url, url, drive):
    first_turn(url)
    with running(url), agent_with(checkpointer=url) as agent:
        at_the_last_save(postgres_url, "RAISE division_by_zero", "IMMEDIATE")
        with pytest.raises(psycopg.errors.DivisionByZero):
            drive(agent).run("hi", thread="other")
        assert sql(postgres_url, LOCKS) == [(1,)]
        sql(postgres_url, "DROP TRIGGER last ON checkpoints")
        state = drive(agent).resume("other").state
        assert (said(state), said(state, "ai"), sql(postgres_url, LOCKS)) == (["hi"], ["done"], [(1,)])


@pytest.mark.parametrize("versions", ["1", '{"n": 1e5000}'], ids=["for the server", "for the driver"])
def test_an_unreadable_row_is_named_and_leaves_no_lock(postgres_url, url, versions):
    first_turn(url)
    sql(postgres_url, "UPDATE checkpoints SET checkpoint = jsonb_set(checkpoint, '{channel_versions}', ?)", versions)
    with agent_with(checkpointer=url) as agent:
        with pytest.raises(StoredStateError):
            agent.run("again", thread="t")
        assert sql(postgres_url, LOCKS) == [(0,)]
        agent.delete_thread("t")
        assert said(agent.run("anew", thread="t").state) == ["anew"]


def test_ctrl_c_during_the_last_save_keeps_the_answer(postgres_url, url):
    first_turn(url)
    at_the_last_save(postgres_url, "PERFORM pg_sleep(20)", "IMMEDIATE")

    def press():
        wait_until(lambda: sql(postgres_url, "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with Agent(Engine(ScriptedModel(["first", "second"])), checkpointer=url) as agent, ThreadPoolExecutor() as pool:
        pool.submit(press)
        with pytest.raises(KeyboardInterrupt):
            agent.run("again", thread="t")
        sql(postgres_url, "DROP TRIGGER last ON checkpoints")
        assert (sql(postgres_url, LOCKS), agent.resume("t").output) == ([(0,)], "first")


def test_a_cancel_during_a_last_save_that_goes_through_is_a_cancel(postgres_url, url):
    first_turn(url)
    at_the_last_save(postgres_url, "LOCK checkpoint_migrations", "IMMEDIATE")

    async def cancel(agent):
        run = asyncio.create_task(agent.arun("again", thread="t"))
        with psycopg.connect(postgres_url) as blocker:
            blocker.execute("LOCK checkpoint_migrations IN ACCESS SHARE MODE")
            await asyncio.to_thread(wait_until, lambda: sql(postgres_url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
            run.cancel()
        await run

    with Agent(Engine(ScriptedModel(["first", "second"])), checkpointer=url) as agent:
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(cancel(agent))
        assert (sql(postgres_url, LOCKS), agent.resume("t").output) == ([(0,)], "first")


def test_a_release_that_waited_for_the_last_save_leaves_the_next_run_its_lock(postgres_url, url):
    connections = connections_to(url, 1)
    first = connections.lock(None, "t", _kept := Hold())

    def while_it_waits(connection):
        releasing = pool.submit(first.release)
        wait_until(lambda: first.is_released)
        first.save_last(lambda connection: None, connection)
        return releasing, connection.try_lock(first.key, "the next run")

    with ThreadPoolExecutor() as pool:
        releasing, taken = first.run(while_it_waits)
    assert (releasing.result(), taken, sql(postgres_url, LOCKS)) == (None, [], [(1,)])


def test_a_lock_that_is_taken_just_after_a_failed_last_save_outlasts_idle_timeouts(postgres_url, monkeypatch):
    if find_pgbouncer() is None:
        pytest.skip("PgBouncer is not installed")
    monkeypatch.setattr("schemakit.storage.backends.postgres.connection.HEARTBEAT", 0.02)
    with pgbouncer(postgres_url) as url:
        connections = connections_to(url, 1)
        failed = connections.lock(None, "a", hold := Hold())
        with pytest.raises(psycopg.errors.DivisionByZero):
            failed.run(partial(failed.save_last, lambda connection: connection.execute("SELECT 1 / 0")))
        other = connections.lock(None, "b", hold)
        failed.release()
        began = "SELECT xact_start FROM pg_stat_activity JOIN pg_locks USING (pid) WHERE locktype = 'advisory'"
        before = sql(postgres_url, began)
        wait_until(lambda: sql(postgres_url, began) != before)
        other.release()


def test_the_checkpointer_saves_while_a_finished_run_is_still_being_read(postgres_url, url):
    with agent_with(checkpointer=url) as agent:
        for chunk in agent.graph.stream({"messages": ["hi"]}, on("t"), stream_mode="checkpoints"):
            if not chunk["next"]:
                agent.graph.checkpointer.delete_thread("t")
        assert (agent.history("t"), sql(postgres_url, LOCKS)) == ([], [(0,)])


def test_the_check_of_a_cached_state_does_not_fetch_the_latest_checkpoint_again(database):
    with agent_with(checkpointer=database) as one, agent_with(checkpointer=database) as other:
        for agent in (one, other, other):
            agent.run("hi", thread="t")
        store, ids = one.graph.checkpointer, [snapshot.checkpoint for snapshot in one.history("t")]
        between = run_sync(store._fill(SYNC, Gap.since(store.recent.link_of("t"), "t", "")))
    assert {saved.checkpoint["id"] for saved in between} == set(ids[1:4])


@pytest.mark.parametrize(
    ("owner", "name"), [(_Routed, "forward"), (RunSaver, "on_put_writes")], ids=["begun", "not yet begun"]
)
def test_writes_that_the_last_save_overtakes_do_not_fail_the_run(postgres_url, drive, monkeypatch, owner, name):
    def confirm() -> str:
        """Ask."""
        return interrupt("Sure?")

    async def slowly(self, mode, *args, **kwargs):
        if any(isinstance(arg, list | deque) and any(channel == RESUME for channel, _ in arg) for arg in args):
            await mode.call(time.sleep, 0.1)
        return await at_once(self, mode, *args, **kwargs)

    at_once = getattr(owner, name)
    with Agent(Engine(ScriptedModel([call("confirm"), "done"]), tools=[confirm]), checkpointer=postgres_url) as agent:
        [pause] = agent.run("go", thread="t").pending
        monkeypatch.setattr(owner, name, slowly)
        assert drive(agent).resume("t", {pause.id: "yes"}).output == "done"
        assert (said(agent.get_state("t"), "tool"), sql(postgres_url, LOCKS)) == (["yes"], [(0,)])
