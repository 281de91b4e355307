import asyncio
import subprocess
import sys
import threading

import pytest
from langchain_core.tools import tool

from schemakit import Agent, Engine, Inherit, SchemaError, Update
from schemakit.plugins import Timeout
from schemakit.testing import ScriptedModel, call
from tests.plugins.kit import agent_of, answers, results, statuses, write


@pytest.fixture
def stuck():
    """A tool that returns only when the test is over."""

    def stuck() -> Update:
        """Hang."""
        over.wait(30)
        return Update("late", pages=["late"])

    over = threading.Event()
    yield stuck
    over.set()


@pytest.mark.parametrize("wrap", [lambda function: function, tool], ids=["function", "langchain"])
def test_a_call_that_takes_too_long_gives_an_error_and_the_others_stand(drive, stuck, wrap):
    script = [[call("stuck"), call("write", text="kept")], "Done."]
    result = drive(agent_of(script, Timeout(20), Timeout(0.02, ["stuck"]), tools=[wrap(stuck), write])).run("go")
    assert (result.output, statuses(result.state), result.state.pages) == ("Done.", ["error", "success"], ["kept"])
    assert "timed out after 0.02 seconds" in results(result.state)[0].text


def test_an_async_tool_is_cancelled(drive):
    cancelled = threading.Event()

    async def hang() -> str:
        try:
            await asyncio.sleep(30)
        finally:
            cancelled.set()

    assert statuses(drive(agent_of([call("hang"), "Done."], Timeout(0.02), tools=[hang])).run("go").state) == ["error"]
    assert cancelled.wait(10)


def test_a_tool_under_a_limit_still_pauses_and_raises_its_own_errors(drive):
    agent = drive(agent_of([call("confirm", question="?"), call("read", path="missing"), "Done."], Timeout(20)))
    answered, failed = results(agent.resume("t", answers(agent.run("go", thread="t"), "yes")).state)
    assert answered.text == "yes" and "FileNotFoundError" in failed.text


def test_a_tool_that_exits_does_so_and_leaves_later_runs_working():
    def leave() -> str:
        sys.exit(3)

    agent = agent_of([call("leave"), call("write", text="a"), "Done."], Timeout(20), tools=[leave, write])
    with pytest.raises(SystemExit):
        agent.run("go")
    assert agent.run("go").state.pages == ["a"]


def test_the_limit_follows_a_tool_that_a_child_inherits(stuck):
    model = ScriptedModel([call("stuck"), lambda prompt: prompt[-1].text])
    child = Agent(Engine(model, tools=[Inherit("stuck")]), name="child")
    result = agent_of([call("child", task="t"), "Done."], Timeout(0.02), tools=[stuck], subagents=[child]).run("go")
    assert "timed out" in result.state.agent_outputs["child"]


def test_a_tool_that_never_ends_does_not_keep_the_process_alive():
    program = """
import threading
from schemakit import Agent, Engine
from schemakit.plugins import Timeout
from schemakit.testing import ScriptedModel, call
def hang(): threading.Event().wait()
print(Agent(Engine(ScriptedModel([call("hang"), "Done."]), tools=[hang]), plugins=[Timeout(0.01)]).run("go").output)
"""
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60).stdout == "Done.\n"
    )


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ((0,), "more than 0"),
        (("5",), "a number"),
        ((1, "read"), "list of names"),
        ((1, ["raed"]), "'read'"),
        ((1, ["child"]), "a child"),
    ],
)
def test_a_limit_that_could_not_hold_is_refused(args, complaint):
    with pytest.raises(SchemaError, match=complaint):
        agent_of([], Timeout(*args), subagents=[agent_of([], name="child")])
