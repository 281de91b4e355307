"""The calls of models and tools that a tool or hook makes by itself, and the plugins that hold for them."""

import asyncio
import threading
from contextlib import suppress

import pytest
from langchain.agents import create_agent, middleware as lc
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from schemakit import MultiAgent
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
@pytest.mark.parametrize(("plugin", "said"), [(Approval, "needs approval"), (Guard, "is not allowed")])
def test_guards_cover_the_same_function_in_langchains_own_agents(drive, pay, paid, kind, plugin, said, is_async):
    async def apay(amount: int) -> str:
        return pay(amount)

    wire = StructuredTool.from_function(pay, apay if is_async else None, name="wire")
    agent = scripted(*running(*plain(kind, wire, "wire"), is_async), pay, plugins=[plugin(["pay"])])
    assert (f"'pay' {said}" in drive(agent).run("go").output, paid) == (True, [])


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
