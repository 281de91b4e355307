"""Saves that wait for a SQLite file together share a commit, and nothing else."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

from schemakit.storage.backends.sqlite import SqliteStore
from tests.storage.support import on, sql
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
