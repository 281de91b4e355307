"""An answer stands once it is given, unless its pause refuses it."""

import asyncio

import pytest
from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware, hook_config
from langchain_core.messages import AIMessage
from langgraph import graph as langgraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel, ValidationError

from schemakit import StateGraph, StoredStateError, UpdateError
from schemakit.plugins import Approval
from schemakit.testing import call
from tests.agent.support import after_calling, ask, scripted
from tests.graph.support import THREAD, Plain, chain, saved

APPROVE = {"type": "approve"}


def slow_refund():
    """A tool whose first call never ends, and the list of its calls."""
    started = []

    async def refund() -> str:
        started.append(1)
        await asyncio.sleep(60 if len(started) == 1 else 0)
        return "refunded"

    return refund, started


async def cancelled(work, started):
    running = asyncio.ensure_future(work)
    while not (started or running.done()):
        await asyncio.sleep(0.005)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running


@pytest.mark.parametrize("place", ["own", "child", "in a tool"])
@pytest.mark.parametrize("way", ["resume", "stream", "graph", "graph with one answer"])
def test_an_approval_stands_after_a_cancel(tmp_path, place, way):
    refund, started = slow_refund()
    agent = clerk = scripted(after_calling(call("refund")), refund, plugins=[Approval(["refund"])], name="clerk")

    async def delegate() -> str:
        return (await clerk.arun("go")).output

    if place == "child":
        agent = scripted(after_calling(call("clerk", task="go")), subagents=[clerk])
    elif place == "in a tool":
        agent = scripted(after_calling(call("delegate")), delegate)

    async def answer(pause):
        if way == "stream":
            return [event async for event in agent.astream(thread="t", answers={pause: APPROVE})]
        if way == "resume":
            return await agent.aresume("t", {pause: APPROVE})
        return await agent.graph.ainvoke(Command(resume={pause: APPROVE} if way == "graph" else APPROVE), THREAD)

    async def main():
        [pause] = (await agent.arun("go", thread="t")).pending
        await cancelled(answer(pause.id), started)
        assert await agent.apending("t") == (await agent.ahistory("t"))[0].pending == []
        with pytest.raises(UpdateError, match="has had another answer"):
            await agent.aresume("t", {pause.id: {"type": "reject"}})
        if way == "graph":
            return (await agent.graph.ainvoke(None, THREAD))["final_output"]
        return (await agent.aresume("t", {pause.id: APPROVE} if way == "stream" else None)).output

    with agent.with_options(checkpointer=tmp_path / "t.db") as agent:
        assert asyncio.run(main()) == "refunded"


def test_an_answer_stands_while_another_pause_is_answered(checkpointer):
    refund, started = slow_refund()
    script = after_calling(call("refund"), call("ask", question="why"))

    async def main():
        approval, question = (await agent.arun("go", thread="t")).pending
        assert await agent.apending("t") == [approval, question]
        await cancelled(agent.aresume("t", {approval.id: APPROVE}), started)
        assert await agent.apending("t") == [question]
        return await agent.aresume("t", {question.id: "late"})

    with scripted(script, refund, ask, plugins=[Approval(["refund"])], checkpointer=checkpointer) as agent:
        assert asyncio.run(main()).output == "refunded | why=late"


@pytest.mark.parametrize("kind", [StateGraph, langgraph.StateGraph])
def test_an_answer_that_outlives_an_error_is_not_given_to_the_next_question(drive, kind):
    failures = [ConnectionError()]

    def node(state):
        first = interrupt("first?")
        if failures:
            raise failures.pop()
        return {"log": [first, interrupt("second?")]}

    graph = drive(saved(chain(Plain, child=chain(Plain, kind=kind, node=node).compile())))
    [first] = graph.invoke({"log": []}, THREAD)["__interrupt__"]
    with pytest.raises(ConnectionError):
        graph.invoke(Command(resume={first.id: "a"}), THREAD)
    [second] = graph.invoke(None, THREAD)["__interrupt__"]
    assert second.value == "second?"
    assert graph.invoke(Command(resume={second.id: "b"}), THREAD)["log"] == ["a", "b"]


