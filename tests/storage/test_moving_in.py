import functools
import operator
import sqlite3
from typing import Annotated, TypedDict

import pytest
from langchain.agents import AgentState, create_agent
from langchain_core.messages import AnyMessage
from langgraph import graph as langgraph
from langgraph.channels import DeltaChannel, EphemeralValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, add_messages
from langgraph.types import Command, Overwrite, interrupt
from pydantic import BaseModel

from schemakit import Agent, Engine, MessagesState, StateGraph, StateSchema, StoredStateError, migration
from schemakit.reducers import append
from schemakit.testing import ScriptedModel, call
from tests.storage.support import agent_with, ask, on, plain_saver, raw_bytes, said


def theirs(saver, *calls, tools=(), **options):
    model = ScriptedModel(lambda prompt: list(calls) if calls and prompt[-1].type == "human" else "done")
    return create_agent(model, list(tools), checkpointer=saver, **options)


def in_batches(reducer):
    return lambda value, writes: functools.reduce(reducer, writes, value)


class DeltaAgentState(AgentState):
    messages: Annotated[list[AnyMessage], DeltaChannel(in_batches(add_messages), snapshot_frequency=5)]


def look() -> str:
    """Look."""
    return "seen"


@pytest.mark.parametrize("schema", [None, DeltaAgentState], ids=["whole", "delta"])
def test_a_thread_of_create_agent_opens_continues_and_forks(database, drive, schema):
    with plain_saver(database) as saver:
        old = theirs(saver, call("look"), tools=[look], state_schema=schema)
        old.invoke({"messages": "one"}, on("t"))
        before = old.invoke({"messages": "two"}, on("t"))["messages"]
    with agent_with(call("look"), tools=[look], checkpointer=database) as ours:
        agent = drive(ours)
        assert agent.get_state("t").messages == before
        agent.run("three", thread="t")
        assert said(agent.get_state("t")) == ["one", "two", "three"]
        first = next(s for s in agent.history("t") if len(s.state.messages) == 4)
        assert said(agent.run("fork", thread="t", checkpoint=first.checkpoint).state) == ["one", "fork"]


@pytest.mark.parametrize("schema", [None, DeltaAgentState], ids=["whole", "delta"])
def test_a_paused_thread_of_create_agent_resumes_without_repeating_a_finished_call(database, drive, schema):
    looks = []

    def look() -> str:
        """Look."""
        looks.append(1)
        return "seen"

    with plain_saver(database) as saver:
        old = theirs(saver, call("look"), call("ask"), tools=[look, ask], state_schema=schema)
        (pause,) = old.invoke({"messages": "one"}, on("t"))["__interrupt__"]
    with agent_with(tools=[look, ask], checkpointer=database) as agent:
        assert [each.id for each in drive(agent).resume("t").pending] == [pause.id]
        assert drive(agent).resume("t", {pause.id: "yes"}).output == "done"
        assert (said(agent.get_state("t"), "tool"), looks) == (["seen", "yes"], [1])


def test_the_structured_response_of_create_agent_is_the_final_output():
    class Report(BaseModel):
        score: int

    saver = InMemorySaver()
    create_agent(ScriptedModel([Report(score=1)]), response_format=Report, checkpointer=saver).invoke(
        {"messages": "a"}, on("t")
    )
    agent = Agent(Engine(ScriptedModel(lambda _: Report(score=2)), output_schema=Report), checkpointer=saver)
    assert agent.get_state("t").final_output == Report(score=1)
    assert agent.run("b", thread="t").output == Report(score=2)


class Item(BaseModel):
    name: str


class Plain(TypedDict):
    items: Annotated[list, operator.add]
    total: int


class Delta(TypedDict):
    items: Annotated[list, DeltaChannel(in_batches(operator.add))]
    total: int


class Typed(StateSchema):
    items: Annotated[list[Item], append] = []
    total: int = 0


