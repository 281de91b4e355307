"""What LangGraph guarantees a node or router, each shown to hold there and here, with callbacks and without."""

import asyncio
import operator
from contextlib import suppress
from contextvars import ContextVar
from typing import Annotated

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableGenerator, RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.constants import START
from langgraph.errors import NodeCancelledError, NodeTimeoutError
from langgraph.graph import StateGraph as LangGraph
from langgraph.types import Command, RetryPolicy, TimeoutPolicy, interrupt

from schemakit import MessagesState, StateGraph, StateSchema, keyed
from tests.graph.support import THREAD, chain, saved

user = ContextVar("user", default="nobody")
RETRY = RetryPolicy(initial_interval=0, jitter=False, retry_on=(NodeTimeoutError, ValueError))


class Log(StateSchema):
    log: Annotated[list[str], operator.add] = []


@pytest.fixture(params=[LangGraph, StateGraph], ids=["langgraph", "schemakit"])
def kind(request):
    return request.param


@pytest.fixture(params=[None, [BaseCallbackHandler()]], ids=["alone", "observed"])
def config(request):
    return {**THREAD, "callbacks": request.param}


def test_a_variable_that_a_node_or_router_sets_ends_with_it(kind, config, drive):
    def node(state):
        seen.append(user.get())
        user.set("node")

    def router(state):
        seen.append(user.get())
        user.set("router")
        return []

    async def anode(state):
        node(state)

    seen = []
    builder = chain(Log, kind=kind, a=node, b=RunnableLambda(node, anode), c=node)
    builder.add_conditional_edges(START, router).add_conditional_edges("b", router)
    token = user.set("caller")
    drive(builder.compile()).invoke({"log": []}, config)
    assert (seen, user.get()) == (["caller"] * 5, "caller")
    user.reset(token)


def test_a_node_and_its_router_find_their_config(kind, config, drive):
    def look(state):
        seen.append(get_config()["metadata"]["langgraph_node"])
        return None if len(seen) == 1 else []

    seen = []
    drive(chain(Log, kind=kind, a=look).add_conditional_edges("a", look).compile()).invoke({"log": []}, config)
    assert seen == ["a", "a"]


@pytest.mark.parametrize("timeout", [0.03, TimeoutPolicy(idle_timeout=0.03)], ids=["run", "idle"])
@pytest.mark.parametrize("ending", ["raises", "returns", "fails"])
def test_an_attempt_that_timed_out_leaves_the_retrys_write_and_edges_alone(kind, config, timeout, ending):
    async def flaky(state):
        if (attempt := len(attempts.append(1) or attempts)) == 1:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(5)
            await asyncio.sleep(0.02)
            if ending != "returns":
                raise asyncio.CancelledError if ending == "raises" else OSError
        return {"log": [f"attempt {attempt}"]}

    async def sibling(state):
        await asyncio.sleep(0.1)

    attempts = []
    builder = kind(Log).add_node(flaky, timeout=timeout, retry_policy=RETRY).add_node(sibling)
    builder.add_node("after", lambda state: {"log": ["after"]}).add_edge("flaky", "after")
    graph = saved(builder.add_edge(START, "flaky").add_edge(START, "sibling"))
    assert asyncio.run(graph.ainvoke({"log": []}, config))["log"] == ["attempt 2", "after"]
    assert graph.get_state(THREAD).values["log"] == ["attempt 2", "after"]


def test_a_retry_takes_over_the_memory_that_a_timed_out_attempt_is_still_leaving():
    async def slow(state):
        if not (attempts.append(1) or attempts[1:]):
            try:
                await asyncio.sleep(5)
            finally:
                await asyncio.sleep(0.02)
        await asyncio.sleep(0.03)

    async def node(state):
        return {"log": [m.text for m in (await keyed(child, "k").ainvoke({"messages": ["hi"]}))["messages"]]}

    attempts, child = [], chain(MessagesState, a=slow).compile(name="child")
    graph = saved(StateGraph(Log).add_node(node, timeout=0.3, retry_policy=RETRY).add_edge(START, "node"))
    assert asyncio.run(graph.ainvoke({}, THREAD))["log"] == ["hi"]
    assert len(graph.get_state(THREAD, child=child, key="k").values["messages"]) == 1


def test_a_node_that_cancels_itself_has_failed(kind, config):
    async def node(state):
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    with pytest.raises(NodeCancelledError):
        asyncio.run(chain(Log, kind=kind, a=node).compile().ainvoke({"log": []}, config))


def test_an_answer_outlasts_the_failure_of_the_node_that_got_it(kind, config):
    def node(state):
        answer = interrupt("?")
        if not (attempts.append(1) or attempts[1:]):
            raise OSError
        return {"log": [answer]}

    attempts, graph = [], chain(Log, kind=kind, a=node).compile(InMemorySaver())
    graph.invoke({"log": []}, config)
    with pytest.raises(OSError):
        graph.invoke(Command(resume="yes"), config)
    assert graph.invoke(None, config)["log"] == ["yes"]


def test_a_runnable_node_streams_its_chunks_as_events(kind):
    async def chunks(inputs):
        async for _ in inputs:
            yield {"log": ["first"]}
            yield {"log": ["last"]}

    async def main():
        graph = chain(Log, kind=kind, a=RunnableGenerator(chunks)).compile()
        return [event async for event in graph.astream_events({"log": []})]

    events = asyncio.run(main())
    streamed = [e["data"]["chunk"] for e in events if (e["name"], e["event"]) == ("chunks", "on_chain_stream")]
    assert (streamed, events[-1]["data"]["output"]["log"]) == ([{"log": ["first"]}, {"log": ["last"]}], ["last"])