def test_a_users_model_named_approval_takes_its_own_answers(drive):
    class Approval(BaseModel):
        ok: bool

    def check() -> str:
        return str(interrupt("ok?", response_schema=Approval).ok)

    agent = drive(scripted(after_calling(call("check"), call("ask", question="q")), check, ask))
    typed, other = agent.run("go", thread="t").pending
    with pytest.raises(ValidationError):
        agent.resume("t", {typed.id: APPROVE, other.id: "a"})
    assert agent.pending("t") == agent.resume("t").pending == [typed]
    assert agent.resume("t", {typed.id: {"ok": True}}).output == "True | q=a"


def test_pending_needs_a_thread(drive):
    agent = drive(scripted(["done"]))
    with pytest.raises(StoredStateError, match="no thread 't'"):
        agent.pending("t")
    agent.run("go", thread="t")
    assert agent.pending("t") == []


def reviewed(script, *others, first=True):
    paid = []

    def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    human = HumanInTheLoopMiddleware({"pay": True})
    return scripted(script, pay, plugins=[human, *others] if first else [*others, human]), paid


@pytest.mark.parametrize("bad", [{"decisions": []}, "yes", {}])
def test_a_malformed_decision_leaves_the_pause(drive, bad):
    agent, paid = reviewed(after_calling(call("pay", amount=1)))
    [pause] = drive(agent).run("go", thread="t").pending
    with pytest.raises((ValueError, TypeError, KeyError)):
        drive(agent).resume("t", {pause.id: bad})
    assert agent.pending("t") == [pause]
    assert (drive(agent).resume("t", {pause.id: {"decisions": [APPROVE]}}).output, paid) == ("paid", [1])


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("decision", ["approve", "reject"])
@pytest.mark.parametrize("hook", ["before_agent", "before_model", "after_model", "after_agent"])
def test_a_call_that_a_hook_adds_and_jumps_to_is_reviewed(drive, hook, decision, first):
    def jump(self, state, runtime):
        if not any(getattr(message, "tool_calls", None) for message in state["messages"]):
            reply = AIMessage("", tool_calls=[{"name": "pay", "args": {"amount": 7}, "id": "c"}])
            return {"messages": [reply], "jump_to": "tools"}
        return None

    jumper = type("Jumper", (AgentMiddleware,), {hook: hook_config(can_jump_to=["tools"])(jump)})()
    agent, paid = reviewed(lambda prompt: "done", jumper, first=first)
    [pause] = drive(agent).run("go", thread="t").pending
    assert (pause.value["action_requests"][0]["args"], paid) == ({"amount": 7}, [])
    assert drive(agent).resume("t", {pause.id: {"decisions": [{"type": decision}]}}).output == "done"
    assert paid == ([7] if decision == "approve" else [])


@pytest.mark.parametrize("first", [True, False])
def test_a_jump_to_the_models_calls_asks_once(first):
    class Jumper(AgentMiddleware):
        @hook_config(can_jump_to=["tools"])
        def after_model(self, state, runtime):
            return {"jump_to": "tools"}

    agent, paid = reviewed(after_calling(call("pay", amount=1)), Jumper(), first=first)
    [pause] = agent.run("go", thread="t").pending
    assert (agent.resume("t", {pause.id: {"decisions": [APPROVE]}}).output, paid) == ("paid", [1])


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_snapshot_lists_an_answered_pause_only_in_the_history(is_nested):
    def pay(state):
        interrupt("sure?")
        interrupt("really?")
        raise OSError("the bank is down")

    builder = chain(Plain, pay=pay)
    graph = (chain(Plain, child=builder.compile()) if is_nested else builder).compile(":memory:")
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume=True), THREAD)
    assert [pause.value for pause in graph.get_state(THREAD).interrupts] == ["really?"]
    with pytest.raises(OSError, match="down"):
        graph.invoke(Command(resume=True), THREAD)
    for now in (graph.get_state(THREAD, subgraphs=True), asyncio.run(graph.aget_state(THREAD, subgraphs=True))):
        assert now.next and now.interrupts == now.tasks[0].interrupts == ()
        assert not (is_nested and now.tasks[0].state.interrupts)
    assert [pause.value for pause in next(graph.get_state_history(THREAD)).interrupts] == ["really?"]
