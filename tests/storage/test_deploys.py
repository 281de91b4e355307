"""What waits in a thread while the code changes: writes, `Send`s, children, and fields that old workers lack."""

from copy import deepcopy
from dataclasses import field, make_dataclass
from datetime import datetime
from decimal import Decimal
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START
from langgraph.types import Command, Overwrite, interrupt
from pydantic import BaseModel, Field, create_model

from schemakit import LLMState, MultiAgent, Send, StateGraph, StateSchema, StoredStateError, migration
from schemakit.reducers import add, append
from schemakit.testing import call
from tests.storage.support import agent_with, ask, noise, on, said, sql, yes_to
from tests.storage.test_versions import across_a_pause


class Wider(LLMState):
    colour: str = "red"
    ticket: UUID = Field(default_factory=uuid4)


@pytest.mark.parametrize("first", [LLMState, Wider], ids=["an old thread", "a new thread"])
def test_an_added_field_that_nothing_wrote_locks_no_old_worker_out_and_keeps_its_value(checkpointer, first):
    class Recoloured(Wider):
        colour: str = "blue"

    def turn(state):
        with agent_with(state=state, checkpointer=checkpointer) as agent:
            return agent.run("hi", thread="t").state

    turn(first)
    ticket = turn(Wider).ticket
    assert len(said(turn(LLMState))) == 3
    state = turn(Recoloured)
    assert (state.colour, state.ticket) == ("red", ticket)
    assert len(said(turn(LLMState))) == 5


@pytest.mark.parametrize("turns_before", [0, 1])
@pytest.mark.parametrize("write", [{"colour": "green"}, {"ticket": UUID(int=1)}], ids=["constant", "factory"])
def test_a_field_that_was_written_is_never_ignored(write, turns_before):
    new = agent_with(state=Wider, checkpointer=(saver := InMemorySaver()))
    for input in [{}] * turns_before + [write]:
        new.run({"messages": "hi", **input}, thread="t")
    with pytest.raises(StoredStateError, match=f"holds '{next(iter(write))}'"):
        agent_with(checkpointer=saver).run("hi", thread="t")


def a_model(name, **fields):
    return create_model(name, text=(str, ...), **fields)


def a_dataclass(name, **fields):
    extra = (
        (key, hint, field(default_factory=list) if value == [] else value) for key, (hint, value) in fields.items()
    )
    return make_dataclass(name, [("text", str), *extra])


def writing(hint, db, write=lambda state: None):
    state = create_model("Notes", __base__=StateSchema, notes=(Annotated[list[hint], append], []))
    return StateGraph(state).add_node("write", write).add_edge(START, "write").compile(db)


@pytest.mark.parametrize("kind", [a_model, a_dataclass])
def test_a_default_that_a_nested_class_gains_locks_no_old_worker_out(checkpointer, kind):
    old, new = kind("Note"), kind("Note", colour=(str, "red"), tags=(list[str], []))
    writing(new, checkpointer).invoke({"notes": [new(text="a")]}, on("t"))
    assert writing(old, checkpointer).invoke({"notes": [old(text="b")]}, on("t"))["notes"] == [
        old(text=text) for text in "ab"
    ]
    assert writing(new, checkpointer).invoke({}, on("t"))["notes"] == [new(text=text) for text in "ab"]


@pytest.mark.parametrize("kind", [a_model, a_dataclass])
@pytest.mark.parametrize("change", [lambda note: setattr(note, "tags", ["x"]), lambda note: note.tags.append("x")])
def test_a_nested_field_that_was_written_is_never_ignored(kind, change):
    new, saver = kind("Note", tags=(list[str], [])), InMemorySaver()
    change(note := new(text="a"))
    writing(new, saver).invoke({"notes": [note]}, on("t"))
    with pytest.raises(StoredStateError, match="tags"):
        writing(kind("Note"), saver).invoke({}, on("t"))


Options = create_model("Options", retries=(int, 3), tags=(list[str], Field(default_factory=list)))
Stamped = create_model("Stamped", ticket=(UUID, Field(default_factory=uuid4)))
Layout = make_dataclass("Layout", [("columns", int, 2)])


@pytest.mark.parametrize(
    ("hint", "factory"), [(list[str], lambda: ["a"]), (tuple, tuple), (Options, Options), (Layout, Layout)]
)
def test_a_nested_default_from_a_factory_that_never_varies_locks_no_old_worker_out(hint, factory):
    old, new, saver = a_model("Note"), a_model("Note", more=(hint, Field(default_factory=factory))), InMemorySaver()
    writing(new, saver).invoke({"notes": [new(text="a")]}, on("t"))
    writing(old, saver).invoke({"notes": [old(text="b")]}, on("t"))
    assert [note.more for note in writing(new, saver).invoke({}, on("t"))["notes"]] == [factory()] * 2


