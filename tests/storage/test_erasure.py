"""The copies of a message's text that the runtime makes: `compact` erases them with the message, and nothing else."""

import operator
from datetime import date
from typing import Annotated, Literal, TypedDict

import pytest
from langchain.agents.middleware import SummarizationMiddleware, after_agent
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph as PlainGraph, add_messages
from langgraph.types import Command, Overwrite, Send, interrupt
from pydantic import BaseModel

from schemakit import Agent, Engine, Key, LLMState, MultiAgent, PlanAgent, Plugin, Shared, StateGraph, Update
from schemakit.plugins import Approval, Keys
from schemakit.reducers import append
from schemakit.testing import ScriptedModel, call
from tests.storage.support import agent_with, ask, on, said, yes_to
from tests.storage.test_compaction import SECRET, holds_secret, secret_message


class Card(BaseModel):
    number: str
    kind: Literal["credit"]


class Brief(LLMState):
    task: str


class Claim(LLMState):
    customer: Annotated[str, Key]
    card: Card
    due: date
    task: str


def echo(name, **options):
    def reply(prompt):
        return f"You said {next(m.text for m in reversed(prompt) if m.type == 'human' and m.text != 'Continue.')}"

    return Agent(Engine(ScriptedModel(reply)), name=name, **options)


def erase(agent, thread="t"):
    """Do as a user who sees only the conversation."""
    messages = agent.get_state(thread).messages
    found = [each for each in messages if SECRET in repr(each)]
    calls = {call["id"] for each in found for call in getattr(each, "tool_calls", ())}
    found += [each for each in messages if getattr(each, "tool_call_id", None) in calls and each not in found]
    agent.update_state(thread, {"messages": [RemoveMessage(each.id) for each in found]})
    agent.threads.compact(thread)


@pytest.mark.parametrize("plugins", [[], [Keys(by="name")]], ids=["fresh", "keyed"])
@pytest.mark.parametrize("mode", ["sequential", "parallel"])
def test_a_teams_outputs_and_its_members_briefs_and_answers_are_erased(checkpointer, mode, plugins):
    members = [echo("a", state=Brief), echo("b")]
    with MultiAgent(members, mode=mode, plugins=plugins, checkpointer=checkpointer) as team:
        team.run("kept", thread="t")
        team.run(SECRET, thread="t")
        erase(team)
        assert not holds_secret(checkpointer)
        state = team.get_state("t")
        assert (set(state.agent_outputs.values()), state.final_output) == ({"[erased]"}, None)
        assert not plugins or "You said kept" in said(team.get_state("t", child="a"), "ai")
        assert "You said last" in str(team.run("last", thread="t").output)


def test_a_keyed_childs_brief_arguments_and_structured_answer_are_erased(checkpointer):
    def lead(prompt):
        card = {"number": prompt[-1].text, "kind": "credit"}
        brief = call("clerk", task=f"Check {prompt[-1].text}", customer="ann", card=card, due="2030-01-31")
        return brief if prompt[-1].type == "human" else "done"

    def clerk(prompt):
        return call("Card", number=prompt[-1].text.split()[1], kind="credit")

    child = Agent(Engine(ScriptedModel(clerk), output_schema=Card), name="clerk", state=Claim)
    with Agent(Engine(ScriptedModel(lead)), subagents=[child], plugins=[Keys()], checkpointer=checkpointer) as agent:
        for text in ("first-card", SECRET):
            agent.run(text, thread="t")
        erase(agent)
        assert not holds_secret(checkpointer)
        memory = agent.get_state("t", child="clerk", key="ann")
        assert (said(memory), memory.customer, memory.due) == (
            ["Check first-card", "[erased]"],
            "ann",
            date(2030, 1, 31),
        )
        assert [each.number for each in agent.run("next-card", thread="t").state.agent_outputs.values()] == [
            "next-card"
        ]
        assert said(agent.get_state("t", child="clerk", key="ann"))[-1] == "Check next-card"


def test_a_structured_output_goes_with_its_message_and_not_before():
    model = ScriptedModel([call("Card", number=SECRET, kind="credit")])
    agent = Agent(Engine(model, output_schema=Card), checkpointer=(saver := InMemorySaver()))
    first = agent.run("Which card?", thread="t").state.messages[0]
    agent.update_state("t", {"messages": [RemoveMessage(first.id)]})
    agent.threads.compact("t")
    assert agent.get_state("t").final_output.number == SECRET
    erase(agent)
    assert not holds_secret(saver)


