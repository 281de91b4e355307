"""`Threads.compact`: what it erases, and that a thread goes on as if it had not been compacted."""

import asyncio
import operator
import shutil
import threading
from base64 import b64decode
from contextlib import nullcontext, suppress
from functools import reduce
from itertools import count
from typing import Annotated, TypedDict
from uuid import UUID

import psycopg
import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.channels import DeltaChannel, EphemeralValue
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import MessagesState, StateGraph as PlainGraph, add_messages
from langgraph.types import Command, interrupt

from schemakit import (
    Agent,
    Engine,
    Key,
    LLMState,
    MultiAgent,
    SchemaError,
    Shared,
    StateGraph,
    StoredStateError,
    ThreadBusy,
    Threads,
    Update,
    keyed,
)
from schemakit.plugins import Keys
from schemakit.reducers import append
from schemakit.storage.backends.bridge import Bridge
from schemakit.storage.backends.sqlite_catalog import SqliteCatalog
from schemakit.testing import ScriptedModel, call
from tests.storage.fixtures import make
from tests.storage.support import (
    agent_with,
    ask,
    die,
    exit_code_of,
    noise,
    on,
    plain_saver,
    raw_bytes,
    said,
    sql,
    yes_to,
)

SECRET = "card-4242-4242"
REMEMBERING = (Keys(),)


def everything(target):
    """All that is stored, with the records that PostgreSQL has as Base64."""
    if isinstance(target, InMemorySaver):
        return repr((target.storage, target.writes, target.blobs)).encode()
    inlined = "SELECT checkpoint->'channel_values'->>'__state__' FROM checkpoints"
    records = [b64decode(text) for (text,) in sql(target, inlined) if text] if "://" in target else []
    return b"".join([raw_bytes(target), *records])


def holds_secret(target):
    return SECRET.encode() in everything(target)


def secret_message(padding=""):
    return {"messages": [HumanMessage(padding + SECRET, id="secret")]}


class Case(LLMState):
    customer: Annotated[str, Key]
    notes: Annotated[list[str], append, Shared] = []


def office(checkpointer, ran=None, plugins=REMEMBERING):
    """The lead passes "<customer> <tool>" on to a clerk, beside a call of its own."""

    def note() -> Update:
        (ran if ran is not None else []).append(1)
        return Update("noted", notes=["n"])

    def clerk(prompt):
        return [call("note"), call(prompt[-1].text)] if prompt[-1].type == "human" else "done"

    def lead(prompt):
        if prompt[-1].type != "human":
            return "done"
        customer, task = prompt[-1].text.split()
        return [call("clerk", customer=customer, task=task), call("note")]

    child = Agent(Engine(ScriptedModel(clerk), tools=[note, ask]), name="clerk", state=Case)
    engine = Engine(ScriptedModel(lead), tools=[note])
    return Agent(engine, subagents=[child], plugins=list(plugins), checkpointer=checkpointer)


@pytest.mark.parametrize(
    ("edit", "padding"),
    [(RemoveMessage("secret"), noise(0) * 12), (HumanMessage("[redacted]", id="secret"), "")],
    ids=["long and removed", "short and edited"],
)
def test_removed_or_edited_text_is_nowhere_and_the_rest_stays(checkpointer, edit, padding, drive):
    if str(checkpointer).endswith(".db"):  # As SQLite is built by default.
        held = Threads(checkpointer)
        held.store.inner.conn.execute("PRAGMA secure_delete = OFF")
    with agent_with(checkpointer=checkpointer) as agent:
        agent.run("hi", thread="other")
        agent.run(secret_message(padding), thread="t", config={"metadata": {"user": "ann"}})
        agent.run("more", thread="t")
        agent.graph.update_state(on("t"), {"messages": [edit]})
        before = agent.get_state("t"), agent.history("other"), agent.threads.list()
        assert holds_secret(checkpointer)
        drive(agent.threads).compact("t")
        assert not holds_secret(checkpointer)
        assert (agent.get_state("t"), agent.history("other"), agent.threads.list()) == before
        assert len(agent.history("t")) == 1
        assert said(agent.run("last", thread="t").state) == [*said(before[0]), "last"]
        assert said(agent.get_state("t")) == [*said(before[0]), "last"]


@pytest.mark.parametrize("edit", [RemoveMessage("secret"), HumanMessage("[redacted]", id="secret")])
@pytest.mark.parametrize("plugins", [[], [Keys(by="name")]], ids=["fresh", "keyed"])
def test_a_members_copy_of_a_message_is_erased_too(checkpointer, plugins, edit):
    with MultiAgent([agent_with(name="a"), agent_with(name="b")], plugins=plugins, checkpointer=checkpointer) as team:
        team.run(secret_message(noise(1)), thread="t")
        team.run("kept", thread="t")
        team.graph.update_state(on("t"), {"messages": [edit]})
        team.threads.compact("t")
        assert not holds_secret(checkpointer)
        assert team.run("last", thread="t").stop_reason == "completed"
        assert not plugins or {"kept", "last"} <= set(said(team.get_state("t", child="a")))


