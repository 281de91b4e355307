from typing import Annotated

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START
from langgraph.types import Command, Overwrite, interrupt
from pydantic import BaseModel, create_model

from schemakit import Agent, Engine, Key, LLMState, Plugin, Shared, StateGraph, StateSchema, Update, migration
from schemakit.plugins import Budget, Keys, LoopGuard
from schemakit.reducers import add, append, merge, union, upsert
from schemakit.testing import ScriptedModel, call
from tests.storage.support import agent_with, ask, on, said, yes_to


class V1(LLMState):
    euros: Annotated[int, add] = 0
    notes: Annotated[list[str], append] = []


class Note(BaseModel):
    text: str


class V2(LLMState, version=2):
    cents: Annotated[int, add] = 0
    notes: Annotated[list[str], append] = []

    @migration(to=2)
    def to_cents(cls, old):
        old["cents"] = old.pop("euros") * 100
        return old


class V3(V2, version=3):
    notes: Annotated[list[Note], append] = []

    @migration(to=3)
    def to_notes(cls, old):
        return old | {"notes": [{"text": text} for text in old["notes"]]}


def pay(euros: int) -> Update:
    """Pay."""
    return Update("paid", euros=euros, notes=[f"paid {euros}"])


def payer(*more, **options):
    return agent_with(call("pay", euros=2), call("pay", euros=3), *more, tools=[pay, ask], **options)


NOTES = [Note(text="paid 2"), Note(text="paid 3")]


def test_migrations_chain_and_run_once(checkpointer, drive):
    runs = []

    class V4(V3, version=4):
        @migration(to=4)
        def counted(cls, old):
            runs.append(old["cents"])
            return old

    payer(state=V1, checkpointer=checkpointer).run("one", thread="t")
    agent = drive(agent_with(state=V4, checkpointer=checkpointer))
    agent.run("two", thread="t")
    agent.run("three", thread="t")
    state = agent.get_state("t")
    assert (state.cents, state.notes, said(state), runs) == (500, NOTES, ["one", "two", "three"], [500])


def test_history_and_forks_are_migrated(checkpointer, drive):
    old = payer(state=V1, checkpointer=checkpointer)
    old.run("one", thread="t")
    old.run("two", thread="t")
    agent = drive(agent_with(state=V3, checkpointer=checkpointer))
    agent.run("three", thread="t")
    history = agent.history("t")[::-1]
    assert [snapshot.state.cents for snapshot in history] == [0, 0, 500, 500, 500, 500, 1000, 1000, 1000, 1000]
    agent.run("fork", thread="t", checkpoint=history[3].checkpoint)
    state = agent.get_state("t")
    assert (state.cents, state.notes, said(state)) == (500, NOTES, ["one", "fork"])


def test_a_paused_thread_keeps_its_pause_and_its_finished_calls(checkpointer, drive):
    paused = payer(call("ask"), state=V1, checkpointer=checkpointer).run("one", thread="t")
    agent = drive(agent_with(tools=[ask], state=V3, checkpointer=checkpointer))
    assert agent.get_state("t").cents == 500
    state = agent.resume("t", yes_to(paused)).state
    assert (state.cents, state.notes, said(state, "tool")) == (500, NOTES, ["paid", "paid", "yes"])


def test_one_step_may_hold_the_writes_of_three_versions(checkpointer):
    def tip() -> Update:
        """Tip."""
        return Update(interrupt("Tip?"), cents=7, notes=["tip"])

    calls = (call("pay", euros=2), call("tip"), call("ask"))
    first, last = (
        agent_with(*calls, tools=[pay, tip, ask], state=V1, checkpointer=checkpointer).run("go", thread="t").pending
    )
    agent_with(tools=[tip, ask], state=V2, checkpointer=checkpointer).resume("t", {first.id: "yes"})
    state = agent_with(tools=[ask], state=V3, checkpointer=checkpointer).resume("t", {last.id: "yes"}).state
    assert (state.cents, state.notes) == (207, [Note(text="paid 2"), Note(text="tip")])


def test_a_keyed_childs_memory_and_its_pause_are_migrated(checkpointer, drive):
    def lead(base, *calls):
        class Till(base):
            shop: Annotated[str, Key]

        child = agent_with(*calls, tools=[pay, ask], name="till", state=Till)
        options = {"subagents": [child], "plugins": [Keys()], "checkpointer": checkpointer}
        return drive(agent_with(call("till", task="Sell", shop="north"), **options))

    lead(V1, call("pay", euros=2)).run("one", thread="t")
    assert lead(V3).get_state("t", child="till", key="north").cents == 200
    paused = lead(V1, call("pay", euros=3), call("ask")).run("two", thread="t")
    assert lead(V3).resume("t", yes_to(paused)).output == "done"
    memory = lead(V3).get_state("t", child="till", key="north")
    assert (memory.cents, memory.notes, said(memory)) == (500, NOTES, ["Sell", "Sell"])


def test_what_a_paused_child_will_hand_up_is_migrated():
    class Old(LLMState):
        euros: Annotated[int, add, Shared] = 0
        title: Annotated[str, Shared] = ""

    class New(LLMState, version=2):
        cents: Annotated[int, add, Shared] = 0
        heading: Annotated[str, Shared] = ""

        @migration(to=2)
        def renamed(cls, old):
            old["cents"], old["heading"] = old.pop("euros") * 100, old.pop("title")
            return old

    def sell() -> Update:
        """Sell."""
        return Update("sold", euros=2, title="Sale")

    def lead(state):
        child = Agent(
            Engine(ScriptedModel([call("sell"), call("ask"), "ok"]), tools=[sell, ask]), name="till", state=state
        )
        return agent_with(call("till", task="Sell"), subagents=[child], state=state, checkpointer=saver)

    saver = InMemorySaver()
    paused = lead(Old).run({"messages": "go", "euros": 10}, thread="t")
    state = lead(New).resume("t", yes_to(paused)).state
    assert (state.cents, state.heading) == (1200, "Sale")