@pytest.mark.parametrize(
    "shape", [str, lambda text: {"é": [text], "yes": "yes"}, lambda text: Card(number=text, kind="credit")]
)
def test_a_pause_that_quotes_the_message_is_erased_at_each_level_and_can_be_answered(checkpointer, shape):
    def confirm(state):
        return {"messages": [interrupt(shape(f"Is {state['messages'][0].text} right?"))]}

    child = StateGraph(MessagesState).add_node(confirm).set_entry_point("confirm").compile()
    graph = StateGraph(MessagesState).add_node("child", child).set_entry_point("child").compile(checkpointer)
    given = [HumanMessage(SECRET, id="secret"), HumanMessage("yes", id="yes"), "kept"]
    (before,) = graph.invoke({"messages": given}, on("t"))["__interrupt__"]
    graph.update_state(on("t"), {"messages": [RemoveMessage("secret"), RemoveMessage("yes")]})
    graph.threads.compact("t")
    assert not holds_secret(checkpointer)
    (after,) = graph.get_state(on("t")).interrupts
    expected = shape("Is [erased] right?")
    assert (after.id, after.value) == (before.id, expected.model_dump() if isinstance(expected, Card) else expected)
    assert [each.text for each in graph.invoke(Command(resume="ok"), on("t"))["messages"]] == ["kept", "ok"]


def test_an_approval_shows_the_call_that_is_still_there():
    def pay(card: str) -> str:
        return f"paid by {card}"

    agent = agent_with(call("pay", card=SECRET), tools=[pay], plugins=[Approval(["pay"])])
    paused = agent.run(secret_message(), thread="t")
    agent.update_state("t", {"messages": [RemoveMessage("secret")]})
    agent.threads.compact("t")
    assert agent.pending("t") == paused.pending
    result = agent.resume("t", {paused.pending[0].id: {"type": "approve"}})
    assert said(result.state, "tool") == [f"paid by {SECRET}"]


def test_a_paused_member_and_one_that_has_finished_beside_it_lose_their_briefs(checkpointer):
    members = [agent_with(name="a", state=Brief), agent_with(call("ask"), tools=[ask], name="b", state=Brief)]
    with MultiAgent(members, mode="parallel", checkpointer=checkpointer) as team:
        paused = team.run(secret_message(), thread="t")
        team.update_state("t", {"messages": [HumanMessage("redacted", id="secret")]})
        team.threads.compact("t")
        assert not holds_secret(checkpointer)
        assert team.resume("t", yes_to(paused)).output == {"a": "done", "b": "done"}


def test_a_memory_loses_what_its_parent_has_taken_out_of_a_shared_field(checkpointer):
    class Notes(LLMState):
        notes: Annotated[list[str], append, Shared] = []
        own: list[str] = []

    def note() -> Update:
        return Update("noted", notes=["kept", SECRET], own=["mine"])

    child = agent_with(call("note"), tools=[note], name="kid", state=Notes)
    options = {"subagents": [child], "plugins": [Keys(by="name")], "checkpointer": checkpointer}
    with agent_with(call("kid", task="go"), **options) as agent:
        agent.run("hi", thread="t")
        agent.update_state("t", {"notes": Overwrite(["kept"])})
        agent.threads.compact("t")
        assert not holds_secret(checkpointer)
        assert agent.get_state("t", child="kid").own == ["mine"]
        assert agent.run("again", thread="t").state.notes == ["kept", "kept", SECRET]


class Chat(TypedDict):
    chat: Annotated[list[AnyMessage], lambda old, new: add_messages(old, new)]


@pytest.mark.parametrize("edit", [RemoveMessage("secret"), HumanMessage("redacted", id="secret")])
@pytest.mark.parametrize("builder", [StateGraph, PlainGraph])
def test_any_field_reducer_child_and_send_lose_their_copy(checkpointer, builder, edit):
    def confirm(state):
        return {"chat": [AIMessage(interrupt("?") + str(len(state["chat"])))]}

    child = builder(Chat).add_node(confirm).set_entry_point("confirm").compile()
    graph = StateGraph(Chat).add_node("child", child)
    graph = graph.add_conditional_edges("__start__", lambda state: Send("child", dict(state))).compile(checkpointer)
    graph.invoke({"chat": [HumanMessage(SECRET, id="secret"), HumanMessage("kept", id="kept")]}, on("t"))
    graph.update_state(on("t"), {"chat": [edit]})
    graph.threads.compact("t")
    assert not holds_secret(checkpointer)
    texts = [each.text for each in graph.invoke(Command(resume="saw "), on("t"))["chat"]]
    assert texts == (["redacted", "kept", "saw 2"] if edit.content else ["kept", "saw 1"])


