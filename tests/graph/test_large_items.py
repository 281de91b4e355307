"""A change deep inside one large value is checked, stored and undone like any other, at the cost of what changed."""

import copy
import dataclasses
from typing import Annotated, Any

import pytest
from hypothesis import given, settings, strategies as st
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import END, START
from langgraph.types import RetryPolicy
from pydantic import BaseModel, Field, model_validator
from typing_extensions import TypedDict

from schemakit import StateGraph, StateSchema, Threads, UpdateError
from schemakit.schema.codec.records import Record
from schemakit.schema.lending.copies import tree_copy
from tests.graph.support import THREAD, chain, counting_calls


class Line(BaseModel):
    qty: int = Field(1, ge=0)
    tags: list[Any] = []


@dataclasses.dataclass
class Shelf:
    lines: list[Line]


class Index(TypedDict):
    rows: list[dict[str, Any]]


class Report(BaseModel):
    title: str = ""
    shelves: list[Shelf] = Field(min_length=1)
    index: Index
    notes: dict[str, Any]
    either: list[Line] | str = ""


class AsDict(TypedDict):
    report: Report
    left: int


class AsModel(BaseModel):
    report: Report
    left: int


class AsSchema(AsModel, StateSchema):
    pass


any_class = pytest.mark.parametrize("state", [AsDict, AsModel, AsSchema])


def read(state, name):
    return state[name] if isinstance(state, dict) else getattr(state, name)


def report(size):
    def lines():
        return [Line(qty=at, tags=[0]) for at in range(size)]

    index = {"rows": [{"at": [at]} for at in range(size)]}
    notes = {"a": {"lines": lines(), "rows": [[at] for at in range(size)]}, "b": []}
    return Report(shelves=[Shelf(lines()), Shelf(lines())], index=index, notes=notes, either=lines())


def but(model, **changes):
    return model.model_copy(update=changes)


CHANGES = {
    "retitle": lambda r: but(r, title=r.title + "!"),
    "another line": lambda r: but(r, shelves=[Shelf([*r.shelves[0].lines, Line()]), *r.shelves[1:]]),
    "turn the shelves": lambda r: but(r, shelves=r.shelves[::-1]),
    "another row": lambda r: but(r, index={"rows": [*r.index["rows"], {"new": []}]}),
    "a note in front": lambda r: but(r, notes={f"n{len(r.notes)}": [], **r.notes}),
    "another member": lambda r: but(r, either=[*r.either, Line()]),
    "count in place": lambda r: setattr(line := r.shelves[-1].lines[0], "qty", line.qty + 1),
    "tag in place": lambda r: r.shelves[0].lines[-1].tags.append("x"),
    "turn in place": lambda r: r.shelves[0].lines.reverse(),
    "turn the shelves in place": lambda r: r.shelves.reverse(),
    "move in place": lambda r: r.either.append(r.shelves[0].lines.pop()) or r.shelves[0].lines.insert(0, Line()),
    "rename in place": lambda r: r.index["rows"][0].update(
        {f"{key}!": r.index["rows"][0].pop(key) for key in list(r.index["rows"][0])}
    ),
    "note in place": lambda r: r.notes["a"]["rows"][1].append(1.0),
    "replace in place": lambda r: setattr(r, "either", r.either[1:] + [Line(qty=7)]),  # noqa: RUF005
}


def changed(value, names):
    for name in names:
        value = CHANGES[name](value) or value
    return value


def looping(state, write, checkpointer=None):
    builder = StateGraph(state).add_node(
        "step",
        lambda s: {"report": write(read(s, "report"), read(s, "left")), "left": read(s, "left") - 1},
        retry_policy=RetryPolicy(initial_interval=0, jitter=False, retry_on=ConnectionError),
    )
    builder.add_edge(START, "step").add_conditional_edges("step", lambda s: "step" if read(s, "left") else END)
    return builder.compile(checkpointer)


some = st.lists(st.sampled_from(sorted(CHANGES)), max_size=3)


@any_class
@pytest.mark.parametrize("large", [0, 5])
def test_any_changes_give_what_python_gives_in_results_streams_and_history(state, large, monkeypatch):
    monkeypatch.setattr("schemakit.schema.lending.replica.LARGE", large)

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.tuples(some, some), min_size=1, max_size=5))
    def check(steps):
        failed = set()

        def write(value, left):
            undone, kept = steps[-left]
            if left not in failed:
                failed.add(left)
                changed(value, undone)
                raise ConnectionError
            return changed(value, kept)

        expected = [report(3)]
        for _, kept in steps:
            expected.append(changed(copy.deepcopy(expected[-1]), kept))
        graph = looping(state, write, Threads(InMemorySaver()))
        chunks = list(graph.stream({"report": report(3), "left": len(steps)}, THREAD, stream_mode="values"))
        stored = [each.values["report"] for each in list(graph.get_state_history(THREAD))[-2::-1]]
        assert repr([chunk["report"] for chunk in chunks]) == repr(expected) == repr(stored)

    check()


