"""Agents that one tool or node runs side by side, and that pause."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from itertools import count

import pytest
from langgraph import graph as langgraph
from langgraph.errors import GraphInterrupt
from langgraph.types import Command, interrupt

from schemakit import UpdateError
from schemakit.plugins import Approval
from schemakit.testing import call
from tests.agent.support import after_calling, scripted
from tests.graph.support import THREAD, Plain, chain, saved

APPROVE = {"type": "approve"}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def clerk(paid):
    async def pay(to: str) -> str:
        paid.append(to)
        await asyncio.sleep(0.05)
        return to

    def script(prompt):
        return prompt[-1].text if prompt[-1].type == "tool" else call("pay", to=prompt[-1].text)

    return scripted(script, pay, plugins=[Approval(["pay"])], name="clerk")


async def gathered(calls):
    return await asyncio.gather(*calls)


async def grouped(calls):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in calls]
    return [task.result() for task in tasks]


def caller_of(work, kind):
    """Gives a function that invokes the caller, each time on a new event loop, and the field with its result."""

    async def node(state):
        return {"label": await work()}

    if kind == "tool":
        graph = scripted(after_calling(call("work")), work, checkpointer=":memory:").graph
        first, field = {"messages": "go"}, "final_output"
    else:
        graph = saved(chain(Plain, a=node, **({"kind": langgraph.StateGraph} if kind == "plain node" else {})))
        first, field = {"label": ""}, "label"
    return lambda input=first: asyncio.run(graph.ainvoke(input, THREAD)), field


def approve_all(invoke):
    """The last result, and whom each question was about."""
    result, asked = invoke(), []
    while (pauses := result.get("__interrupt__")) and len(asked) < 9:
        asked.append(pauses[0].value["args"]["to"])
        result = invoke(Command(resume={pauses[0].id: APPROVE}))
    return result, sorted(asked)


@pytest.mark.parametrize("on_threads", [False, True])
@pytest.mark.parametrize(("kind", "together"), [("node", grouped), ("tool", grouped), ("plain node", gathered)])
def test_each_approved_call_runs_once(clerk, paid, kind, together, on_threads):
    async def work() -> str:
        run = partial(asyncio.to_thread, clerk.run) if on_threads else clerk.arun
        return "".join(result.output for result in await together(map(run, "abc")))

    invoke, field = caller_of(work, kind)
    result, _ = approve_all(invoke)
    assert (result[field], sorted(paid)) == ("abc", ["a", "b", "c"])


def test_under_a_plain_parent_each_finds_its_own_work_in_any_order(clerk, paid):
    orders = iter(["abc", "cab", "bca", "cba"])

    async def work() -> str:
        order = next(orders)
        results = dict(zip(order, await gathered(map(clerk.arun, order)), strict=True))
        return "".join(results[name].output for name in "abc")

    result, asked = approve_all(caller_of(work, "plain node")[0])
    assert (result["label"], asked, sorted(paid)) == ("abc", ["a", "b", "c"], ["a", "b", "c"])


@pytest.mark.parametrize("late_round", [0, 1])
@pytest.mark.parametrize("kind", ["node", "tool", "plain node"])
def test_one_that_begins_after_its_caller_has_paused_does_nothing_until_the_resume(clerk, paid, kind, late_round):
    """In round 1, the one that is late is the one whose question that round answers."""
    rounds, shown, held, returned = count(), ["b"], [], threading.Event()
    both = threading.Barrier(2)

    def script(prompt, ask=clerk.engine.model.script):
        if late_round and prompt[-1].type != "tool":
            both.wait(10)
        return ask(prompt)

    clerk.engine.model.script = script

    def run(name, is_late):
        assert not is_late or returned.wait(10)
        return clerk.run(name).output

    async def work() -> str:
        slow = shown[-1] if next(rounds) == late_round else None
        held[:] = [pool.submit(copy_context().run, run, name, name == slow) for name in "ab"]
        return "".join(await gathered(map(asyncio.wrap_future, held)))

    def invoke(*input):
        returned.clear()
        result = invoke_caller(*input)
        returned.set()
        wait(held)
        shown.extend(pause.value["args"]["to"] for pause in result.get("__interrupt__", ()))
        return result

    with ThreadPoolExecutor(2) as pool:
        invoke_caller, field = caller_of(work, kind)
        result, asked = approve_all(invoke)
    assert (result[field], asked, sorted(paid)) == ("ab", ["a", "b"], ["a", "b"])
    assert len(clerk.engine.model.prompts) == 4


@pytest.mark.parametrize("kind", ["node", "tool"])
def test_a_bad_answer_inside_a_task_group_leaves_the_pause(clerk, paid, kind):
    async def work() -> str:
        return "".join(result.output for result in await grouped([clerk.arun("a")]))

    invoke, field = caller_of(work, kind)
    [pause] = invoke()["__interrupt__"]
    with pytest.raises(UpdateError, match="is invalid"):
        invoke(Command(resume={pause.id: "sure"}))
    assert (invoke(Command(resume={pause.id: APPROVE}))[field], paid) == ("a", ["a"])


def test_a_real_error_in_a_task_group_goes_before_a_pause():
    async def work() -> str:
        raise ExceptionGroup("both", [GraphInterrupt(), ValueError("broken")])

    with pytest.raises(ExceptionGroup) as raised:
        caller_of(work, "node")[0]()
    assert [str(error) for error in raised.value.exceptions] == ["broken"]


def test_code_that_catches_a_pause_may_call_another_child(clerk):
    async def work() -> str:
        with suppress(GraphInterrupt):
            await clerk.arun("a")
        return (await scripted(["other"]).arun("go")).output

    assert caller_of(work, "node")[0]()["label"] == "other"


def test_a_nodes_own_pause_waits_for_its_children():
    began, ran = threading.Event(), []

    async def slow() -> str:
        ran.append(began.set())
        await asyncio.sleep(0.05)
        return "slow"

    async def ask():
        await asyncio.to_thread(began.wait, 10)
        return interrupt("?")

    child = scripted(after_calling(call("slow")), slow)

    async def work() -> str:
        result, answer = await gathered([child.arun("go"), ask()])
        return result.output + answer

    invoke, _ = caller_of(work, "node")
    invoke()
    assert (invoke(Command(resume="!"))["label"], len(ran)) == ("slow!", 1)
