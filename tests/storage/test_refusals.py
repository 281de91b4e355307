"""A thread that cannot be continued is refused with the cause, and stays as it was."""

import time
from contextlib import contextmanager
from typing import Annotated

import ormsgpack
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START
from langgraph.types import Command, interrupt

from schemakit import Key, Live, LLMState, SchemaError, Send, StateGraph, StoredStateError, UpdateError, migration
from schemakit.plugins import Keys
from schemakit.testing import call
from tests.storage.support import agent_with, ask, exit_code_of, on, plain_saver, raw_bytes, said, sql, yes_to


class Stored(LLMState, version=2):
    tags: list[str] = ["a"]


class Lacks(LLMState, version=2):
    pass


class NowLive(LLMState, version=2):
    tags: Annotated[list[str], Live] = []


class Retyped(LLMState, version=2):
    tags: list[int] = []


class Older(LLMState):
    tags: list[str] = []


class Demanding(Stored):
    owner: int


class Skips(Stored, version=3):
    pass


class Raises(Stored, version=3):
    @migration(to=3)
    def fails(cls, old):
        return old["colour"]


class Garbles(Stored, version=3):
    @migration(to=3)
    def garbles(cls, old):
        return old | {"tags": 5}


@contextmanager
def refused(database, cause, error=StoredStateError):
    before = raw_bytes(database)
    with pytest.raises(error, match=cause):
        yield
    assert raw_bytes(database) == before


def test_a_thread_that_does_not_fit_is_refused_by_every_method(database, drive):
    causes = {
        Lacks: "holds 'tags'",
        NowLive: "holds 'tags'",
        Retyped: r"tags\[0\]: expected int",
        Older: "version 2.*version 1",
        Demanding: "'owner'",
        Skips: r"migration\(to=3\)",
        Raises: "version 3 raised KeyError",
        Garbles: "tags",
    }
    with agent_with(call("ask"), tools=[ask], state=Stored, checkpointer=database) as old:
        paused = old.run({"messages": "hi", "tags": ["b"]}, thread="t")
        for state, cause in causes.items():
            with agent_with(state=state, checkpointer=database) as new:
                with refused(database, cause):
                    drive(new).resume("t", yes_to(paused))
                with refused(database, cause):
                    drive(new).run("more", thread="t")
                with refused(database, cause):
                    drive(new).get_state("t")
        with agent_with(state=Retyped, checkpointer=database) as new, refused(database, "tags"):
            drive(new).history("t")
        assert old.resume("t", yes_to(paused)).output == "done"


def wait(state):
    interrupt("?")


def idle(state):
    pass


@pytest.mark.parametrize(
    "wire",
    [
        lambda g, name: g.add_node(name, wait).add_edge(START, name),
        lambda g, name: g.add_node(name, wait).add_conditional_edges(START, lambda _: Send(name, 1)),
        lambda g, name: g.add_node(name, wait).add_edge(START, "a").add_edge(START, "b").add_edge(["a", "b"], name),
        lambda g, name: (
            g.add_node(name, idle).add_node(wait).add_edge(START, "wait").add_edge(START, "a").add_edge("a", name)
        ),
    ],
    ids=["edge", "send", "join", "after a finished sibling"],
)
def test_a_paused_node_that_no_longer_exists_is_named(tmp_path, wire):
    def build(name):
        return wire(StateGraph(Stored).add_node("a", idle).add_node("b", idle), name).compile(tmp_path / "t.db")

    old, new = build("review"), build("check")
    old.invoke({}, on("t"))
    with refused(tmp_path / "t.db", "paused at 'review'"):
        new.invoke(Command(resume="yes"), on("t"))


def test_a_thread_paused_at_a_removed_node_can_still_be_forked_from_before_it():
    def build(name):
        return StateGraph(Stored).add_sequence([("a", idle), (name, wait)]).add_edge(START, "a").compile(saver)

    saver = InMemorySaver()
    build("review").invoke({}, on("t"))
    before = list(build("check").get_state_history(on("t")))[1]
    build("check").invoke(None, before.config)
    assert build("check").get_state(on("t")).next == ("check",)


