import asyncio
import socket
import time

import pytest
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.messages import AIMessage

from schemakit import Agent, Engine, MultiAgent, Plugin, SchemaError
from schemakit.plugins import Budget, Price
from schemakit.testing import ScriptedModel, call
from tests.plugins.kit import agent_of, answers, read


def reply(*calls, **details):
    tokens = {"input_tokens": 800, "output_tokens": 200, "total_tokens": 1000, "input_token_details": details}
    return AIMessage("" if calls else "done", tool_calls=list(calls), usage_metadata=tokens)


def forever(prompt):
    return reply(call("read", path="a"))


def pausing_after(turns):
    def script(prompt):
        asks = sum(isinstance(message, AIMessage) for message in prompt) == turns - 1
        return reply(call("confirm", question="?")) if asks else forever(prompt)

    return script


def calls_of(*agents):
    return sum(len(agent.engine.model.prompts) for agent in agents)


def delegating(children, *plugins, **options):
    everyone = [call(child.name, task="t") for child in children]
    return agent_of(lambda prompt: reply(*everyone), *plugins, subagents=children, **options)


@pytest.mark.parametrize(
    ("limit", "calls"),
    [
        ({"calls": 3}, 3),
        ({"calls": 0}, 0),
        ({"tokens": 3000}, 3),
        ({"tokens": 3001}, 4),
        ({"tokens": 9000, "calls": 2}, 2),
        ({"cost": 1.0, "prices": {"scripted": Price(input=100, output=100)}}, 10),
    ],
)
def test_a_run_stops_once_a_limit_is_reached(drive, limit, calls):
    agent = agent_of(forever, Budget(**limit))
    result = drive(agent).run("go")
    assert (result.stop_reason, result.usage.model_calls, calls_of(agent)) == ("budget_exhausted", calls, calls)


def test_an_answer_on_the_last_call_completes(drive):
    assert drive(agent_of([forever, "done"], Budget(calls=2))).run("go").output == "done"


def test_a_budget_spans_resumes_and_starts_afresh_with_each_run(drive, checkpointer):
    def build():
        return drive(agent_of(lambda p: call("confirm", question="?"), Budget(calls=3), checkpointer=checkpointer))

    for runs in (1, 2):
        result = build().run("go", thread="t")
        while result.pending:
            result = build().resume("t", answers(result, "yes"))
        assert (result.stop_reason, result.state.usage.model_calls) == ("budget_exhausted", 3 * runs)


def test_nested_children_stop_at_the_roots_limit(drive):
    leaf = agent_of(forever, name="leaf")
    middle = delegating([leaf], name="middle")
    result = drive(lead := delegating([middle], Budget(calls=7))).run("go")
    assert (result.stop_reason, result.usage.model_calls, calls_of(lead, middle, leaf)) == ("budget_exhausted", 7, 7)


@pytest.mark.parametrize("team", [False, True])
def test_parallel_children_do_not_overshoot(drive, team):
    children = [agent_of(forever, name=name) for name in "abcd"]
    budget = Budget(calls=12)
    lead = MultiAgent(children, mode="parallel", plugins=[budget]) if team else delegating(children, budget)
    result = drive(lead).run("go")
    assert result.stop_reason == "budget_exhausted"
    assert result.usage.model_calls == 12
    assert result.usage.model_calls == calls_of(*children) + (not team)


def test_children_that_start_together_share_the_calls_that_are_left(drive):
    class Slow(Plugin):
        async def limit(self, spent):
            await asyncio.sleep(0.005)

    def slowly(prompt):
        time.sleep(0.02)
        return "done"

    children = [agent_of(slowly, name=name) for name in "abcdef"]
    result = drive(MultiAgent(children, mode="parallel", plugins=[Slow(), Budget(calls=2)])).run("go")
    assert (result.stop_reason, result.usage.model_calls, calls_of(*children)) == ("budget_exhausted", 2, 2)


def test_a_call_that_fails_gives_its_place_back(drive):
    child = agent_of([ConnectionError()], name="child")
    lead = agent_of([call("child", task="t"), "done"], Budget(calls=2), subagents=[child])
    assert drive(lead).run("go").output == "done"