def retitled(state):
    state.notes[0].text = "b"
    return state


OLD_WRITES = {
    "nothing": lambda state: None,
    "in place": retitled,
    "a copy": lambda state: {"notes": Overwrite([state.notes[0].model_copy(update={"text": "b"})])},
    "a deep copy": lambda state: {"notes": Overwrite(deepcopy(list(state.notes)))},
}


@pytest.mark.parametrize("write", OLD_WRITES)
@pytest.mark.parametrize("is_old_note", [False, True])
@pytest.mark.parametrize(("hint", "factory"), [(UUID, uuid4), (datetime, datetime.now), (Stamped, Stamped)])
def test_an_old_worker_keeps_a_nested_default_that_varies(hint, factory, is_old_note, write):
    old, new, saver = a_model("Note"), a_model("Note", ticket=(hint, Field(default_factory=factory))), InMemorySaver()
    first = old if is_old_note else new
    writing(first, saver).invoke({"notes": [first(text="a")]}, on("t"))
    [before] = writing(new, saver).invoke({}, on("t"))["notes"]
    for _ in range(2):
        [seen] = writing(old, saver, OLD_WRITES[write]).invoke({}, on("t"))["notes"]
        assert (seen, seen.model_dump(), dict(seen)) == (old(text=seen.text), *[{"text": seen.text}] * 2)
        [after] = writing(new, saver).invoke({}, on("t"))["notes"]
        assert (after.text, after.ticket) == (seen.text, before.ticket)


@pytest.mark.parametrize(
    ("hint", "factory", "change"),
    [
        (UUID, uuid4, lambda note: setattr(note, "ticket", uuid4())),
        (Stamped, Stamped, lambda note: setattr(note.ticket, "ticket", uuid4())),
        (Options, lambda: Options(), lambda note: note.ticket.tags.append("x")),
        (list[UUID], lambda: [uuid4()], lambda note: note.ticket.clear()),
    ],
)
def test_a_nested_default_that_varies_is_never_ignored_once_it_is_written(hint, factory, change):
    new, saver = a_model("Note", ticket=(hint, Field(default_factory=factory))), InMemorySaver()
    change(note := new(text="a"))
    writing(new, saver).invoke({"notes": [note]}, on("t"))
    with pytest.raises(StoredStateError, match="ticket"):
        writing(a_model("Note"), saver).invoke({}, on("t"))


def test_an_old_worker_takes_no_member_of_a_union_for_another():
    lives = {"lives": (int, 9)}
    dog, cat, collared = a_model("Dog"), a_model("Cat", **lives), a_model("Cat", **lives, collar=(bool, False))
    writing(dog | collared, saver := InMemorySaver()).invoke({"notes": [collared(text="a")]}, on("t"))
    assert writing(dog | cat, saver).get_state(on("t")).values["notes"] == [cat(text="a")]
    with pytest.raises(StoredStateError, match="no longer has"):
        writing(dog | int, saver).get_state(on("t"))


def test_filling_an_absent_field_stores_only_that_field(tmp_path):
    class Start(StateSchema):
        document: str

    class Form(Start):
        first: int
        second: int
        third: int

    nodes = [(f"fill_{name}", lambda _, name=name: {name: 1}) for name in ("first", "second", "third")]
    graph = StateGraph(Form, input_schema=Start).add_sequence(nodes).add_edge(START, "fill_first")
    graph.compile(tmp_path / "t.db").invoke({"document": noise(0) * 20}, on("t"))
    sizes = sql(tmp_path / "t.db", "SELECT length(checkpoint) FROM checkpoints ORDER BY checkpoint_id")
    assert [size > 20_000 for (size,) in sizes] == [True, True, False, False, False]


def test_a_migration_sees_what_the_old_reducers_made_although_they_are_gone():
    class Old(StateSchema):
        status: Annotated[str, lambda old, new: new] = "new"
        price: Annotated[Decimal, add] = Decimal("1.5")

    class New(StateSchema, version=2):
        summary: str = ""

        @migration(to=2)
        def summed_up(cls, old):
            seen.add((old["status"], old["price"]))
            return {"summary": f"{old['status']} {old['price']}"}

    seen = set()
    writes = {"status": "paid", "price": Decimal(2)}, {"status": "sent", "price": Decimal(1)}
    assert across_a_pause(Old, New, {}, *writes) == {"summary": "sent 4.5"}
    assert seen == {("new", "1.5"), ("paid", "3.5"), ("sent", "4.5")}


