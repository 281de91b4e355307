"""A graph that a node invokes with no key continues its own call, and no other."""

import asyncio
import operator
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated
from uuid import uuid4

import pytest
from langchain_core.messages import HumanMessage
from langgraph import graph as langgraph
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.types import Command, RetryPolicy, Send, interrupt

from schemakit import MessagesState, StateGraph, UpdateError
from tests.graph.support import THREAD, Plain, State, chain, nothing, saved, writes


class Talk(MessagesState):
    log: Annotated[list[str], operator.add] = []


def asker(**options):
    def ask(state):
        text = state.messages[-1].text
        return {"log": [f"{text}={interrupt(text)}" if "?" in text else text]}

    return chain(Talk, ask=ask).compile(**options)


def say(text):
    return {"messages": [HumanMessage(text, id=str(uuid4()))]}


def answer_all(result):
    return Command(resume={pause.id: pause.value.upper() for pause in result["__interrupt__"]})


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("lasts", [None, True])
def test_calls_in_threads_find_their_own_work_in_any_order(checkpointer, lasts, durability):
    child, order = asker(checkpointer=lasts), ["a?", "b", "c?"]

    def node(state, config):
        def call(text):
            time.sleep(0.02 * order.index(text))
            return child.invoke(say(text), config)["log"][0]

        with ThreadPoolExecutor(3) as pool:
            return {"log": list(pool.map(call, sorted(order)))}

    graph = chain(State, node=node).compile(checkpointer)
    result = graph.invoke({}, THREAD, durability=durability)
    for _ in range(2):
        order.append(order.pop(0))
        result = graph.invoke(answer_all(result), THREAD, durability=durability)
    assert result["log"] == ["a?=A?", "b", "c?=C?"]


def test_a_gathered_call_that_had_not_begun_takes_no_other_calls_work():
    child, texts = asker(), ["b?"]

    async def node(state):
        return {"log": [each["log"][0] for each in await asyncio.gather(*(child.ainvoke(say(t)) for t in texts))]}

    graph = saved(chain(State, node=node))
    paused = asyncio.run(graph.ainvoke({}, THREAD))
    texts.insert(0, "a")
    assert asyncio.run(graph.ainvoke(answer_all(paused), THREAD))["log"] == ["a", "b?=B?"]


@pytest.mark.parametrize("kind", [StateGraph, langgraph.StateGraph])
@pytest.mark.parametrize("on_threads", [False, True])
def test_a_call_that_had_not_begun_leaves_a_late_siblings_work_alone(kind, on_threads):
    child, delays = asker(), {"b?": 0}

    async def call(text):
        await asyncio.sleep(delays[text])
        return await (asyncio.to_thread(child.invoke, say(text)) if on_threads else child.ainvoke(say(text)))

    async def node(state):
        return {"log": [each["log"][0] for each in await asyncio.gather(*map(call, sorted(delays)))]}

    graph = saved(chain(State if kind is StateGraph else Plain, kind=kind, node=node))
    paused = asyncio.run(graph.ainvoke({"log": []}, THREAD))
    delays |= {"a": 0, "b?": 0.4}
    assert asyncio.run(graph.ainvoke(answer_all(paused), THREAD))["log"] == ["a", "b?=B?"]


@pytest.mark.parametrize("kind", [StateGraph, langgraph.StateGraph])
def test_a_call_in_the_node_itself_does_not_wait_long_for_siblings(kind, drive):
    child, texts = asker(), iter(["1?", "2?"])

    def node(state):
        return {"log": child.invoke(say(next(texts)))["log"]}

    graph = drive(saved(chain(State if kind is StateGraph else Plain, kind=kind, node=node)))
    paused, began = graph.invoke({"log": []}, THREAD), time.monotonic()
    assert graph.invoke(answer_all(paused), THREAD)["log"] == ["1?=1?"]
    assert time.monotonic() - began < 4


@pytest.mark.parametrize("as_node", [False, True])
def test_an_answer_stands_after_a_cancel_under_a_plain_parent(as_node):
    async def main():
        working = asyncio.Event()

        async def pay(state):
            answer = interrupt("pay?")
            if not working.is_set():
                working.set()
                await asyncio.sleep(10)
            return {"log": [answer]}

        async def node(state):
            return {"log": (await child.ainvoke({}))["log"]}

        child = chain(State, pay=pay).compile()
        graph = saved(chain(Plain, kind=langgraph.StateGraph, node=child if as_node else node))
        resume = asyncio.create_task(graph.ainvoke(answer_all(await graph.ainvoke({"log": []}, THREAD)), THREAD))
        await working.wait()
        resume.cancel()
        await asyncio.wait([resume])
        return await graph.ainvoke(None, THREAD)

    assert asyncio.run(main())["log"] == ["PAY?"]


