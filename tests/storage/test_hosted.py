"""PostgreSQL with the roles, schemas and timeouts of a hosted database."""

import os
import shlex
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from psycopg.conninfo import make_conninfo

from schemakit import ThreadBusy
from schemakit.cli import main
from schemakit.cli.database import without_password
from schemakit.errors import SchemaError
from tests.storage.support import agent_with, plain_saver, said, sql
from tests.storage.workers import WAYS, every_way, first_turn, reached, running, wait_until


def with_setting(url, setting):
    return f"{url}?options={quote('-c' + setting)}"


def as_role(url, grant):
    sql(url, "DO $$ BEGIN CREATE ROLE app LOGIN; EXCEPTION WHEN duplicate_object THEN END $$")
    sql(url, f"GRANT USAGE ON SCHEMA public TO app; GRANT {grant} TO app")
    return url.replace("postgres@", "app@")


@pytest.mark.parametrize("tables", ["ALL TABLES IN SCHEMA public", "checkpoints, checkpoint_blobs, checkpoint_writes"])
def test_a_role_without_create_uses_tables_that_exist(postgres_url, tables):
    first_turn(postgres_url)
    url = as_role(postgres_url, f"SELECT, INSERT, UPDATE, DELETE ON {tables}")
    for way in WAYS:
        with reached(url, way) as target, agent_with(checkpointer=target) as agent:
            assert said(agent.run(way, thread="t").state)[-1] == way
    with agent_with(checkpointer=url) as agent:
        assert said(agent.get_state("t")) == ["one", *WAYS]
        agent.delete_thread("t")
        assert agent.history("t") == []


def test_a_role_without_create_is_told_why_it_has_no_tables(postgres_url):
    url = as_role(postgres_url, "SELECT ON ALL TABLES IN SCHEMA public")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="schema public"):
        first_turn(url)


def test_tables_of_an_older_langgraph_are_upgraded(postgres_url):
    first_turn(postgres_url)
    sql(postgres_url, "ALTER TABLE checkpoint_writes DROP task_path; DELETE FROM checkpoint_migrations WHERE v > 5")
    with agent_with(checkpointer=postgres_url) as agent:
        assert said(agent.get_state("t")) == ["one"]
    assert sql(postgres_url, "SELECT count(*) FROM checkpoint_migrations") == [(len(PostgresSaver.MIGRATIONS),)]


@every_way
def test_a_read_only_connection_reads_and_refuses_to_run(postgres_url, way):
    first_turn(postgres_url)
    url = with_setting(postgres_url, "default_transaction_read_only=on")
    with reached(url, way) as target, agent_with(checkpointer=target) as agent:
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            agent.run("two", thread="t")
        assert said(agent.get_state("t")) == said(agent.history("t")[0].state) == ["one"]


def test_long_steps_and_idle_agents_outlast_the_idle_timeout(postgres_url):
    first_turn(postgres_url)
    url = with_setting(postgres_url, "idle_session_timeout=700")
    with ExitStack() as savers:
        with ExitStack() as runs:
            agents = {way: runs.enter_context(running(savers.enter_context(reached(url, way)), way)) for way in WAYS}
            time.sleep(0.9)
            for way in WAYS:
                with agent_with(checkpointer=postgres_url) as other, pytest.raises(ThreadBusy):
                    other.run("intruder", thread=way)
        agents["url"].get_state("url")
        time.sleep(0.9)
        for way, agent in agents.items():
            with agent:
                assert said(agent.run("later", thread=way).state) == ["held", "later"]


@every_way
def test_a_thread_is_locked_in_its_own_schema_only(postgres_url, way):
    sql(postgres_url, "DROP SCHEMA IF EXISTS a, b CASCADE; CREATE SCHEMA a; CREATE SCHEMA b")
    a, b = (with_setting(postgres_url, f"search_path={name},public") for name in "ab")
    for url in (postgres_url, a, b):
        first_turn(url)
    with reached(a, way) as target, running(target):
        for url in (postgres_url, b):
            with agent_with(checkpointer=url) as agent:
                assert said(agent.run("two", thread="t").state) == ["one", "two"]
        with pytest.raises(ThreadBusy):
            first_turn(with_setting(postgres_url, "search_path=absent,a"))


def test_a_savers_schema_is_the_one_that_its_connection_was_set_to(postgres_url, drive):
    sql(postgres_url, "DROP SCHEMA IF EXISTS a CASCADE; CREATE SCHEMA a")
    with plain_saver(postgres_url) as saver, running(with_setting(postgres_url, "search_path=a")):
        agent = drive(agent_with(checkpointer=saver))
        assert agent.run("one", thread="t").output == "done"
        saver.conn.execute("SET search_path = a")
        with pytest.raises(ThreadBusy):
            agent.run("two", thread="t")


def test_the_lock_of_a_thread_in_public_is_the_one_that_version_0_1_takes(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as old_worker:
        old_worker.execute("SELECT pg_advisory_lock(330896768441124201)")
        with pytest.raises(ThreadBusy):
            first_turn(postgres_url)


@every_way
def test_a_run_that_loses_its_lock_saves_nothing_more(postgres_url, way):
    first_turn(postgres_url)
    count = "SELECT (SELECT count(*) FROM checkpoints), (SELECT count(*) FROM checkpoint_writes)"
    with (
        pytest.raises(psycopg.OperationalError, match="lock on thread 't' was lost"),
        reached(postgres_url, way) as target,
        running(target),
    ):
        sql(postgres_url, "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'")
        wait_until(lambda: not sql(postgres_url, "SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"))
        before = sql(postgres_url, count)
    assert sql(postgres_url, count) == before


def test_a_keyword_string_is_postgres_for_an_agent_and_the_command(postgres_url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    keywords = "connect_timeout = 9 " + make_conninfo(postgres_url, password="it's a://secret")
    first_turn(keywords)
    assert sql(postgres_url, "SELECT DISTINCT thread_id FROM checkpoints") == [("t",)]
    assert main(["inspect", keywords, "t"]) == 0
    assert main(["threads", keywords + " dbname=absent"]) != 0
    out, error = capsys.readouterr()
    assert "Thread t" in out
    assert "absent" in error
    assert "secret" not in out + error
    assert os.listdir() == []


@pytest.mark.parametrize(
    "text",
    [
        "host=127.0.0.1 password=top secret",
        "host=127.0.0.1 password='secret",
        "hots=127.0.0.1 password=secret",
        "Host=127.0.0.1;Password=secret",
        "host=127.0.0.1;password=secret",
        "postgresql://app:secret%zz@127.0.0.1/shop",
        "postgresql://app:top@secret@127.0.0.1/shop",
        "postgresql://app:secret/top@127.0.0.1/shop",
    ],
)
def test_a_malformed_connection_string_is_refused_without_its_password(text, capsys):
    with pytest.raises(SchemaError, match="malformed") as refusal:
        agent_with(checkpointer=text)
    assert main(["threads", text]) != 0
    assert refusal.value.__context__ is None
    assert "secret" not in str(refusal.value) + "".join(capsys.readouterr())


@pytest.mark.parametrize("password", ["secret", "'top secret'", r"'it\'s secret'", r"top\ secret", "a&secret"])
def test_the_command_line_to_resume_has_no_password(password):
    db = f"host=db password = {password} dbname=shop"
    assert without_password(shlex.join(["--db", db]), db) == "--db 'host=db password = *** dbname=shop'"


def test_a_path_with_an_equals_sign_is_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("day=1/t.db", "./user=ann.db", Path("host=a.db")):
        first_turn(path)
        assert Path(path).is_file()
