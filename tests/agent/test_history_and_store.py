"""Pages of a thread's history, and memory across threads."""

import pytest
from langgraph.config import get_store
from langgraph.prebuilt import ToolRuntime
from langgraph.store.memory import InMemoryStore

from schemakit import Engine, MultiAgent, PlanAgent, SchemaError, StoredStateError, UpdateError
from schemakit.testing import ScriptedModel, call
from tests.storage.support import agent_with, ask, on, said


def test_pages_add_up_to_the_history_and_parents_show_a_fork(checkpointer, drive):
    with agent_with(checkpointer=checkpointer) as agent:
        agent.run("one", thread="t")
        fork = agent.history("t")[0]
        agent.graph.invoke({"messages": ["two"]}, on("t"))  # This stores its input as a checkpoint.
        agent.run("other", thread="t", checkpoint=fork.checkpoint)
        whole = agent.history("t")
        for size in (1, 4):
            seen = []
            while page := drive(agent).history("t", limit=size, before=seen[-1].checkpoint if seen else None):
                assert len(page) == min(size, len(whole) - len(seen))
                seen += page
            assert seen == whole
        assert (agent.history("t", before=whole[1]), agent.history("t", limit=0)) == (whole[2:], [])
    assert [said(each.state) for each in whole if each.parent == fork.checkpoint] == [["one", "other"], ["one", "two"]]
    assert {each.parent for each in whole[:-1]} <= {each.checkpoint for each in whole}
    assert whole[-1].parent is None


def test_only_the_first_page_has_pauses():
    agent = agent_with(call("ask"), tools=[ask])
    paused = agent.run("hi", thread="t")
    [newest] = agent.history("t", limit=1)
    assert newest.pending == paused.pending
    assert [each.pending for each in agent.history("t", before=newest)] == [[]]


def test_a_bad_page_is_refused():
    agent = agent_with()
    agent.run("hi", thread="t")
    for options, error in (
        ({"limit": -1}, UpdateError),
        ({"before": 3}, UpdateError),
        ({"before": "x"}, StoredStateError),
    ):
        with pytest.raises(error, match=next(iter(options))):
            agent.history("t", **options)


def visit(runtime: ToolRuntime) -> str:
    """Count the user's visits."""
    assert get_store() is runtime.store
    count = (item.value["count"] if (item := runtime.store.get(("ann",), "visits")) else 0) + 1
    runtime.store.put(("ann",), "visits", {"count": count})
    return str(count)


@pytest.mark.parametrize("kind", ["agent", "parent", "team", "child's own"])
def test_a_store_is_shared_by_threads_and_children(kind, drive):
    store, child = InMemoryStore(), agent_with(call("visit"), tools=[visit], name="kid")
    agent = {
        "agent": child.with_options(store=store),
        "parent": agent_with(call("kid", task="go"), subagents=[child], store=store),
        "team": MultiAgent([child], store=store),
        "child's own": MultiAgent([child.with_options(store=store)], store=InMemoryStore()),
    }[kind].with_options(max_steps=9)
    for thread in ("a", "b", None):
        drive(agent).run("hi", thread=thread)
    assert store.get(("ann",), "visits").value == {"count": 3}


def test_a_planner_takes_a_store_and_anything_else_is_refused():
    store = InMemoryStore()
    assert PlanAgent(Engine(ScriptedModel()), store=store).with_options(max_steps=9).graph.store is store
    with pytest.raises(SchemaError, match="LangGraph store"):
        agent_with(store="memory.db")
