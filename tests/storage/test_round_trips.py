"""On PostgreSQL a run's first read comes with its lock, and its last save frees that."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from schemakit import StoredStateError
from tests.postgres import find_pgbouncer, pgbouncer
from tests.storage.support import agent_with, said, sql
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


def test_a_row_that_the_server_cannot_read_is_named_and_leaves_no_lock(postgres_url, url):
    first_turn(url)
    sql(postgres_url, """UPDATE checkpoints SET checkpoint = checkpoint || '{"channel_versions": 1}'""")
    with agent_with(checkpointer=url) as agent:
        with pytest.raises(StoredStateError):
            agent.run("again", thread="t")
        assert sql(postgres_url, LOCKS) == [(0,)]
        agent.delete_thread("t")
        assert said(agent.run("anew", thread="t").state) == ["anew"]
