"""A hand-built graph's step and router, beside the same graph on a TypedDict and on a pydantic model."""

import operator
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Annotated, Any

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langgraph import graph as langgraph
from langgraph.graph import END, START, add_messages
from pydantic import BaseModel, create_model
from typing_extensions import TypedDict

import schemakit
from benchmarks.measure import OURS, Row, Work, compare
from benchmarks.workload import LIMIT, LOOP

Rows = tuple[Row, Row]
ALSO = ("pydantic",)
_STARTS: list[float] = []


class Item(BaseModel):
    number: int
    name: str


class Unchecked(TypedDict):
    messages: Annotated[list[AnyMessage], add_messages]
    rows: Annotated[list[Item], operator.add]
    left: int


class Fields(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages] = []
    rows: Annotated[list[Item], operator.add] = []
    left: int = 0


class Checked(Fields, schemakit.StateSchema):
    pass


class Table(BaseModel):
    rows: list[Item] = []
    left: int = 0


class CheckedTable(Table, schemakit.StateSchema):
    pass


class TableDict(TypedDict):
    rows: list[Item]
    left: int


def _left(state: Any) -> int:
    return state["left"] if isinstance(state, dict) else state.left  # type: ignore[no-any-return]


def _step(state: Any) -> dict[str, Any]:
    left = _left(state)
    _STARTS.append(time.perf_counter())
    return {"messages": [AIMessage("step")], "rows": [Item(number=left, name="row")], "left": left - 1}


async def _async_step(state: Any) -> dict[str, Any]:
    return _step(state)


def _route(state: Any) -> str:
    return "step" if _left(state) else END


async def _async_route(state: Any) -> str:
    return _route(state)


def _per_step(label: str, works: dict[str, Work], steps: int, *, rounds: int, goal: float, also: Any = ()) -> Rows:
    """From one step's start to the next, and then the whole run, whose input schemakit alone validates and copies."""
    gaps: dict[str, list[float]] = {name: [] for name in works}

    def timing_steps(name: str) -> Any:
        _STARTS.clear()
        result = works[name]()
        gaps[name] += [(after - before) * 1000 for before, after in pairwise(_STARTS)]
        return result

    contenders = {name: partial(timing_steps, name) for name in works}
    whole = compare(f"{label}, with the input", contenders, per=steps, rounds=rounds, goal=goal, also=also)
    return Row(label, {name: median(times) for name, times in gaps.items()}, {}, goal, also), whole


def step_cost(size: int, steps: int, interface: str, goal: float) -> Rows:
    messages = [HumanMessage("hello", id=str(at)) for at in range(size)]
    input = {"messages": messages, "rows": [Item(number=at, name="row") for at in range(size)], "left": steps}

    def contender(builder: Any) -> Work:
        is_async = interface == "ainvoke"
        builder.add_node("step", _async_step if is_async else _step).add_edge(START, "step")
        graph = builder.add_conditional_edges("step", _async_route if is_async else _route, ["step", END]).compile()

        def work() -> Any:
            if interface == "stream":
                return sum(len(chunk["step"]["rows"]) for chunk in graph.stream(input, LIMIT))
            output = LOOP.run_until_complete(graph.ainvoke(input, LIMIT)) if is_async else graph.invoke(input, LIMIT)
            return len(output["messages"]), len(output["rows"]), output["rows"][-1]

        return work

    builders = {OURS: schemakit.StateGraph(Checked), "TypedDict": langgraph.StateGraph(Unchecked)}
    if interface == "invoke":
        builders["pydantic"] = langgraph.StateGraph(Fields)
    works = {name: contender(builder) for name, builder in builders.items()}
    label = f"{size:,} messages and {size:,} rows, `{interface}`"
    return _per_step(label, works, steps, rounds=11 if size < 1000 else 3, goal=goal, also=ALSO)


def whole_value(size: int, *, has_reducer: bool) -> Rows:
    """A step that adds a row in one of the two ways that make schemakit compare all of them."""
    rows: Any = Annotated[list[Item], lambda old, new: old + new] if has_reducer else list[Item]
    input = {"rows": [Item(number=at, name="row") for at in range(size)], "left": 20}

    def step(state: Any) -> dict[str, Any]:
        _STARTS.append(time.perf_counter())
        return {"rows": [*(() if has_reducer else state.rows), Item(number=0, name="row")], "left": state.left - 1}

    def contender(kind: Any, base: Any) -> Work:
        builder = kind(create_model("State", __base__=base, rows=(rows, []), left=(int, 0)))
        graph = builder.add_node(step).add_edge(START, "step").add_conditional_edges("step", _route).compile()
        return lambda: len(graph.invoke(input)["rows"])

    ours, theirs = contender(schemakit.StateGraph, schemakit.StateSchema), contender(langgraph.StateGraph, BaseModel)
    label = f"{size:,} rows, {'a reducer of your own' if has_reducer else 'written whole'}"
    return _per_step(label, {OURS: ours, "pydantic": theirs}, 20, rounds=11, goal=0.8 if size <= 100 else 0.5)


def whole_values() -> Iterator[Row]:
    for has_reducer in (False, True):
        for size in (100, 2000, 20_000):
            yield from whole_value(size, has_reducer=has_reducer)


def edit_in_place(size: int, state: Any) -> Rows:
    """A node that reads a large field, changes one row of it, and returns it."""
    input = {"rows": [Item(number=at, name="row") for at in range(size)], "left": 20}

    def step(state: Any) -> dict[str, Any]:
        _STARTS.append(time.perf_counter())
        rows = state["rows"] if isinstance(state, dict) else state.rows
        rows[_left(state)].number = -1
        return {"rows": rows, "left": _left(state) - 1}

    def contender(builder: Any) -> Work:
        graph = builder.add_node(step).add_edge(START, "step").add_conditional_edges("step", _route).compile()
        return lambda: graph.invoke(input)["rows"][20]

    works = {OURS: contender(schemakit.StateGraph(state)), "pydantic": contender(langgraph.StateGraph(Table))}
    return _per_step(f"{size:,} rows of a `{state.__name__}`, one edited", works, 20, rounds=7, goal=0.5)


def edits() -> Iterator[Row]:
    for state in (CheckedTable, TableDict):
        for size in (200, 2000):
            yield from edit_in_place(size, state)


def steps() -> Iterator[Row]:
    for interface in ("invoke", "ainvoke", "stream"):
        yield from step_cost(10, 50, interface, 0.85)
        yield from step_cost(10_000, 500, interface, 1.5)