def test_a_write_whose_outcome_was_never_stored_is_not_guessed(tmp_path):
    class Old(StateSchema):
        peak: Annotated[int, max] = 5

    class Kept(Old, version=2):
        @migration(to=2)
        def doubled(cls, old):
            return {"peak": old["peak"] * 2}

    class Renamed(StateSchema, version=2):
        top: int = 0

        @migration(to=2)
        def renamed(cls, old):
            return {"top": old["peak"]}

    def graph(state):
        builder = (
            StateGraph(state).add_node("a", lambda _: {"peak": 7}).add_node("b", lambda _: interrupt("?") and None)
        )
        return builder.add_edge(START, "a").add_edge(START, "b").compile(tmp_path / "t.db")

    graph(Old).invoke({}, on("t"))
    sql(tmp_path / "t.db", "DELETE FROM writes WHERE channel = '__step__'")  # As if the process had been killed.
    assert graph(Kept).get_state(on("t")).values == {"peak": 14}
    with pytest.raises(StoredStateError, match=r"'peak'.*under version 1"):
        graph(Renamed).invoke(Command(resume="yes"), on("t"))
    graph(Old).invoke(None, on("t"))
    assert graph(Renamed).invoke(Command(resume="yes"), on("t")) == {"top": 7}


class Line(BaseModel):
    euros: int


class Euros(StateSchema):
    line: Line = Line(euros=0)
    paid: Annotated[list[int], append] = []


class Cents(StateSchema, version=2):
    cents: int = 0
    paid: Annotated[list[int], append] = []

    @migration(to=2)
    def to_cents(cls, old):
        return {"cents": old.pop("line")["euros"] * 100, **old}


class Tenths(Cents, version=3):
    @migration(to=3)
    def to_tenths(cls, old):
        return old | {"cents": old["cents"] * 10}


@pytest.mark.parametrize("pending", [False, True], ids=["in the checkpoint", "in a finished write"])
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda state: state, lambda arg: arg.cents),
        (lambda state: {"order": [state], "n": 1}, lambda arg: arg["order"][0].cents * arg["n"]),
        (lambda state: {**dict(state), "n": 1}, lambda arg: arg["cents"] * arg["n"]),
        (lambda state: state.model_dump(), lambda arg: arg["cents"]),
    ],
    ids=["itself", "nested", "as a dict", "dumped"],
)
def test_a_state_that_waits_in_a_send_is_migrated_once_for_each_version(checkpointer, wrap, unwrap, pending):
    def graph(state):
        builder = StateGraph(state).add_node("pay", lambda arg: {"paid": [interrupt("?") * unwrap(arg)]})
        builder.add_node("send", lambda s: Command(goto=Send("pay", wrap(s)))).add_edge(START, "send")
        builder.add_node("wait", lambda _: interrupt("?") and None if pending else None).add_edge(START, "wait")
        return builder.compile(checkpointer)

    graph(Euros).invoke({"line": Line(euros=6)}, on("t"))
    graph(Cents).invoke(Command(resume=1) if pending else None, on("t"))
    assert graph(Tenths).invoke(Command(resume=1), on("t")) == {"cents": 6000, "paid": [6000]}


def test_a_model_that_only_shares_the_states_field_names_is_left_alone():
    class Receipt(BaseModel):
        line: str
        paid: int

    def graph(state):
        builder = StateGraph(state).add_node("pay", lambda r: {"paid": [interrupt("?") * r.paid]}, input_schema=Receipt)
        return builder.add_conditional_edges(START, lambda _: Send("pay", Receipt(line="a", paid=4))).compile(saver)

    saver = InMemorySaver()
    graph(Euros).invoke({}, on("t"))
    assert graph(Cents).invoke(Command(resume=1), on("t"))["paid"] == [4]


def test_a_nodes_own_state_class_is_migrated_by_its_own_version():
    def graph(version):
        class Job(StateSchema, version=version):
            size: int

            if version > 1:

                @migration(to=2)
                def doubled(cls, old):
                    return {"size": old["size"] * 2}

        builder = StateGraph(Euros).add_node("pay", lambda job: {"paid": [interrupt("?") * job.size]}, input_schema=Job)
        return builder.add_conditional_edges(START, lambda _: Send("pay", Job(size=4))).compile(saver)

    saver = InMemorySaver()
    graph(1).invoke({}, on("old"))
    graph(2).invoke({}, on("new"))
    assert [graph(2).invoke(Command(resume=1), on(thread))["paid"] for thread in ("old", "new")] == [[8], [4]]


