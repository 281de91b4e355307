import pytest
from langchain.agents.middleware import TodoListMiddleware
from pydantic import BaseModel

from schemakit import Agent, Engine, MultiAgent, PlanAgent, Plugin, RunStopped, SchemaError, Stop
from schemakit.planning import Plan, Step
from schemakit.plugins import Budget, LoopGuard, StallGuard, WrapUp
from schemakit.testing import ScriptedModel, call
from tests.plugins.kit import Book, agent_of, read


class Report(BaseModel):
    summary: str


class Halt(Plugin):
    def __init__(self, stop, hook):
        setattr(self, hook, lambda state: stop if state.step_count == 1 else None)


def until_asked(answer):
    return lambda prompt: answer if prompt[-1].text == WrapUp.last_request else call("read", path="a")


@pytest.mark.parametrize(
    ("plugins", "reason", "calls"),
    [
        ([], "max_steps", 7),
        ([Budget(calls=2)], "budget_exhausted", 3),
        ([StallGuard(2)], "stalled", 4),
        ([LoopGuard(1, 0)], "degenerate_loop", 3),
        ([Halt(Stop("quota", is_limit=True), "after_model")], "quota", 2),
    ],
)
def test_a_run_that_a_limit_stops_gives_its_best_answer(drive, plugins, reason, calls):
    agent = agent_of(until_asked("So far."), WrapUp(), *plugins, max_steps=6)
    result = drive(agent).run("go", thread="t")
    assert (result.stop_reason, result.output, result.usage.model_calls) == (reason, "So far.", calls)
    assert agent.engine.model.offered[-1] == []
    assert drive(agent).resume("t").output == "So far."
    assert drive(agent).run("again", thread="t").usage.tool_calls > 0


@pytest.mark.parametrize("middleware", [[], [TodoListMiddleware()]])
def test_the_last_call_is_offered_only_the_output_schema(middleware):
    model = ScriptedModel(until_asked(Report(summary="Half.")))
    engine = Engine(model, tools=[read, {"type": "web_search"}], output_schema=Report)
    result = Agent(engine, plugins=[WrapUp(), *middleware], max_steps=1).run("go")
    assert (result.stop_reason, result.output, model.offered[-1]) == ("max_steps", Report(summary="Half."), ["Report"])


@pytest.mark.parametrize("reply", [call("read", path="b"), call("Report"), "Prose.", ""])
def test_there_is_only_one_more_call_and_no_tool_runs_for_it(reply):
    engine = Engine(ScriptedModel(until_asked(reply)), tools=[read], output_schema=Report)
    result = Agent(engine, state=Book, plugins=[WrapUp()], max_steps=1).run("go")
    assert (result.stop_reason, result.usage.model_calls, result.state.seen) == ("max_steps", 2, {"a"})
    with pytest.raises(RunStopped, match="max_steps"):
        _ = result.output


@pytest.mark.parametrize("max_steps", [1, 5])
def test_a_stop_that_is_no_limit_lets_nothing_more_reach_the_model(max_steps):
    result = agent_of(until_asked("So far."), WrapUp(), Halt(Stop("unsafe"), "before_model"), max_steps=max_steps).run(
        "go"
    )
    assert (result.stop_reason, result.usage.model_calls) == ("unsafe", 1)


def test_a_plan_agent_wraps_up_in_the_middle_of_a_step():
    plan = Plan(thought="Read.", steps=[Step(description="Read", expected_outcome="Text")])
    model = ScriptedModel([plan, call("read", path="a"), "So far."])
    result = PlanAgent(Engine(model, tools=[read]), state=Book, plugins=[WrapUp()], max_steps=2).run("go")
    assert (result.stop_reason, result.output, model.offered[-1]) == ("max_steps", "So far.", [])


def test_a_childs_last_answer_reaches_its_parent():
    child = agent_of(until_asked("So far."), WrapUp(), name="reader", max_steps=1)
    state = agent_of([call("reader", task="t"), "Done."], subagents=[child]).run("go").state
    assert (state.messages[2].text, state.agent_errors) == ("So far.", {})
    with pytest.raises(SchemaError, match="give WrapUp to its agents"):
        MultiAgent([child], plugins=[WrapUp()])
