"""A turn with many calls does no work for each pair of them."""

import asyncio
import concurrent.futures
import threading
import time

import pytest
from langchain_core.messages import ToolMessage
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import END, START
from langgraph.types import CachePolicy, Command, Send
from typing_extensions import TypedDict

from schemakit import Plugin, ReactAgentState, StateGraph, Update, UpdateError
from schemakit.graph.pacing import _rest
from schemakit.plugins import Approval
from schemakit.reducers import upsert
from schemakit.testing import call
from tests.agent.support import after_calling, ask, echo, results, scripted, texts
from tests.storage.support import on, raw_bytes

APPROVE = {"type": "approve"}


def test_a_resume_does_not_store_again_the_pauses_that_still_wait():
    stored = []

    class Counting(InMemorySaver):
        def put_writes(self, config, writes, *args):
            stored.extend(channel for channel, _ in writes)
            super().put_writes(config, writes, *args)

    script = after_calling(*(call("echo", text=str(number)) for number in range(5)))
    agent = scripted(script, echo, plugins=[Approval(["echo"])], checkpointer=Counting())
    first, *others = agent.run("go", thread="t").pending
    assert agent.resume("t", {first.id: {"type": "approve"}}).pending == agent.pending("t") == others
    assert stored.count("__interrupt__") == 5


def test_an_approval_is_stored_without_the_schema_of_its_answers_and_comes_back_with_it(tmp_path):
    graph = approving(*echoes(2), checkpointer=tmp_path / "t.db").graph
    asked = graph.invoke({"messages": ["go"]}, on("t"))["__interrupt__"]
    assert {pause.response_schema["title"] for pause in asked} == {"Approval"}
    assert {pause.id: pause for pause in graph.get_state(on("t")).interrupts} == {pause.id: pause for pause in asked}
    assert b"discriminator" not in raw_bytes(str(tmp_path / "t.db"))


def test_items_that_parallel_tasks_add_are_combined_without_a_scan():
    looked_up = []
    reducer = upsert(lambda item: looked_up.append(item) or item)
    combined = base = reducer.reduce([], ["first"])
    for item in range(200):
        reducer.reduce(base, [item])
    for item in [*range(200), 7]:
        combined = reducer.reduce(combined, [item])
    assert (combined, len(looked_up) < 1000) == (["first", *range(200)], True)


class Judged(Plugin):
    def __init__(self):
        self.texts = []

    def before_tool(self, state, call):
        self.texts.append(call.args.get("text"))


def approving(*calls, tools=(echo,), plugins=(), **options):
    return scripted(after_calling(*calls), *tools, plugins=[*plugins, Approval([t.__name__ for t in tools])], **options)


def echoes(count):
    return [call("echo", text=str(number)) for number in range(count)]


def resumed(agent, interface, answers, **options):
    if interface == "aresume":
        return asyncio.run(agent.aresume("t", answers, **options))
    if interface == "stream":
        return list(agent.stream(thread="t", answers=answers, **options))[-1]
    return agent.resume("t", answers, **options)


@pytest.mark.parametrize("interface", ["resume", "aresume", "stream"])
def test_a_resume_starts_only_the_calls_that_it_answers_in_whichever_order(interface, tmp_path):
    agent = approving(*echoes(6), plugins=[judged := Judged()], checkpointer=tmp_path / "db")
    waiting = dict(enumerate(agent.run("go", thread="t").pending))
    for done, at in enumerate(order := [3, 0, 5, 1, 4, 2], 1):
        judged.texts.clear()
        result = resumed(agent, interface, {waiting.pop(at).id: APPROVE})
        assert judged.texts == [str(at)]
        assert result.pending == agent.pending("t") == list(waiting.values())
        assert texts(results(result.state)) == [str(each) for each in sorted(order[:done])]
        assert result.state == agent.get_state("t")
    assert (result.output, result.usage.tool_calls) == ("0 | 1 | 2 | 3 | 4 | 5", 6)


def test_a_call_that_is_approved_and_then_asks_keeps_its_place_among_the_pauses():
    agent = approving(call("echo", text="a"), call("ask", question="b"), call("echo", text="c"), tools=(echo, ask))
    first, second, third = agent.run("go", thread="t").pending
    pending = agent.resume("t", {second.id: APPROVE}).pending
    assert pending == agent.pending("t") == [first, pending[1], third]
    assert agent.resume("t", {first.id: APPROVE, pending[1].id: "yes"}).pending == [third]
    assert agent.resume("t", {third.id: APPROVE}).output == "a | b=yes | c"


def test_calls_that_clash_are_settled_in_their_order_though_approved_in_another():
    class State(ReactAgentState):
        owner: str = ""

    def claim(text: str) -> Update:
        """Take it."""
        return Update(text, owner=text)

    agent = approving(*(call("claim", text=text) for text in "abc"), tools=(claim,), state=State)
    first, second, _ = agent.run("go", thread="t").pending
    assert agent.resume("t", {second.id: APPROVE}).state.owner == "b"
    state = agent.resume("t", {first.id: APPROVE}).state
    assert (state.owner, [each.status for each in results(state)]) == ("a", ["success", "error"])
    assert state == agent.get_state("t")


