"""Kills and failed saves at chosen points. test_durability.py kills at random ones."""

import os
import sqlite3
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from typing import Annotated

import pytest
from langgraph import graph as langgraph
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START
from langgraph.types import Command

from schemakit import Key, LLMState, Send, StateGraph, StoredStateError, Threads, keyed
from schemakit.plugins import Approval, Keys
from schemakit.testing import call
from tests.storage.support import agent_with, die, exit_code_of, on, said, sql

KILLED = -9


class Diary:
    """Notes that outlive a process."""

    def __init__(self, folder):
        self.file = folder / "diary"
        self.file.touch()

    def note(self, what):
        """Whether this is the first such note."""
        with self.file.open("a") as file:
            file.write(f"{what}\n")
        return self.counts[str(what)] == 1

    @property
    def counts(self):
        return Counter(self.file.read_text().split())


def wait_for_results(database, count):
    table = "checkpoint_writes" if "://" in database else "writes"
    while (
        sql(database, f"SELECT count(*) FROM {table} WHERE channel = '__state__' AND checkpoint_ns = ''")[0][0] < count
    ):
        time.sleep(0.01)


@pytest.mark.parametrize("limit", [None, 4])
def test_after_a_kill_in_a_batch_of_60_only_the_calls_in_flight_repeat(database, drive, tmp_path, limit):
    diary = Diary(tmp_path)

    def work(n: int) -> int:
        """Work."""
        if diary.note(n) and n >= 40 and os.getpid() != parent:
            wait_for_results(database, 40)
            die()
        return n

    parent, config = os.getpid(), {"max_concurrency": limit} if limit else {}
    with agent_with(*(call("work", n=n) for n in range(60)), tools=[work], checkpointer=database) as agent:
        assert exit_code_of(lambda: drive(agent).run("go", thread="t", config=config)) == KILLED
        state = drive(agent).resume("t").state
    assert said(state, "tool") == [str(n) for n in range(60)]
    assert [diary.counts[str(n)] for n in range(40)] == [1] * 40


class Part(LLMState):
    part: Annotated[str, Key]


def test_a_finished_sibling_does_not_run_again_after_a_kill(database, drive, tmp_path):
    diary = Diary(tmp_path)

    def work(state: Part) -> str:
        """Work."""
        if diary.note(state.part) and state.part == "slow":
            wait_for_results(database, 1)
            die()
        return "ok"

    child = agent_with(call("work"), tools=[work], name="child", state=Part)
    calls = [call("child", task="go", part=part) for part in ("quick", "slow")]
    with agent_with(*calls, subagents=[child], plugins=[Keys()], checkpointer=database) as lead:
        assert exit_code_of(lambda: drive(lead).run("go", thread="t")) == KILLED
        assert said(drive(lead).resume("t").state, "tool") == ["done", "done"]
        assert diary.counts == {"quick": 1, "slow": 2}
        for part in ("quick", "slow"):
            memory = lead.get_state("t", child="child", key=part)
            assert [message.content for message in memory.messages] == ["go", "", "ok", "done"]


def test_a_finished_keyed_send_does_not_run_again_after_a_kill(database, tmp_path):
    diary = Diary(tmp_path)

    def work(state):
        if diary.note(state.part) and state.part == "slow":
            wait_for_results(database, 2)
            die()
        return {"messages": [("ai", state.part)]}

    child = StateGraph(Part).add_node(work).add_edge(START, "work").compile(name="child")
    builder = StateGraph(LLMState).add_node("child", child)
    builder.add_conditional_edges(START, lambda _: [Send("child", {"part": p}, key=p) for p in ("quick", "slow")])
    graph = builder.compile(database)
    assert exit_code_of(lambda: graph.invoke({}, on("t"))) == KILLED
    assert [message.content for message in graph.invoke(None, on("t"))["messages"]] == ["quick", "slow"]
    assert diary.counts["quick"] == 1


