"""A long history: what it costs, and that its snapshots are ordinary values."""

import copy
import dataclasses
import operator
import pickle
import random
import tracemalloc
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph as PlainGraph
from langgraph.types import StateSnapshot
from pydantic_core import to_jsonable_python

from schemakit import Agent, Engine, StateGraph, Threads
from schemakit.storage.backends.bridge import Bridge
from schemakit.testing import ScriptedModel, call
from tests.storage.support import agent_with, on, said


class Tally(TypedDict):
    log: Annotated[list, operator.add]
    window: list[dict[str, int]]


def tally(state):
    count = len(state["log"])
    return {"log": [{"n": [count]}], "window": [*state["window"][-2:], {"n": count}]}


def tallied(steps, checkpointer, builder=StateGraph):
    graph = builder(Tally).add_node(tally).set_entry_point("tally")
    graph.add_conditional_edges("tally", lambda state: "tally" if len(state["log"]) < steps else "__end__")
    graph = graph.compile(checkpointer)
    graph.invoke({"log": [], "window": []}, on("t") | {"recursion_limit": steps + 5})
    return graph


def talkative(turns):
    def look() -> str:
        return "seen"

    model = ScriptedModel([*(call("look") for _ in range(turns)), "done"])
    agent = Agent(Engine(model, tools=[look]), max_steps=turns + 1)
    agent.run("go", thread="t")
    return agent


def peak(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_four_times_the_steps_take_four_times_the_memory():
    agents, graphs = [talkative(n) for n in (80, 320)], [tallied(n, ":memory:") for n in (200, 800)]
    short, long = (peak(lambda it=it: it.history("t")) for it in agents)
    assert long < 4.6 * short
    short, long = (peak(lambda it=it: list(it.get_state_history(on("t")))) for it in graphs)
    assert long < 4.6 * short


def test_a_page_fetches_its_own_rows_and_those_of_one_state():
    rows = []

    class Counting(Bridge):
        async def forward(self, mode, name, /, *args, **kwargs):
            result = await super().forward(mode, name, *args, **kwargs)
            rows.extend(result if name == "list" else [result])
            return result

    graph = tallied(300, Threads(Counting(InMemorySaver())))
    middle = list(graph.get_state_history(on("t")))[100]
    rows.clear()
    page = list(graph.get_state_history(on("t"), before=middle.config, limit=5))
    assert [len(each.values["log"]) for each in page] == [199, 198, 197, 196, 195]
    assert len(rows) < 5 + 64 + 5


def test_snapshots_are_langgraphs_in_any_order_of_reading_and_after_the_thread_is_gone(checkpointer, drive):
    def seen(snapshot):
        return snapshot.values, snapshot.next, snapshot.metadata["step"], [task.result for task in snapshot.tasks]

    expected = [seen(each) for each in tallied(140, InMemorySaver(), PlainGraph).get_state_history(on("t"))]
    graph = tallied(140, checkpointer)
    history = drive(graph).get_state_history(on("t"))
    graph.threads.delete("t")
    graph.threads.close()
    for at in random.Random(0).sample(range(len(history)), len(history)):
        assert seen(history[at]) == expected[at]


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it)), tuple, list])
def test_a_graphs_snapshot_is_an_ordinary_tuple(copied):
    graph = tallied(3, ":memory:")
    snapshot, other = (list(graph.get_state_history(on("t")))[2] for _ in range(2))
    plain = StateSnapshot(*copied(snapshot))
    assert plain.values == {"log": [{"n": [0]}], "window": [{"n": 0}]}
    assert to_jsonable_python(other) == to_jsonable_python(plain)
    assert (plain == other, other != plain, repr(other), other[:2]) == (True, False, repr(plain), plain[:2])
    assert other._replace(next=()) == plain._replace(next=())
    assert (type(other.values), type(other.values["log"]), other[0] is other.values) == (dict, list, True)


def test_changing_a_snapshot_changes_neither_the_lists_of_the_others_nor_the_thread():
    agent = agent_with()
    for text in ("one", "two", "three"):
        agent.run(text, thread="t")
    history, expected = agent.history("t"), copy.deepcopy(agent.history("t"))
    history[2].state.messages.clear()
    assert (history[2].state.messages, history[3:], history[:2]) == ([], expected[3:], expected[:2])
    history[1].state.messages[0].content = "changed"
    assert agent.history("t") == expected
    assert said(dataclasses.replace(agent.history("t")[2], step=0).state) == ["one", "two"]
    assert said(agent.run("four", thread="t").state) == ["one", "two", "three", "four"]