def test_a_call_whose_input_changes_resumes_by_order():
    child, texts = asker(), iter(["1?", "2?"])
    graph = saved(chain(State, node=lambda state: {"log": child.invoke(say(next(texts)))["log"]}))
    assert graph.invoke(answer_all(graph.invoke({}, THREAD)), THREAD)["log"] == ["1?=1?"]


def test_a_swap_that_order_causes_is_refused_and_can_be_put_right():
    child, order = asker(), ["a?", "b"]
    graph = saved(chain(State, node=lambda state: {"log": [child.invoke(say(text))["log"][0] for text in order]}))
    paused = graph.invoke({}, THREAD)
    order.reverse()
    with pytest.raises(UpdateError, match="another order"):
        graph.invoke(answer_all(paused), THREAD)
    order.reverse()
    assert graph.invoke(None, THREAD)["log"] == ["a?=A?", "b"]


@pytest.mark.parametrize("kind", [StateGraph, langgraph.StateGraph])
def test_a_lasting_node_takes_its_input_after_a_pause_and_resumes_its_own(drive, kind):
    def note(state):
        label = state["label"]
        return {"log": [interrupt("?") if label == "ask" else label]}

    child = chain(State if kind is StateGraph else Plain, kind=kind, note=note).compile(checkpointer=True)
    graph = drive(saved(chain(State, child=child), interrupt_before=["child"]))
    for label in ("one", "two", "ask"):
        graph.invoke({"label": label}, THREAD)
        graph.invoke(None, THREAD)
    assert graph.invoke(Command(resume="three"), THREAD)["log"] == ["one", "two", "three"]


def test_a_lasting_child_takes_each_input_once_through_retries_pauses_and_edits(checkpointer):
    child, failures = asker(checkpointer=True), [ConnectionError()]

    def node(state):
        first = child.invoke(say(state.label))["log"]
        if failures:
            raise failures.pop()
        return {"log": ["+".join(first), "+".join(child.invoke(say("x"))["log"])]}

    builder = StateGraph(State).add_node(node, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    graph = builder.add_edge(START, "node").compile(checkpointer)
    graph.invoke({"label": "1"}, THREAD)
    graph.invoke({"label": "2?"}, THREAD)
    graph.update_state(THREAD, {"qty": 1}, START)
    assert graph.invoke(Command(resume="!"), THREAD)["log"] == ["1", "x", "1+2?=!", "x+x"]
    assert len(graph.get_state({"configurable": {"thread_id": "t", "checkpoint_ns": "node"}}).values["log"]) == 2


def test_parallel_sends_to_a_lasting_child_each_resume_their_own_call():
    child = asker(checkpointer=True)

    def node(text):
        time.sleep(0.05 * (text == "b?"))
        return {"log": child.invoke(say(text))["log"][-1:]}

    builder = StateGraph(State).add_node(node)
    graph = saved(builder.add_conditional_edges(START, lambda state: [Send("node", "a?"), Send("node", "b?")]))
    assert graph.invoke(answer_all(graph.invoke({}, THREAD)), THREAD)["log"] == ["a?=A?", "b?=B?"]


def test_calls_keep_langgraphs_namespaces_and_show_no_receipt():
    children = {"a": asker()}
    graph = saved(chain(State, node=lambda state: [children["a"].invoke(say(text)) for text in ("1", "2?")] and None))
    options = {"stream_mode": ["checkpoints", "debug"], "subgraphs": True}
    chunks = [*graph.stream({}, THREAD, **options), *graph.stream(Command(resume="!"), THREAD, **options)]
    first, second = dict.fromkeys("|".join(path) for path, *_ in chunks if path)
    assert second == f"{first}|1"
    config = {"configurable": {"thread_id": "t", "checkpoint_ns": second}}
    assert graph.get_state(config).values["log"] == ["2?=!"]
    assert "schemakit_" not in repr([chunks, graph.get_state(config), *graph.get_state_history(config)])


def test_a_checkpoint_is_named_without_its_namespace(drive, checkpointer):
    graph = drive(chain(State, a=writes(log=["a"]), b=writes(log=["b"])).compile(checkpointer))
    graph.invoke({}, THREAD)
    checkpoint = graph.get_state(THREAD).parent_config["configurable"]["checkpoint_id"]
    then = {"configurable": {"thread_id": "t", "checkpoint_id": checkpoint}}
    assert graph.get_state(then).values["log"] == ["a"]
    assert graph.invoke(None, graph.update_state(then, {"log": ["x"]}))["log"] == ["a", "x", "b"]
    assert graph.invoke(None, then)["log"] == ["a", "b"]


def test_a_checkpointer_asks_for_a_thread(drive):
    with pytest.raises(ValueError, match="thread_id"):
        drive(chain(State, a=nothing).compile(InMemorySaver())).invoke({}, {"configurable": {"user": "ada"}})
