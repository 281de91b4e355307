from typing import Annotated

import pytest
from pydantic import BaseModel

from schemakit import Agent, Engine, Key, LLMState, MultiAgent, PlanAgent, SchemaError
from schemakit.planning import Plan, Replan, Step, StepResult, ToolOutcome
from schemakit.plugins import Approval, Budget, Guard, Keys, LoopGuard, StallGuard
from schemakit.testing import ScriptedModel, call
from tests.plugins.kit import Book, agent_of, answers, read, results, write

GOOD, BAD = call("read", path="a"), call("read", path="missing")
BLOCKED = call("Blocked", reason="no access")


class Report(BaseModel):
    pages: int


def steps(*names, tools=()):
    return [Step(description=name, expected_outcome=f"{name} is done", tools=list(tools)) for name in names]


def plan(*names, **options):
    return Plan(thought="think", steps=steps(*names, **options))


def replan(decision, *names, **options):
    return Replan(decision=decision, reason="because", steps=steps(*names, **options))


def planner(script, *plugins, output_schema=None, **options):
    engine = Engine(ScriptedModel(script), tools=[read, write], output_schema=output_schema)
    return PlanAgent(engine, state=Book, plugins=plugins, **options)


def done(state):
    return [result.step.description for result in state.step_results]


def test_it_plans_runs_each_step_and_answers(drive, checkpointer):
    script = [plan("look", "note"), GOOD, "looked", call("write", text="x"), "noted", Report(pages=1)]
    agent = planner(script, output_schema=Report, checkpointer=checkpointer)
    assert drive(agent).run("go", thread="t").output == Report(pages=1)
    state = drive(agent).get_state("t")
    assert state.plan == plan("look", "note")
    assert state.step_results == [
        StepResult(step=steps("look")[0], summary="looked", tool_calls=[ToolOutcome(name="read", ok=True)]),
        StepResult(step=steps("note")[0], summary="noted", tool_calls=[ToolOutcome(name="write", ok=True)]),
    ]
    assert agent.engine.model.offered == [["Plan"], *[["read", "write", "Blocked"]] * 4, ["Report"]]


@pytest.mark.parametrize(
    ("work", "reviewed"),
    [
        ([BAD, GOOD, "ok"], False),
        ([[BAD, GOOD], "ok"], False),
        ([GOOD, BAD, "ok"], True),
        ([[GOOD, BAD], "ok"], True),
        ([BAD, call("write", text="x"), "ok"], True),
        ([BLOCKED], True),
    ],
)
def test_the_failure_rule_applies_with_no_plugin_and_to_the_last_step(drive, work, reviewed):
    review = [replan("continue")] if reviewed else []
    agent = planner([plan("only"), *work, *review, "answer"])
    assert drive(agent).run("go").output == "answer"
    assert (["Replan"] in agent.engine.model.offered) is reviewed


def test_a_failure_belongs_to_its_own_step(drive):
    script = [plan("a", "b"), BAD, "failed", replan("continue"), "nothing to do", "answer"]
    result = drive(planner(script)).run("go")
    assert [len(each.tool_calls) for each in result.state.step_results] == [1, 0]
    assert result.output == "answer"


def test_a_revision_replaces_the_remaining_work(drive):
    script = [plan("a", "b", "c"), "did a", [GOOD, BLOCKED], replan("revise", "d"), "did d", "answer"]
    state = drive(planner(script)).run("go").state
    assert done(state) == [step.description for step in state.plan.steps] == ["a", "b", "d"]
    blocked = state.step_results[1]
    assert (blocked.blocked, blocked.summary, len(blocked.tool_calls), state.revisions) == (True, "no access", 1, 1)


def test_finish_skips_the_remaining_steps(drive):
    result = drive(planner([plan("a", "b"), BLOCKED, replan("finish"), "answer"])).run("go")
    assert (result.output, done(result.state)) == ("answer", ["a"])


@pytest.mark.parametrize("most", [0, 2])
def test_a_revision_past_the_limit_stops_the_run(drive, most):
    script = [plan("a"), *[BLOCKED, replan("revise", "again")] * (most + 1)]
    result = drive(planner(script, max_revisions=most)).run("go")
    assert (result.stop_reason, result.state.revisions, len(done(result.state))) == ("max_revisions", most, most + 1)


def test_first_and_revised_plans_are_checked_alike(drive):
    script = [
        *[call("Plan", thought="t", steps=[]), plan("a", tools=["reed"]), plan("a", tools=["read"]), BLOCKED],
        *[call("Replan", decision="revise", reason="r"), replan("revise", "b", tools=["reed"]), replan("revise", "b")],
        *["did b", "answer"],
    ]
    state = drive(planner(script)).run("go").state
    errors = [result.text for result in results(state) if result.status == "error"]
    assert ["Did you mean 'read'" in error for error in errors] == [False, True, False, True]
    assert (done(state), state.revisions) == (["a", "b"], 1)


@pytest.mark.parametrize("wrong", ["prose", GOOD, call("Plan")])
def test_a_planner_that_gives_no_plan_gets_three_retries(drive, wrong):
    result = drive(planner(lambda prompt: wrong)).run("go")
    assert (result.stop_reason, result.usage.model_calls, result.state.seen) == ("invalid_output", 4, set())


def test_a_step_cannot_give_the_final_answer(drive):
    script = [plan("a"), Report(pages=9), "did a", replan("continue"), Report(pages=0)]
    assert drive(planner(script, output_schema=Report)).run("go").output == Report(pages=0)


