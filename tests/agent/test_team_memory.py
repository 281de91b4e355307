"""What a team's members are told: on later turns, after edits, and when they are asked again."""

from typing import Annotated

import pytest
from langchain.agents.middleware import PIIMiddleware, SummarizationMiddleware
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.graph import START
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from pydantic import BaseModel

from schemakit import LLMState, MessagesState, MultiAgent, Shared, StateGraph, Update
from schemakit.agent import rounds
from schemakit.agent.tools.conversation import Conversation
from schemakit.plugins import Keys
from schemakit.reducers import append
from schemakit.schema import limits
from schemakit.testing import ScriptedModel, call
from tests.agent.support import echo, scripted, texts


def worker(name="a", **options):
    """It makes a call about the last thing that it was told, and then answers."""

    def script(prompt):
        last = prompt[-1]
        return f"{name} did {last.text}" if last.type == "tool" else call("echo", text=f"<{last.text}>")

    return scripted(script, echo, name=name, **options)


def keyed_team(*agents, **options):
    return MultiAgent(agents, plugins=[Keys(by="name")], **options)


def told(agent, at=-2):
    return [text for text in texts(agent.engine.model.prompts[at]) if text]


def after_two_turns(agent, **options):
    team = keyed_team(agent, **options)
    team.run("one", thread="t")
    return team, team.run("two", thread="t").state.messages


ONE, TWO = ["<one>", "a did <one>"], ["<two>", "a did <two>"]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda held: [], ["one", *ONE, "two", *TWO]),
        (lambda held: [RemoveMessage(id=held[2].id)], ["one", *ONE, "Continue.", *TWO]),
        (lambda held: [RemoveMessage(id=each.id) for each in held[:2]], ["two", *TWO]),
        (lambda held: [HumanMessage("uno", id=held[0].id)], ["uno", *ONE, "two", *TWO]),
        (lambda held: [held[1].model_copy(update={"content": "edited"})], ["one", "edited", "two", *TWO]),
        (lambda held: [RemoveMessage(id=REMOVE_ALL_MESSAGES), HumanMessage("gist"), *held[2:]], ["gist", "two", *TWO]),
    ],
    ids=["none", "remove a message", "remove an answer", "edit a message", "edit an answer", "summarise"],
)
def test_a_keyed_member_sees_the_conversation_as_it_is_now_with_its_own_calls(drive, edit, expected):
    team, held = after_two_turns(agent := worker())
    team.update_state("t", {"messages": edit(held)})
    drive(team).run("three", thread="t")
    assert told(agent) == [*expected, "three"]
    drive(team).run("four", thread="t")
    assert told(agent) == [*expected, "three", "<three>", "a did <three>", "four"]


@pytest.mark.parametrize(("removed", "expected"), [(0, ["one", *ONE, "two", *TWO]), (2, ["two", "a did <two>"])])
def test_a_memory_that_was_stored_without_a_count_keeps_its_calls_until_an_edit(monkeypatch, removed, expected):
    with monkeypatch.context() as patch:
        patch.setattr(rounds, "Conversation", lambda **parts: Conversation(**parts | {"has_memory": False}))
        team, held = after_two_turns(agent := worker())
    team.update_state("t", {"messages": [RemoveMessage(id=each.id) for each in held[:removed]]})
    team.run("three", thread="t")
    assert told(agent) == [*expected, "three"]


def test_a_members_own_summary_lasts_until_what_it_covers_is_removed():
    summariser = ScriptedModel(lambda prompt: "gist with 4111" if "4111" in prompt[0].text else "gist")
    summary = SummarizationMiddleware(summariser, trigger=("messages", 7), keep=("messages", 2))
    team = keyed_team(agent := scripted(lambda prompt: "ok", name="a", plugins=[summary]))
    for text in ("card 4111", "2", "3", "4", "5"):
        first = team.run(text, thread="t").state.messages[0]
    gist, *rest = told(agent, -1)
    assert (gist.endswith("gist with 4111"), rest, len(summariser.prompts)) == (True, ["ok", "4", "ok", "5"], 1)
    team.update_state("t", {"messages": [RemoveMessage(id=first.id)]})
    team.run("6", thread="t")
    assert "4111" not in str(team.get_state("t", child="a").messages)


def test_a_member_that_speaks_twice_in_a_row_remembers_each_turn_once():
    agent = scripted(["first", "second", "third", "fourth"], name="a")
    team = keyed_team(agent, mode="conditional", route=lambda state: "a" if state.step_count < 2 else None)
    asked = team.run("one", thread="t").state.messages[0]
    team.update_state("t", {"messages": [HumanMessage("uno", id=asked.id)]})
    team.run("two", thread="t")
    assert texts(team.get_state("t", child="a").messages) == ["uno", "first", "second", "two", "third", "fourth"]


