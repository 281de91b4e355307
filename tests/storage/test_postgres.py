import asyncio
import time
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import ormsgpack
import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import START
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from schemakit import Key, LLMState, StateGraph, StoredStateError, ThreadBusy
from schemakit.plugins import Keys
from schemakit.testing import call
from tests.storage.support import agent_with, ask, on, said, sql, yes_to

OTHERS = """FROM pg_stat_activity
WHERE datname = current_database() AND pid != pg_backend_pid() AND backend_type = 'client backend'"""


def connections(url):
    return sql(url, f"SELECT count(*) {OTHERS}")[0][0]


def wait_until_unconnected(url):
    """The server takes a moment to see that a connection has ended."""
    for _ in range(2000):
        if not connections(url):
            return
        time.sleep(0.01)
    raise AssertionError("a connection is still open")


def cut(url, which="true"):
    sql(url, f"SELECT pg_terminate_backend(pid, 10000) {OTHERS} AND {which}")


def test_forty_runs_overlap_on_a_few_connections(postgres_url):
    async def main():
        everyone = asyncio.Barrier(40)

        async def meet() -> int:
            """Wait for all the other runs."""
            return connections(postgres_url) if await asyncio.wait_for(everyone.wait(), 60) == 0 else 0

        async with agent_with(call("meet"), tools=[meet], checkpointer=postgres_url) as agent:
            return await asyncio.gather(*(agent.arun("go", thread=str(n)) for n in range(40)))

    assert 0 < sum(int(said(result.state, "tool")[0]) for result in asyncio.run(main())) <= 10


def test_a_short_record_is_text_in_its_checkpoints_row_and_a_long_one_is_a_blob(postgres_url, drive):
    inputs = ["short", "long " * 2000, "short again"]
    for text in inputs:
        with agent_with(checkpointer=postgres_url) as agent:
            result = drive(agent).run(text, thread="t")
    assert said(result.state) == inputs

    rows = sql(
        postgres_url, "SELECT checkpoint->'channel_values'->>'__state__' FROM checkpoints ORDER BY checkpoint_id"
    )
    assert [text and ormsgpack.unpackb(b64decode(text))["format"] for (text,) in rows] == [1, 1, None, 1, 1, 1]
    assert sql(postgres_url, "SELECT count(*) FROM checkpoint_blobs WHERE channel = '__state__'") == [(1,)]

    sql(
        postgres_url,
        """UPDATE checkpoints SET checkpoint = jsonb_set(checkpoint, '{channel_values,__state__}', '"?"')""",
    )
    with agent_with(checkpointer=postgres_url) as agent, pytest.raises(StoredStateError, match="damaged"):
        drive(agent).get_state("t")


def test_workers_that_start_together_set_the_database_up_once(postgres_url):
    def work(n):
        with agent_with(checkpointer=postgres_url) as agent:
            return agent.run("go", thread=str(n)).output

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == ["done"] * 4


def test_closing_releases_every_connection_and_the_agent_still_works(postgres_url, drive):
    agent = agent_with(checkpointer=postgres_url)
    for turn in ("one", "two"):
        drive(agent).run(turn, thread="t")
        assert connections(postgres_url)
        drive(agent).close()
        wait_until_unconnected(postgres_url)
    with agent:
        assert said(agent.get_state("t")) == ["one", "two"]


@pytest.mark.parametrize(
    "which", ["true", "pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')"], ids=["all", "lock"]
)
def test_a_lost_connection_fails_the_run_and_a_resume_finishes_it(postgres_url, drive, which):
    cuts = [which]

    def work() -> str:
        """Work while the network fails."""
        return str(cuts and cut(postgres_url, cuts.pop()))

    with agent_with(call("work"), tools=[work], checkpointer=postgres_url) as agent:
        with pytest.raises(psycopg.OperationalError, match="Resume the thread"):
            drive(agent).run("one", thread="t")
        assert len(drive(agent).resume("t").state.messages) == 4


def test_an_idle_agent_outlives_a_restart_of_the_server(postgres_server, postgres_url):
    with agent_with(checkpointer=postgres_url) as agent:
        agent.run("one", thread="t")
        postgres_server.stop()
        try:
            with pytest.raises(psycopg.OperationalError):
                agent.run("lost", thread="t")
        finally:
            postgres_server.start()
        assert said(agent.get_state("t")) == ["one"]
        cut(postgres_url)
        assert said(agent.run("two", thread="t").state) == ["one", "two"]


def test_a_pooled_saver_that_is_passed_in_locks_its_threads_and_stays_open(postgres_url):
    def intrude() -> str:
        """Run on the same thread."""
        with agent_with(checkpointer=postgres_url) as other, ThreadPoolExecutor() as pool:
            return type(pool.submit(other.run, "two", thread="t").exception()).__name__

    with ConnectionPool(postgres_url, min_size=1, kwargs={"autocommit": True, "row_factory": dict_row}) as pool:
        (saver := PostgresSaver(pool)).setup()
        with agent_with(call("intrude"), tools=[intrude], checkpointer=saver) as agent:
            assert said(agent.run("one", thread="t").state, "tool") == [ThreadBusy.__name__]
        assert saver.get_tuple(on("t"))
    wait_until_unconnected(postgres_url)


class Topic(LLMState):
    topic: Annotated[str, Key]


def test_pruning_keeps_what_a_paused_thread_and_its_children_need(postgres_url, drive, monkeypatch):
    monkeypatch.setattr("schemakit.storage.format.records.SPAN", 4)
    child = agent_with(call("ask"), tools=[ask], name="child", state=Topic)
    options = {"subagents": [child], "plugins": [Keys()], "checkpointer": postgres_url}
    with agent_with(call("child", task="go", topic="k"), **options) as lead:
        for turn in "abc":
            paused = lead.run(turn, thread="t")
            lead.graph.checkpointer.prune(["t"], strategy="keep_latest")
            lead.resume("t", yes_to(paused))
            drive(lead.graph.checkpointer).prune(["t"], strategy="keep_latest")
        assert sql(postgres_url, "SELECT count(*) FROM checkpoints WHERE checkpoint_ns = ''") == [(1,)]
        assert said(lead.get_state("t")) == list("abc")
        assert said(lead.get_state("t", child="child", key="k"), "tool") == ["yes"] * 3


def test_pruning_frees_abandoned_forks(postgres_url):
    with agent_with(checkpointer=postgres_url) as agent:
        agent.run("one", thread="t")
        fork = agent.history("t")[0].checkpoint
        agent.run("abandoned", thread="t")
        agent.run("two", thread="t", checkpoint=fork)
        agent.graph.checkpointer.prune(["t"])
        assert {text for snapshot in agent.history("t") for text in said(snapshot.state)} == {"one", "two"}


def test_a_graphs_history_has_langgraphs_own_metadata(postgres_url):
    graph = StateGraph(LLMState).add_node("n", lambda _: None).add_edge(START, "n").compile(postgres_url)
    graph.invoke({}, on("t"))
    assert [snapshot.metadata for snapshot in graph.get_state_history(on("t"))] == [
        {"source": source, "step": step, "parents": {}} for source, step in [("loop", 1), ("loop", 0), ("input", -1)]
    ]
    assert [s.metadata["step"] for s in graph.get_state_history(on("t"), filter={"source": "loop"}, limit=1)] == [1]