def test_work_that_a_graph_has_taken_off_its_own_list_is_not_a_copy():
    class Queue(MessagesState):
        done: Annotated[list[str], operator.add]
        last: str

    def take(state):
        message = state["messages"][0]
        return Command(update={"messages": [RemoveMessage(message.id)], "last": message.text}, goto=Send("do", message))

    graph = StateGraph(Queue).add_node(take).add_node("do", lambda message: {"done": [message.text + interrupt("?")]})
    graph = graph.set_entry_point("take").compile(":memory:")
    graph.invoke(secret_message(), on("t"))
    graph.threads.compact("t")
    assert graph.invoke(Command(resume="!"), on("t")) == {"messages": [], "done": [SECRET + "!"], "last": SECRET}


def test_a_plan_and_its_results_are_erased():
    plan = call("Plan", thought=f"about {SECRET}", steps=[{"description": f"check {SECRET}", "expected_outcome": "ok"}])
    model = ScriptedModel([plan, f"checked {SECRET}", f"all is well with {SECRET}"])
    agent = PlanAgent(Engine(model), checkpointer=(saver := InMemorySaver()))
    assert SECRET in repr(agent.run(SECRET, thread="t").state.step_results)
    erase(agent)
    assert not holds_secret(saver)
    assert len(agent.get_state("t").step_results) == 1


def test_a_child_and_its_child_lose_what_they_made_of_a_brief():
    def lead(prompt):
        return call("kid", task=f"do {prompt[-1].text}") if prompt[-1].type == "human" else f"ok {prompt[-1].text}"

    keys = [Keys(by="name")]
    middle = Agent(Engine(ScriptedModel(lead)), name="middle", subagents=[echo("kid", state=Brief)], plugins=keys)
    team = MultiAgent([middle], plugins=keys, checkpointer=(saver := InMemorySaver()))
    team.run(SECRET, thread="t")
    erase(team)
    assert not holds_secret(saver)
    assert team.run("next", thread="t").output == "ok You said do next"


class Trim(Plugin):
    def before_model(self, state):
        return {"messages": [RemoveMessage(each.id) for each in state.messages[:-3]]}


def delegating(*plugins, **options):
    def script(prompt):
        return call("clerk", task=prompt[-1].text) if prompt[-1].type == "human" else prompt[-1].text

    engine, plugins = Engine(ScriptedModel(script)), [Keys(by="name"), *plugins]
    return Agent(engine, subagents=[echo("clerk")], plugins=plugins, **options)


def summariser():
    return SummarizationMiddleware(ScriptedModel(lambda _: "Orders."), trigger=("messages", 6), keep=("messages", 3))


@pytest.mark.parametrize("shorten", [summariser, Trim])
def test_a_memory_keeps_what_its_parent_has_only_summarised_or_trimmed(checkpointer, shorten):
    orders = [f"My order is number {number}" for number in range(3)]
    with delegating(shorten(), checkpointer=checkpointer) as lead:
        for text in (*orders, SECRET):
            lead.run(text, thread="t")
        assert not set(orders[:2]) & set(said(lead.get_state("t"), "human"))
        lead.update_state("t", {"messages": [RemoveMessage(each.id) for each in lead.get_state("t").messages]})
        lead.threads.compact("t")
        assert not holds_secret(checkpointer)
        memory = lead.get_state("t", child="clerk")
        assert (said(memory, "human")[:2], said(memory, "human")[-1]) == (orders[:2], "[erased]")
        assert said(memory, "ai")[:2] == [f"You said {text}" for text in orders[:2]]


def test_a_message_that_one_branch_trimmed_is_erased_when_another_removes_it(tmp_path):
    with delegating(summariser(), checkpointer=str(path := tmp_path / "db")) as lead:
        first = lead.run(SECRET, thread="t").state.messages
        point = lead.history("t")[0].checkpoint
        lead.run("Summarise it", thread="t")
        lead.run([*(RemoveMessage(each.id) for each in first), HumanMessage("Forget")], thread="t", checkpoint=point)
        lead.threads.compact("t")
    assert SECRET.encode() not in path.read_bytes()


def test_a_turn_that_a_hook_takes_back_is_erased(checkpointer):
    @after_agent
    def forget(state, runtime):
        return {"messages": [RemoveMessage(each.id) for each in state["messages"]]}

    with delegating(forget, checkpointer=checkpointer) as lead:
        lead.run(SECRET, thread="t")
        lead.threads.compact("t")
        assert not holds_secret(checkpointer)


def test_the_work_of_a_member_that_failed_is_erased(checkpointer):
    def fails(prompt):
        return call("look", text=prompt[0].text) if prompt[-1].type != "tool" else ConnectionError("down")

    def look(text: str) -> str:
        return f"Found {text}"

    inner = MultiAgent([echo("a"), Agent(Engine(ScriptedModel(fails), tools=[look]), name="b")], name="inner")
    with MultiAgent([inner], checkpointer=checkpointer) as team:
        assert team.run(SECRET, thread="t").stop_reason == "child_failed"
        erase(team)
        assert not holds_secret(checkpointer)
