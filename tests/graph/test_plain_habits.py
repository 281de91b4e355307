"""Habits of programs with plain states, each of which LangGraph gets right."""

import operator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage
from langgraph import graph as langgraph
from langgraph.constants import END, START
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from schemakit import SchemaWarning, StateGraph, UpdateError
from tests.graph.support import THREAD, Plain, State, chain, fan, nothing, saved, writes

either_child = pytest.mark.parametrize("kind", [StateGraph, langgraph.StateGraph], ids=["ours", "plain"])


class Board(TypedDict):
    board: Annotated[dict, operator.or_]


def sending(state, child, *args):
    builder = StateGraph(state).add_node("child", child)
    return builder.add_conditional_edges(START, lambda state: [Send("child", arg) for arg in args])


@either_child
@pytest.mark.parametrize("parent", [Plain, State])
def test_a_subgraph_whose_state_is_a_dict_gets_its_parents_fields(drive, kind, parent):
    child = chain(dict, kind=kind, ask=lambda state: {"qty": state["qty"] + interrupt("more?")}).compile()
    graph = drive(saved(chain(parent, child=child)))
    graph.invoke({"qty": 1}, THREAD)
    assert graph.invoke(Command(resume=2), THREAD)["qty"] == 3


def test_a_subgraph_with_no_fields_gets_an_instance_of_its_parents_class_and_its_update_is_checked():
    @dataclass
    class Stock:
        qty: Annotated[int, Field(ge=0)]

    graph = chain(Stock, child=chain(dict, take=lambda state: {"qty": state.qty - 1}).compile()).compile()
    assert graph.invoke({"qty": 1}) == {"qty": 0}
    with pytest.raises(UpdateError, match="qty"):
        graph.invoke({"qty": 0})


@either_child
def test_what_a_send_brings_a_subgraph_reaches_the_parent(drive, kind):
    child = chain(Plain, kind=kind, ask=lambda state: {"log": [interrupt("what?")]}).compile()
    graph = drive(saved(sending(Plain, child, {"qty": 5, "count": 2, "log": ["sent"]})))
    graph.invoke({"qty": 1, "count": 10, "log": ["in"]}, THREAD)
    assert graph.invoke(Command(resume="own"), THREAD) == {"qty": 5, "count": 12, "log": ["in", "sent", "own"]}


@either_child
def test_what_a_send_takes_from_the_parent_is_not_added_twice_and_does_not_clash(kind):
    child = chain(Plain, kind=kind, add=writes(count=1)).compile()
    graph = sending(Plain, child, *({"label": each, "count": 10, "log": ["in", each]} for each in "ab")).compile()
    result = graph.invoke({"label": "in", "count": 10, "log": ["in"]})
    assert result == {"label": "in", "count": 12, "log": ["in", "a", "b"]}


@either_child
def test_a_message_that_a_send_brings_a_subgraph_joins_the_transcript(kind):
    child = chain(langgraph.MessagesState, kind=kind, reply=writes(messages=[AIMessage("done")])).compile()
    graph = sending(langgraph.MessagesState, child, {"messages": [HumanMessage("task")]}).compile()
    assert [each.text for each in graph.invoke({"messages": ["hi"]})["messages"]] == ["hi", "task", "done"]


@pytest.mark.parametrize("pauses", [False, True])
def test_parallel_subgraphs_fill_one_nested_dict(drive, pauses):
    def filling(name):
        def fill(state):
            if pauses and name == "b":
                interrupt("go?")
            state["board"]["by"][name] = True
            state["board"]["seen"].append(name)
            del state["board"]["todo"][name]

        return chain(Board, fill=fill).compile()

    graph = drive(saved(fan(Board, a=filling("a"), b=filling("b"))))
    result = graph.invoke({"board": {"by": {}, "seen": [], "todo": {"a": 1, "b": 1}}}, THREAD)
    board = (graph.invoke(Command(resume=True), THREAD) if pauses else result)["board"]
    assert (board["by"], sorted(board["seen"]), board["todo"]) == ({"a": True, "b": True}, ["a", "b"], {})
    assert graph.get_state(THREAD).values == {"board": board}


def test_a_subgraphs_change_in_place_is_found_beside_values_that_equal_no_copy():
    def flag(state):
        state["board"].update(done=True, by="child")

    graph = saved(chain(Board, child=chain(Board, flag=flag).compile()))
    board = graph.invoke({"board": {"done": 1, "score": float("nan"), "rows": [np.arange(3)]}}, THREAD)["board"]
    assert board["done"] is True
    assert (board["by"], board["rows"][0].tolist()) == ("child", [0, 1, 2])


def test_parallel_subgraphs_that_change_one_nested_value_are_refused():
    def bump(state):
        state["board"]["by"]["n"] += 1

    child = chain(Board, bump=bump).compile()
    with pytest.raises(UpdateError, match=r"both changed board\['by'\]\['n'\]"):
        fan(Board, a=child, b=child).compile().invoke({"board": {"by": {"n": 0}}})


def test_parallel_nodes_that_raise_a_sum_and_return_the_state_add_up():
    def bump(state):
        state["count"] += 1
        return state

    graph = fan(Plain, a=bump, b=bump).compile()
    assert graph.invoke({"count": 0})["count"] == 2
    with pytest.warns(SchemaWarning, match="LangGraph would add that to its old value"):
        assert graph.invoke({"count": 10})["count"] == 12


def test_a_plain_models_reducer_gets_a_partial_item_as_it_was_written():
    class Line(BaseModel):
        sku: str
        qty: int = Field(0, ge=0)
        note: str = ""

    def patch(old, new):
        lines = {line.sku: dict(line) for line in old}
        for each in map(dict, new):
            lines[each["sku"]] = lines.get(each["sku"], {}) | each
        return [Line.model_construct(**line) for line in lines.values()]

    class Cart(BaseModel):
        lines: Annotated[list[Line], patch] = []

    graph = saved(chain(Cart, note=writes(lines=[{"sku": "a", "note": "gift"}])))
    assert graph.invoke({"lines": [Line(sku="a", qty=4)]}, THREAD) == {"lines": [Line(sku="a", qty=4, note="gift")]}


@pytest.mark.parametrize("callbacks", [[], [BaseCallbackHandler()]], ids=["alone", "observed"])
@pytest.mark.parametrize("known", [{}, {"qty": 1}])
def test_a_router_sees_the_unknown_keys_of_an_edit(drive, callbacks, known):
    builder = chain(Plain, a=nothing).add_node("b", nothing)
    graph = drive(saved(builder.add_conditional_edges("a", lambda state: state.get("verdict", END))))
    graph.invoke({"qty": 0}, THREAD)
    with pytest.warns(SchemaWarning, match="'verdict'"):
        graph.update_state(THREAD | {"callbacks": callbacks}, {"verdict": "b", **known}, as_node="a")
    assert graph.get_state(THREAD).next == ("b",)
    assert "verdict" not in graph.get_state(THREAD).values
