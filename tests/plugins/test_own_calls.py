"""The calls of models and tools that a tool or hook makes by itself, and the plugins that hold for them."""

import asyncio
import threading
from contextlib import suppress

import pytest
from langchain.agents import create_agent, middleware as lc
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from schemakit import Agent, Engine, MultiAgent, SchemaError
from schemakit.plugins import Approval, Budget, Guard, Timeout, WrapUp
from schemakit.testing import ScriptedModel, call
from tests.agent.support import after_calling, results, scripted


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "paid"

    return pay


@pytest.fixture
def model():
    return ScriptedModel(lambda prompt: "aside")


def plain(kind, tool, name):
    """Something of LangChain's that calls the tool, and its input."""
    if kind == "create_agent":
        return create_agent(ScriptedModel(after_calling(call(name, amount=5))), [tool]), {"messages": ["go"]}
    node, input = ToolNode([tool]), {"messages": [AIMessage("", tool_calls=[call(name, amount=5) | {"id": "c"}])]}
    graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile()
    return (graph if kind == "graph" else node), input


def running(runnable, input, is_async=False):
    def work() -> str:
        return runnable.invoke(input)["messages"][-1].text

    async def awork() -> str:
        return (await runnable.ainvoke(input))["messages"][-1].text

    return after_calling(call("awork" if is_async else "work")), awork if is_async else work


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", ["create_agent", "graph", "ToolNode"])
def test_guards_cover_the_same_function_in_langchains_own_agents(drive, pay, paid, kind, is_async):
    async def apay(amount: int) -> str:
        return pay(amount)

    wire = StructuredTool.from_function(pay, apay if is_async else None, name="wire")
    agent = scripted(*running(*plain(kind, wire, "wire"), is_async), pay, plugins=[Guard(["pay"])])
    assert ("'pay' is not allowed" in drive(agent).run("go").output, paid) == (True, [])


def test_an_ancestors_guard_reaches_them_through_a_child(pay, paid):
    child = scripted(*running(*plain("create_agent", pay, "pay")), name="child")
    agent = scripted(after_calling(call("child", task="go")), pay, subagents=[child], plugins=[Guard(["pay"])])
    assert ("is not allowed" in agent.run("go").output, paid) == (True, [])


def test_they_may_call_what_no_guard_holds_back(pay, paid):
    namesake = StructuredTool.from_function(lambda amount: "other", name="pay", description="Another.")
    script, work = running(*plain("create_agent", namesake, "pay"))
    assert scripted(script, work, pay, plugins=[Guard(["pay"])]).run("go").output == "other"
    script, work = running(*plain("create_agent", pay, "pay"))
    lifted = Guard(["pay"], when=lambda state: False)
    assert (scripted(script, work, pay, plugins=[lifted]).run("go").output, paid) == ("paid", [5])


def test_an_approved_langchain_tool_is_judged_once(drive, pay, paid):
    tool = StructuredTool.from_function(pay)
    agent = drive(scripted(after_calling(call("pay", amount=5)), tool, plugins=[Approval(["pay"])]))
    [pause] = agent.run("go", thread="t").pending
    assert (agent.resume("t", {pause.id: {"type": "approve"}}).output, paid) == ("paid", [5])


@pytest.mark.parametrize("kind", ["stubborn", "group", "batch", "create_agent"])
def test_a_budget_stops_a_tool_that_loops_over_a_model(drive, model, pay, kind):
    if kind == "create_agent":
        model = ScriptedModel(lambda prompt: call("pay", amount=1))

    async def work() -> str:
        if kind == "create_agent":
            await create_agent(model, [pay]).ainvoke({"messages": ["go"]}, {"recursion_limit": 40})
        elif kind == "batch":
            model.batch(["hi"] * 20)
        async with asyncio.TaskGroup() as group:
            for _ in range(20):
                with suppress(Exception):
                    group.create_task(model.ainvoke("hi")) if kind == "group" else model.invoke("hi")
        return "done"

    result = drive(scripted(after_calling(call("work")), work, plugins=[Budget(calls=4)])).run("go")
    assert (result.stop_reason, result.usage.model_calls) == ("budget_exhausted", 4)
    assert len(model.prompts) == 3 or (kind == "group" and len(model.prompts) < 3)  # The group cancels the rest.
    assert "has reached a limit" in results(result.state)[0].text


