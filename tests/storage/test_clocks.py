"""Checkpoints are ordered by their ids, which come from the clocks of their writers."""

import time
from datetime import UTC, datetime

import pytest
from langgraph.graph import START

from schemakit import MessagesState, StateGraph
from schemakit.storage.clock import is_ahead
from schemakit.testing import call
from tests.storage.support import agent_with, ask, exit_code_of, on, said, yes_to


def an_hour_ahead(work):
    def on_a_fast_machine():
        clock = time.time_ns
        time.time_ns = lambda: clock() + 3600 * 10**9
        work()

    assert exit_code_of(on_a_fast_machine) == 0


def test_turns_pauses_and_forks_follow_what_a_fast_machine_stored(database, drive):
    with agent_with(call("ask"), tools=[ask], checkpointer=database) as agent:
        an_hour_ahead(lambda: agent.run("one", thread="t"))
        drive(agent).resume("t", yes_to(agent.resume("t")))
        fork = agent.history("t")[0].checkpoint
        drive(agent).resume("t", yes_to(drive(agent).run("two", thread="t")))
        assert said(agent.get_state("t")) == ["one", "two"]
        drive(agent).resume("t", yes_to(drive(agent).run("three", thread="t", checkpoint=fork)))
        assert (said(agent.get_state("t")), said(agent.get_state("t"), "tool")) == (["one", "three"], ["yes"] * 2)
        assert datetime.fromisoformat(agent.graph.get_state(on("t")).created_at) <= datetime.now(UTC)
        agent.run("elsewhere", thread="other")
        assert not is_ahead(agent.history("other")[0].checkpoint)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_graphs_runs_and_edits_follow_too(tmp_path, durability):
    graph = StateGraph(MessagesState).add_node("n", lambda _: None).add_edge(START, "n").compile(tmp_path / "t.db")
    graph.invoke({"messages": "zero"}, on("t"))
    past = graph.get_state(on("t")).config
    an_hour_ahead(lambda: graph.invoke({"messages": "one"}, on("t")))

    def texts():
        return [message.content for message in graph.get_state(on("t")).values["messages"]]

    graph.update_state(on("t"), {"messages": "edit"})
    graph.invoke({"messages": "two"}, on("t"), durability=durability)
    assert texts() == ["zero", "one", "edit", "two"]
    graph.update_state(past, {"messages": "fork"})
    assert texts() == ["zero", "fork"]