def test_an_answer_that_was_removed_does_not_stay_as_the_output():
    agent = Agent(Engine(ScriptedModel([SECRET, "fine"])), checkpointer=(saver := InMemorySaver()))
    agent.graph.update_state(on("t"), {"messages": [RemoveMessage(agent.run("hi", thread="t").state.messages[-1].id)]})
    agent.threads.compact("t")
    assert not holds_secret(saver)
    agent.run("again", thread="t")
    agent.threads.compact("t")
    assert agent.get_state("t").final_output == "fine"


def test_an_edit_that_waits_beside_a_pause_is_erased_from_the_paused_child_too(checkpointer):
    def twice(state):
        return {"messages": [interrupt("one?") + interrupt("two?")]}

    child = StateGraph(MessagesState).add_node(twice).set_entry_point("twice").compile()
    graph = StateGraph(MessagesState).add_node("child", child).set_entry_point("child").compile(checkpointer)
    graph.invoke({"messages": [*secret_message(noise(2))["messages"], "kept"]}, on("t"))
    graph.invoke(Command(resume="a", update={"messages": [RemoveMessage("secret")]}), on("t"))
    pauses = graph.get_state(on("t")).interrupts
    graph.threads.compact("t")
    assert not holds_secret(checkpointer)
    assert graph.get_state(on("t")).interrupts == pauses
    assert [each.text for each in graph.invoke(Command(resume="b"), on("t"))["messages"]] == ["kept", "ab"]


@pytest.mark.parametrize("plugins", [(), REMEMBERING], ids=["fresh", "keyed"])
def test_pauses_finished_calls_and_memories_are_kept(checkpointer, plugins):
    outcomes = []
    for thread, compacts in (("plain", False), ("compacted", True)):
        with office(checkpointer, ran := [], plugins) as lead:
            for text in ("ann note", "bob note", "ann ask", "bob ask"):
                result = lead.run(text, thread=thread)
                if compacts:
                    lead.threads.compact(thread)
                    assert (len(lead.history(thread)), lead.history(thread)[0].pending) == (1, result.pending)
                if result.pending:
                    result = lead.resume(thread, yes_to(result))
            memories = [lead.get_state(thread, child="clerk", key=key) for key in ("ann", "bob") if plugins]
            heard = [[each.text for each in state.messages] for state in (result.state, *memories)]
            outcomes.append((len(ran), result.state.notes, result.state.usage.model_calls, heard))
    assert outcomes[0] == outcomes[1]


def test_after_a_fork_the_memory_of_that_branch_is_kept():
    lead = office(None)
    lead.run("ann note", thread="t")
    first = lead.history("t")[0].checkpoint
    lead.run("ann note", thread="t")
    lead.run("bob note", thread="t", checkpoint=first)
    lead.threads.compact("t")
    lead.run("ann note", thread="t")
    assert said(lead.get_state("t", child="clerk", key="ann")) == ["note", "note"]


class Log(TypedDict):
    log: Annotated[list[str], operator.add]


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("kind", ["node", "called twice", "lasting", "keyed twice", "plain", "plain lasting", "nested"])
def test_each_kind_of_paused_child_goes_on_where_it_was(kind, durability):
    def outcome(compacts):
        ran = []

        def work(state):
            ran.append(1)
            return {"log": [f"saw {len(state['log'])}"]}

        builder = (PlainGraph if "plain" in kind else StateGraph)(Log)
        builder.add_sequence([work, ("ask", lambda state: {"log": [interrupt("?")]})]).set_entry_point("work")
        node = child = builder.compile(checkpointer="lasting" in kind or None)
        if kind == "nested":
            node = StateGraph(Log).add_node("inner", child).set_entry_point("inner").compile()
        elif "twice" in kind:

            def node(state):
                called = keyed(child, "k") if "keyed" in kind else child
                return {"log": [line for n in "12" for line in called.invoke({"log": [n]})["log"]]}

        graph = StateGraph(Log).add_node("child", node).set_entry_point("child").compile(":memory:")
        for _ in range(2):
            values = graph.invoke({"log": [noise(3)]}, on("t"), durability=durability)
            while "__interrupt__" in values:
                if compacts:
                    graph.threads.compact("t")
                values = graph.invoke(Command(resume="yes"), on("t"), durability=durability)
            if compacts:
                graph.threads.compact("t")
        return values, len(ran)

    assert outcome(compacts=True) == outcome(compacts=False)


