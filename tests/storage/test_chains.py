import random
from itertools import product
from typing import Annotated

import pytest
from hypothesis import given, strategies as st
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START
from langgraph.types import Command, interrupt

from schemakit import MessagesState, StateGraph, StateSchema, Threads
from schemakit.reducers import append
from schemakit.schema.codec.anything import ANY
from schemakit.schema.codec.containers import Items, pack, unpack
from schemakit.storage.format.patches import diff, patched
from schemakit.storage.format.records import SPAN
from schemakit.storage.format.values import load_values
from tests.graph.support import counting_calls
from tests.storage.support import agent_with, on, said

LONG = "x" * 40
texts = ["", "a", LONG, LONG + "y"]
atoms = st.sampled_from([None, True, False, 0, 1, 1.0, 0.0, -0.0, float("nan"), *texts, *map(str.encode, texts)])
keys = st.sampled_from("abcd")
plain = st.recursive(atoms, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner), max_leaves=8)


@st.composite
def edited(draw, old):
    """A value that shares parts with `old`, as the next state does."""
    if type(old) is list and old:
        return draw(st.lists(st.sampled_from(old) | plain, max_size=6) | st.lists(plain, max_size=2).map(old.__add__))
    if type(old) is dict and old:
        names = draw(st.just(list(old)) | st.lists(keys, unique=True))
        return {name: draw(edited(old.get(name))) for name in names}
    return draw(st.just(old) | plain)


@given(st.data())
def test_a_stored_patch_rebuilds_exactly_the_new_value_and_leaves_the_old_alone(data):
    old = data.draw(plain)
    new = data.draw(edited(old))
    reloaded = unpack(pack(old))
    assert pack(patched(reloaded, unpack(pack(diff(old, new))))) == pack(new)
    assert pack(reloaded) == pack(old)


def test_any_rearrangement_is_stored_as_a_fresh_copy_would_be():
    items = [(1,), (True,), (2,), (1.0,)]
    lists = [list(each) for size in range(4) for each in product(items, repeat=size)]
    orders = "abc", "bac", "a$c", (1, True, 2), (True, 2)
    dicts = [dict(zip(names, each, strict=False)) for names in orders for each in lists[::4]]
    for old, new in (*product(lists, lists), *product(dicts, dicts)):
        before = ANY.dump(old)
        after = ANY.redump(new, old, before)
        assert pack(after) == pack(ANY.dump(new)) == pack(patched(ANY.dump(old), diff(before, after)))
        assert pack(before) == pack(ANY.dump(old))


def test_a_queue_is_stored_as_one_run_and_its_items_are_not_packed():
    old = [f"item {at}" for at in range(1000)]
    with counting_calls(pack) as calls:
        assert diff(old, [*old[2:], "new"]) == ["runs", [[2, 1000], ["new"]]]
    assert calls.total() < 10


def test_an_equal_copy_of_a_list_that_repeats_its_items_needs_no_patch():
    old = ["first", "second", "third"] * 20
    assert diff(old, unpack(pack(old))) is None


def test_a_set_whose_item_is_swapped_for_an_equal_one_keeps_the_new():
    shape = Items(set, ANY)
    assert pack(shape.redump({True, 2}, {1}, [1])) == pack(shape.dump({True, 2}))


class Count(StateSchema):
    label: str = ""
    steps: int = 0
    seen: Annotated[list[str], append] = []
    scratch: str = ""


def counter(checkpointer):
    def step(state):
        mark = f"{state.label}{len(state.seen)}"
        return {"seen": [mark], "steps": state.steps - 1, "scratch": mark * 50}

    builder = StateGraph(Count).add_node(step).add_edge(START, "step")
    return builder.add_conditional_edges("step", lambda state: "step" if state.steps else END).compile(checkpointer)


def test_a_state_within_a_span_is_read_without_the_writes_of_earlier_checkpoints(tmp_path):
    counter(tmp_path / "t.db").invoke({"steps": 20}, on("t"))
    with counting_calls(SqliteSaver.get_tuple, SqliteSaver.list) as calls:
        assert len(counter(tmp_path / "t.db").get_state(on("t")).values["seen"]) == 20
    assert calls == {"SqliteSaver.get_tuple": 1}


