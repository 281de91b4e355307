import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.messages import AIMessage
from pydantic import BaseModel

from schemakit import Agent, Engine
from schemakit.plugins import Approval
from schemakit.testing import ScriptedModel, call


def note(text: str) -> str:
    return f"noted {text}"


class Verdict(BaseModel):
    name: str


def agent_on(script, checkpointer, **options):
    return Agent(Engine(ScriptedModel(script), tools=[note]), checkpointer=checkpointer, **options)


def test_it_records_prompts_and_tools_and_reports_usage(drive):
    model = ScriptedModel([call("note", text="a"), Verdict(name="ok")])
    result = drive(Agent(Engine(model, tools=[note], output_schema=Verdict))).run("go")
    assert result.output == Verdict(name="ok")
    assert [prompt[-1].text for prompt in model.prompts] == ["go", "noted a"]
    assert model.offered == [["note", "Verdict"]] * 2
    assert result.usage.model_calls == 2
    assert result.usage.total_tokens == result.usage.input_tokens + result.usage.output_tokens > 0


@pytest.mark.parametrize(
    "reply",
    [
        " two  words\n",
        "",
        ["Both: ", call("note", text="a"), call("note", text="b")],
        AIMessage([{"type": "text", "text": "hi"}], id="mine", response_metadata={"finish_reason": "length"}),
        AIMessage("hm", invalid_tool_calls=[{"name": "note", "args": '{"text": "a', "id": "c1", "error": None}]),
    ],
)
def test_a_streamed_reply_adds_up_to_the_invoked_one(drive, reply):
    def essence(message):
        calls = [(each["name"], each["args"]) for each in [*message.tool_calls, *message.invalid_tool_calls]]
        return message.content, calls, message.usage_metadata, message.response_metadata, message.id == "mine"

    first, *rest = drive(ScriptedModel([reply])).stream("go")
    assert essence(sum(rest, first)) == essence(ScriptedModel([reply]).invoke("go"))


def test_text_streams_word_by_word():
    assert [chunk.text for chunk in ScriptedModel(["one two"]).stream("go") if chunk.text] == ["one", " two"]


def test_parallel_callers_each_get_a_reply_of_their_own():
    model = ScriptedModel([str(number) for number in range(100)])
    with ThreadPoolExecutor(8) as pool:
        assert sorted(int(reply.text) for reply in pool.map(model.invoke, ["go"] * 100)) == list(range(100))


def test_it_says_when_the_script_runs_out():
    with pytest.raises(AssertionError, match=r"run out: it has 1 replies.*noted a"):
        agent_on([call("note", text="a")], None).run("go")


@pytest.mark.parametrize("given", [slice(None), slice(1, None)], ids=["the whole script", "the rest"])
def test_a_new_model_carries_on_after_a_restart(tmp_path, given):
    script, db, plugins = [call("note", text="a"), "done"], tmp_path / "t.db", [Approval(["note"])]
    agent_on(["an earlier turn"], db).run("hello", thread="t")
    [pause] = agent_on(script, db, plugins=plugins).run("go", thread="t").pending
    assert agent_on(script[given], db, plugins=plugins).resume("t", {pause.id: {"type": "approve"}}).output == "done"


def test_a_finished_script_starts_over_only_for_a_new_question(tmp_path):
    db, script = tmp_path / "t.db", [call("note", text="a")]
    assert [agent_on(["hi"], db).run("go", thread="t").output for _ in range(2)] == ["hi", "hi"]
    [pause] = agent_on(script, db, plugins=[Approval(["note"])]).run("go", thread="u").pending
    with pytest.raises(AssertionError, match="run out"):
        agent_on(script, db, plugins=[Approval(["note"])]).resume("u", {pause.id: {"type": "approve"}})


def test_a_model_can_be_copied():
    assert copy.deepcopy(ScriptedModel(["hi"])).invoke("go").text == "hi"


@pytest.mark.parametrize("reply", [None, 3, {"text": "hi"}])
def test_a_reply_of_no_known_kind_is_named(reply):
    with pytest.raises(TypeError, match="a scripted reply is text"):
        ScriptedModel(lambda prompt: reply).invoke("go")


def test_hypothesis_is_needed_only_by_the_names_that_use_it():
    code = """
import sys
from schemakit.testing import ScriptedModel, call
assert "hypothesis" not in sys.modules
sys.modules["hypothesis"] = None
from schemakit.testing import states
"""
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ImportError: states needs Hypothesis, which comes with schemakit's 'testing' extra" in stderr
