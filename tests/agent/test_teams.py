from typing import Annotated

import pytest
from langgraph.types import interrupt
from pydantic import BaseModel

from schemakit import Agent, Engine, LLMState, MultiAgent, RunStopped, SchemaError, Shared, Update, UpdateError
from schemakit.reducers import append
from schemakit.testing import ScriptedModel, call
from tests.agent.support import after_calling, ask, echo, scripted, texts


class Desk(LLMState):
    title: Annotated[str, Shared] = ""
    log: Annotated[list[str], append, Shared] = []


class Verdict(BaseModel):
    ok: bool


def says(name, **options):
    return scripted(lambda prompt: f"{name} spoke", name=name, **options)


def writer(name, **fields):
    def write() -> Update:
        return Update(name, **fields)

    return scripted(after_calling(call("write")), write, name=name, state=Desk)


def heard(agent):
    return [text for text in texts(agent.engine.model.prompts[-1]) if text != "Continue."]


def test_in_sequence_each_sees_the_conversation_and_the_earlier_answers(run):
    first, last = writer("a", log=["a"]), scripted([Verdict(ok=True)], name="c", output_schema=Verdict)
    result = run(MultiAgent([first, says("b"), last], max_steps=1), "go")
    assert heard(last) == ["go", "a", "b spoke"]
    assert (result.output, result.state.log, result.usage.model_calls) == (Verdict(ok=True), ["a"], 4)
    assert [m.name for m in result.state.messages] == [None, "a", "b", "c"]


def test_a_later_turn_sees_the_whole_conversation(drive, checkpointer):
    a = says("a")
    with MultiAgent([a, says("b")], checkpointer=checkpointer) as team:
        drive(team).run("one", thread="t")
        result = drive(team).run("two", thread="t")
        assert heard(a) == ["one", "a spoke", "b spoke", "two"] and drive(team).get_state("t") == result.state