@pytest.mark.parametrize("hook", ["before_agent", "before_model", "wrap_model_call", "after_model", "after_agent"])
def test_a_budget_stops_middleware_that_loops_over_a_model(drive, model, hook):
    def think(first, second):
        for _ in range(20):
            model.invoke("hi")

    result = drive(scripted(["done"], plugins=[getattr(lc, hook)(think), Budget(calls=3)])).run("go")
    assert (result.stop_reason, result.usage.model_calls, result.state.final_output) == ("budget_exhausted", 3, None)


def test_a_budget_stops_middleware_that_asks_the_agents_model_again_and_again(drive):
    again = lc.wrap_model_call(lambda request, handler: [handler(request) for _ in range(20)][-1])
    result = drive(scripted(lambda prompt: "done", plugins=[again, Budget(calls=3)])).run("go")
    assert (result.stop_reason, result.usage.model_calls) == ("budget_exhausted", 3)


def test_a_hook_that_is_stopped_still_leaves_a_last_answer(model):
    think = lc.before_model(lambda state, runtime: [model.invoke("hi") for _ in range(2)] and None)
    result = scripted(["last"], plugins=[think, Budget(calls=1), WrapUp()]).run("go")
    assert (result.stop_reason, result.output) == ("budget_exhausted", "last")


def test_a_budget_stops_a_teams_router(model):
    def route(state):
        return [model.invoke("hi") for _ in range(20)] and None

    team = MultiAgent([scripted(["a"], name="a")], mode="conditional", route=route, plugins=[Budget(calls=2)])
    result = team.run("go")
    assert (result.stop_reason, result.usage.model_calls) == ("budget_exhausted", 2)


@pytest.mark.parametrize("then", ["resume", "new input"])
@pytest.mark.parametrize("through_agent", [False, True])
def test_a_cancelled_tools_model_calls_stay_counted(checkpointer, model, then, through_agent):
    inner, waits = scripted(lambda prompt: "aside"), [True, True]

    async def main():
        reached = asyncio.Event()

        async def work() -> str:
            await (inner.arun("hi") if through_agent else model.ainvoke("hi"))
            if waits:
                waits.pop()
                reached.set()
                await asyncio.Event().wait()
            return "done"

        with scripted([call("work"), "done"], work, checkpointer=checkpointer) as agent:
            for start in (lambda: agent.arun("go", thread="t"), lambda: agent.aresume("t")):
                running = asyncio.create_task(start())
                await reached.wait()
                reached.clear()
                running.cancel()
                await asyncio.wait([running])
            return await (agent.aresume("t") if then == "resume" else agent.arun("more", thread="t"))

    counted = asyncio.run(main()).state.usage.model_calls
    assert counted == 2 + len(model.prompts) + len(inner.engine.model.prompts)


def test_a_model_call_that_a_timeout_cuts_short_is_counted():
    class Slow(ScriptedModel):
        async def _agenerate(self, *args, **kwargs):
            await asyncio.Event().wait()

    async def work() -> str:
        return (await Slow(["never"]).ainvoke("hi")).text

    assert scripted(after_calling(call("work")), work, plugins=[Timeout(0.2)]).run("go").usage.model_calls == 3


def test_a_model_call_of_a_tool_that_outlives_its_timeout_is_counted(model):
    go_on, called = threading.Event(), threading.Event()

    def work() -> str:
        go_on.wait(10)
        model.invoke("hi")
        called.set()
        return "late"

    def script(prompt):
        if prompt[-1].type != "tool":
            return call("work")
        go_on.set()
        return "done" if called.wait(10) else "never"

    assert scripted(script, work, plugins=[Timeout(0.05)]).run("go").usage.model_calls == 3


