import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.types import interrupt
from pydantic import BaseModel, Field, model_validator

from schemakit import Agent, Engine, LLMState, MultiAgent, Plugin, RunStopped, SchemaError, Usage
from schemakit.testing import ScriptedModel, call
from tests.agent.support import ask, echo, results, scripted, texts


class Report(BaseModel):
    score: int = Field(ge=0)


ECHO = call("echo", text="x")


def test_the_loop_calls_tools_until_the_model_answers(run):
    result = run(scripted([ECHO, [ECHO, ECHO], "done"], echo), "go")
    assert (result.output, result.stop_reason, result.state.step_count) == ("done", "completed", 3)
    assert [m.type for m in result.state.messages] == ["human", "ai", "tool", "ai", "tool", "tool", "ai"]


def test_the_output_schema_is_a_tool_named_after_its_class(run):
    agent = scripted([ECHO, Report(score=3)], echo, output_schema=Report)
    assert run(agent, "go").output == Report(score=3)
    assert agent.engine.model.offered == [["echo", "Report"]] * 2


def test_of_two_outputs_in_one_turn_the_first_stands(run):
    assert run(scripted([[Report(score=1), Report(score=2)]], output_schema=Report), "go").output.score == 1


@pytest.mark.parametrize("bad", [call("Report", score=-1), "prose"])
def test_a_bad_output_gets_exactly_three_retries(run, bad):
    assert run(scripted([bad] * 3 + [Report(score=1)], output_schema=Report), "go").output.score == 1
    result = run(scripted([bad] * 4, output_schema=Report), "go")
    assert (result.stop_reason, result.usage.model_calls) == ("invalid_output", 4)
    with pytest.raises(RunStopped, match="invalid_output"):
        _ = result.output


def test_an_output_that_breaks_a_rule_of_the_state_costs_a_turn(run):
    class Strict(LLMState):
        @model_validator(mode="after")
        def lucky(self):
            assert self.get("final_output") != Report(score=13), "unlucky"
            return self

    result = run(scripted([Report(score=13), Report(score=7)], output_schema=Report, state=Strict), "go")
    assert result.output.score == 7 and "unlucky" in results(result.state)[0].text


def test_an_empty_reply_gets_exactly_three_nudges(run):
    assert run(scripted(["", " ", "", ECHO, "", "done"], echo), "go").output == "done"
    result = run(scripted([""] * 4), "go")
    assert (result.stop_reason, result.usage.model_calls) == ("empty_response", 4)


def test_max_steps_is_an_exact_count_and_keeps_the_state(run):
    agent = scripted(lambda prompt: ECHO, echo, max_steps=3)
    result = run(agent, "go")
    assert (result.stop_reason, len(agent.engine.model.prompts), len(results(result.state))) == ("max_steps", 3, 3)


def test_an_answer_on_the_last_step_completes(run):
    assert run(scripted([ECHO, Report(score=1)], echo, output_schema=Report, max_steps=2), "go").output.score == 1


def test_max_steps_counts_across_pauses_and_starts_again_with_each_run(drive):
    agent = drive(scripted(lambda prompt: call("ask", question="q"), ask, max_steps=2))
    for turn in (1, 2):
        result = agent.run("go", thread="t")
        while result.pending:
            result = agent.resume("t", {result.pending[0].id: "a"})
        assert result.stop_reason == "max_steps"
        assert (result.usage.model_calls, result.state.usage.model_calls) == (2, 2 * turn)


def test_an_earlier_runs_output_is_never_this_ones(drive):
    agent = drive(scripted([Report(score=1), *["prose"] * 4], output_schema=Report))
    agent.run("go", thread="t")
    result = agent.run("again", thread="t")
    assert (result.stop_reason, result.state.final_output) == ("invalid_output", None)


def test_usage_counts_everything_once(run):
    tokens = {"input_tokens": 10, "output_tokens": 4, "total_tokens": 14}
    tokens |= {"input_token_details": {"cache_read": 3}, "output_token_details": {"reasoning": 2}}
    replies = [AIMessage("", tool_calls=calls, usage_metadata=tokens) for calls in ([ECHO], [ECHO, ECHO])]
    result = run(scripted([*replies, AIMessage("done", usage_metadata=tokens)], echo), "go")
    counts = {"input_tokens": 30, "output_tokens": 12, "total_tokens": 42, "cached_tokens": 9, "reasoning_tokens": 6}
    assert result.usage == result.state.usage == Usage(**counts, model_calls=3, tool_calls=3)


def test_a_reply_that_a_hook_removes_does_not_bring_back_an_earlier_answer(drive):
    class Censor(Plugin):
        def after_model(self, state):
            if state.last_message.text == "rude":
                return {"messages": [RemoveMessage(state.last_message.id)]}
            return None

    agent = drive(scripted(["first", "rude", "polite"], plugins=[Censor()]))
    agent.run("one", thread="t")
    assert agent.run("two", thread="t").output == "polite"


@pytest.mark.parametrize("hook", ["before_model", "after_model"])
def test_a_hook_that_pauses_repeats_no_call(run, drive, hook):
    def confirm(self, state):
        if results(state):
            interrupt("go on?")

    ran = []

    def work() -> str:
        ran.append(1)
        return "worked"

    agent = scripted([call("work"), "done"], work, plugins=[type("Confirm", (Plugin,), {hook: confirm})()])
    paused = run(agent, "go")
    result = drive(agent).resume(paused.thread, {paused.pending[0].id: True})
    assert (texts(result.state.messages), result.usage.model_calls, ran) == (["go", "", "worked", "done"], 2, [1])


def test_with_options_gives_a_changed_copy(tmp_path):
    agent = scripted(lambda prompt: ECHO, echo, max_steps=3)
    changed = agent.with_options(max_steps=1, checkpointer=tmp_path / "t.db")
    assert [each.run("go", thread="t").usage.model_calls for each in (agent, changed)] == [3, 1]
    assert changed.with_options(plugins=[]).get_state("t").step_count == 1
    with pytest.raises(SchemaError, match="Did you mean 'max_steps'"):
        agent.with_options(max_step=1)
    with pytest.raises(SchemaError, match="whole number"):
        agent.with_options(max_steps=0)


def test_with_options_keeps_the_class_whatever_its_constructor_takes():
    class Parrot(Agent):
        def __init__(self, word):
            super().__init__(Engine(ScriptedModel([word])))

    parrot = Parrot("old").with_options(engine=Engine(ScriptedModel(["new"])))
    team = MultiAgent([Parrot("old")], mode="parallel").with_options(agents=[parrot])
    assert type(parrot) is Parrot and team.run("go").output == {"agent": "new"}


def test_streaming_does_not_render_the_whole_prompt_for_each_call(monkeypatch):
    rendered = []
    monkeypatch.setattr("langchain_core.callbacks.manager.get_buffer_string", rendered.append)
    *_, result = scripted(["done"]).stream("go")
    assert (result.output, rendered) == ("done", [])