def test_threads_of_the_first_format_are_compacted_and_go_on(tmp_path):
    with make.lead(path := shutil.copy(make.FOLDER / "format-1-paused.sqlite", tmp_path)) as agent:
        for thread in ("audit", "nested"):
            agent.threads.compact(thread)
        (pause,) = agent.resume("audit").pending
        assert agent.resume("audit", {pause.id: {"type": "approve"}}).output == "done"
        assert said(agent.get_state("audit", child="reviewer", key="a")) == ["a1", "a3"]
    assert make.nested(path).invoke(Command(resume="Yes: "), on("nested"))["messages"][-1].text == "Yes: " + make.BRIEF


def test_a_worker_that_remembers_the_thread_goes_on_after_another_has_compacted_it(database):
    with agent_with(checkpointer=database) as agent:
        agent.run("one", thread="t")
        assert exit_code_of(lambda: Threads(database).compact("t")) == 0
        agent.run("two", thread="t")
        assert said(agent.get_state("t")) == ["one", "two"]


def test_a_kill_at_any_statement_loses_nothing(database):
    with office(database) as lead:
        lead.run("ann note", thread="t")
        paused, steps = lead.run("ann ask", thread="t"), len(lead.history("t"))

    def compact(fatal):
        threads, statements = Threads(database), count()

        def tick(statement):
            if (
                str(statement).lstrip().startswith(("DELETE", "INSERT", "COMMIT", "VACUUM"))
                and next(statements) == fatal
            ):
                die()

        if "://" in database:
            execute = psycopg.Cursor.execute
            psycopg.Cursor.execute = lambda self, query, *a, **k: tick(query) or execute(self, query, *a, **k)
        else:
            threads.store.inner.conn.set_trace_callback(tick)
        threads.compact("t")

    for fatal in count():
        code = exit_code_of(lambda: compact(fatal))  # noqa: B023
        with office(database) as lead:
            assert lead.get_state("t").messages == paused.state.messages
            assert said(lead.get_state("t", child="clerk", key="ann")) == ["note"]
            assert len(lead.history("t")) in ((steps, 1) if code else (1,))
        if code != -9:
            break
    assert (code, fatal > 4) == (0, True)
    with office(database) as lead:
        assert lead.resume("t", yes_to(paused)).output == "done"


def test_a_cancelled_compaction_keeps_the_thread_until_it_has_ended(tmp_path, monkeypatch):
    agent, started, go = agent_with(checkpointer=tmp_path / "t.db"), threading.Event(), threading.Event()
    agent.run("one", thread="t")
    replace = SqliteCatalog.replace

    async def slow(self, mode, *args):
        started.set()
        await mode.call(go.wait, 10)
        await replace(self, mode, *args)

    async def main():
        compacting = asyncio.create_task(agent.threads.acompact("t"))
        await asyncio.to_thread(started.wait, 10)
        compacting.cancel()
        await asyncio.sleep(0.01)
        with pytest.raises(ThreadBusy):
            await agent.arun("two", thread="t")
        go.set()
        with pytest.raises(asyncio.CancelledError):
            await compacting
        assert said((await agent.arun("two", thread="t")).state) == ["one", "two"]

    monkeypatch.setattr(SqliteCatalog, "replace", slow)
    asyncio.run(main())


def joined(old, writes):
    return reduce(add_messages, writes, old)


@pytest.mark.parametrize("edit", [RemoveMessage("secret"), HumanMessage("redacted", id="secret")])
@pytest.mark.parametrize("frequency", [3, 100])
def test_a_delta_channel_of_plain_langgraph_keeps_its_value_and_loses_removed_text(checkpointer, frequency, edit):
    class Deltas(TypedDict):
        messages: Annotated[list, DeltaChannel(joined, snapshot_frequency=frequency)]
        log: Annotated[list, DeltaChannel(lambda old, writes: [*old, *(item for each in writes for item in each)])]
        note: Annotated[str, EphemeralValue]

    def outcome(thread, compact):
        builder = PlainGraph(Deltas).add_node("a", lambda state: {"log": ["a"]}).set_entry_point("a")
        graph = builder.add_node("b", lambda state: {"log": [interrupt("?")]}).set_entry_point("b").compile(saver)
        seen = []
        for given in ({**secret_message(), "note": SECRET}, *({"messages": [HumanMessage(n, id=n)]} for n in "123")):
            graph.invoke(given, on(thread))
            graph.invoke(Command(resume="b"), on(thread))
        graph.update_state(on(thread), {"messages": [edit]}, as_node="a")
        for given in ({"log": ["in"]}, Command(resume="c"), {"log": ["again"]}):
            compact(thread)
            graph.invoke(given, on(thread))
            seen.append((graph.get_state(on(thread)).values, graph.get_state(on(thread)).next))
        compact(thread)
        return seen, graph.get_state(on(thread)).values, len(list(graph.get_state_history(on(thread))))

    is_memory = isinstance(checkpointer, InMemorySaver)
    with (
        nullcontext(checkpointer) if is_memory else plain_saver(checkpointer) as saver,
        Threads(checkpointer) as threads,
    ):
        *compacted, steps = outcome("t", threads.compact)
        assert (holds_secret(checkpointer), steps) == (False, 2)
        assert compacted == list(outcome("whole", str)[:2])