def test_a_refused_answer_leaves_every_call_waiting():
    agent = approving(*echoes(3))
    pending = agent.run("go", thread="t").pending
    with pytest.raises(UpdateError, match="invalid"):
        agent.resume("t", {pending[1].id: {"type": "edit", "args": {}}})
    assert agent.pending("t") == pending
    assert agent.resume("t", {pause.id: APPROVE for pause in pending}).output == "0 | 1 | 2"


def test_a_waiting_call_that_an_edit_has_answered_stops_waiting_at_the_next_resume():
    agent = approving(*echoes(3))
    paused = agent.run("go", thread="t")
    first, _, third = paused.pending
    answered = ToolMessage("by hand", tool_call_id=paused.state.messages[-1].tool_calls[1]["id"])
    agent.update_state("t", {"messages": [answered]})
    assert agent.resume("t", {first.id: APPROVE}).pending == [third]


def test_the_graph_goes_on_from_a_resume_that_left_calls_out():
    agent = approving(*echoes(3), checkpointer=":memory:")
    first, *others = agent.run("go", thread="t").pending
    agent.resume("t", {first.id: APPROVE})
    config = {"configurable": {"thread_id": "t"}}
    snapshot = agent.graph.get_state(config)
    assert (len(snapshot.tasks), [each.id for each in snapshot.interrupts]) == (3, [each.id for each in others])
    output = agent.graph.invoke(Command(resume={each.id: APPROVE for each in others}), config)
    assert output["final_output"] == "0 | 1 | 2"


@pytest.mark.parametrize("is_async", [False, True])
def test_langgraph_does_not_go_through_all_calls_each_time_that_one_ends(is_async, monkeypatch):
    looks, module, turn = [], asyncio if is_async else concurrent.futures, threading.Lock()
    wait = module.wait
    monkeypatch.setattr(module, "wait", lambda futures, **how: looks.append(len(futures)) or wait(futures, **how))

    def slow(text: str) -> str:
        """End a while after the last call."""
        with turn:
            time.sleep(0.002)
        return text

    agent = scripted(after_calling(*(call("slow", text=str(number)) for number in range(800))), slow)
    result = asyncio.run(agent.arun("go")) if is_async else agent.run("go")
    assert texts(results(result.state)) == [str(number) for number in range(800)]
    assert 0 < sum(left > 400 for left in looks) < 200


def test_a_fork_at_a_fork_with_finished_calls_is_what_a_reload_gives():
    agent = approving(*echoes(3))

    def fork():
        return agent.run(None, thread="t", checkpoint=agent.history("t")[0].checkpoint)

    agent.run("go", thread="t")
    agent.resume("t", {fork().pending[0].id: APPROVE})
    again = fork()
    assert (len(again.pending), again.pending, again.state) == (3, agent.pending("t"), agent.get_state("t"))
    assert agent.resume("t", {pause.id: APPROVE for pause in again.pending}).output == "0 | 1 | 2"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_failure_ends_the_rest_in_a_wide_step(is_async, monkeypatch):
    monkeypatch.setattr("schemakit.graph.pacing._REST", 0.2)  # The first rest would take a minute.

    def work(at):
        time.sleep(0.2 * at if at < 3 else 0.6 * (at < 40))
        if at == 2:
            raise ConnectionError

    builder = StateGraph(ReactAgentState).add_node(work)
    graph = builder.add_conditional_edges(START, lambda state: [Send("work", at) for at in range(300)]).compile()
    started, config = time.monotonic(), {"max_concurrency": 20}
    with pytest.raises(ConnectionError):
        asyncio.run(graph.ainvoke({}, config)) if is_async else graph.invoke({}, config)
    assert time.monotonic() - started < 40


def test_cached_tasks_cause_no_rest_in_the_steps_after_theirs(monkeypatch):
    class Batch(TypedDict):
        last: int

    builder = StateGraph(Batch).add_node("work", lambda at: None, cache_policy=CachePolicy()).add_edge("work", "step 0")
    for at in range(10):
        builder.add_node(f"step {at}", lambda state: None, cache_policy=CachePolicy(key_func=lambda state: "any"))
        builder.add_edge(f"step {at}", f"step {at + 1}" if at < 9 else END)
    builder.add_conditional_edges(START, lambda state: [Send("work", at) for at in (*range(1, 300), state["last"])])
    graph = builder.compile(cache=InMemoryCache())
    graph.invoke({"last": 0})
    monkeypatch.setattr("schemakit.graph.pacing._rest", lambda *given: rests.append(given) or _rest(*given))
    rests = []
    monkeypatch.setattr("schemakit.graph.pacing._LOOK", 0)
    graph.invoke({"last": -1})
    assert len(rests) <= 1