def across_a_pause(old, new, start, *updates):
    """The state after finished nodes' updates were stored under one schema, and the step ended under another."""
    saver, ran = InMemorySaver(), []

    def build(state):
        builder = StateGraph(state).add_node("wait", lambda _: interrupt("?") and None).add_edge(START, "wait")
        for at, update in enumerate(updates):
            builder.add_node(f"n{at}", lambda _, update=update: ran.append(1) or update).add_edge(START, f"n{at}")
        return builder.compile(saver)

    build(old).invoke(start, on("t"))
    values = build(new).invoke(Command(resume="yes"), on("t"))
    assert len(ran) == len(updates)
    return values


class Row(BaseModel):
    id: int
    text: str


@pytest.mark.parametrize("renamed", [False, True], ids=["kept", "renamed"])
@pytest.mark.parametrize(
    ("annotation", "start", "writes", "expected"),
    [
        (Annotated[set[str], union], {"m"}, [{"a", "m"}, {"z"}], {"a", "m", "z"}),
        (Annotated[dict[str, int], merge], {"a": 1}, [{"a": 2}, {"b": 3}], {"a": 2, "b": 3}),
        (Annotated[int, max], 7, [9, 5], 9),
        (Annotated[list[Row], upsert("id")], [Row(id=1, text="a")], [[Row(id=1, text="b")]], [Row(id=1, text="b")]),
        (Annotated[list[int], append], [1], [Overwrite([1, 2]), [3]], [1, 2]),
        (list[int], [1], [[2, 1]], [2, 1]),
    ],
    ids=["union", "merge", "custom", "upsert", "overwrite", "set"],
)
def test_finished_writes_keep_their_meaning_through_a_migration(annotation, start, writes, expected, renamed):
    name = "new" if renamed else "old"
    old = create_model("Old", __base__=StateSchema, old=(annotation, start))

    class Base(StateSchema, version=2):
        @migration(to=2)
        def move(cls, fields):
            return {name: fields["old"]}

    new = create_model("New", __base__=Base, **{name: (annotation, start)})
    assert across_a_pause(old, new, {}, *({"old": write} for write in writes))[name] == expected


def test_a_field_that_a_migration_derives_counts_every_finished_write():
    class Counted(V1, version=2):
        count: int = 0

        @migration(to=2)
        def counting(cls, old):
            return old | {"count": len(old["notes"]), "notes": sorted(old["notes"])}

    values = across_a_pause(V1, Counted, {"notes": ["m"]}, {"notes": ["a"]}, {"notes": ["b"]})
    assert (values["count"], sorted(values["notes"])) == (3, ["a", "b", "m"])


def test_a_new_field_with_a_default_needs_no_migration(checkpointer):
    class Wider(V1):
        owner: str = "nobody"

    paused = payer(call("ask"), state=V1, checkpointer=checkpointer).run("one", thread="t")
    state = payer(state=Wider, checkpointer=checkpointer).resume("t", yes_to(paused)).state
    assert (state.euros, state.owner) == (5, "nobody")


def test_a_new_required_field_can_come_in_the_next_input(checkpointer):
    class Wider(V1):
        owner: int

    payer(state=V1, checkpointer=checkpointer).run("one", thread="t")
    agent = agent_with(state=Wider, checkpointer=checkpointer)
    agent.run({"messages": "two", "owner": 7}, thread="t")
    assert (agent.get_state("t").euros, agent.get_state("t").owner) == (5, 7)


def test_changing_a_reducer_changes_no_stored_value(checkpointer):
    class Changed(LLMState):
        euros: Annotated[int, max] = 0
        notes: list[str] = []

    old = payer(call("ask"), state=V1, checkpointer=checkpointer)
    old.resume("t", yes_to(old.run("one", thread="t")))
    paused = old.run("two", thread="t")
    new = payer(state=Changed, checkpointer=checkpointer)
    assert [(s.state.euros, s.state.notes) for s in new.history("t")] == [
        (s.state.euros, s.state.notes) for s in old.history("t")
    ]
    state = new.resume("t", yes_to(paused)).state
    assert (state.euros, state.notes) == (10, ["paid 2", "paid 3"] * 2)


class Turns(Plugin):
    class State(BaseModel):
        turns: int = 0

    def before_model(self, state):
        return {"turns": state.turns + 1}


def test_plugins_come_and_go_with_no_migration_even_during_a_pause(checkpointer, drive):
    def agent(*plugins):
        return drive(payer(call("ask"), state=V1, plugins=plugins, checkpointer=checkpointer))

    paused = agent().run("one", thread="t")
    assert agent(Turns(), LoopGuard()).resume("t", yes_to(paused)).state.turns == 1
    paused = agent(Turns(), LoopGuard(), Budget(calls=9)).run("two", thread="t")
    assert agent().resume("t", yes_to(paused)).state.euros == 10
    assert said(agent().history("t")[0].state) == ["one", "two"]
    assert agent(Turns()).get_state("t").turns == 2
