"""Saves that wait for a SQLite file together share a commit, and nothing else."""

import asyncio
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from schemakit import Agent, Engine
from schemakit.storage.backends.sqlite import SqliteStore
from schemakit.testing import ScriptedModel
from tests.storage.support import exit_code_of, on, sql
from tests.storage.workers import wait_until


@pytest.fixture
def saver(tmp_path):
    store = SqliteStore(tmp_path / "t.db")
    yield store.inner
    store.close()


def save_together(saver, path, tasks):
    """The future of each task's save, with what another connection sees of it as soon as it has returned."""

    def save(task):
        saver.put_writes(on("t", checkpoint_ns="", checkpoint_id="1"), [("a", 1), ("b", 2)], task)
        return sql(path, "SELECT channel FROM writes WHERE task_id = ? ORDER BY idx", task)

    with ThreadPoolExecutor(len(tasks)) as pool, saver.lock:
        futures = [pool.submit(save, task) for task in tasks]
        wait_until(lambda: len(saver.commits.waiting) == len(tasks))
    return futures


def test_saves_that_wait_together_are_committed_once_and_before_any_returns(saver, tmp_path):
    statements = []
    saver.conn.set_trace_callback(statements.append)
    futures = save_together(saver, tmp_path / "t.db", "wxyz")
    assert [future.result() for future in futures] == [[("a",), ("b",)]] * 4
    assert statements.count("COMMIT") == 1


@pytest.mark.parametrize("refused", "xyz")
def test_a_save_that_is_refused_leaves_nothing_and_fails_no_other(saver, tmp_path, refused):
    when = f"WHEN new.task_id = '{refused}' AND new.channel = 'b'"
    sql(tmp_path / "t.db", f"CREATE TRIGGER refuse BEFORE INSERT ON writes {when} BEGIN SELECT raise(ABORT, 'no'); END")
    futures = dict(zip("xyz", save_together(saver, tmp_path / "t.db", "xyz"), strict=True))
    assert isinstance(futures.pop(refused).exception(), sqlite3.IntegrityError)
    assert [future.result() for future in futures.values()] == [[("a",), ("b",)]] * 2
    saver.delete_thread("another")
    assert sql(tmp_path / "t.db", "SELECT count(*) FROM writes") == [(4,)]


def test_async_saves_that_wait_together_share_a_commit_and_a_cancelled_one_is_left_out(saver, tmp_path):
    async def save_all():
        config = on("t", checkpoint_ns="", checkpoint_id="1")
        with saver.lock:
            saves = [asyncio.create_task(saver.aput_writes(config, [("a", 1)], task, "")) for task in "wxyz"]
            await asyncio.sleep(0)
            saves[1].cancel()
            await asyncio.wait([saves.pop(1)])
        await asyncio.gather(*saves)

    statements = []
    saver.conn.set_trace_callback(statements.append)
    asyncio.run(save_all())
    assert sql(tmp_path / "t.db", "SELECT task_id FROM writes ORDER BY 1") == [("w",), ("y",), ("z",)]
    assert statements.count("COMMIT") == 1


def test_a_run_that_is_collected_during_a_read_saves_although_another_save_waits_for_that_read(tmp_path):
    def work():
        saver, config = SqliteStore(tmp_path / "t.db").inner, on("t", checkpoint_ns="", checkpoint_id="1")
        with ThreadPoolExecutor() as pool, saver.cursor(transaction=False):
            pool.submit(saver.put_writes, config, [("a", 1)], "waiting")
            wait_until(lambda: saver.commits.waiting)
            time.sleep(0.05)
            saver.put_writes(config, [("a", 1)], "collected")

    assert exit_code_of(work) == 0
    assert sql(tmp_path / "t.db", "SELECT task_id FROM writes ORDER BY 1") == [("collected",), ("waiting",)]


def test_a_save_that_is_cancelled_while_the_database_is_locked_is_never_stored(saver, tmp_path):
    async def save_all(other):
        config, begun = on("t", checkpoint_ns="", checkpoint_id="1"), threading.Event()
        saver.conn.set_trace_callback(lambda statement: begun.set())
        with saver.lock:
            saves = [asyncio.create_task(saver.aput_writes(config, [("a", 1)], task, "")) for task in "wxyz"]
            await asyncio.sleep(0)
        assert begun.wait(20)
        for save in saves[:2]:
            save.cancel()
        await asyncio.wait(saves[:2])
        other.rollback()
        await asyncio.gather(*saves[2:])

    with closing(sqlite3.connect(tmp_path / "t.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        asyncio.run(save_all(other))
    assert sql(tmp_path / "t.db", "SELECT task_id FROM writes ORDER BY 1") == [("y",), ("z",)]


def test_a_run_that_is_cancelled_while_its_last_save_waits_keeps_its_answer(saver, tmp_path):
    answers = iter(["first", "second"])

    def reply(prompt):
        if (answer := next(answers)) == "first":
            other.execute("BEGIN IMMEDIATE")
        return answer

    async def cancel(agent):
        run = asyncio.create_task(agent.arun("hi", thread="t"))
        while not (other.in_transaction and saver.commits.waiting):
            await asyncio.sleep(0.002)
        run.cancel()
        await asyncio.wait([run], timeout=0.1)
        other.rollback()
        await run

    with (
        closing(sqlite3.connect(tmp_path / "t.db", check_same_thread=False)) as other,
        Agent(Engine(ScriptedModel(reply)), checkpointer=tmp_path / "t.db") as agent,
    ):
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(cancel(agent))
        assert agent.resume("t").output == "first"