def test_an_unknown_thread_pause_or_checkpoint_starts_nothing(database, drive):
    with agent_with(call("ask"), tools=[ask], checkpointer=database) as agent:
        agent.run("hi", thread="t")
        with refused(database, "no thread 'other'"):
            drive(agent).resume("other")
        with refused(database, "no thread 'other'"):
            drive(agent).get_state("other")
        with refused(database, "'nope' is not a pending pause", UpdateError):
            drive(agent).resume("t", {"nope": "yes"})
        with refused(database, "'t'"):
            drive(agent).run("hi", thread="t", checkpoint="nope")


def rewrite_latest(path, change):
    with plain_saver(path) as saver:
        saved = saver.get_tuple(on("t"))
        change(saved.checkpoint)
        saver.put(saved.parent_config, saved.checkpoint, saved.metadata, {})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: ormsgpack.packb(record | {"format": 3}), "format 3"),
        (lambda record: ormsgpack.packb(record | {"patch": ["keys", {}, ["absent"]]}), "is damaged"),
        (lambda record: ormsgpack.packb(record)[:20], "is damaged"),
        (lambda record: ormsgpack.packb(record | {"base": "deleted"}), "deleted of thread 't' is gone"),
    ],
    ids=["newer format", "bad patch", "cut short", "missing base"],
)
def test_a_record_that_cannot_be_read_is_refused(tmp_path, change, cause):
    def damage(checkpoint):
        channels = checkpoint["channel_values"]
        channels["__state__"] = change(ormsgpack.unpackb(channels["__state__"]))

    with agent_with(checkpointer=tmp_path / "t.db") as agent:
        agent.run("one", thread="t")
        rewrite_latest(tmp_path / "t.db", damage)
        with refused(tmp_path / "t.db", cause):
            agent.run("two", thread="t")


@pytest.mark.parametrize("fault", ["deleted", "does not fit"])
def test_a_childs_memory_that_cannot_be_read_fails_the_run_and_is_not_started_afresh(tmp_path, fault):
    def lead(base):
        class Memory(base):
            topic: Annotated[str, Key]

        options = {"subagents": [agent_with(name="child", state=Memory)], "plugins": [Keys()]}
        return agent_with(call("child", task="go", topic="k"), checkpointer=tmp_path / "t.db", **options)

    lead(Stored).run("one", thread="t")
    if fault == "deleted":
        sql(tmp_path / "t.db", "DELETE FROM checkpoints WHERE checkpoint_ns != ''")
    with pytest.raises(StoredStateError, match="is gone" if fault == "deleted" else "tags"):
        lead(Stored if fault == "deleted" else Retyped).run("two", thread="t")


def test_a_machine_whose_clock_is_a_little_behind_loses_no_turn(tmp_path):
    def run_on_a_fast_machine():
        clock = time.time_ns
        time.time_ns = lambda: clock() + 400_000_000
        agent.run("one", thread="t")

    with agent_with(checkpointer=tmp_path / "t.db") as agent:
        assert exit_code_of(run_on_a_fast_machine) == 0
        agent.run("two", thread="t")
        assert said(agent.get_state("t")) == ["one", "two"]


def test_a_folder_that_does_not_exist_is_made(tmp_path):
    with agent_with(checkpointer=tmp_path / "new" / "deep" / "t.db") as agent:
        agent.run("hi", thread="t")
    assert (tmp_path / "new" / "deep" / "t.db").is_file()


@pytest.mark.parametrize("path", ["notes.txt", "notes.txt/t.db", "folder"])
def test_a_path_that_is_no_database_is_named_and_left_alone(tmp_path, path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "notes.txt").write_text("my notes\n" * 100)
    with refused(tmp_path / "notes.txt", f"{path} cannot be opened"):
        agent_with(checkpointer=tmp_path / path).run("hi", thread="t")


@pytest.mark.parametrize("target", ["", 5, "sqlite:///t.db"])
def test_a_checkpointer_of_no_known_kind_is_refused_when_the_agent_is_built(target):
    with pytest.raises(SchemaError, match="checkpointer= takes"):
        agent_with(checkpointer=target)