@pytest.mark.parametrize("plugins", [[], [Keys(by="name")]], ids=["fresh", "keyed"])
def test_a_conversation_may_outgrow_the_limit_on_one_write(monkeypatch, plugins):
    monkeypatch.setattr(limits, "MAX_BYTES", 50_000)
    team = MultiAgent([scripted(lambda prompt: str(len(prompt)), name="a")], plugins=plugins)
    assert [team.run(letter * 20_000, thread="t").output for letter in "abcd"] == ["1", "3", "5", "7"]


def test_a_member_redacts_a_conversation_that_its_team_has_inherited():
    agent = scripted(["ok"], name="a", plugins=[PIIMiddleware("email")])
    graph = StateGraph(MessagesState).add_node("team", MultiAgent([agent])).add_edge(START, "team").compile()
    graph.invoke({"messages": ["I am a@example.com", "hello"]})
    assert told(agent, 0) == ["I am [REDACTED_EMAIL]", "hello"]


class Till(LLMState):
    paid: Annotated[list[int], append, Shared] = []
    receipts: Annotated[list[str], append] = []


def pay() -> Update:
    return Update("Paid.", paid=[1], receipts=["r"])


@pytest.mark.parametrize("plugins", [[], [Keys(by="name")]], ids=["fresh", "keyed"])
@pytest.mark.parametrize("mode", ["sequential", "parallel"])
def test_resume_asks_a_member_again_from_where_its_provider_failed(drive, tmp_path, mode, plugins):
    flaky = scripted([call("pay"), OSError("503"), OSError("503"), "B"], pay, name="b", state=Till)
    agents = [scripted(["A"], name="a"), flaky, scripted(["C"], name="c")]
    with MultiAgent(agents, mode=mode, plugins=plugins, checkpointer=tmp_path / "db") as team:
        assert drive(team).run("go", thread="t").stop_reason == "child_failed"
        assert drive(team).resume("t").stop_reason == team.get_state("t").stop_reason == "child_failed"
        assert [each.thread for each in team.threads.list(status="child_failed")] == ["t"]
        team.threads.compact("t")
        result = drive(team).resume("t")
    state = result.state
    assert (result.stop_reason, state.agent_errors, result.usage.model_calls) == ("completed", {}, 4)
    assert (state.paid, state.agent_states["b"]) == ([1], {"receipts": ["r"]})
    assert result.output == ("C" if mode == "sequential" else {"a": "A", "b": "B", "c": "C"})
    assert told(flaky, -1) == (["go", "A", "Continue.", "Paid."] if mode == "sequential" else ["go", "Paid."])


def test_resume_reaches_a_member_of_a_nested_team():
    team = MultiAgent([MultiAgent([scripted([OSError(), "fine"], name="a")], name="inner")])
    assert team.run("go", thread="t").stop_reason == "child_failed"
    assert team.resume("t").output == "fine"


def test_resume_does_not_ask_a_member_that_a_limit_has_stopped():
    team = MultiAgent([agent := worker(max_steps=1)])
    team.run("go", thread="t")
    assert (team.resume("t").stop_reason, len(agent.engine.model.prompts)) == ("child_failed", 1)


class Score(BaseModel):
    points: int


@pytest.mark.parametrize("plugins", [[], [Keys(by="name")]], ids=["fresh", "keyed"])
@pytest.mark.parametrize("mode", ["sequential", "parallel"])
def test_resume_asks_only_the_member_that_failed_in_a_team_within_teams(tmp_path, mode, plugins):
    first = scripted([Score(points=3)], name="first", output_schema=Score)
    down = ConnectionError("down")
    second = scripted([call("echo", text="x"), down, down, "Second."], echo, name="second")
    inner = MultiAgent([first, second], mode=mode, name="inner", plugins=plugins)
    middle = MultiAgent([scripted(["Intro."], name="intro"), inner], name="middle", plugins=plugins)
    with MultiAgent([middle], checkpointer=str(tmp_path / "db"), plugins=plugins) as team:
        assert team.run("Go.", thread="t").stop_reason == team.resume("t").stop_reason == "child_failed"
        result = team.resume("t")
    assert result.output == ("Second." if mode == "sequential" else {"first": Score(points=3), "second": "Second."})
    assert len(first.engine.model.prompts) == 1
    assert texts(second.engine.model.prompts[-1]) == texts(second.engine.model.prompts[1])
