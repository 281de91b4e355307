import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from langgraph.graph import START

from schemakit import LLMState, StateGraph, ThreadBusy
from schemakit.testing import call
from tests.storage.support import FORK, agent_with, exit_code_of, on, plain_saver, said


def holder(started, go, checkpointer):
    def hold() -> str:
        """Hold the thread."""
        started.set()
        return str(go.wait(60))

    return agent_with(call("hold"), tools=[hold], checkpointer=checkpointer)


@contextmanager
def held_by_a_process(database, *, passed_in=False):
    started = FORK.Event()

    def run():
        with ExitStack() as stack:
            target = stack.enter_context(plain_saver(database)) if passed_in else database
            holder(started, threading.Event(), target).run("first", thread="t")

    process = FORK.Process(target=run, daemon=True)
    process.start()
    try:
        assert started.wait(60)
        yield
    finally:
        process.kill()
        process.join()


def test_a_busy_thread_refuses_every_writer_but_no_reader_or_other_thread(checkpointer, drive):
    started, go = threading.Event(), threading.Event()
    with (
        holder(started, go, checkpointer) as first,
        agent_with(checkpointer=checkpointer) as second,
        ThreadPoolExecutor() as pool,
    ):
        running = pool.submit(drive(first).run, "first", thread="t")
        assert started.wait(60)
        try:
            for agent in (first, second):
                with pytest.raises(ThreadBusy, match="'t'"):
                    drive(agent).run("second", thread="t")
            with pytest.raises(ThreadBusy):
                drive(second).resume("t")
            with pytest.raises(ThreadBusy):
                drive(second).delete_thread("t")
            with pytest.raises(ThreadBusy):
                drive(second.graph).update_state(on("t"), {"messages": "edit"})
            assert said(drive(second).get_state("t")) == ["first"]
            assert drive(second).run("hi", thread="other").output == "done"
        finally:
            go.set()
        running.result()
        assert said(drive(second).run("second", thread="t").state) == ["first", "second"]


@pytest.mark.parametrize("passed_in", [False, True], ids=["by address", "saver passed in"])
def test_another_process_holds_a_thread_until_it_dies(database, drive, passed_in):
    with agent_with(checkpointer=database) as agent:
        with held_by_a_process(database, passed_in=passed_in):
            with pytest.raises(ThreadBusy):
                drive(agent).run("second", thread="t")
            assert drive(agent).run("hi", thread="other").output == "done"
        assert said(drive(agent).resume("t").state) == ["first"]


def test_a_link_to_a_database_shares_its_locks(tmp_path):
    (tmp_path / "link.db").symlink_to(tmp_path / "t.db")
    with held_by_a_process(tmp_path / "t.db"), pytest.raises(ThreadBusy):
        agent_with(checkpointer=tmp_path / "link.db").run("second", thread="t")


def test_lock_files_do_not_pile_up(tmp_path, drive):
    with agent_with(checkpointer=tmp_path / "t.db") as agent:
        for thread in range(10):
            drive(agent).run("hi", thread=str(thread))
    assert [file.name for file in (tmp_path / "t.db.locks").iterdir()] == ["setup"]


def test_a_run_that_is_abandoned_or_cancelled_frees_its_thread(database):
    async def cancel_a_run():
        started = asyncio.Event()

        async def hang() -> str:
            """Never end."""
            started.set()
            return await asyncio.Future()

        async with agent_with(call("hang"), tools=[hang], checkpointer=database) as agent:
            running = asyncio.create_task(agent.arun("one", thread="t"))
            await started.wait()
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await running
            await agent.adelete_thread("t")

    asyncio.run(cancel_a_run())
    with agent_with(checkpointer=database) as agent:
        events = agent.stream("two", thread="t")
        next(events)
        events.close()
        assert said(agent.run("three", thread="t").state) == ["two", "three"]


def test_a_run_that_is_cancelled_while_it_takes_its_thread_frees_it(tmp_path):
    async def main():
        async with agent_with(checkpointer=tmp_path / "threads.db") as agent:
            running = asyncio.create_task(agent.arun("one", thread="t"))
            await asyncio.sleep(0.001)  # Connecting takes longer.
            running.cancel()
            await asyncio.wait([running])
            return await agent.arun("two", thread="t")

    assert said(asyncio.run(main()).state)[-1] == "two"


def test_a_forked_process_opens_its_own_connections(database):
    with agent_with(checkpointer=database) as agent:

        def work():
            with agent:
                agent.run("child", thread="t")

        agent.run("parent", thread="t")
        assert exit_code_of(work) == 0
        assert said(agent.run("parent again", thread="t").state) == ["parent", "child", "parent again"]


ODD = [
    "",
    " ",
    "a",
    "A",
    "../../up",
    "a/b\\c",
    "nul\0",
    "nul",
    "\ud800",
    "é😀" * 700,
    "'; --",
    "1",
    "01",
    "a:b|c",
    "$id:x",
]
ODD.append(random.Random(0).randbytes(5000).hex())


def test_any_string_is_a_thread_of_its_own(checkpointer, drive):
    with agent_with(checkpointer=checkpointer) as agent:
        assert [drive(agent).run(str(at), thread=thread).thread for at, thread in enumerate(ODD)] == ODD
        for at, thread in enumerate(ODD):
            assert said(drive(agent).get_state(thread)) == [str(at)]
            drive(agent).delete_thread(thread)
            assert agent.history(thread) == []


def test_any_string_is_a_thread_of_a_graph_too(database):
    inner = StateGraph(LLMState).add_node("say", lambda _: {"messages": [("ai", "hi")]}).add_edge(START, "say")
    graph = StateGraph(LLMState).add_node("inner", inner.compile()).add_edge(START, "inner").compile(database)
    for at, thread in enumerate(ODD):
        graph.invoke({"messages": str(at)}, on(thread))
        snapshot = graph.get_state(on(thread))
        assert [message.content for message in snapshot.values["messages"]] == [str(at), "hi"]
        assert snapshot.config["configurable"]["thread_id"] == thread
        graph.checkpointer.delete_thread(thread)
        assert list(graph.get_state_history(on(thread))) == []