@any_class
@pytest.mark.parametrize("name", CHANGES)
def test_a_step_converts_and_copies_only_what_it_changed(state, name):
    def work(steps):
        graph = looping(state, lambda value, left: changed(value, [name]), Threads(InMemorySaver()))
        with counting_calls(Record.dump_fields, Record.load, tree_copy) as calls:
            graph.invoke({"report": start, "left": steps}, THREAD, durability="sync")
        return calls.total()

    start = report(200)
    assert work(4) - work(2) < 100


BAD = {
    "a constraint": (lambda r: but(r, shelves=[]), r"report\.shelves"),
    "a new item": (lambda r: but(r, either=[*r.either, but(Line(), qty=-1)]), r"report\.either"),
    "in place": (lambda r: setattr(r.shelves[1].lines[70], "qty", -1), "greater than or equal to 0"),
    "a type in place": (lambda r: r.shelves[1].lines.append(3), r"shelves\[1\]\.lines\[100\]"),
    "a missing key": (lambda r: but(r, index={"other": r.index["rows"]}), r"report\.index"),
    "moved past a hint": (lambda r: but(r, either=r.notes["a"]["rows"]), r"report\.either"),
    "too long": (lambda r: r.notes["a"]["rows"][0].append("x" * 2**26), "at most 32 MiB"),
}


@any_class
@pytest.mark.parametrize("write, reason", BAD.values(), ids=BAD)
def test_a_bad_change_deep_inside_is_refused(state, write, reason):
    graph = looping(state, lambda value, left: write(value) or value, Threads(InMemorySaver()))
    with pytest.raises(UpdateError, match=reason):
        graph.invoke({"report": report(100), "left": 1}, THREAD)
    assert graph.get_state(THREAD).values["report"] == report(100)


@any_class
def test_a_returned_change_to_an_equal_value_counts(state):
    graph = looping(state, lambda value, left: value.shelves[0].lines[5].tags.__setitem__(0, False) or value)
    assert graph.invoke({"report": report(100), "left": 1})["report"].shelves[0].lines[5].tags[0] is False


@any_class
@pytest.mark.parametrize("size", [3, 100])
def test_a_change_to_an_equal_value_counts_in_a_returned_copy(state, size):
    def write(value, left):
        value.notes["a"]["rows"][1][0] = True
        value.index["rows"][0]["x"] = value.index["rows"][0].pop("x")
        return but(value, title="new")

    start = report(size)
    start.index["rows"][0] = {"x": None, "y": None}
    result = looping(state, write).invoke({"report": start, "left": 1})["report"]
    assert result.notes["a"]["rows"][1][0] is True
    assert list(result.index["rows"][0]) == ["y", "x"]


@any_class
@pytest.mark.parametrize("size", [3, 100])
def test_a_retry_does_not_find_a_change_to_an_equal_value(state, size):
    failures = [ConnectionError()]

    def write(value, left):
        if failures:
            value.notes["a"]["rows"][1][0] = True
            value.notes["a"] = value.notes.pop("a")
            raise failures.pop()
        return value

    assert repr(looping(state, write).invoke({"report": report(size), "left": 1})["report"]) == repr(report(size))


class Priced(BaseModel):
    qty: int = 0
    lines: list[Line]

    @model_validator(mode="after")
    def spread(self):
        self.lines[-1].qty = self.qty
        return self


@pytest.mark.parametrize("write", [lambda v: but(v, qty=5), lambda v: setattr(v, "qty", 5)], ids=["a copy", "in place"])
def test_what_a_validator_changes_deep_inside_is_kept(write):
    class Order(StateSchema):
        priced: Priced

    graph = chain(
        Order, first=lambda s: {"priced": write(s.priced) or s.priced}, second=lambda s: {"priced": s.priced}
    ).compile(InMemorySaver())
    result = graph.invoke({"priced": Priced(lines=[Line() for _ in range(100)])}, THREAD)
    assert result["priced"].lines[-1].qty == graph.get_state(THREAD).values["priced"].lines[-1].qty == 5


def test_a_reducer_that_merges_in_depth_pays_only_for_what_it_adds():
    def merge(old, new):
        return {key: [*old.get(key, []), *new.get(key, [])] for key in old | new}

    class Groups(TypedDict):
        groups: Annotated[dict[str, list[Line]], merge]

    def work(steps):
        graph = chain(Groups, **{f"n{at}": lambda state: {"groups": {"a": [Line()]}} for at in range(steps)}).compile()
        with counting_calls(Record.dump_fields, tree_copy) as calls:
            assert len(graph.invoke({"groups": {"a": [Line() for _ in range(200)]}})["groups"]["a"]) == 200 + steps
        return calls.total()

    assert work(4) - work(2) < 50