def test_a_tools_model_call_that_fails_is_not_counted():
    def broken(prompt):
        raise ConnectionError

    def work() -> str:
        return ScriptedModel(broken).invoke("hi").text

    assert scripted(after_calling(call("work")), work).run("go").usage.model_calls == 2


def using(tokens):
    used = {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
    return lambda prompt: AIMessage("aside", usage_metadata=used)


def rebuilt(reply):
    return AIMessage(reply.text.upper())


PIPELINES = {
    "a new reply": (lambda model: model | rebuilt, 1),
    "the same reply": (lambda model: model | (lambda reply: reply), 1),
    "retried": (lambda model: (model | rebuilt).with_retry(), 1),
    "a function": (lambda model: RunnableLambda(lambda prompt: rebuilt(model.invoke(prompt))), 1),
    "two models": (lambda model: model | (lambda reply: [reply]) | model, 2),
    "a sum": (lambda model: model | (lambda reply: [reply]) | model | using(200), 2),
    "no chat model": (lambda model: RunnableLambda(using(100)), 1),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("plugins", [[], [Budget(calls=2)]])
@pytest.mark.parametrize("kind", PIPELINES)
def test_each_model_in_a_pipeline_counts_once(kind, plugins, is_async):
    pipeline, calls = PIPELINES[kind]
    agent = Agent(Engine(pipeline(ScriptedModel(using(100)))), plugins=plugins)
    result = asyncio.run(agent.arun("go")) if is_async else agent.run("go")
    assert (result.stop_reason, result.usage.model_calls, result.usage.input_tokens) == (
        "completed",
        calls,
        100 * calls,
    )
    assert result.state.usage == result.usage


def test_a_budget_stops_a_pipeline_between_its_models():
    model = ScriptedModel(using(100))
    result = Agent(Engine(model | (lambda reply: [reply]) | model), plugins=[Budget(calls=1)]).run("go")
    assert (result.stop_reason, result.usage.input_tokens, len(model.prompts)) == ("budget_exhausted", 100, 1)


def test_a_step_that_reports_usage_of_its_own_counts_beside_the_models():
    assert Agent(Engine(ScriptedModel(using(100)) | using(500))).run("go").usage.input_tokens == 600


def test_the_models_in_a_pipeline_are_priced():
    budget = Budget(cost=1, prices={"scripted": (2, 2)})
    result = Agent(Engine(ScriptedModel(using(1000)) | rebuilt), plugins=[budget]).run("go")
    assert result.usage.cost == pytest.approx(0.002)


@pytest.mark.parametrize("ending", ["error", "budget", "hook"])
def test_a_member_that_is_cut_short_reports_the_calls_that_its_code_made(ending):
    model = ScriptedModel(using(100))
    hook = lc.before_model(lambda state, runtime: model.invoke("hi") and 1 / 0, name="failing")
    pipeline = model | (lambda reply: 1 / 0 if ending == "error" else [reply]) | model
    member = Agent(Engine(pipeline), name="member", plugins=[hook] if ending == "hook" else [])
    result = MultiAgent([member], plugins=[Budget(calls=1)] if ending == "budget" else []).run("go")
    assert (len(model.prompts), result.usage.model_calls, result.state.usage.input_tokens) == (1, 1, 100)


def test_a_team_that_asks_a_failed_member_again_counts_each_call_once(tmp_path):
    model, outcomes = ScriptedModel(using(100)), iter([0, 1])
    member = Agent(Engine(model | (lambda reply: 1 / next(outcomes) and reply)), name="member")
    with MultiAgent([member], checkpointer=tmp_path / "t.db") as team:
        result = team.resume(team.run("go").thread)
    assert (result.stop_reason, len(model.prompts), result.state.usage.input_tokens) == ("completed", 2, 200)


def test_a_pipeline_that_is_offered_a_child_is_refused_by_name():
    child = Agent(Engine(ScriptedModel([])), name="child", description="Helps.")
    with pytest.raises(SchemaError, match="a RunnableSequence cannot take"):
        Agent(Engine(ScriptedModel([]) | rebuilt), subagents=[child]).run("go")
