import asyncio
import subprocess
import sys
import threading

import pytest

from schemakit import Engine, PlanAgent, SchemaError
from schemakit.planning import Plan, Replan, Step, StepResult, ToolOutcome, needs_replan
from schemakit.plugins import ReplanTrigger
from schemakit.testing import ScriptedModel, call
from tests.plugins.kit import Book, agent_of, read

GOOD, BAD = call("read", path="a"), call("read", path="missing")


def replans(drive, trigger, work):
    """Whether a plan of one step, which makes the call `work`, is reviewed."""

    def review_or_answer(prompt):
        return Replan(decision="continue", reason="fine") if "Replan" in model.offered[-1] else "answer"

    plan = Plan(thought="t", steps=[Step(description="d", expected_outcome="e")])
    model = ScriptedModel([plan, work, "summary", review_or_answer, "answer"])
    assert drive(PlanAgent(Engine(model, tools=[read]), state=Book, plugins=[trigger])).run("go").output == "answer"
    return ["Replan"] in model.offered


@pytest.mark.parametrize(
    ("calls", "blocked", "expected"),
    [
        ([], False, False),
        ([], True, True),
        ([("a", False), ("a", True)], False, False),
        ([("a", True), ("a", False)], False, True),
        ([("a", False), ("b", True)], False, True),
        ([("a", False), ("b", False), ("b", True), ("a", True)], False, False),
    ],
)
def test_the_failure_rule(calls, blocked, expected):
    outcomes = [ToolOutcome(name=name, ok=ok) for name, ok in calls]
    assert needs_replan(StepResult(tool_calls=outcomes, blocked=blocked)) is expected


async def on_success(result):
    await asyncio.sleep(0)
    return not needs_replan(result)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("failure", [False, True]),
        ("always", [True, True]),
        (lambda result: result.tool_calls[0].ok, [True, False]),
        (on_success, [True, False]),
    ],
)
def test_a_trigger_decides_in_both_directions(drive, after, expected):
    assert [replans(drive, ReplanTrigger(after), work) for work in (GOOD, BAD)] == expected


async def cancelled(result):
    raise asyncio.CancelledError


async def waiting(result):
    await asyncio.Event().wait()


@pytest.fixture
def block():
    release = threading.Event()
    yield release.wait
    release.set()


@pytest.mark.parametrize("kind", ["raises", "cancelled", "waits", "blocks", "blocks its loop"])
def test_the_failure_rule_decides_when_the_predicate_gives_no_verdict(drive, caplog, block, kind):
    async def blocking(result):
        block()

    predicates = {
        "raises": lambda result: 1 / 0,
        "cancelled": cancelled,
        "waits": waiting,
        "blocks": lambda result: block(),
        "blocks its loop": blocking,
    }
    trigger = ReplanTrigger(predicates[kind], timeout=0.05)
    assert [replans(drive, trigger, work) for work in (GOOD, BAD)] == [False, True]
    assert caplog.text.count("the failure rule decides") == 2


HUNG = """
import asyncio, threading
from schemakit import Engine, PlanAgent
from schemakit.plugins import ReplanTrigger
from schemakit.testing import ScriptedModel, call

never = threading.Event().wait

async def in_a_thread(result):
    await asyncio.to_thread(never)

def build(predicate):
    plan = call("Plan", thought="t", steps=[{"description": "d", "expected_outcome": "e"}])
    return PlanAgent(Engine(ScriptedModel([plan, "summary", "answer"])), plugins=[ReplanTrigger(predicate, 0.1)])

for predicate in (lambda result: never(), in_a_thread):
    print(build(predicate).run("go").output, asyncio.run(build(predicate).arun("go")).output)
"""


def test_a_hung_predicate_does_not_keep_the_process_from_exiting():
    done = subprocess.run([sys.executable, "-c", HUNG], capture_output=True, text=True, timeout=120, check=True)
    assert done.stdout.split() == ["answer"] * 4


def test_a_trigger_is_refused_on_an_agent_that_does_not_plan():
    with pytest.raises(SchemaError, match="PlanAgent"):
        agent_of([], ReplanTrigger())


@pytest.mark.parametrize("options", [{"after": "failures"}, {"timeout": 0}, {"timeout": None}])
def test_options_that_make_no_sense_are_refused(options):
    with pytest.raises(SchemaError):
        ReplanTrigger(**options)