@pytest.mark.parametrize("nested", [False, True])
def test_what_paused_children_used_counts_before_an_answered_one_goes_on(drive, checkpointer, nested):
    children = [agent_of(pausing_after(3), name=name) for name in "abc"]
    parents = [delegating([child], name=f"over_{child.name}") for child in children] if nested else []
    lead = delegating(parents or children, Budget(calls=16), checkpointer=checkpointer)
    one_by_one = {"max_concurrency": 1}
    result = drive(lead).run("go", thread="t", config=one_by_one)
    assert result.usage.model_calls == 10 + len(parents)
    while result.pending:
        result = drive(lead).resume("t", {result.pending[0].id: "yes"}, config=one_by_one)
    assert (result.stop_reason, result.usage.model_calls) == ("budget_exhausted", 16)
    assert calls_of(lead, *parents, *children) == 16


def test_a_child_that_finished_beside_a_pause_is_counted_once(drive, checkpointer):
    children = [agent_of([forever, "ok"], name="quick"), agent_of(pausing_after(1), name="slow")]
    lead = delegating(children, Budget(calls=8), checkpointer=checkpointer)
    result = drive(lead).resume("t", answers(drive(lead).run("go", thread="t"), "yes"))
    assert (result.usage.model_calls, calls_of(lead, *children)) == (8, 8)


def test_a_child_that_code_ran_before_a_pause_still_counts(drive, checkpointer):
    from langgraph.types import interrupt

    def repl(state) -> str:
        return state.tool_instances["helper"].invoke({"task": "t"}) + interrupt("?")

    child = agent_of([forever, forever, "ok"], name="helper")
    script = [call("repl"), *[forever] * 9]
    lead = agent_of(script, Budget(calls=6), tools=[repl, read], subagents=[child], checkpointer=checkpointer)
    result = drive(lead).resume("t", answers(drive(lead).run("go", thread="t"), "yes"))
    assert (result.usage.model_calls, calls_of(lead, child)) == (6, 6)


def test_a_childs_own_budget_is_for_each_call_of_it(drive):
    child = agent_of(forever, Budget(calls=2), name="reader")
    result = drive(agent_of([call("reader", task="a"), call("reader", task="b"), "done"], subagents=[child])).run("go")
    assert (result.output, calls_of(child)) == ("done", 4)


def test_own_prices_can_be_lower_for_cached_input():
    budget = Budget(cost=1, prices={"scripted": Price(input=10, output=50, cached=1)})
    assert agent_of([reply(cache_read=500)], budget).run("go").usage.cost == pytest.approx(0.0135)


@pytest.mark.parametrize(
    ("details", "dollars"), [({}, 0.0054), ({"cache_read": 500}, 0.00405), ({"cache_creation": 400}, 0.0057)]
)
def test_a_known_model_is_priced_without_the_network(monkeypatch, details, dollars):
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *args, **kwargs: pytest.fail("the network was used"))
    model = ScriptedModel([reply(**details)], model_name="claude-sonnet-4-5")
    assert Agent(Engine(model), plugins=[Budget(cost=1)]).run("go").usage.cost == pytest.approx(dollars)


def test_a_cost_limit_with_no_known_price_is_refused_for_a_childs_model_too():
    known = Engine(ScriptedModel(model_name="gpt-4o"))
    with pytest.raises(SchemaError, match="no price for the model 'scripted'"):
        Agent(known, subagents=[agent_of([], name="child")], plugins=[Budget(cost=1)])
    with pytest.raises(SchemaError, match="no price for the model 'scripted'"):
        agent_of([], subagents=[Agent(Engine(), name="child", plugins=[Budget(cost=1)])])


def test_usage_that_a_model_does_not_report_is_estimated_and_that_is_logged_once(drive, caplog):
    member = Agent(Engine(FakeListChatModel(responses=["word " * 400])), name="talker")
    team = MultiAgent([member], mode="conditional", route=lambda state: "talker", plugins=[Budget(tokens=2500)])
    result = drive(team).run("go")
    assert (result.stop_reason, result.usage.model_calls) == ("budget_exhausted", 3)
    assert caplog.text.count("reports no usage") == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"calls": -1}, {"tokens": "9"}, {"cost": float("nan")}, {"cost": True}, {"cost": 1, "prices": {"m": 3}}],
)
def test_a_limit_that_makes_no_sense_is_refused(options):
    with pytest.raises(SchemaError):
        Budget(**options)
