"""On a bare saver anyone may delete old checkpoints, so each stands alone, in no more room than LangGraph takes."""

import operator
from contextlib import contextmanager
from itertools import cycle, pairwise, product
from typing import Annotated, Any

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AnyMessage
from langgraph import graph as langgraph
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, add_messages
from langgraph.types import Command, interrupt
from pydantic import create_model
from typing_extensions import TypedDict

from schemakit import (
    Agent,
    Engine,
    Key,
    LLMState,
    MessagesState,
    StateGraph,
    StateSchema,
    ThreadBusy,
    Threads,
    migration,
)
from schemakit.plugins import Keys
from schemakit.testing import ScriptedModel, call
from tests.storage.support import agent_with, ask, noise, on, plain_saver, said, sql, yes_to


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def place(request, tmp_path):
    """A database, or None for memory."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return str(tmp_path / "t.db") if request.param == "sqlite" else None


@contextmanager
def bare(place):
    if place is None:
        yield InMemorySaver()
    else:
        with plain_saver(place) as saver:
            yield saver


def keep_latest(saver, place):
    """What a retention job does, in each namespace."""
    if place is None:
        for checkpoints in saver.storage["t"].values():
            for old in sorted(checkpoints)[:-1]:
                del checkpoints[old]
        return
    latest = "SELECT max(checkpoint_id) FROM checkpoints GROUP BY checkpoint_ns"
    sql(place, f"DELETE FROM checkpoints WHERE checkpoint_id NOT IN ({latest})")
    if "://" in place:
        saver.prune(["t"], strategy="keep_latest")


class Topic(LLMState):
    topic: Annotated[str, Key]


def lead(checkpointer):
    child = agent_with(call("ask"), tools=[ask], name="child", state=Topic)
    options = {"subagents": [child], "plugins": [Keys()], "checkpointer": checkpointer}
    return agent_with(call("child", task=noise(0), topic="k"), **options)


def test_a_thread_with_pauses_and_memories_outlives_its_old_checkpoints(place, drive):
    with bare(place) as saver:
        for turn in "abc":
            paused = drive(lead(saver)).run(turn, thread="t")
            keep_latest(saver, place)
            drive(lead(saver)).resume("t", yes_to(paused))
            keep_latest(saver, place)
        assert said(lead(saver).get_state("t")) == list("abc")
        assert said(lead(saver).get_state("t", child="child", key="k"), "tool") == ["yes"] * 3


def test_a_paused_subgraph_needs_no_checkpoint_of_its_parent(place):
    inner = StateGraph(MessagesState).add_sequence(
        [("say", lambda _: {"messages": noise(1)}), ("ask", lambda _: {"messages": interrupt("?")})]
    )
    outer = StateGraph(MessagesState).add_node("inner", inner.add_edge(START, "say").compile())
    with bare(place) as saver:
        graph = outer.add_edge(START, "inner").compile(saver)
        graph.invoke({"messages": noise(0)}, on("t"))
        keep_latest(saver, place)
        messages = graph.invoke(Command(resume="yes"), on("t"))["messages"]
    assert [message.content for message in messages] == [noise(0), noise(1), "yes"]


class Euros(StateSchema):
    euros: Annotated[int, operator.add] = 0
    status: Annotated[str, lambda old, new: new] = "new"


def in_cents():
    """The next version of `Euros`, and the states that its migration has seen."""
    seen = set()

    class Cents(StateSchema, version=2):
        cents: Annotated[int, operator.add] = 0
        status: Annotated[str, lambda old, new: new] = "new"

        @migration(to=2)
        def up(cls, old):
            seen.add((old["euros"], old["status"]))
            return {"cents": old["euros"] * 100, "status": old["status"].upper()}

    return Cents, seen


@pytest.mark.parametrize("pauses_before", [1, 2])
@pytest.mark.parametrize("stop", ["pause", "breakpoint"])
def test_a_paused_child_is_migrated_although_its_start_has_expired(place, stop, pauses_before):
    def graph(state):
        waits = [(name, lambda _: interrupt("?") and None if stop == "pause" else None) for name in "ab"]
        inner = StateGraph(state).add_sequence([("pay", lambda _: {"euros": 2, "status": "paid"}), *waits])
        child = inner.add_edge(START, "pay").compile(interrupt_before=["a", "b"] if stop == "breakpoint" else None)
        return StateGraph(state).add_node("inner", child).add_edge(START, "inner").compile(saver)

    cents, seen = in_cents()
    go_on = Command(resume="yes") if stop == "pause" else None
    with bare(place) as saver:
        for state, input in [(Euros, {"euros": 10}), (Euros if pauses_before == 2 else cents, go_on)]:
            graph(state).invoke(input, on("t"))
            keep_latest(saver, place)
        assert graph(cents).invoke(go_on, on("t")) == {"cents": 1200, "status": "PAID"}
    assert seen == {(10, "new"), (12, "paid")}


def paying(state, db, write):
    nodes = [("pay", lambda _: write), ("ask", lambda _: interrupt("?") and None)]
    child = StateGraph(state).add_sequence(nodes).add_edge(START, "pay").compile()
    return StateGraph(state).add_node("inner", child).add_edge(START, "inner").compile(db)


@pytest.mark.parametrize("owned", [False, True])
@pytest.mark.parametrize(("durability", "compacts"), [("sync", True), ("exit", False), ("exit", True)])
def test_a_paused_child_is_migrated_although_its_start_was_compacted_or_never_stored(owned, durability, compacts):
    cents, seen = in_cents()
    db = Threads(InMemorySaver()) if owned else InMemorySaver()
    old = paying(Euros, db, {"euros": 2, "status": "paid"})
    old.invoke({"euros": 10}, on("t"), durability=durability)
    for _ in range(2 * compacts):
        old.threads.compact("t")
    assert paying(cents, db, {}).invoke(Command(resume="yes"), on("t")) == {"cents": 1200, "status": "PAID"}
    assert seen == {(10, "new"), (12, "paid")}


def test_compacting_erases_what_is_left_only_in_the_state_that_a_paused_child_started_from(tmp_path):
    with bare(db := str(tmp_path / "t.db")) as saver:
        graph = paying(Euros, saver, {"euros": 1, "status": "paid"})
        graph.invoke({"status": "card 4242"}, on("t"))
        graph.update_state(on("t"), {"status": "withheld"})
        assert sql(db, "SELECT count(*) FROM writes WHERE channel = '__called_with__'") == [(1,)]
        with Threads(db) as threads:
            threads.compact("t")
        assert sql(db, "SELECT count(*) FROM writes WHERE channel = '__called_with__'") == [(0,)]
        assert graph.invoke(Command(resume="yes"), on("t"))["euros"] == 1


def test_an_expired_memory_starts_afresh_and_says_so(caplog):
    agent = lead(saver := InMemorySaver())
    agent.resume("t", yes_to(agent.run("one", thread="t")))
    for namespace in [name for name in saver.storage["t"] if name]:
        del saver.storage["t"][namespace]
    assert agent.resume("t", yes_to(agent.run("two", thread="t"))).output == "done"
    assert said(agent.get_state("t", child="child", key="k"), "tool") == ["yes"]
    assert [record.levelname for record in caplog.records if "has expired" in record.message] == ["WARNING"]


def test_a_thread_moves_both_ways_between_a_bare_saver_and_its_address(database):
    with plain_saver(database) as saver:
        ways = [database, saver, Threads(saver), saver, database, saver]
        for turn, (first, second) in enumerate(pairwise(ways)):
            with lead(first) as one, lead(second) as other:
                other.resume("t", yes_to(one.run(noise(turn), thread="t")))
        keep_latest(saver, database)
        with lead(database) as agent:
            assert said(agent.get_state("t")) == [noise(turn) for turn in range(5)]
            assert said(agent.get_state("t", child="child", key="k"), "tool") == ["yes"] * 5


def size(saver, place, thread):
    if place is None:
        rows = [part for saved in saver.storage[thread].values() for row in saved.values() for part in row[:2]]
        rows += [blob for key, blob in saver.blobs.items() if key[0] == thread]
        rows += [write[2] for key, writes in saver.writes.items() if key[0] == thread for write in writes.values()]
        return sum(len(data) for _, data in rows)
    if "://" in place:
        parts = {"checkpoints": "length(checkpoint::text) + length(metadata::text)"}
        parts |= dict.fromkeys(["checkpoint_blobs", "checkpoint_writes"], "length(blob)")
    else:
        parts = {"checkpoints": "length(checkpoint) + length(metadata)", "writes": "length(value)"}
    sums = (sql(place, f"SELECT sum({part}) FROM {table} WHERE thread_id = ?", thread) for table, part in parts.items())
    return sum(rows[0][0] or 0 for rows in sums)


class Theirs(TypedDict):
    document: list[str]
    count: int
    notes: Annotated[list[str], operator.add]
    messages: Annotated[list[AnyMessage], add_messages]


class Ours(StateSchema):
    document: list[str] = []
    count: int = 0
    notes: Annotated[list[str], operator.add] = []
    messages: Annotated[list[AnyMessage], add_messages] = []


def looping(builder, update):
    builder.add_node("step", lambda state: {"count": dict(state)["count"] + 1, **update(dict(state)["count"])})
    more = {True: "step", False: END}
    return builder.add_edge(START, "step").add_conditional_edges("step", lambda s: more[dict(s)["count"] % 12 > 0])


@pytest.mark.parametrize("nested", [False, True], ids=["flat", "in a subgraph"])
@pytest.mark.parametrize(
    ("document", "update"),
    [
        (0, lambda n: {}),
        (50, lambda n: {}),
        (50, lambda n: {"messages": [("ai", noise(n))]}),
        (0, lambda n: {"document": [noise(n)]}),
    ],
    ids=["tiny", "a large field that never changes", "a conversation", "a field that is replaced"],
)
def test_a_graph_takes_no_more_bytes_than_on_langgraph(place, document, update, nested):
    with bare(place) as saver:
        for thread, kind, state in (("theirs", langgraph.StateGraph, Theirs), ("ours", StateGraph, Ours)):
            builder = looping(kind(state), update)
            if nested:
                builder = kind(state).add_node("inner", builder.compile()).add_edge(START, "inner")
            builder.compile(saver).invoke({"count": 0, "document": [*map(noise, range(document))]}, on(thread))
            builder.compile(saver).invoke({"count": 0}, on(thread))
        assert size(saver, place, "ours") <= size(saver, place, "theirs")


@pytest.mark.parametrize("count", [2, 4, 6])
def test_a_few_unwritten_defaults_take_no_more_bytes_than_on_langgraph(place, count):
    fields = dict.fromkeys(["question", "draft", "review_notes", "user_id", "status", "answer"][:count], (str, ""))
    with bare(place) as saver:
        for thread, kind, base in (("theirs", langgraph.StateGraph, None), ("ours", StateGraph, StateSchema)):
            state = create_model("Small", __base__=base, count=(int, 0), **fields)
            looping(kind(state), lambda n: {}).compile(saver).invoke({"count": 0}, on(thread))
        assert size(saver, place, "ours") <= size(saver, place, "theirs")


def test_thirty_unwritten_defaults_take_little_room_and_keep_their_values(place):
    words = product(["user", "order", "draft", "review", "search"], ["id", "count", "name", "status", "notes", "limit"])
    defaults = dict(zip(map("_".join, words), cycle(["", 0, None, [], False, "pending"])))

    def graph(kind, base, values):
        fields = {name: (Any, value) for name, value in values.items()}
        return looping(kind(create_model("Wide", __base__=base, count=(int, 0), **fields)), lambda n: {}).compile(saver)

    with bare(place) as saver:
        graph(langgraph.StateGraph, None, defaults).invoke({"count": 0}, on("theirs"))
        graph(StateGraph, StateSchema, defaults).invoke({"count": 0}, on("ours"))
        allowance = 1.25 if place and "://" not in place else 1.02  # SQLite's saver repeats them in each checkpoint.
        assert size(saver, place, "ours") <= allowance * size(saver, place, "theirs")
        changed = graph(StateGraph, StateSchema, dict.fromkeys(defaults, 7))
        assert changed.get_state(on("ours")).values == defaults | {"count": 12}


def test_an_agent_takes_no_more_bytes_than_create_agent_and_far_fewer_with_threads(place):
    def model():
        return ScriptedModel(lambda prompt: noise(len(prompt)))

    with bare(place) as saver:
        theirs = create_agent(model(), checkpointer=saver)
        agents = {"bare": Agent(Engine(model()), checkpointer=saver)}
        agents["threads"] = Agent(Engine(model()), checkpointer=Threads(saver))
        for _ in range(12):
            theirs.invoke({"messages": "Go on"}, on("theirs"))
            for thread, agent in agents.items():
                agent.run("Go on", thread=thread)
        assert 3 * size(saver, place, "threads") < size(saver, place, "bare") <= size(saver, place, "theirs")


def test_forks_and_edits_keep_their_own_large_fields(place):
    with bare(place) as saver:
        graph = looping(StateGraph(Ours), lambda n: {}).compile(saver)
        graph.invoke({"count": 10, "document": [noise(0)]}, on("t"))
        start = graph.get_state(on("t")).config
        edits = [graph.update_state(start, {"document": [noise(n)]}, as_node="step") for n in (1, 2)]
        documents = [graph.get_state(config).values["document"] for config in (start, *edits)]
    assert documents == [[noise(n)] for n in range(3)]


def test_threads_deletes_a_thread_unless_it_is_running(database, drive):
    def intrude() -> str:
        """Delete the running thread."""
        with pytest.raises(ThreadBusy):
            threads.delete("t")
        return "refused"

    with Threads(database) as threads:
        agent = agent_with(call("intrude"), tools=[intrude], checkpointer=threads)
        assert said(agent.run("one", thread="t").state, "tool") == ["refused"]
        agent_with(checkpointer=threads).run("kept", thread="other")
        drive(threads).delete("t")
        assert (agent.history("t"), said(agent.get_state("other"))) == ([], ["kept"])
