"""An agent's graph takes the place of `create_agent` in langgraph-swarm and langgraph-supervisor."""

from uuid import uuid4

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.managed import RemainingSteps
from langgraph.types import Command, Send, interrupt
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm

from schemakit import Agent, Engine, UpdateError
from schemakit.testing import ScriptedModel, call

pytestmark = pytest.mark.filterwarnings("ignore::langgraph.warnings.LangGraphDeprecationWarning")
THREAD = {"configurable": {"thread_id": str(uuid4())}}


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool
def confirm() -> str:
    """Ask the user."""
    return interrupt("Sure?")


def control(name, script, *tools):
    return create_agent(ScriptedModel(script), tools, name=name)


def ours(name, script, *tools):
    return Agent(Engine(ScriptedModel(script), tools=list(tools)), name=name).graph


@pytest.fixture(params=[control, ours])
def build(request):
    return request.param


def transcript(state):
    return [(m.name, m.text or m.tool_calls[0]["name"]) for m in state["messages"]]


def test_a_swarm_hands_over_and_back_and_keeps_the_active_agent(build, drive):
    alice = build("alice", [call("transfer_to_bob"), "Hello again."], create_handoff_tool(agent_name="bob"))
    script = [call("add", a=1, b=2), "It is 3.", call("transfer_to_alice")]
    bob = build("bob", script, add, create_handoff_tool(agent_name="alice"))
    swarm = drive(create_swarm([alice, bob], default_active_agent="alice").compile(checkpointer=InMemorySaver()))

    assert swarm.invoke({"messages": "Sum?"}, THREAD)["active_agent"] == "bob"
    state = swarm.invoke({"messages": "Alice, please."}, THREAD)
    assert state["active_agent"] == "alice"
    assert transcript(state) == [
        (None, "Sum?"),
        ("alice", "transfer_to_bob"),
        ("transfer_to_bob", "Successfully transferred to bob"),
        ("bob", "add"),
        ("add", "3"),
        ("bob", "It is 3."),
        (None, "Alice, please."),
        ("bob", "transfer_to_alice"),
        ("transfer_to_alice", "Successfully transferred to alice"),
        ("alice", "Hello again."),
    ]


def test_a_member_of_a_swarm_pauses_and_goes_on(build, drive):
    alice = build("alice", [call("transfer_to_bob")], create_handoff_tool(agent_name="bob"))
    bob = build("bob", [call("confirm"), "Done."], confirm)
    swarm = drive(create_swarm([alice, bob], default_active_agent="alice").compile(checkpointer=InMemorySaver()))

    assert [pause.value for pause in swarm.invoke({"messages": "Go."}, THREAD)["__interrupt__"]] == ["Sure?"]
    assert transcript(swarm.invoke(Command(resume="yes"), THREAD))[-2:] == [("confirm", "yes"), ("bob", "Done.")]


@pytest.mark.parametrize("output_mode", ["full_history", "last_message"])
def test_a_supervisor_gets_a_workers_messages_on_each_turn(build, drive, output_mode):
    worker = build("worker", [call("add", a=1, b=2), "It is 3."] * 2, add)
    model = ScriptedModel([call("transfer_to_worker"), "Three."] * 2)
    team = create_supervisor([worker], model=model, output_mode=output_mode).compile(checkpointer=InMemorySaver())

    drive(team).invoke({"messages": "Sum?"}, THREAD)
    assert transcript(drive(team).invoke({"messages": "Sum?"}, THREAD)) == 2 * [
        (None, "Sum?"),
        ("supervisor", "transfer_to_worker"),
        ("transfer_to_worker", "Successfully transferred to worker"),
        *([("worker", "add"), ("add", "3")] if output_mode == "full_history" else []),
        ("worker", "It is 3."),
        ("worker", "Transferring back to supervisor"),
        ("transfer_back_to_supervisor", "Successfully transferred back to supervisor"),
        ("supervisor", "Three."),
    ]


def test_a_worker_takes_what_a_supervisors_parallel_transfers_send(build, drive):
    workers = [build(name, [call("confirm"), "Agreed."], confirm) for name in ("alice", "bob")]
    transfers = [{"name": f"transfer_to_{each.name}", "args": {}, "id": each.name} for each in workers]
    model = ScriptedModel([AIMessage("", tool_calls=transfers), "Both."])
    team = create_supervisor(workers, model=model, parallel_tool_calls=True).compile(checkpointer=InMemorySaver())

    assert [pause.value for pause in drive(team).invoke({"messages": "Go."}, THREAD)["__interrupt__"]] == ["Sure?"]
    said = transcript(drive(team).invoke(Command(resume="yes"), THREAD))
    assert "Agreed." in [text for _, text in said] and said[-1] == ("supervisor", "Both.")


def test_a_supervisors_own_state_may_have_managed_values(build, drive):
    class Desk(MessagesState):
        remaining_steps: RemainingSteps
        user: str

    model = ScriptedModel([call("transfer_to_worker"), "Three."])
    team = create_supervisor([build("worker", ["It is 3."])], model=model, state_schema=Desk).compile()
    state = drive(team).invoke({"messages": "Sum?", "user": "ann"})
    assert ("worker", "It is 3.") in transcript(state) and state["user"] == "ann"


def test_a_key_that_a_sent_node_makes_up_is_refused():
    worker, parent = ours("worker", ["Done."]), StateGraph(MessagesState)
    parent.add_node("work", lambda sent: worker.invoke({**sent, "mesages": "Go."}))
    parent.add_conditional_edges(START, lambda state: [Send("work", {**state, "topic": "sums"})])
    with pytest.raises(UpdateError, match=r"'mesages'.*Did you mean 'messages'"):
        parent.compile().invoke({"messages": "Go."})
