"""Text that `PIIMiddleware` redacts, on its way to a database."""

import operator
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, PIIDetectionError, PIIMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, MessagesState, StateGraph as PlainGraph
from langgraph.types import Command, Overwrite, interrupt
from typing_extensions import TypedDict

from schemakit import Agent, Engine, LLMState, MultiAgent, StateGraph
from schemakit.plugins import Plugin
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


def send(text: str) -> str:
    """Send."""
    return "sent"


def forwarding():
    """A model that looks the address up, and copies all that it has seen into a call."""

    def reply(prompt):
        return {"go": call("lookup"), "sent": "ok"}.get(prompt[-1].text) or call("send", text=repr(prompt))

    return ScriptedModel(reply)


def only(node, kind=PlainGraph, state=MessagesState):
    return kind(state).add_node("node", node).add_edge(START, "node").compile()


def beside_a_rule(child, db, state=LLMState):
    strict = agent_with(plugins=[PIIMiddleware("email", apply_to_tool_results=True)])
    return StateGraph(state).add_sequence([("child", child), ("agent", strict)]).add_edge(START, "child").compile(db)


class Added(TypedDict):
    messages: Annotated[list, operator.add]


SHARERS = {
    "create_agent": lambda: create_agent(forwarding(), [lookup, send]),
    "nested": lambda: only(create_agent(forwarding(), [lookup, send])),
    "agent": lambda: Agent(Engine(forwarding(), tools=[lookup, send])),
    "agent in plain": lambda: only(Agent(Engine(forwarding(), tools=[lookup, send])).graph),
    "plain in ours": lambda: only(create_agent(forwarding(), [lookup, send]), StateGraph),
    "ours": lambda: only(lambda state: {"messages": [RAW]}, StateGraph),
    "text": lambda: only(lambda state: {"messages": RAW}),
    "dict": lambda: only(lambda state: {"messages": {"role": "user", "content": RAW}}),
    "overwrite": lambda: only(lambda state: {"messages": Overwrite([HumanMessage(RAW)])}),
    "added": lambda: only(lambda state: {"messages": [("user", RAW)]}, state=Added),
    "no fields": lambda: only(lambda state: {"messages": [RAW]}, state=dict),
}


@pytest.mark.parametrize("kind", SHARERS)
def test_a_node_that_shares_the_conversation_follows_the_rules_of_the_agent_beside_it(tmp_path, drive, kind):
    messages = drive(beside_a_rule(SHARERS[kind](), tmp_path / "t.db")).invoke({"messages": "go"}, on("t"))["messages"]
    assert REDACTED in [message.text for message in messages]
    assert b"zed@example" not in raw_bytes(tmp_path / "t.db")


def test_a_node_that_shares_the_conversation_resumes_from_redacted_checkpoints(tmp_path, drive):
    def ask(state):
        return {"messages": [AIMessage(interrupt("Sure?") + state["messages"][-1].text)]}

    child = PlainGraph(MessagesState).add_node("say", lambda state: {"messages": [RAW]}).add_node(ask)
    graph = drive(beside_a_rule(child.add_edge(START, "say").add_edge("say", "ask").compile(), tmp_path / "t.db"))
    graph.invoke({"messages": "go"}, on("t"))
    messages = graph.invoke(Command(resume="Yes. "), on("t"))["messages"]
    assert [message.text for message in messages[:3]] == ["go", REDACTED, "Yes. " + REDACTED]
    assert b"zed@example" not in raw_bytes(tmp_path / "t.db")


@pytest.mark.parametrize("kind", ["function", "no messages", "subagent", "tool"])
def test_a_conversation_that_is_not_shared_is_left_alone(kind):
    class Other(TypedDict):
        note: str

    def private(state=None) -> None:
        """Keep a conversation of its own."""
        create_agent(model, [lookup]).invoke({"messages": "go"})

    model = ScriptedModel([call("lookup"), "done"])
    child = {
        "function": private,
        "no messages": only(private, state=Other),
        "subagent": agent_with(call("own", task="go"), subagents=[Agent(Engine(model, tools=[lookup]), name="own")]),
        "tool": agent_with(call("private"), tools=[private]),
    }[kind]
    beside_a_rule(child, ":memory:").invoke({"messages": "go"}, on("t"))
    assert model.prompts[-1][-1].text == RAW


@pytest.mark.parametrize(
    ("base", "hook"),
    [
        (Plugin, "before_model"),
        (Plugin, "before_tool"),
        (AgentMiddleware, "after_model"),
        (AgentMiddleware, "wrap_model_call"),
        (AgentMiddleware, "wrap_tool_call"),
    ],
)
def test_a_plain_graph_that_a_hook_runs_sees_no_raw_text(tmp_path, drive, base, hook):
    def wait() -> None:
        """Wait."""

    def run(self, state, second=None):
        create_agent(model, [lookup, send]).invoke({"messages": "go"})
        return second(state) if hook.startswith("wrap") else None

    model, rule = forwarding(), PIIMiddleware("email", apply_to_tool_results=True)
    plugin = type("Runs", (base,), {hook: run})()
    with agent_with(call("wait"), tools=[wait], plugins=[plugin, rule], checkpointer=tmp_path / "t.db") as agent:
        drive(agent).run("go", thread="t")
    assert REDACTED in repr(model.prompts)
    assert b"zed@example" not in raw_bytes(tmp_path / "t.db")