def test_an_edit_between_steps_reads_the_state_once(tmp_path):
    (graph := counter(tmp_path / "t.db")).invoke({"steps": 2}, on("t"))
    with counting_calls(load_values) as calls:
        graph.update_state(on("t"), {"label": "edited"})
    assert calls.total() == 1


def test_every_checkpoint_of_a_chain_of_several_spans_reads_back(database):
    marks = counter(database).invoke({"label": "a", "steps": 2 * SPAN + 3}, on("t"))["seen"]
    reader = counter(database)
    history = list(reader.get_state_history(on("t")))[::-1][1:]
    assert [snapshot.values["seen"] for snapshot in history] == [marks[:n] for n in range(len(marks) + 1)]
    for n in (SPAN - 2, SPAN - 1, SPAN, 2 * SPAN - 1):
        assert reader.get_state(history[n].config).values["seen"] == marks[:n]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_random_forks_and_edits_agree_with_what_each_run_returned(checkpointer, durability, monkeypatch):
    monkeypatch.setattr("schemakit.storage.format.records.SPAN", 4)
    graph, rng, ends = counter(checkpointer), random.Random(4), [(on("t"), [])]
    for turn in range(20):
        start, seen = rng.choice(ends[1:] or ends)
        if turn % 3 == 2:
            graph.update_state(start, {"seen": ["edit"]}, as_node="step")
            seen = [*seen, "edit"]
        else:
            steps = rng.randint(1, 6)
            seen = seen + [f"{turn}-{len(seen) + n}" for n in range(steps)]
            assert graph.invoke({"label": f"{turn}-", "steps": steps}, start, durability=durability)["seen"] == seen
        ends.append((graph.get_state(on("t")).config, seen))
    assert [graph.get_state(config).values["seen"] for config, _ in ends[1:]] == [seen for _, seen in ends[1:]]


def test_a_state_that_is_mostly_overwritten_opens_without_its_old_checkpoints(monkeypatch):
    monkeypatch.setattr("schemakit.storage.format.records.SPAN", 4)
    graph = counter(Threads(saver := InMemorySaver()))
    final = graph.invoke({"label": "a", "steps": 60}, on("t"))
    for checkpoint in sorted(saver.storage["t"][""])[:20]:
        del saver.storage["t"][""][checkpoint]
    assert graph.get_state(on("t")).values == final


def test_a_large_value_that_each_step_overwrites_is_read_from_a_few_checkpoints():
    def step(state):
        return {"steps": state.steps - 1, "scratch": str(state.steps) * 5000}

    builder = StateGraph(Count).add_node(step).add_edge(START, "step")
    builder.add_conditional_edges("step", lambda state: "step" if state.steps else END)
    graph = builder.compile(Threads(saver := InMemorySaver()))
    final = graph.invoke({"steps": 40}, on("t"))
    history = [each.values["scratch"] for each in graph.get_state_history(on("t"), limit=40)]
    assert history == [str(steps) * 5000 for steps in range(1, 41)]
    for checkpoint in sorted(saver.storage["t"][""])[:-12]:
        del saver.storage["t"][""][checkpoint]
    assert builder.compile(Threads(saver)).get_state(on("t")).values == final


def test_forks_on_both_sides_of_a_span_boundary_continue(tmp_path):
    with agent_with(checkpointer=tmp_path / "t.db") as agent:
        for turn in range(SPAN // 2 + 2):
            agent.run(str(turn), thread="t")
        for snapshot in agent.history("t")[::-1][SPAN - 2 : SPAN + 2]:
            agent.run("fork", thread="t", checkpoint=snapshot.checkpoint)
            assert said(agent.get_state("t")) == [*said(snapshot.state), "fork"]


def test_a_paused_subgraph_gets_back_the_conversation_that_it_borrowed(checkpointer, drive):
    def build():
        def answer(state):
            return {"messages": [("ai", f"{interrupt('?')} to {len(state.messages[0].content)} letters")]}

        graph = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile()
        for saver in (None, checkpointer):
            graph = StateGraph(MessagesState).add_node("inner", graph).add_edge(START, "inner").compile(saver)
        return drive(graph)

    build().invoke({"messages": "x" * 5000}, on("t"), durability="sync")
    messages = build().invoke(Command(resume="yes"), on("t"))["messages"]
    assert [message.content for message in messages] == ["x" * 5000, "yes to 5000 letters"]
