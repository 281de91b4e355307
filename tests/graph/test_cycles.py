"""With no checkpointer, a value that contains itself is used as it is, as in LangGraph."""

import dataclasses
import operator
from typing import Annotated, Any

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.types import RetryPolicy
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from schemakit import StateGraph, UpdateError
from schemakit.schema import limits
from tests.graph.support import THREAD, chain, counting_calls


@dataclasses.dataclass
class Node:
    children: list["Node"] = dataclasses.field(default_factory=list)
    parent: "Node | None" = None
    visits: int = 0


class Search(TypedDict, total=False):
    root: Node
    current: Node
    forest: list[Node]
    found: Annotated[list[Node], operator.add]
    best: Annotated[Node, lambda old, new: new]
    data: Any


class SearchModel(BaseModel):
    root: Node | None = None
    current: Node | None = None
    forest: list[Node] = []
    found: Annotated[list[Node], operator.add] = []
    best: Annotated[Node | None, lambda old, new: new] = None
    data: Any = None

    def __getitem__(self, name):
        return getattr(self, name)


@pytest.fixture(params=[Search, SearchModel])
def schema(request):
    return request.param


any_size = pytest.mark.parametrize("size", [2, 100])


def tree(size):
    return Node([Node() for _ in range(size)])


def linked(root):
    for child in root.children:
        child.parent = root
    return root


def is_linked(root):
    return all(child.parent is root for child in root.children)


@any_size
def test_a_value_that_comes_to_contain_itself_keeps_its_identity(schema, size):
    def visit(state):
        state["root"].visits += is_linked(state["root"])

    graph = chain(schema, link=lambda state: {"root": linked(state["root"])}, one=visit, two=visit).compile()
    roots = [chunk["root"] for chunk in graph.stream({"root": tree(size)}, stream_mode="values")]
    assert [is_linked(root) for root in roots] == [False, True, True, True]
    assert roots[-1].visits == 2


@any_size
def test_links_that_are_made_in_place_are_kept_in_a_new_list(schema, size):
    graph = chain(schema, link=lambda state: {"forest": [linked(root) for root in state["forest"]]}).compile()
    assert is_linked(graph.invoke({"forest": [tree(size)]})["forest"][0])


def test_a_dict_is_the_one_that_its_items_point_to(schema):
    def visit(state):
        state["data"]["children"][0]["parent"]["visits"] += 1
        return {"data": state["data"]}

    root = {"visits": 0, "children": [{}]}
    root["children"][0]["parent"] = root
    graph = chain(schema, one=visit, two=visit).compile()
    data = list(graph.stream({"data": root}, stream_mode="values"))[-1]["data"]
    assert data["visits"] == 2
    assert data["children"][0]["parent"] is data


@any_size
def test_a_retry_undoes_its_own_changes_and_no_earlier_ones(schema, size):
    failures = [ConnectionError()]

    def climb(state):
        state["current"].parent.visits += 1

    def flaky(state):
        state["root"].visits += 10
        if failures:
            raise failures.pop()

    builder = StateGraph(schema).add_node("select", lambda state: {"current": state["root"].children[0]})
    builder.add_node(climb).add_node(flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    builder.add_edge(START, "select").add_edge("select", "climb").add_edge("climb", "flaky")
    assert builder.compile().invoke({"root": linked(tree(size))})["root"].visits == 11


def test_reducers_take_it(schema):
    def find(state):
        return {"found": [linked(tree(2))], "best": linked(tree(2))}

    result = chain(schema, one=find, two=find).compile().invoke({})
    assert [is_linked(root) for root in (*result["found"], result["best"])] == [True] * 3


def test_a_reducer_may_not_change_it_in_place():
    def count(old, new):
        old.visits += 1
        return old

    class Counted(TypedDict):
        root: Annotated[Node | None, count]

    root = linked(tree(2))
    with pytest.raises(UpdateError, match="Return a new value"):
        chain(Counted, visit=lambda state: {"root": Node()}).compile().invoke({"root": root})
    assert root.visits == 0


def test_a_model_in_it_still_meets_its_rules(schema):
    class Step(BaseModel):
        after: Any = None
        cost: int = Field(0, ge=0)

    step = Step()
    step.after = step
    graph = chain(schema, spoil=lambda state: setattr(state["data"], "cost", -1)).compile()
    with pytest.raises(UpdateError, match="greater than or equal to 0"):
        graph.invoke({"data": step})
    assert step.cost == 0


@any_size
def test_it_is_recognised_long_before_the_limit_on_values(schema, size):
    with counting_calls(limits._parts) as calls:
        chain(schema, idle=lambda state: None).compile().invoke({"root": linked(tree(size))})
    assert calls.total() < 50_000


def test_an_object_that_is_kept_as_it_is_keeps_the_changes_to_what_it_holds(schema):
    class Cursor:
        def __init__(self, node):
            self.node = node

    def visit(state):
        state["forest"][0].visits = 1
        return {"forest": [*state["forest"]], "data": Cursor(state["forest"][0])}

    result = chain(schema, visit=visit).compile().invoke({"forest": [Node()]})
    assert result["data"].node.visits == result["forest"][0].visits == 1


def test_a_model_state_still_validates_it():
    with pytest.raises(UpdateError, match=r"forest\W1"):
        chain(SearchModel, plant=lambda state: {"forest": [linked(tree(2)), "weed"]}).compile().invoke({})


@pytest.mark.parametrize("base", [TypedDict, BaseModel])
@pytest.mark.parametrize("reducers", [(), (operator.add,), (lambda old, new: [*old, *new],)])
def test_it_meets_its_fields_constraints(base, reducers):
    class Small(base):
        forest: Annotated[(list[Node], Field(max_length=1), *reducers)]

    with pytest.raises(UpdateError, match="at most 1"):
        chain(Small, plant=lambda state: {"forest": [linked(tree(2)), Node()]}).compile().invoke({"forest": []})


def test_a_checkpointer_refuses_it(schema):
    with pytest.raises(UpdateError, match="may not contain itself"):
        chain(schema, idle=lambda state: None).compile(InMemorySaver()).invoke({"root": linked(tree(2))}, THREAD)
