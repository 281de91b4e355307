"""Runs that are left early: by their caller, or with a command for their parent."""

import asyncio
import operator
import signal
import threading
import time
from contextlib import aclosing
from typing import Annotated, TypedDict

import langgraph.graph
import pytest
from langchain.agents.middleware import ToolRetryMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import HumanMessage, ToolMessage
from langgraph.graph import START, MessagesState
from langgraph.runtime import RunControl
from langgraph.types import Command

from schemakit import MultiAgent, StateGraph, ThreadBusy
from schemakit.events import Custom, ToolResult
from schemakit.testing import call
from tests.agent.support import after_calling, echo, scripted, texts

STEPS = 40


def busy_child(done, on_third=lambda: None):
    def work() -> str:
        done.append(1)
        if len(done) == 3:
            on_third()
        time.sleep(0.02 if len(done) < 8 else 0)
        return "ok"

    return scripted(lambda prompt: call("work") if len(prompt) <= 2 * STEPS else "finished", work, name="kid")


def lead_of(child):
    return scripted(after_calling(call(child.name, task="go")), subagents=[child])


@pytest.mark.parametrize("thread", ["t", None])
def test_closing_a_stream_stops_a_grandchild_and_resume_goes_on(thread):
    lead = lead_of(MultiAgent([busy_child(done := [])]))
    stream = lead.stream("go", thread=thread)
    next(event for event in stream if isinstance(event, ToolResult))
    stream.close()
    assert len(done) < 8
    if thread:
        assert (lead.resume(thread).output, len(done)) == ("finished", STEPS)


def test_ctrl_c_stops_children_on_other_threads():
    def press():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    team = MultiAgent([busy_child(done := [], press), scripted(["ok"])], mode="parallel")
    with pytest.raises(KeyboardInterrupt):
        team.run("go", thread="t")
    assert len(done) < 8
    assert (team.resume("t").output["kid"], len(done)) == ("finished", STEPS)


def test_cancelling_stops_a_child_that_a_sync_tool_runs():
    third, over = threading.Event(), threading.Event()
    child = busy_child(done := [], third.set)

    def delegate() -> str:
        try:
            return child.run("go").output
        finally:
            over.set()

    async def main():
        running = asyncio.ensure_future(scripted([call("delegate")], delegate).arun("go", thread="t"))
        await asyncio.to_thread(third.wait, 10)
        running.cancel()
        await asyncio.wait([running])
        assert await asyncio.to_thread(over.wait, 10)

    asyncio.run(main())
    assert len(done) < 8


def test_closing_a_stream_stops_a_child_of_langgraphs_own():
    def step(state):
        done.append(1)
        langgraph.config.get_stream_writer()("stepped")
        time.sleep(0.02)

    done, builder = [], langgraph.graph.StateGraph(MessagesState).add_node("step", step).add_edge(START, "step")
    child = builder.add_conditional_edges("step", lambda state: "step" if len(done) < STEPS else []).compile()
    graph = StateGraph(MessagesState).add_node("child", child).add_edge(START, "child").compile(":memory:")
    stream = graph.stream({"messages": []}, {"configurable": {"thread_id": "t"}}, stream_mode="custom", subgraphs=True)
    next(stream)
    stream.close()
    assert len(done) < 8


def test_closing_a_stream_leaves_the_callers_own_control_alone():
    control, graph = RunControl(), lead_of(busy_child(done := [])).graph
    stream = graph.stream({"messages": ["go"]}, stream_mode="updates", subgraphs=True, control=control)
    next(chunk for chunk in stream if done)
    stream.close()
    assert len(done) < 8 and not control.drain_requested


def test_the_thread_is_free_after_a_break_from_astream(database):
    async def main(lead):
        async def wrapped():
            async for event in lead.astream("go", thread="t"):
                yield event

        async for event in wrapped():
            if isinstance(event, ToolResult):
                break
        assert (await lead.aresume("t")).output == "finished"
        async with aclosing(lead.astream("again", thread="t")) as stream:
            await anext(stream)
            with pytest.raises(ThreadBusy):
                await lead.arun("meanwhile", thread="t")

    with lead_of(busy_child([])).with_options(checkpointer=database) as lead:
        asyncio.run(main(lead))


@pytest.mark.parametrize("method", ["astream", "astream_events"])
def test_the_thread_is_free_after_a_break_from_the_graphs_stream(tmp_path, method):
    async def main(lead):
        for input in ({"messages": ["go"]}, None):
            async for _ in getattr(lead.graph, method)(
                input, {"configurable": {"thread_id": "t"}}, stream_mode="values"
            ):
                break
        return await lead.arun("again", thread="t")

    with lead_of(busy_child([])).with_options(checkpointer=tmp_path / "db") as lead:
        assert asyncio.run(main(lead)).output == "finished"


class Added(TypedDict):
    messages: Annotated[list, operator.add]


def handed_over(make, state, sends_history, *, in_function=False, plugins=()):
    def hand_over(runtime: ToolRuntime) -> Command:
        own = [ToolMessage("Refund order 7", tool_call_id=runtime.tool_call_id), HumanMessage("Over to you.")]
        earlier = runtime.state["messages"] if sends_history else []
        return Command(graph=Command.PARENT, goto="next", update={"messages": [*earlier, *own]})

    script = [[call("echo", text="before"), call("hand_over"), call("echo", text="after")]]
    desk = scripted(script, hand_over, echo, plugins=plugins).graph
    builder = make(state).add_node("desk", (lambda state: desk.invoke(state)) if in_function else desk)
    graph = builder.add_node("next", lambda state: None).add_edge(START, "desk").compile()
    return texts(graph.invoke({"messages": [HumanMessage("go")]})["messages"])


EXCHANGE = ["go", "", "before", "Refund order 7", "after", "Over to you."]


@pytest.mark.parametrize("make", [StateGraph, langgraph.graph.StateGraph])
@pytest.mark.parametrize("sends_history", [True, False])
@pytest.mark.parametrize("how", [{}, {"in_function": True}, {"plugins": [ToolRetryMiddleware()]}])
def test_a_hand_over_gives_any_parent_one_result_for_each_call(make, sends_history, how):
    assert handed_over(make, MessagesState, sends_history, **how) == EXCHANGE


@pytest.mark.parametrize("make", [StateGraph, langgraph.graph.StateGraph])
def test_a_parent_that_only_appends_gets_each_result_once(make):
    assert handed_over(make, Added, sends_history=False) == EXCHANGE


def test_closing_a_stream_stops_a_run_that_a_tool_has_started_on_a_thread_of_its_own():
    child = busy_child(done := [])

    def delegate(runtime: ToolRuntime) -> str:
        runtime.stream_writer("begun")
        return child.run("go", thread="own").output

    stream = scripted(after_calling(call("delegate")), delegate).stream("go", thread="t")
    next(event for event in stream if isinstance(event, Custom))
    stream.close()
    assert len(done) < 8
    assert (child.resume("own").output, len(done)) == ("finished", STEPS)
