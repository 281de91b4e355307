"""`threads` of a graph whose state has no fields."""

import asyncio
import operator
from datetime import UTC, datetime
from typing import Annotated

import pytest
from langgraph.types import Command, interrupt

from schemakit import StateGraph, StoredStateError, ThreadBusy
from tests.storage.support import on
from tests.storage.test_compaction import SECRET, holds_secret


def counter(checkpointer, node=lambda state: [len(state)]):
    builder = StateGraph(Annotated[list, operator.add]).add_sequence([("a", node), ("b", node)])
    return builder.set_entry_point("a").compile(checkpointer)


def test_its_threads_are_listed_compacted_and_expired(checkpointer, drive):
    builder = StateGraph(dict).add_node("ask", lambda state: state | {"answer": interrupt("?")})
    graph = builder.set_entry_point("ask").compile(checkpointer)
    drive(graph).invoke({"card": SECRET}, on("t") | {"metadata": {"user": "ann"}})
    drive(graph).update_state(on("t"), {"card": None}, as_node="__start__")
    drive(graph).invoke(None, on("t"))
    with graph.threads as threads:
        assert [(each.thread, each.status) for each in threads.list(metadata={"user": "ann"})] == [("t", "paused")]
        drive(threads).compact("t")
        assert not holds_secret(checkpointer)
        assert drive(graph).invoke(Command(resume="yes"), on("t")) == {"card": None, "answer": "yes"}
        assert threads.expire(before=datetime.now(UTC)) == ["t"]


def test_a_running_thread_is_left_alone(checkpointer, drive):
    def node(state):
        with pytest.raises(ThreadBusy):
            graph.threads.compact("t")
        return [graph.threads.expire(before=datetime.now(UTC))]

    graph = counter(checkpointer, node)
    assert drive(graph).invoke([], on("t")) == [[], []]
    graph.threads.delete("t")
    assert graph.threads.list() == []
    graph.threads.close()


def test_a_run_may_follow_a_stream_that_was_left_open():
    async def main():
        stream = graph.astream([], on("t"), durability="sync")
        await anext(stream)
        assert await graph.ainvoke(["again"], on("t"))
        await stream.aclose()

    graph = counter(":memory:")
    asyncio.run(main())
    graph.threads.delete("t")
    assert graph.threads.list() == []


def test_without_a_checkpointer_it_has_no_threads():
    with pytest.raises(StoredStateError, match="no checkpointer"):
        counter(None).threads.list()
