"""Text that `PIIMiddleware` redacts, on its way to a database."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import PIIDetectionError, PIIMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage
from langgraph.graph import START
from langgraph.types import Command, Overwrite, interrupt

from schemakit import Agent, Engine, LLMState, MultiAgent, StateGraph
from schemakit.testing import ScriptedModel, call
from tests.storage.support import agent_with, on, raw_bytes, said

RAW, REDACTED = "Write to zed@example.com", "Write to [REDACTED_EMAIL]"


@pytest.fixture
def build(tmp_path):
    agents = []

    def build(*calls, rule=None, **options):
        plugins = [PIIMiddleware("email", **rule or {})]
        agents.append(agent_with(*calls, plugins=plugins, checkpointer=tmp_path / "t.db", **options))
        return agents[-1]

    yield build
    assert b"zed@example" not in raw_bytes(tmp_path / "t.db")
    for agent in agents:
        assert "zed@example" not in repr(agent.history("t"))
        agent.close()


@pytest.mark.parametrize(
    "input",
    [
        RAW,
        [("user", RAW)],
        {"messages": [HumanMessage([{"type": "text", "text": RAW}])]},
        {"messages": Overwrite([HumanMessage(RAW)])},
        Command(update={"messages": [RAW]}, goto="model"),
    ],
    ids=["text", "tuple", "blocks", "overwrite", "command"],
)
def test_an_input_is_redacted_before_it_is_stored(build, drive, input):
    assert drive(build().graph).invoke(input, on("t"))["messages"][0].text == REDACTED


def test_an_edit_is_redacted_before_it_is_stored(build):
    (agent := build()).run("Hello", thread="t")
    agent.graph.update_state(on("t"), {"messages": [HumanMessage(RAW)]})
    assert said(agent.get_state("t")) == ["Hello", REDACTED]


def test_the_field_that_a_text_input_fills_is_redacted_too(build):
    class Asked(LLMState):
        question: str

    assert build(state=Asked).run(RAW, thread="t").state.question == REDACTED


def test_a_tools_error_is_redacted_before_it_is_stored(build):
    def send() -> str:
        """Send."""
        raise OSError(RAW)

    result = build(call("send"), tools=[send], rule={"apply_to_tool_results": True}).run("go", thread="t")
    assert REDACTED in said(result.state, "tool")[0]


def test_a_blocked_input_is_not_stored_and_the_thread_goes_on(build):
    (agent := build(rule={"strategy": "block"})).run("Hello", thread="t")
    with pytest.raises(PIIDetectionError):
        agent.run(RAW, thread="t")
    assert said(agent.run("Again", thread="t").state) == ["Hello", "Again"]


def test_a_team_stores_its_conversation_as_its_members_redact_it(tmp_path):
    members = [agent_with(name="a", plugins=[PIIMiddleware("email")]), agent_with(name="b")]
    with MultiAgent([MultiAgent(members, name="inner")], checkpointer=tmp_path / "t.db") as team:
        assert said(team.run(RAW, thread="t").state) == [REDACTED]
    assert b"zed@example" not in raw_bytes(tmp_path / "t.db")


def test_an_input_stays_as_it_is_if_the_rule_is_not_for_inputs():
    agent = agent_with(plugins=[PIIMiddleware("email", apply_to_input=False, apply_to_output=True)])
    assert said(agent.run(RAW).state) == [RAW]


def lookup() -> str:
    """Look up."""
    return RAW


@pytest.mark.parametrize("depth", [1, 2])
def test_a_subagents_results_and_answer_follow_its_callers_rules(build, depth):
    child = Agent(Engine(ScriptedModel([call("lookup"), RAW]), tools=[lookup]), name="child")
    child = child if depth == 1 else agent_with(call("child", task="go"), subagents=[child], name="middle")
    agent = build(call(child.name, task="go"), subagents=[child], rule={"apply_to_tool_results": True})
    assert said(agent.run("go", thread="t").state, "tool") == [REDACTED if depth == 1 else "done"]


def test_the_input_of_an_agent_that_a_tool_runs_follows_its_callers_rules(build, drive):
    def delegate() -> str:
        """Delegate."""
        return said(agent_with().run(RAW).state)[0]

    assert said(drive(build(call("delegate"), tools=[delegate])).run("go", thread="t").state, "tool") == [REDACTED]


def test_a_members_rules_leave_the_other_members_own_messages_alone():
    model = ScriptedModel([call("lookup"), "done"])
    strict = agent_with(name="a", plugins=[PIIMiddleware("email", apply_to_tool_results=True)])
    MultiAgent([strict, Agent(Engine(model, tools=[lookup]), name="b")]).run("go")
    assert model.prompts[-1][-1].text == RAW


@pytest.mark.parametrize("depth", [1, 2])
def test_a_graph_stores_its_conversation_as_its_agents_redact_it(tmp_path, depth):
    def around(node, db=None):
        return StateGraph(LLMState).add_node("node", node).add_edge(START, "node").compile(db)

    agent = agent_with(plugins=[PIIMiddleware("email")])
    graph = around(agent if depth == 1 else around(agent), tmp_path / "t.db")
    assert [message.text for message in graph.invoke({"messages": RAW}, on("t"))["messages"]] == [REDACTED, "done"]
    assert b"zed@example" not in raw_bytes(tmp_path / "t.db")


@pytest.mark.parametrize("input", [RAW, [("user", RAW)], [{"role": "user", "content": RAW}], [HumanMessage(RAW)]])
def test_a_plain_langgraph_child_is_stored_by_its_callers_rules_and_still_resumes(build, drive, input):
    def confirm() -> str:
        """Confirm."""
        return interrupt("Sure?")

    def reply(prompt):
        return {1: call("lookup"), 3: call("confirm")}.get(len(prompt), RAW)

    def delegate() -> str:
        """Delegate."""
        return create_agent(ScriptedModel(reply), [lookup, confirm]).invoke({"messages": input})["messages"][-1].text

    agent = drive(build(call("delegate"), tools=[delegate], rule={"apply_to_tool_results": True}))
    [pause] = agent.run("go", thread="t").pending
    assert said(agent.resume("t", {pause.id: "yes"}).state, "tool") == [REDACTED]


@pytest.mark.parametrize("source", ["input", "result"])
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_plain_childs_model_sees_no_raw_text_to_copy_into_a_call(build, drive, source, is_traced):
    def send(text: str) -> str:
        """Send."""
        return "sent"

    given = [HumanMessage(RAW if source == "input" else "go", id="1")]
    model = ScriptedModel(lambda said: {1: call("lookup"), 3: call("send", text=repr(said))}.get(len(said), "ok"))

    def delegate() -> str:
        """Delegate."""
        return create_agent(model, [lookup, send]).invoke({"messages": given})["messages"][-1].text

    agent = drive(build(call("delegate"), tools=[delegate], rule={"apply_to_tool_results": True}))
    result = agent.run("go", thread="t", config={"callbacks": [BaseCallbackHandler()] * is_traced})
    assert said(result.state, "tool") == ["ok"]
    assert "zed@example" not in repr(model.prompts)
    assert given[0].text == (RAW if source == "input" else "go")


def test_a_traced_child_of_ours_is_not_changed_in_place_by_a_rule_that_matches_its_own_output():
    def delegate() -> str:
        """Delegate."""
        child = StateGraph(LLMState).add_node("n", lambda state: state).add_edge(START, "n").compile()
        return child.invoke({"messages": "a pin"})["messages"][0].text

    rule = PIIMiddleware("pin", detector="(?i)pin")
    result = agent_with(call("delegate"), tools=[delegate], plugins=[rule]).run(
        "go", config={"callbacks": [BaseCallbackHandler()]}
    )
    assert said(result.state, "tool") == ["a [REDACTED_PIN]"]