def pipeline(builder, saver, ran):
    builder.add_node("a", lambda _: ran.append("a") or {"items": [{"name": "a"}]})
    builder.add_node("b", lambda _: ran.append("b") or {"items": [{"name": "b"}]})
    builder.add_node("c", lambda _: {"items": [{"name": interrupt("?")}]})
    builder.add_node("sum", lambda state: {"total": len(state["items"])})
    builder.add_edge(START, "a").add_edge("a", "b").add_edge("a", "c").add_edge(["b", "c"], "sum")
    return builder.compile(saver)


@pytest.mark.parametrize("schema", [Plain, Delta])
def test_a_paused_thread_of_plain_langgraph_continues_with_typed_values(database, drive, schema):
    ran = []
    with plain_saver(database) as saver:
        pipeline(langgraph.StateGraph(schema), saver, ran).invoke({"items": [], "total": 0}, on("t"))
    graph = drive(pipeline(StateGraph(Typed), database, ran))
    graph.invoke(Command(resume="c"), on("t"))
    assert graph.get_state(on("t")).values == {"items": [Item(name=name) for name in "abc"], "total": 3}
    assert ran == ["a", "b"]


def one_node(builder, saver, update=None):
    return builder.add_node("n", lambda _: update).add_edge(START, "n").compile(saver)


def test_an_overwrite_of_a_delta_channel_is_replayed_as_one():
    saver = InMemorySaver()
    old = one_node(langgraph.StateGraph(Delta), saver, {"items": Overwrite([{"name": "only"}])})
    old.invoke({"items": [{"name": "gone"}]}, on("t"))
    assert one_node(StateGraph(Typed), saver).get_state(on("t")).values["items"] == [Item(name="only")]


def test_what_langgraph_had_already_cleared_does_not_come_back():
    class Fleeting(Plain):
        hint: Annotated[str, EphemeralValue]

    saver = InMemorySaver()
    one_node(langgraph.StateGraph(Fleeting), saver).invoke({"hint": "h", "total": 1}, on("t"))
    assert one_node(StateGraph(Typed), saver).get_state(on("t")).values == {"items": [], "total": 1}


def test_a_moved_in_thread_counts_as_version_one():
    class Renamed(StateSchema, version=2):
        items: list[Item] = []
        count: int = 0

        @migration(to=2)
        def rename(cls, old):
            return {"items": old["items"], "count": old["total"]}

    saver = InMemorySaver()
    one_node(langgraph.StateGraph(Plain), saver).invoke({"items": [{"name": "a"}], "total": 4}, on("t"))
    assert one_node(StateGraph(Renamed), saver).invoke({}, on("t")) == {"items": [Item(name="a")], "count": 4}


@pytest.mark.parametrize("schema", [Plain, Delta])
def test_a_field_that_the_state_lacks_is_named_and_not_dropped(tmp_path, schema):
    with plain_saver(tmp_path / "t.db") as saver:
        one_node(langgraph.StateGraph(schema), saver, {"items": [2]}).invoke({"items": [1]}, on("t"))
    graph = one_node(StateGraph(MessagesState), tmp_path / "t.db")
    before = raw_bytes(tmp_path / "t.db")
    with pytest.raises(StoredStateError, match="'items'"):
        graph.invoke({}, on("t"))
    assert raw_bytes(tmp_path / "t.db") == before


def test_a_plain_workers_run_on_a_moved_thread_is_named_and_loses_nothing(tmp_path):
    class Tab(TypedDict):
        items: Annotated[list[str], operator.add]

    def build(kind):
        saver = SqliteSaver(sqlite3.connect(tmp_path / "db", check_same_thread=False))
        return kind(Tab).add_node("ring", lambda state: None).add_edge(START, "ring").compile(saver)

    graph, thread = build(StateGraph), {"configurable": {"thread_id": "t"}}
    graph.invoke({"items": ["tea"]}, thread)
    whole = graph.get_state(thread).config
    build(langgraph.StateGraph).invoke({"items": ["stray"]}, thread)
    with pytest.raises(StoredStateError, match=f"plain LangGraph.*{whole['configurable']['checkpoint_id']}"):
        graph.invoke({"items": ["bun"]}, thread)
    assert graph.invoke({"items": ["bun"]}, whole) == graph.get_state(thread).values == {"items": ["tea", "bun"]}
