"""No jump or edit gets a call past `HumanInTheLoopMiddleware`."""

import pytest
from langchain.agents import middleware as lc
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.types import Command, Send, interrupt

from schemakit import Plugin, UpdateError
from schemakit.testing import call
from tests.agent.support import results, scripted
from tests.graph.support import THREAD

APPROVE = {"decisions": [{"type": "approve"}]}
PAY = {"name": "pay", "args": {"amount": 9}, "id": "slipped", "type": "tool_call"}
THREAD_ID = THREAD["configurable"]["thread_id"]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def build(paid):
    def pay(amount: int, confirm: bool = False) -> str:
        if confirm:
            interrupt("sure?")
        paid.append(amount)
        return "paid"

    def build(script, *tools, before=(), after=()):
        plugins = [*before, lc.HumanInTheLoopMiddleware({"pay": True}), *after]
        return scripted(script, pay, *tools, plugins=plugins, checkpointer=":memory:")

    return build


def slipped():
    return {"messages": [AIMessage("", tool_calls=[PAY])]}


def asked_about(result):
    [pause] = result.pending
    return [request["args"]["amount"] for request in pause.value["action_requests"]]


def changed(reply, **args):
    [first] = reply.tool_calls
    return {"messages": [reply.model_copy(update={"tool_calls": [first | {"args": first["args"] | args}]})]}


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("hook", ["before_agent", "before_model", "after_model", "after_agent"])
def test_a_hook_that_jumps_to_the_tools_is_reviewed(build, paid, drive, hook, side):
    def jump(state, runtime):
        return None if any(m.type == "tool" for m in state["messages"]) else slipped() | {"jump_to": "tools"}

    agent = drive(build(lambda prompt: "Done.", **{side: [getattr(lc, hook)(can_jump_to=["tools"])(jump)]}))
    result = agent.run("Go.", thread="t")
    assert (asked_about(result), paid) == ([9], [])
    assert (agent.resume("t", {result.pending[0].id: APPROVE}).output, paid) == ("Done.", [9])


@pytest.mark.parametrize("by", ["middleware", "plugin", "plugin after a jump"])
def test_a_call_that_is_changed_after_its_review_is_reviewed_again(build, paid, by):
    def raised(reply):
        return changed(reply, amount=9) if reply.type == "ai" and reply.tool_calls else None

    class Raises(Plugin):
        def after_model(self, state):
            return raised(state.messages[-1])

    jump = lc.after_model(can_jump_to=["tools"])(lambda state, runtime: {"jump_to": "tools"})
    hooks = {
        "middleware": [lc.after_model(lambda state, runtime: raised(state["messages"][-1]))],
        "plugin": [Raises()],
        "plugin after a jump": [Raises(), jump],
    }
    agent = build([call("pay", amount=1), "Done."], before=hooks[by])
    result = agent.resume("t", {agent.run("Go.", thread="t").pending[0].id: APPROVE})
    assert (paid, asked_about(result)) == ([], [9])
    assert (agent.resume("t", {result.pending[0].id: APPROVE}).output, paid) == ("Done.", [9])


def test_one_approval_does_not_run_a_call_twice(build, paid):
    @lc.before_model(can_jump_to=["tools"])
    def again(state, runtime):
        last = state["messages"][-1]
        return {"messages": [RemoveMessage(last.id)], "jump_to": "tools"} if last.type == "tool" else None

    agent = build([call("pay", amount=1)], before=[again])
    result = agent.resume("t", {agent.run("Go.", thread="t").pending[0].id: APPROVE})
    assert (paid, asked_about(result)) == ([1], [1])


@pytest.mark.parametrize("goto", ["tools", "model", Send("tools", "slipped"), Send("tools", [PAY])], ids=str)
def test_a_tools_command_does_not_run_a_call(build, paid, goto):
    def hop() -> Command:
        return Command(goto=goto, update=slipped())

    assert (build([call("hop"), "Done."], hop).run("Go.").output, paid) == ("Done.", [])


@pytest.mark.parametrize("goto", ["tools", Send("tools", "slipped"), Send("tools", [PAY])], ids=["node", "id", "call"])
@pytest.mark.parametrize("door", ["input", "update_state"])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_command_from_outside_does_not_run_a_call(build, paid, goto, door, is_new):
    agent, command = build(lambda prompt: "Done."), Command(goto=goto, update=slipped())
    if not is_new:
        agent.graph.invoke({"messages": "Go."}, THREAD)
    if door == "update_state":
        agent.graph.update_state(THREAD, command, as_node="model")
    messages = agent.graph.invoke(command if door == "input" else None, THREAD)["messages"]
    assert paid == []
    assert any("no human has reviewed" in message.text for message in messages)


def test_a_command_does_not_skip_a_review_that_waits(build, paid):
    agent = build([call("pay", amount=1), "Done."])
    agent.run("Go.", thread=THREAD_ID)
    agent.graph.invoke(Command(goto="tools"), THREAD)
    assert paid == []


@pytest.mark.parametrize("door", ["update_state", "command"])
def test_calls_that_are_up_for_review_cannot_be_edited(build, paid, door):
    agent = build([call("pay", amount=1), "Done."])
    paused = agent.run("Go.", thread=THREAD_ID)
    edit, answers = changed(paused.state.messages[-1], amount=9), {paused.pending[0].id: APPROVE}
    with pytest.raises(UpdateError, match="has been asked about"):
        if door == "update_state":
            agent.update_state(THREAD_ID, edit)
        else:
            agent.graph.invoke(Command(update=edit, resume=answers), THREAD)
    assert (agent.resume(THREAD_ID, answers).output, paid) == ("Done.", [1])


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_approved_call_that_waits_runs_only_as_it_was_approved(build, paid, is_edited):
    agent = build([call("pay", amount=1, confirm=True), "Done."])
    paused = agent.resume("t", {agent.run("Go.", thread="t").pending[0].id: APPROVE})
    if is_edited:
        agent.update_state("t", changed(paused.state.messages[-1], amount=9))
    [result] = results(agent.resume("t", {paused.pending[0].id: "yes"}).state)
    assert (paid, "no human has reviewed" in result.text) == ([] if is_edited else [1], is_edited)
