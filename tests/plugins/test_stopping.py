"""`StallGuard` and `LoopGuard`."""

from itertools import count
from typing import Annotated

import pytest
from pydantic import BaseModel

from schemakit import Agent, Engine, LLMState, MultiAgent, Progress, SchemaError, Update
from schemakit.plugins import LoopGuard, StallGuard
from schemakit.reducers import union
from schemakit.testing import ScriptedModel, call
from tests.plugins.kit import agent_of, answers, statuses

SAME = call("read", path="a")


def varied(tool, argument, stem):
    numbers = count()
    return lambda prompt: call(tool, **{argument: f"{stem}{next(numbers)}"})


@pytest.mark.parametrize(
    ("script", "calls"),
    [
        (lambda prompt: SAME, 9),
        (varied("read", "path", "missing"), 8),
        (varied("set_phase", "phase", "phase"), 8),
    ],
    ids=["a known file", "varied failures", "other fields"],
)
def test_steps_that_change_no_progress_field_stall(drive, script, calls):
    result = drive(agent_of(script, StallGuard())).run("go")
    assert (result.stop_reason, result.usage.model_calls, len(statuses(result.state))) == ("stalled", calls, calls)


def test_progress_starts_the_count_again(drive):
    script = [SAME, SAME, SAME, call("write", text="x"), SAME, SAME, "done"]
    assert drive(agent_of(script, StallGuard(steps=3))).run("go").output == "done"


def test_progress_by_one_of_several_calls_or_by_a_child_counts(drive):
    child = agent_of([call("write", text="x"), "ok"], name="author")
    script = [SAME, [SAME, call("read", path="b")], [SAME, call("author", task="t")], SAME]
    result = drive(agent_of(script, StallGuard(steps=1), subagents=[child])).run("go")
    assert (result.stop_reason, result.state.step_count) == ("stalled", 4)


def test_writing_the_same_value_again_is_no_progress(drive):
    class Scored(LLMState):
        score: Annotated[int, Progress] = 0

    def grade(score: int) -> Update:
        return Update("graded", score=score)

    engine = Engine(ScriptedModel([call("grade", score=score) for score in (1, 2, 2, 2)]), tools=[grade])
    assert drive(Agent(engine, state=Scored, plugins=[StallGuard(2)])).run("go").stop_reason == "stalled"


def test_a_stall_is_counted_across_resumes_and_afresh_for_each_run(drive, checkpointer):
    def build():
        return drive(agent_of(lambda prompt: call("confirm", question="?"), StallGuard(3), checkpointer=checkpointer))

    for _ in range(2):
        result = build().run("go", thread="t")
        while result.pending:
            result = build().resume("t", answers(result, "yes"))
        assert (result.stop_reason, result.usage.model_calls) == ("stalled", 3)


def test_a_team_stalls_by_rounds(drive):
    member = agent_of(lambda prompt: "nothing new", name="author")
    team = MultiAgent([member], mode="conditional", route=lambda state: "author", plugins=[StallGuard(2)])
    result = drive(team).run("go")
    assert (result.stop_reason, result.usage.model_calls) == ("stalled", 2)


def test_zero_turns_the_stall_guard_off(drive):
    assert drive(agent_of(lambda prompt: SAME, StallGuard(0), max_steps=12)).run("go").stop_reason == "max_steps"


def test_a_schema_with_no_progress_field_is_refused():
    with pytest.raises(SchemaError, match="Progress"):
        Agent(Engine(ScriptedModel()), plugins=[StallGuard()])


def test_the_stall_guard_does_not_walk_the_state():
    compared = []

    class Item(BaseModel, frozen=True):
        number: int

        def __eq__(self, other):
            compared.append(self)
            return self.number == other.number

        def __hash__(self):
            return self.number

    class Big(LLMState):
        items: Annotated[set[Item], union, Progress] = set()

    def touch() -> Update:
        return Update("touched", items={Item(number=1)})

    agent = Agent(Engine(ScriptedModel(lambda prompt: call("touch")), tools=[touch]), state=Big, plugins=[StallGuard()])
    assert agent.run({"messages": ["go"], "items": {Item(number=n) for n in range(500)}}).stop_reason == "stalled"
    assert len(compared) < 100


def test_a_loop_runs_three_times_and_stops_after_more_than_fifteen_errors(drive):
    result = drive(agent_of(lambda prompt: SAME, LoopGuard())).run("go")
    assert (result.stop_reason, statuses(result.state)) == ("degenerate_loop", ["success"] * 3 + ["error"] * 16)


def test_repeats_within_a_turn_count_in_order_whatever_the_order_of_the_arguments(drive):
    def pair(a: int, b: int) -> int:
        return a + b

    calls = [call("pair", a=1, b=2), call("pair", b=2, a=1), call("pair", a=2, b=1), call("pair", a=1, b=2)]
    result = drive(agent_of([calls, "done"], LoopGuard(repeats=2), tools=[pair])).run("go")
    assert (result.output, statuses(result.state)) == ("done", ["success"] * 3 + ["error"])


def test_repeats_are_counted_across_resumes_and_afresh_for_each_run(drive, checkpointer):
    def build():
        script = lambda prompt: call("confirm", question="?")  # noqa: E731
        return drive(agent_of(script, LoopGuard(repeats=2, skips=0), checkpointer=checkpointer))

    for _ in range(2):
        result = build().run("go", thread="t")
        while result.pending:
            result = build().resume("t", answers(result, "yes"))
    assert (result.stop_reason, statuses(result.state)) == ("degenerate_loop", ["success", "success", "error"] * 2)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("repeated", [SAME, call("read", path="missing"), [SAME, SAME]])
def test_a_pure_loop_is_degenerate_in_either_plugin_order(drive, step, repeated):
    agent = agent_of(lambda prompt: repeated, *[StallGuard(), LoopGuard()][::step])
    assert drive(agent).run("go").stop_reason == "degenerate_loop"


def test_a_step_with_a_throttled_call_and_a_useless_one_counts_toward_a_stall(drive):
    failing = varied("read", "path", "missing")
    assert drive(agent_of(lambda p: [SAME, failing(p)], LoopGuard(), StallGuard())).run("go").stop_reason == "stalled"


def test_a_child_that_stalls_is_an_error_for_its_parent(drive):
    child = agent_of(lambda prompt: SAME, StallGuard(2), name="reader")
    result = drive(agent_of([call("reader", task="t"), "done"], subagents=[child])).run("go")
    assert (result.output, result.state.agent_errors) == ("done", {"reader": "stopped with 'stalled'"})


@pytest.mark.parametrize("build", [lambda: StallGuard(-1), lambda: StallGuard("8"), lambda: LoopGuard(repeats=0)])
def test_a_count_that_makes_no_sense_is_refused(build):
    with pytest.raises(SchemaError, match="whole number"):
        build()
