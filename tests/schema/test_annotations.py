"""Postponed annotations and forward references, on schemakit's graph and on LangGraph's own."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from itertools import permutations
from typing import Annotated, Generic, TypeVar

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph as LangGraph
from langgraph.managed import RemainingSteps
from pydantic import BaseModel, Field, SecretStr, TypeAdapter

from schemakit import Live, LLMState, Progress, SchemaComposer, SchemaError, Shared, StateGraph, StateSchema
from schemakit.reducers import add, append, merge, union, upsert
from tests.schema.threads import CONFIG, Thread, state_of

T = TypeVar("T")


class Early(LLMState):
    findings: Annotated[list[Late], append, Shared] = Field(default_factory=lambda: [Late(n=0)])
    budget: Annotated[int, operator.add, Field(ge=0)] = 100
    best: Late | None = None


class EarlyChild(Early):
    more: Annotated[list[Late], operator.add, Progress] = []


class Holder(BaseModel):
    late: Late


@dataclass
class Crate:
    late: Late


class Indirect(StateSchema):
    held: Annotated[list[Holder], append, Shared] = []
    crates: Annotated[list[Crate], append, Shared] = []


class Keyed(StateSchema):
    token: Annotated[str | Late, Live] = ""
    late: Late | None = None


class Dumped(Keyed):
    pass


class Nested(Keyed):
    pass


class Late(BaseModel):
    n: int


class Box(StateSchema, Generic[T]):
    items: Annotated[list[T], append, Shared] = []


@pytest.fixture(params=[LangGraph, StateGraph], ids=["langgraph", "schemakit"])
def run(request):
    def run(state, *updates, turns=1):
        builder = request.param(state).add_sequence([(f"n{at}", lambda _, u=u: u) for at, u in enumerate(updates)])
        graph = builder.add_edge(START, "n0").compile(InMemorySaver() if turns > 1 else None)
        return [graph.invoke({}, CONFIG) for _ in range(turns)][-1]

    return run


def test_a_reducer_field_may_name_a_class_that_is_defined_later(run):
    result = run(EarlyChild, {"findings": [Late(n=1)], "more": [Late(n=1)]}, {"budget": -10, "more": [Late(n=2)]})
    assert result["findings"] == [Late(n=0), Late(n=1)]
    assert (result["more"], result["budget"]) == ([Late(n=1), Late(n=2)], 90)


def test_a_model_or_dataclass_in_a_field_may_name_a_class_that_is_defined_later(run):
    update = {"held": [Holder(late=Late(n=1))], "crates": [Crate(Late(n=2))]}
    assert run(Indirect, update, update) == {name: items * 2 for name, items in update.items()}


def test_classes_in_a_function_may_name_each_other_in_any_order(run):
    class Local(StateSchema):
        items: Annotated[list[Item], append, Shared] = []
        total: Annotated[int, add, Shared] = 5

    @dataclass
    class Item:
        part: Part

    class Part(BaseModel):
        n: int

    update = {"items": [Item(Part(n=1))], "total": 1}
    assert run(Local, update, update) == {"items": update["items"] * 2, "total": 7}


def test_a_name_that_is_never_defined_is_reported(run):
    class Broken(StateSchema):
        x: Missing  # noqa: F821

    with pytest.raises(SchemaError, match="Broken refers to 'Missing'"):
        run(Broken, {})


def test_a_live_field_of_a_class_that_completes_late_is_not_dumped():
    assert "hush" not in Dumped(token="hush").model_dump_json()
    adapter = TypeAdapter(list[Nested])
    assert b"hush" not in adapter.dump_json(adapter.validate_python([{"token": "hush"}]))


def test_the_reducer_and_default_hold_with_markers_in_any_order(run):
    for metadata in permutations([operator.add, Shared, Field(description="Left to spend.")]):
        assert run(state_of(Annotated[(int, *metadata)], 100), {"x": -10}, {"x": -5}) == {"x": 85}


@pytest.mark.parametrize(
    ("annotation", "default", "write", "expected"),
    [
        (Annotated[list[int], append], [0], [1], [0, 1, 1]),
        (Annotated[set[int], union], {0}, {1}, {0, 1}),
        (Annotated[dict[str, int], merge], {"a": 0}, {"b": 1}, {"a": 0, "b": 1}),
        (Annotated[list[dict], upsert("id")], [{"id": 0}], [{"id": 1}], [{"id": 0}, {"id": 1}]),
        (Annotated[int, max], 5, 3, 5),
        (Annotated[list[int], append] | None, None, [1], [1, 1]),
    ],
)
def test_every_reducer_starts_from_the_default_and_carries_on_in_the_next_turn(
    run, annotation, default, write, expected
):
    assert run(state_of(annotation, default), {"x": write}, turns=2) == {"x": expected}


def test_generic_composed_and_multiply_inherited_states_keep_their_reducers(run):
    class Spending(StateSchema):
        budget: Annotated[int, add, Shared] = 100

    class Both(Box[int], Spending):
        pass

    composed = SchemaComposer("Composed").add_fields_from_model(Both).build()
    for state in (Both, composed):
        result = run(state, {"items": [1], "budget": -1}, {"items": [2], "budget": -1})
        assert (result["items"], result["budget"]) == ([1, 2], 98)


def test_a_field_that_is_declared_again_follows_the_new_declaration(run):
    class Replacing(Early):
        budget: int = 1

    assert run(Replacing, {"budget": 2}, {"budget": 3})["budget"] == 3


def test_a_managed_value_is_filled_in(run):
    class Counting(StateSchema):
        left: RemainingSteps
        n: int = 0

    assert run(Counting, {"n": 1}) == {"n": 1}
    assert Thread(Counting).write(lambda state: {"n": state.left})["n"] > 1


def test_langgraph_stores_no_live_value_that_a_node_writes():
    class Secretive(StateSchema):
        key: SecretStr | None = None
        n: int = 0

    builder = LangGraph(Secretive).add_node("a", lambda _: {"key": SecretStr("hush"), "n": 1}).add_edge(START, "a")
    graph = builder.compile(InMemorySaver())
    graph.invoke({}, CONFIG)
    assert graph.get_state(CONFIG).values == {"n": 1}