class Failing(Bridge):
    """A saver of no known kind, which fails for good at one of its writes."""

    writes_left = -1

    async def forward(self, mode, name, /, *args, **kwargs):
        if name in ("put", "put_writes", "delete_thread"):
            if self.writes_left == 0:
                raise ConnectionError(name)
            self.writes_left -= 1
        return await super().forward(mode, name, *args, **kwargs)


@pytest.mark.parametrize("wrap", [Threads, lambda saver: saver], ids=["exclusive", "bare"])
def test_any_saver_is_compacted_and_a_failure_at_any_write_loses_nothing(wrap, drive):
    for fatal in count():
        saver = Failing(memory := InMemorySaver())
        lead = office(wrap(saver), ran := [])
        lead.run("ann note", thread="t")
        paused, listed = lead.run("ann ask", thread="t"), lead.threads.list()
        saver.writes_left, calls = fatal, len(ran)
        with suppress(ConnectionError):
            drive(lead.threads).compact("t")
        is_done = saver.writes_left > 0
        lead = office(wrap(Failing(memory)), ran)
        assert (lead.threads.list(), lead.pending("t")) == (listed, paused.pending)
        assert said(lead.get_state("t", child="clerk", key="ann")) == ["note"]
        assert not is_done or len(lead.history("t")) == 1
        assert (drive(lead).resume("t", yes_to(paused)).output, len(ran)) == ("done", calls)
        assert said(lead.get_state("t", child="clerk", key="ann")) == ["note", "ask"]
        lead.threads.delete("t")
        assert list(memory.list(None)) == []
        if is_done:
            break
    assert fatal > 6


def test_steps_that_plain_langgraph_adds_after_a_failed_compaction_are_kept():
    saver = Failing(memory := InMemorySaver())
    graph = PlainGraph(Log).add_node("n", lambda state: {"log": ["n"]}).set_entry_point("n").compile(memory)
    graph.invoke({"log": ["one"]}, on("t"))
    saver.writes_left = 2
    with pytest.raises(ConnectionError):
        Threads(saver).compact("t")
    assert len({saved.config["configurable"]["thread_id"] for saved in memory.list(None)}) == 2
    graph.invoke({"log": ["two"]}, on("t"))
    Threads(Failing(memory)).compact("t")
    assert (graph.get_state(on("t")).values["log"], len(list(memory.list(None)))) == (["one", "n", "two", "n"], 1)


def test_an_async_sqlite_saver_in_memory_is_compacted():
    async def main():
        async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
            lead = office(Threads(saver))
            paused = await lead.arun("ann ask", thread="t")
            await lead.threads.acompact("t")
            assert len(await lead.ahistory("t")) == 1
            assert (await lead.aresume("t", yes_to(paused))).output == "done"

    asyncio.run(main())


def test_what_cannot_be_compacted_is_refused_and_left_as_it_is():
    class Lasting(Bridge):
        delete_thread = BaseCheckpointSaver.delete_thread

    agent = agent_with(checkpointer=Lasting(InMemorySaver()))
    agent.run("hi", thread="t")
    with pytest.raises(SchemaError, match="can delete a thread"):
        agent.threads.compact("t")
    with pytest.raises(StoredStateError, match="no thread 'unknown'"):
        agent.threads.compact("unknown")
    assert len(agent.history("t")) == 2


def test_a_saver_that_takes_only_uuids_runs_and_compacts():
    class Strict(Bridge):
        async def forward(self, mode, name, /, *args, **kwargs):
            if args and args[0]:
                UUID(args[0] if name == "delete_thread" else args[0]["configurable"]["thread_id"])
            return await super().forward(mode, name, *args, **kwargs)

    agent, thread = agent_with(checkpointer=Strict(InMemorySaver())), str(UUID(int=1))
    state = agent.run("hi", thread=thread).state
    agent.threads.compact(thread)
    assert [snapshot.state.messages for snapshot in agent.history(thread)] == [state.messages]