class Flaky(InMemorySaver):
    """Fails its nth save, and perhaps all that follow."""

    def __init__(self, nth, lasting):
        super().__init__()
        self.nth, self.lasting, self.saves, self.failed = nth, lasting, count(), False

    def _save(self, save, args):
        at = next(self.saves)
        if at == self.nth or (self.lasting and at > self.nth):
            self.failed = True
            raise OSError("No space left on device")
        return save(*args)

    def put(self, *args):
        return self._save(super().put, args)

    def put_writes(self, *args):
        return self._save(super().put_writes, args)


def with_children(saver):
    plain = langgraph.StateGraph(langgraph.MessagesState).add_node("say", lambda _: {"messages": [("ai", "done")]})
    plain = plain.add_edge(START, "say").compile(name="plain")
    helper = agent_with(name="helper")

    def via_plain() -> str:
        """Call a plain graph."""
        return keyed(plain, "k").invoke({"messages": "go"})["messages"][-1].content

    def via_keyed() -> str:
        """Call an agent."""
        return keyed(helper, "k").run("go").output

    calls = [call("via_plain"), call("via_keyed"), call("child", task="go", part="p")]
    options = {"subagents": [agent_with(name="child", state=Part)], "plugins": [Keys()], "checkpointer": saver}
    return agent_with(*calls, tools=[via_plain, via_keyed], **options)


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
def test_whichever_save_fails_the_run_fails_and_a_resume_finishes_it(drive, lasting):
    for nth in count():
        agent = with_children(saver := Flaky(nth, lasting))
        with suppress(OSError):
            drive(agent).run("go", thread="t")
            assert not saver.failed
            break
        saver.lasting = False
        if nth == 0:
            with pytest.raises(StoredStateError, match="no thread"):
                agent.resume("t")
            continue
        state = drive(agent).resume("t").state
        assert [message.content for message in state.messages] == ["go", "", "done", "done", "done", "done"], nth
        assert said(agent.get_state("t", child="child", key="p")) == ["go"]
    assert nth > 10


def test_a_full_disk_fails_the_run_and_loses_nothing_stored_before(tmp_path, drive):
    runs = []

    def big() -> str:
        """Return a lot."""
        runs.append(1)
        return "x" * 100_000

    with SqliteSaver.from_conn_string(str(tmp_path / "t.db")) as saver:
        agent = drive(agent_with(call("big"), tools=[big], checkpointer=Threads(saver)))
        agent.run("one", thread="t")
        pages = saver.conn.execute("PRAGMA page_count").fetchone()[0]
        saver.conn.execute(f"PRAGMA max_page_count = {pages + 5}")
        with pytest.raises(sqlite3.OperationalError, match="disk is full"):
            agent.run("two", thread="t")
        assert said(agent.get_state("t")) == ["one", "two"]
        saver.conn.execute("PRAGMA max_page_count = 100000")
        assert len(agent.resume("t").state.messages) == 8
        assert len(runs) == 3


def test_an_approved_call_that_was_in_flight_runs_without_asking_again(tmp_path):
    def work() -> str:
        """Work."""
        return "ok" if os.getpid() == parent else die()

    parent, options = os.getpid(), {"plugins": [Approval(["work"])], "checkpointer": tmp_path / "t.db"}
    with agent_with(call("work"), tools=[work], **options) as agent:
        answers = {agent.run("go", thread="t").pending[0].id: {"type": "approve"}}
        assert exit_code_of(lambda: agent.resume("t", answers)) == KILLED
        assert agent.resume("t").output == "done"


def test_a_thread_that_a_command_starts_survives_any_failed_save():
    def build(saver):
        builder = StateGraph(Part).add_node("first", lambda _: None).add_edge(START, "first")
        return builder.add_node("say", lambda text: {"messages": [text]}).compile(saver)

    command = Command(update={"part": "p"}, goto=Send("say", "hi", key="k"))
    for nth in count(2):
        with suppress(OSError):
            build(saver := Flaky(nth, lasting=True)).invoke(command, on("t"), durability="sync")
            break
        saver.lasting = False
        values = build(saver).invoke(None, on("t"))
        assert (values["part"], [message.content for message in values["messages"]]) == ("p", ["hi"]), nth
    assert nth > 2