def test_in_parallel_none_sees_another_and_the_output_has_all(run):
    members = [writer("a", log=["a"]), writer("b", log=["b"])]
    result = run(MultiAgent(members, mode="parallel"), {"messages": "go", "log": ["0"]})
    assert (result.output, result.state.log) == ({"a": "a", "b": "b"}, ["0", "a", "b"])
    assert heard(members[1]) == ["go", "", "b"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_route_names_each_round_until_it_gives_none(run, is_async):
    def route(state):
        return {0: "b", 1: ["a", "b"]}.get(state.step_count)

    async def aroute(state):
        return route(state)

    result = run(MultiAgent([says("a"), says("b")], mode="conditional", route=aroute if is_async else route), "go")
    assert result.output == {"a": "a spoke", "b": "b spoke"} and len(result.state.messages) == 4


def test_max_steps_bounds_a_route(run):
    result = run(MultiAgent([says("a")], mode="conditional", route=lambda state: "a", max_steps=3), "go")
    assert (result.stop_reason, result.usage.model_calls) == ("max_steps", 3)


@pytest.mark.parametrize(("choice", "named"), [("writter", "Did you mean 'writer'"), (["writer"] * 2, "twice")])
def test_a_wrong_route_is_refused_by_name(choice, named):
    with pytest.raises(UpdateError, match=named):
        MultiAgent([says("writer")], mode="conditional", route=lambda state: choice).run("go")


@pytest.mark.parametrize(("mode", "kept"), [("sequential", ["a"]), ("parallel", ["a", "c"])])
def test_a_failed_member_ends_the_team_and_the_others_work_is_kept(run, mode, kept):
    members = [writer("a", log=["a"]), scripted([OSError("down")], name="b"), writer("c", log=["c"])]
    result = run(MultiAgent(members, mode=mode), "go")
    assert (result.stop_reason, result.state.agent_errors) == ("child_failed", {"b": "raised OSError: down"})
    assert result.state.log == list(result.state.agent_outputs) == kept
    with pytest.raises(RunStopped, match=r"child_failed.*b raised OSError"):
        _ = result.output


def test_a_team_that_failed_starts_its_next_run_clean(drive):
    team = drive(MultiAgent([scripted([OSError(), "fine"], name="a")]))
    assert [team.run("go", thread="t").stop_reason for _ in range(2)] == ["child_failed", "completed"]


def test_a_nested_teams_failure_is_not_hidden():
    inner = MultiAgent([scripted([OSError("down")], name="a")], name="inner")
    assert "a raised OSError: down" in MultiAgent([inner]).run("go").state.agent_errors["inner"]


def test_of_members_whose_writes_clash_the_first_lands_and_the_other_fails(run):
    members = [writer(name, title=name, log=[name]) for name in "ab"] + [writer("c", log=["c"])]
    result = run(MultiAgent(members, mode="parallel"), "go")
    state = result.state
    assert (result.stop_reason, state.title, state.log, result.usage.model_calls) == (
        "child_failed",
        "a",
        ["a", "c"],
        6,
    )
    assert "'title'" in state.agent_errors["b"] and list(state.agent_outputs) == ["a", "c"]


def test_members_pause_and_are_answered_one_at_a_time(drive, checkpointer):
    a, b = (scripted(after_calling(call("ask", question=name)), ask, name=name) for name in "ab")
    once = says("once")
    with MultiAgent(
        [MultiAgent([a, once, b], mode="parallel", name="inner"), says("z")], checkpointer=checkpointer
    ) as team:
        result = drive(team).run("go", thread="t")
        assert [pause.path for pause in result.pending] == [("team", "inner", "a"), ("team", "inner", "b")]
        for answer in (2, 1):
            result = drive(team).resume("t", {result.pending[-1].id: answer})
    assert result.state.agent_outputs == {"inner": {"a": "a=1", "once": "once spoke", "b": "b=2"}, "z": "z spoke"}
    assert (result.usage.model_calls, len(once.engine.model.prompts)) == (6, 1)


def test_a_route_may_pause(drive):
    def route(state):
        return None if state.step_count else interrupt("who?")

    team = drive(MultiAgent([MultiAgent([says("a")], mode="conditional", route=route, name="inner")]))
    (pause,) = team.run("go", thread="t").pending
    assert pause.path == ("team", "inner") and team.resume("t", {pause.id: "a"}).output == "a spoke"


def test_members_take_the_model_of_the_team_or_of_its_parent():
    def members():
        return [Agent(Engine(), name=name) for name in "ab"]

    assert MultiAgent(members(), engines=[Engine(ScriptedModel(["1", "2"]))]).run("go").output == "2"
    lead = scripted([call("team", task="x"), "1", "2", "done"], subagents=[MultiAgent(members())])
    assert lead.run("go").state.agent_outputs == {"team": "2"}


def test_a_members_required_fields_come_from_the_team_or_from_the_message():
    class Sized(LLMState):
        size: int

    class Job(Sized):
        topic: str

    member = scripted(lambda prompt: prompt[0].text, name="a", state=Job, system="{size} {topic}")
    assert MultiAgent([member], state=Sized).run({"messages": "cats", "size": 2}).output == "2 cats"
    with pytest.raises(SchemaError, match="'a' requires 'size'"):
        MultiAgent([member])


def test_teams_nest_eight_agents_deep():
    agent = scripted(after_calling(call("echo", text="deep")), echo)
    for _ in range(7):
        agent = MultiAgent([agent])
    assert agent.run("go", thread="t").output == "deep"
    with pytest.raises(SchemaError, match="more than 8 deep"):
        MultiAgent([agent])


@pytest.mark.parametrize(
    ("names", "options", "named"),
    [
        ("aa", {}, "named 'a'"),
        ("", {}, "at least one"),
        ("a", {"mode": "paralel"}, "Did you mean 'parallel'"),
        ("a", {"mode": "conditional"}, "route="),
        ("a", {"route": print}, "route="),
        ("a", {"mode": "conditional", "route": "a"}, "function of the state"),
    ],
)
def test_a_wrong_team_is_refused_when_it_is_built(names, options, named):
    with pytest.raises(SchemaError, match=named):
        MultiAgent([says(name) for name in names], **options)