@pytest.mark.parametrize("shape", ["child", "member", "grandchild"])
def test_a_paused_child_that_no_longer_exists_is_named(checkpointer, drive, shape):
    def root(name):
        child = agent_with(call("ask"), tools=[ask], name=name)
        if shape == "member":
            return MultiAgent([child], checkpointer=checkpointer)
        if shape == "grandchild":
            child = agent_with(call(name, task="go"), subagents=[child], name="middle")
        return agent_with(call(child.name, task="go"), subagents=[child], checkpointer=checkpointer)

    paused = root("clerk").run("go", thread="t")
    with pytest.raises(StoredStateError, match="paused in 'clerk'"):
        drive(root("teller")).resume("t", yes_to(paused))
    assert root("clerk").resume("t", yes_to(paused)).output == "done"


def test_a_paused_subgraphs_writes_are_migrated_between_states_that_existed(checkpointer):
    class Old(StateSchema):
        euros: Annotated[int, add] = 0
        status: Annotated[str, lambda old, new: new] = "new"

    class New(Old, version=2):
        @migration(to=2)
        def up(cls, old):
            seen.add((old["euros"], old["status"]))
            return {"euros": old["euros"] * 100, "status": old["status"].upper()}

    def graph(state):
        nodes = [("pay", lambda _: {"euros": 2, "status": "paid"}), ("ask", lambda _: interrupt("?") and None)]
        inner = StateGraph(state).add_sequence(nodes).add_edge(START, "pay").compile()
        return StateGraph(state).add_node("inner", inner).add_edge(START, "inner").compile(checkpointer)

    seen = set()
    graph(Old).invoke({"euros": 10}, on("t"))
    assert graph(New).invoke(Command(resume="yes"), on("t")) == {"euros": 1200, "status": "PAID"}
    assert seen == {(10, "new"), (12, "paid")}


def joined(old, new):
    return sorted({*old, *new})


class Tagged(StateSchema):
    euros: Annotated[int, add] = 0
    status: str = "new"
    tags: Annotated[list[str], joined] = []


class Labelled(StateSchema, version=2):
    cents: Annotated[int, add] = 0
    status: str = "new"
    labels: Annotated[list[str], joined] = []

    @migration(to=2)
    def renamed(cls, old):
        return {"cents": old["euros"] * 100, "status": old["status"], "labels": old["tags"]}


def test_a_paused_thread_that_was_edited_and_compacted_is_migrated(tmp_path):
    def build(state):
        builder = StateGraph(state).add_node("tag", lambda _: {"tags": ["a"]})
        builder.add_node("ask", lambda _: {"cents": interrupt("how much?")})
        return builder.add_edge(START, "tag").add_edge(START, "ask").compile(tmp_path / "t.db")

    old = build(Tagged)
    old.invoke({"euros": 1}, on("t"))
    old.update_state(on("t"), {"status": "an erased remark", "tags": ["b"]})
    old.update_state(on("t"), {"status": "vip"})
    old.threads.compact("t")
    assert b"an erased remark" not in (tmp_path / "t.db").read_bytes()
    assert build(Labelled).invoke(Command(resume=5), on("t")) == {"cents": 105, "status": "vip", "labels": ["a", "b"]}


@pytest.mark.parametrize("later", [0, 7], ids=["before the deploy", "and after it"])
def test_the_edits_of_a_paused_child_are_migrated_and_reach_its_parent_once(checkpointer, later):
    def build(state):
        child = StateGraph(state).add_node("fee", lambda _: {"euros": 2})
        child.add_node("ask", lambda _: {"cents": interrupt("how much?")}).add_edge(START, "fee").add_edge("fee", "ask")
        return StateGraph(state).add_node("child", child.compile()).add_edge(START, "child").compile(checkpointer)

    def edit_child(graph, values):
        graph.update_state(graph.get_state(on("t"), subgraphs=True).tasks[0].state.config, values)

    old, new = build(Tagged), build(Labelled)
    old.invoke({"euros": 1}, on("t"))
    edit_child(old, {"euros": 20})
    edit_child(old, {"euros": 300, "tags": ["a"]})
    if later:
        edit_child(new, {"cents": later})
    assert new.invoke(Command(resume=5), on("t")) == {"cents": 32305 + later, "status": "new", "labels": ["a"]}
