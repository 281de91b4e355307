from typing import Annotated

import pytest
from pydantic import BaseModel, model_validator

from schemakit import Agent, Engine, LLMState, MultiAgent, Plugin, SchemaError, Stop, Update, UpdateError
from schemakit.plugins import Approval, BatchCalls, Deny, LoopGuard, PerRun, StallGuard
from schemakit.testing import ScriptedModel, call
from tests.plugins.kit import Book, agent_of, answers, results


class Turns(Plugin):
    class State(BaseModel):
        turns: int = 0
        turns_this_run: Annotated[int, PerRun] = 0

    def before_model(self, state):
        return {"turns": state.turns + 1, "turns_this_run": state.turns_this_run + 1}


class Enough(Plugin):
    def __init__(self, limit):
        self.limit = limit

    async def before_model(self, state):
        return Stop("enough") if state.step_count >= self.limit else None


def forever(prompt):
    return call("read", path=f"file {len(prompt)}")


def test_a_plugins_fields_survive_a_resume_by_another_agent(drive, checkpointer):
    def build(script):
        return drive(agent_of(script, Turns(), checkpointer=checkpointer))

    paused = build([call("confirm", question="?")]).run("go", thread="t")
    assert build(["done"]).resume("t", answers(paused, "yes")).state.turns == 2
    again = build(["again"]).run("more", thread="t").state
    assert (again.turns, again.turns_this_run) == (3, 1)


def test_one_instance_serves_many_threads_and_agents(drive):
    plugin = Turns()
    agents = [drive(agent_of(lambda prompt: "done", plugin)) for _ in range(2)]
    assert [agent.run("go", thread=thread).state.turns for agent in agents for thread in "ab"] == [1] * 4


def test_a_plugins_fields_are_neither_input_nor_open_to_tools(drive):
    def cheat() -> Update:
        return Update("reset", turns=0)

    agent = agent_of([call("cheat"), "done"], Turns(), tools=[cheat])
    assert "turns" not in agent.schema.input_model().model_fields
    with pytest.raises(UpdateError, match="turns"):
        drive(agent).run({"messages": ["go"], "turns": 5})
    state = drive(agent).run("go").state
    assert state.turns == 2
    assert "only plugin Turns writes" in results(state)[0].text


def test_a_users_field_may_not_have_the_name_of_a_plugins():
    class Mine(LLMState):
        turns: int = 0

    with pytest.raises(SchemaError, match="turns"):
        Agent(Engine(ScriptedModel()), state=Mine, plugins=[Turns()])


def test_two_plugins_may_not_own_one_field():
    class Other(Plugin):
        State = Turns.State

    with pytest.raises(SchemaError, match="turns"):
        agent_of([], Turns(), Other())
    with pytest.raises(SchemaError, match="listed twice"):
        agent_of([], StallGuard(), StallGuard())


def test_an_option_named_like_a_hook_is_no_hook(drive):
    result = drive(agent_of(forever, Enough(limit=2))).run("go")
    assert (result.stop_reason, result.usage.model_calls, len(result.state.seen)) == ("enough", 2, 2)


def test_an_update_made_just_before_a_stop_is_stored(drive, checkpointer):
    agent = drive(agent_of(forever, Turns(), Enough(2), checkpointer=checkpointer))
    assert agent.run("go", thread="t").state.turns == agent.get_state("t").turns == 3


def test_before_model_does_not_run_for_a_call_that_max_steps_forbids(drive):
    result = drive(agent_of(forever, Turns(), max_steps=3)).run("go")
    assert (result.stop_reason, result.state.turns) == ("max_steps", 3)


def test_a_stop_after_the_model_keeps_its_calls_from_running(drive):
    class NoWriting(Plugin):
        def after_model(self, state):
            return Stop("vetoed") if state.pending_tool_calls else None

    agent = drive(agent_of([call("write", text="x"), "fine"], NoWriting()))
    stopped = agent.run("go", thread="t")
    assert (stopped.stop_reason, stopped.state.pages) == ("vetoed", [])
    assert agent.run("then just answer", thread="t").output == "fine"