def test_each_run_on_a_thread_has_a_new_plan(drive):
    agent = drive(planner([plan("a"), "did a", "one", plan("b"), "did b", "two"]))
    agent.run("go", thread="t")
    result = agent.run("more", thread="t")
    assert (result.output, done(result.state)) == ("two", ["b"])


def test_a_denied_tool_is_withheld_from_the_planner_and_from_the_steps(drive):
    script = [plan("a", tools=["zzz"]), plan("a"), call("write", text="x"), "failed", replan("finish"), "answer"]
    agent = planner(script, Guard(deny=["write"]))
    state = drive(agent).run("go").state
    assert (state.pages, state.step_results[0].tool_calls) == ([], [ToolOutcome(name="write", ok=False)])
    assert not any("write" in message.text for message in agent.engine.model.prompts[2])


def test_a_step_resumes_after_an_approval_and_counts_each_call_once(drive, checkpointer):
    script = [plan("a", "b"), GOOD, [GOOD, call("write", text="x")], "did a", "did b", "answer"]

    def build():
        return drive(planner(script, Approval(["write"]), checkpointer=checkpointer))

    result = build().resume("t", answers(build().run("go", thread="t")))
    assert (result.output, result.state.pages) == ("answer", ["x"])
    assert [outcome.name for outcome in result.state.step_results[0].tool_calls] == ["read", "read", "write"]


@pytest.mark.parametrize("at", range(7))
def test_a_plan_resumes_after_any_model_call_fails(drive, at):
    script = [plan("a"), BAD, "failed", replan("revise", "b"), GOOD, "did b", "answer"]
    agent = drive(planner([*script[:at], ConnectionError("down"), *script[at:]]))
    with pytest.raises(ConnectionError):
        agent.run("go", thread="t")
    result = agent.resume("t")
    assert (result.output, [len(each.tool_calls) for each in result.state.step_results]) == ("answer", [1, 1])


def test_results_count_once_when_middleware_comes_back_without_a_model_call(drive):
    from langchain.agents.middleware import before_model

    jumped = set()

    @before_model(can_jump_to=["model"])
    def once_more(state, runtime):
        if state["step_count"] not in jumped:
            jumped.add(state["step_count"])
            return {"jump_to": "model"}
        return None

    state = drive(planner([plan("a"), GOOD, "did a", "answer"], once_more)).run("go").state
    assert (state.final_output, state.step_results[0].tool_calls) == ("answer", [ToolOutcome(name="read", ok=True)])


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [(StallGuard(3), "stalled"), (LoopGuard(1, 1), "degenerate_loop"), (Budget(calls=4), "budget_exhausted")],
)
def test_a_stop_inside_a_plan_keeps_the_plan(drive, plugin, reason):
    result = drive(planner([plan("a"), *[GOOD] * 5], plugin)).run("go")
    assert (result.stop_reason, result.state.plan, result.state.seen) == (reason, plan("a"), {"a"})


def test_a_keyed_child_keeps_its_memory_from_step_to_step(drive):
    class Review(LLMState):
        module: Annotated[str, Key]

    reviewer = Agent(Engine(ScriptedModel(lambda prompt: f"{len(prompt)} messages")), name="reviewer", state=Review)
    review = call("reviewer", task="look", module="m")
    script = [plan("a", "b", tools=["reviewer"]), review, "did a", review, "did b", "answer"]
    state = drive(planner(script, Keys(), subagents=[reviewer])).run("go", thread="t").state
    assert state.agent_outputs == {"reviewer:m": "3 messages"}


def test_a_plan_agent_works_as_a_child(drive):
    child = planner([plan("a"), call("write", text="x"), "did a", "planned"], Approval(["write"]), name="planner")
    lead = drive(agent_of([call("planner", task="t"), "done"], subagents=[child]))
    state = lead.resume("t", answers(lead.run("go", thread="t"))).state
    assert (state.pages, state.agent_outputs) == (["x"], {"planner": "planned"})


def test_options_are_checked():
    with pytest.raises(SchemaError, match="max_revisions"):
        planner([], max_revisions=-1)
    with pytest.raises(TypeError, match="max_revison"):
        planner([], max_revison=1)


REVISING = [plan("look", "note"), BAD, "not found", replan("revise", "retry"), BLOCKED, replan("finish"), "Gave up."]


def in_team(member, place, **options):
    member = {"hand-off": MultiAgent([member], mode="handoff"), "team": MultiAgent([member])}.get(place, member)
    return MultiAgent([member], name="outer", plugins=[Keys(by="name")] if place == "keyed" else [], **options)


@pytest.mark.parametrize("place", ["member", "keyed", "hand-off", "team"])
@pytest.mark.parametrize("fails_at", range(len(REVISING)))
def test_a_teams_planner_that_raised_goes_on_with_its_plan(fails_at, place, tmp_path):
    unbroken = planner(REVISING)
    expected = in_team(unbroken, place).run("go")
    member = planner([*REVISING[:fails_at], ConnectionError("down"), *REVISING[fails_at:]])
    with in_team(member, place, checkpointer=tmp_path / "t.db") as team:
        assert team.run("go", thread="t").stop_reason == "child_failed"
    with in_team(member, place, checkpointer=tmp_path / "t.db") as team:
        result = team.resume("t")
    assert (result.output, result.usage.model_calls) == (expected.output, expected.usage.model_calls)
    told = [[message.text for message in each.engine.model.prompts[-1]] for each in (member, unbroken)]
    assert told[0] == told[1]
