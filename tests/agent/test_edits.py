"""`update_state` in the middle of a step."""

from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, interrupt
from pydantic import Field

from schemakit import MessagesState, StoredStateError, Update, UpdateError
from schemakit.plugins import Approval, Budget
from schemakit.reducers import append
from schemakit.testing import call
from tests.agent.support import after_calling, ask, results, scripted, texts
from tests.graph.support import THREAD, State, chain, fan, saved

APPROVE = {"type": "approve"}


class Desk(MessagesState):
    note: Annotated[str, Field(max_length=5)] = ""
    status: str = "new"
    log: Annotated[list[str], append] = []


def desk(**options):
    """An agent that is paused at a refund, beside a lookup that has finished."""
    looked = []

    def look() -> Update:
        looked.append(1)
        return Update("found", status="seen", log=["look"])

    def refund(amount: int, state: Desk) -> str:
        return f"{amount} for {state.note}"

    def script(prompt):
        return "done" if any(message.type == "tool" for message in prompt) else [call("look"), call("refund", amount=5)]

    agent = scripted(script, look, refund, state=Desk, plugins=[Approval(["refund"])], **options)
    [pause] = agent.run("go", thread="t").pending
    return agent, pause, looked


def test_edits_keep_the_pause_and_the_finished_call(drive, checkpointer):
    agent, pause, looked = desk(checkpointer=checkpointer)
    with agent:
        drive(agent).update_state("t", {"note": "VIP", "log": ["one"]})
        drive(agent.graph).update_state(THREAD, {"log": ["two"], "messages": ["hurry"]}, as_node="model")
        assert agent.pending("t") == [pause]
        assert agent.get_state("t").note == agent.history("t")[0].state.note == "VIP"
        result = drive(agent).resume("t", {pause.id: APPROVE})
        assert (texts(results(result.state)), looked) == (["found", "5 for VIP"], [1])
        assert result.state.log == ["one", "two", "look"]
        assert [message.type for message in agent.engine.model.prompts[-1]] == ["human", "ai", "tool", "tool", "human"]
        assert agent.get_state("t") == result.state


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"note": "far too long"}, "update_state wrote an invalid value"),
        ({"nte": "x"}, "Did you mean 'note'"),
        ({"stop_reason": "completed"}, "only the runtime"),
        ({"status": "closed"}, "as tool 'look' has"),
        ({"messages": [AIMessage("hello")]}, "would never run"),
        ("text", "takes a dict"),
    ],
)
def test_a_refused_edit_changes_nothing(values, message):
    agent, pause, _ = desk()
    before = agent.get_state("t")
    with pytest.raises(UpdateError, match=message):
        agent.update_state("t", values)
    assert (agent.get_state("t"), agent.pending("t")) == (before, [pause])


@pytest.mark.parametrize("everything", [False, True])
def test_removing_the_reply_whose_calls_wait_drops_their_pauses(drive, checkpointer, everything):
    agent, pause, _ = desk(checkpointer=checkpointer)
    with agent:
        ids = [REMOVE_ALL_MESSAGES] if everything else [message.id for message in agent.get_state("t").messages[1:]]
        drive(agent).update_state("t", {"messages": [RemoveMessage(id) for id in ids]})
        state = agent.get_state("t")
        assert ([message.text for message in state.messages], state.log) == ([] if everything else ["go"], ["look"])
        assert agent.pending("t") == []
        assert [each.status for each in agent.threads.list()] == ["completed"]
        with pytest.raises(UpdateError, match="not a pending pause"):
            agent.resume("t", {pause.id: APPROVE})
        assert agent.run("again", thread="t").stop_reason == "paused"


def test_removing_an_earlier_message_keeps_the_pause():
    agent, pause, _ = desk()
    agent.update_state("t", {"messages": [RemoveMessage(agent.get_state("t").messages[0].id)]})
    assert agent.pending("t") == [pause]


def test_an_approval_never_covers_other_arguments_than_it_showed():
    agent, _, _ = desk()
    reply = agent.get_state("t").messages[1].model_copy(deep=True)
    reply.tool_calls[1]["args"]["amount"] = 500
    with pytest.raises(UpdateError, match="up for approval"):
        agent.update_state("t", {"messages": [reply]})


@pytest.mark.parametrize("as_node", [None, "tools"])
def test_an_edit_may_answer_a_call(as_node, tmp_path):
    agent, _, looked = desk(checkpointer=tmp_path / "t.db")
    with agent:
        call_id = agent.get_state("t").messages[1].tool_calls[1]["id"]
        agent.graph.update_state(THREAD, {"messages": [ToolMessage("by hand", tool_call_id=call_id)]}, as_node)
        result = agent.resume("t")
    assert (sorted(texts(results(result.state))), result.output, looked) == (["by hand", "found"], "done", [1])


def test_new_input_keeps_an_edit_once():
    agent, _, _ = desk()
    agent.update_state("t", {"log": ["edit"]})
    assert agent.run("never mind", thread="t").state.log == ["edit", "look"]


def test_an_edit_keeps_a_paused_child_and_what_it_has_spent():
    child = scripted(after_calling(call("ask", question="q")), ask, name="child")
    agent = scripted(after_calling(call("child", task="go")), subagents=[child], state=Desk, plugins=[Budget(calls=4)])
    [pause] = agent.run("go", thread="t").pending
    agent.update_state("t", {"note": "x"})
    result = agent.resume("t", {pause.id: "a"})
    assert (result.output, result.usage.model_calls) == ("q=a", 4)


def test_an_edit_after_an_error_keeps_the_run_going():
    agent = scripted([ConnectionError(), "done"], state=Desk)
    with pytest.raises(ConnectionError):
        agent.run("go", thread="t")
    agent.update_state("t", {"note": "x"})
    assert agent.resume("t").output == "done"


def test_an_edit_needs_a_thread_and_starts_nothing_on_one_that_has_ended(drive):
    agent = drive(scripted(["done"], state=Desk))
    with pytest.raises(StoredStateError, match="no thread 't'"):
        agent.update_state("t", {"note": "x"})
    agent.run("go", thread="t")
    agent.update_state("t", {"note": "x"})
    assert (agent.resume("t").state.note, agent.resume("t").output) == ("x", "done")


@pytest.mark.parametrize("nested", [False, True])
def test_a_hand_built_graph_keeps_its_pauses_and_finished_tasks(drive, nested):
    ran = []
    builder = fan(
        State,
        done=lambda state: ran.append(1) or {"log": ["done"]},
        wait=lambda state: {"label": f"{interrupt('?')}{state.qty}"},
    )
    graph = drive(saved(chain(State, child=builder.compile()) if nested else builder))
    [pause] = graph.invoke({}, THREAD)["__interrupt__"]
    graph.update_state(graph.get_state(THREAD, subgraphs=True).tasks[0].state.config if nested else THREAD, {"qty": 3})
    assert graph.get_state(THREAD).interrupts == (pause,)
    result = graph.invoke(Command(resume={pause.id: "x"}), THREAD)
    assert (result["label"], result["log"], result["qty"], ran) == ("x3", ["done"], 3, [1])


@pytest.mark.parametrize("input", [None, Command(resume="x")])
def test_the_config_that_an_edit_gives_can_be_run_from(input):
    graph = saved(chain(State, wait=lambda state: {"label": interrupt("?")}))
    graph.invoke({}, THREAD)
    assert graph.invoke(input, graph.update_state(THREAD, {"count": 1}))["count"] == 1
    assert graph.get_state(THREAD).values["count"] == 1
    if input is None:
        assert graph.invoke(Command(resume="x"), THREAD)["count"] == 1