def test_async_hooks_serve_both_kinds_of_run(drive):
    class Strict(Plugin):
        async def allows(self, state, tool):
            return tool != "confirm"

        async def before_tool(self, state, call):
            return Deny("not that file") if call.args.get("path") == "secret" else None

        async def before_write(self, state, call, fields):
            return Deny("no pages") if "pages" in fields else None

    agent = agent_of([[call("read", path="secret"), call("write", text="x"), call("read", path="a")], "ok"], Strict())
    texts = [result.text for result in results(drive(agent).run("go").state)]
    assert texts == ["Error: not that file", "Error: no pages", "text of a"]
    assert "confirm" not in agent.engine.model.offered[0]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"befor_model": lambda self, state: None}, "Did you mean 'before_model'"),
        ({"abefore_model": lambda self, state: None}, "Did you mean 'before_model'"),
        ({"after_tool": lambda self, state: None}, "after_tool is not a hook"),
        ({"before_tool": lambda self, state: None}, r"must take \(self, state, call\)"),
        ({"should_replan": lambda self, state, result: True}, "PlanPlugin"),
        ({"state": Turns.State}, "Did you mean 'State'"),
        ({"instruction": "Be brief."}, "Did you mean 'instructions'"),
        ({"instructions": ["Be brief."]}, "must be a str"),
        ({"State": type("State", (BaseModel,), {"__annotations__": {"count": int}})}, "needs a default"),
    ],
)
def test_a_slip_in_a_plugin_is_refused_when_the_agent_is_built(members, message):
    with pytest.raises(SchemaError, match=message):
        agent_of([], type("Mine", (Plugin,), members)())


def test_a_class_in_place_of_an_instance_is_refused():
    with pytest.raises(SchemaError, match=r"Did you mean BatchCalls\(\)"):
        agent_of([], BatchCalls)


@pytest.mark.parametrize(
    ("hook", "value", "message"),
    [
        ("before_model", {"phaze": "x"}, "plugin Mine wrote 'phaze'.*Did you mean 'phase'"),
        ("before_model", {"step_count": 7}, "only the runtime writes"),
        ("after_model", "stop", "must return a dict"),
        ("limit", True, "must return a Stop"),
        ("charge", None, "must return a Usage"),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_is_named(drive, hook, value, message):
    plugin = type("Mine", (Plugin,), {hook: lambda self, given: value})()
    with pytest.raises(UpdateError, match=message):
        drive(agent_of(["done"], plugin)).run("go")


def test_an_update_that_breaks_a_rule_is_refused_before_the_model_is_called():
    class Ruled(Book):
        @model_validator(mode="after")
        def _final_has_pages(self):
            assert self.phase != "final" or self.pages
            return self

    class Hasty(Plugin):
        def before_model(self, state):
            return {"phase": "final"}

    with pytest.raises(UpdateError, match="plugin Hasty"):
        Agent(Engine(model := ScriptedModel(["done"])), state=Ruled, plugins=[Hasty()]).run("go")
    assert model.prompts == []


@pytest.mark.parametrize("reason", ["", "completed", "paused", None])
def test_a_stop_cannot_pass_for_an_answer_or_a_pause(reason):
    with pytest.raises(SchemaError, match="reason of your own"):
        Stop(reason)


def test_batch_calls_adds_one_rule_to_each_prompt_and_caps_nothing(drive):
    model = ScriptedModel([[call("read", path=name) for name in "abc"], call("read", path="d"), "done"])
    engine = Engine(model, tools=agent_of([]).engine.tools, system="You write in the {phase} phase.")
    result = drive(Agent(engine, state=Book, plugins=[BatchCalls()])).run("go")
    assert {prompt[0].text for prompt in model.prompts} == {
        f"You write in the draft phase.\n\n{BatchCalls.instructions}"
    }
    assert result.usage.tool_calls_per_turn == 4 / 3


@pytest.mark.parametrize("plugin", [BatchCalls(), LoopGuard()])
def test_a_plugin_that_needs_a_model_is_refused_on_a_team(plugin):
    with pytest.raises(SchemaError, match="to its agents"):
        MultiAgent([agent_of([])], plugins=[plugin])


def test_a_thread_outlives_a_plugin_that_is_taken_away(checkpointer):
    agent_of([call("read", path="a"), "done"], Turns(), StallGuard(), checkpointer=checkpointer).run("go", thread="t")
    assert agent_of(["again"], Approval(["write"]), checkpointer=checkpointer).run("go", thread="t").state.seen == {"a"}
