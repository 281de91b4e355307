"""Agents and models that a tool, node or hook runs by itself."""

import asyncio
from functools import partial, wraps

import pytest
from langchain.agents.middleware import AgentMiddleware
from langchain_core.tools import StructuredTool
from langgraph import graph as langgraph
from langgraph.types import Command, interrupt

from schemakit import LLMState, MultiAgent, SchemaError, StateGraph, UpdateError, keyed
from schemakit.events import Token
from schemakit.plugins import Approval, Budget, Guard, Price
from schemakit.testing import ScriptedModel, call
from tests.agent.support import after_calling, ask, echo, scripted
from tests.graph.support import THREAD, Plain, chain, saved

APPROVE = {"type": "approve"}
WAYS = {
    "run": lambda agent: agent.run("go").output,
    "stream": lambda agent: list(agent.stream("go"))[-1].output,
    "graph": lambda agent: agent.graph.invoke({"messages": "go"})["final_output"],
    "keyed": lambda agent: keyed(agent, "k").run("go").output,
    "in a graph": lambda agent: (
        chain(Plain, a=lambda s: {"label": agent.run("go").output}).compile().invoke({})["label"]
    ),
}


def calling(function, *tools, **options):
    def work() -> str:
        return function()

    return scripted(after_calling(call("work")), work, *tools, **options)


def asker(**options):
    return scripted(after_calling(call("ask", question="q")), ask, name="inner", **options)


def side_model():
    return ScriptedModel(lambda prompt: "aside")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("calls", [3, 4])
def test_it_pauses_its_caller_and_is_counted_once(run, way, calls):
    inner = asker()
    outer = calling(lambda: WAYS[way](inner), plugins=[Budget(calls=calls)])
    paused = run(outer, "go")
    [pause] = paused.pending
    assert (pause.agent, pause.tool, paused.usage.model_calls) == ("inner", "ask", 2)
    assert outer.resume(paused.thread).usage == paused.usage
    result = outer.resume(paused.thread, {pause.id: "a"})
    assert (result.stop_reason, result.usage.model_calls) == ("completed" if calls == 4 else "budget_exhausted", calls)
    assert (result.state.messages[2].text, result.state.usage, len(inner.engine.model.prompts)) == (
        "q=a",
        result.usage,
        2,
    )


def test_one_that_ended_before_a_pause_does_not_run_again(run):
    first, second, model = scripted(["one"]), asker(), side_model()
    outer = calling(lambda: model.invoke("hi").text + first.run("go").output + second.run("go").output)
    paused = run(outer, "go")
    result = outer.resume(paused.thread, {paused.pending[0].id: "a"})
    assert (result.output, paused.usage.model_calls, result.usage.model_calls) == ("asideoneq=a", 4, 7)


def test_new_input_keeps_what_a_paused_tool_has_spent():
    outer = calling(lambda: side_model().invoke("hi").text + interrupt("?"))
    outer.run("go", thread="t")
    assert outer.run("again", thread="t").state.usage.model_calls == 4


def test_a_bad_answer_to_its_approval_leaves_the_pause(drive):
    inner = scripted(after_calling(call("echo", text="a")), echo, plugins=[Approval(["echo"])], name="inner")
    outer = drive(calling(lambda: inner.run("go").output))
    [pause] = outer.run("go", thread="t").pending
    with pytest.raises(UpdateError, match="is invalid"):
        outer.resume("t", {pause.id: "sure"})
    assert outer.pending("t") == outer.resume("t").pending == [pause]
    assert outer.resume("t", {pause.id: APPROVE}).output == "a"


@pytest.mark.parametrize("kind", [StateGraph, langgraph.StateGraph])
def test_it_pauses_a_node(drive, kind):
    inner = asker()
    graph = drive(saved(chain(Plain, kind=kind, a=lambda state: {"label": inner.run("go").output})))
    [pause] = graph.invoke({"label": ""}, THREAD)["__interrupt__"]
    assert graph.invoke(Command(resume={pause.id: "a"}), THREAD)["label"] == "q=a"


@pytest.mark.parametrize("returns_usage", [False, True])
def test_it_counts_once_in_a_graphs_usage(returns_usage):
    def node(state):
        result = scripted(["one"]).run("go")
        return {"usage": result.usage} if returns_usage else None

    assert chain(LLMState, a=node).compile().invoke({})["usage"].model_calls == 1


def test_on_its_own_thread_it_keeps_its_pauses_and_still_counts():
    inner = asker()

    def converse():
        [pause] = inner.run("go", thread="own").pending
        return inner.resume("own", {pause.id: "a"}).output

    result = calling(converse, plugins=[Budget(calls=4)]).run("go")
    assert (result.output, result.usage.model_calls) == ("q=a", 4)


def test_a_budget_stops_it():
    inner = scripted(lambda prompt: call("echo", text="again"), echo)
    result = calling(lambda: inner.run("go").output, plugins=[Budget(calls=3)]).run("go")
    assert (result.stop_reason, result.usage.model_calls, len(inner.engine.model.prompts)) == ("budget_exhausted", 3, 2)


def test_its_stream_goes_to_the_tool_that_reads_it():
    inner = scripted(["one two three"], name="inner")
    outer = calling(lambda: "".join(event.text for event in inner.stream("go") if isinstance(event, Token)))
    *events, result = outer.stream("go")
    assert (result.output, {event.agent for event in events}) == ("one two three", {"agent"})


@pytest.mark.parametrize("kind", ["function", "async", "langchain"])
@pytest.mark.parametrize("is_child", [False, True])
def test_a_tools_own_model_calls_are_counted_and_priced(run, kind, is_child):
    model = side_model()

    def work() -> str:
        """Work."""
        return "".join(chunk.text for chunk in model.stream("hi")) + model.batch(["a", "b"])[0].text

    async def awork() -> str:
        return "".join([(await model.ainvoke("hi")).text for _ in range(3)])

    tool = {"function": work, "async": awork, "langchain": StructuredTool.from_function(work)}[kind]
    agent = scripted(after_calling(call("awork" if kind == "async" else "work")), tool, name="worker")
    if is_child:
        agent = scripted(after_calling(call("worker", task="go")), subagents=[agent])
    budget = Budget(calls=4 + is_child, prices={"scripted": Price(1e6, 1e6)})
    result = run(agent.with_options(plugins=[budget]), "go")
    assert (result.stop_reason, result.usage.model_calls) == ("budget_exhausted", 4 + is_child)
    assert result.usage.cost == result.usage.total_tokens > 0


def test_a_tools_model_with_no_price_ends_a_run_that_has_a_cost_limit():
    model = side_model().model_copy(update={"model_name": "unheard-of"})
    agent = calling(lambda: model.invoke("hi").text, plugins=[Budget(cost=1, prices={"scripted": Price(1, 1)})])
    with pytest.raises(SchemaError, match="no price for the model 'unheard-of'"):
        agent.run("go")


def test_middlewares_model_calls_are_counted(run):
    class Thinks(AgentMiddleware):
        def before_model(self, state, runtime):
            side_model().invoke("hi")

        def wrap_model_call(self, request, handler):
            side_model().invoke("hi")
            return handler(request)

    assert run(scripted(["done"], plugins=[Thinks()]), "go").usage.model_calls == 3
    stopped = run(scripted(["done"], plugins=[Thinks(), Budget(calls=1)]), "go")
    assert (stopped.stop_reason, stopped.usage.model_calls) == ("budget_exhausted", 1)


def renamed(function):
    @wraps(function)
    def wrapper(**args):
        return function(**args)

    wrapper.__name__ = "wire"
    return wrapper


FORMS = {
    "itself": lambda pay: (pay, "pay"),
    "a partial": lambda pay: (partial(pay, currency="EUR"), "pay"),
    "decorated": lambda pay: (renamed(pay), "wire"),
    "a LangChain tool": lambda pay: (StructuredTool.from_function(pay, name="wire"), "wire"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("place", ["child", "member", "in a tool"])
@pytest.mark.parametrize("plugin", [Approval(["pay"]), Guard(deny=["pay"])], ids=["Approval", "Guard"])
def test_guards_cover_the_same_function_in_a_descendant(form, place, plugin):
    paid = []

    def pay(amount: int, currency: str = "USD") -> str:
        """Pay."""
        paid.append(amount)
        return "paid"

    tool, name = FORMS[form](pay)
    clerk = scripted(after_calling(call(name, amount=5)), tool, name="clerk")
    child = MultiAgent([clerk], name="clerk") if place == "member" else clerk
    if place == "in a tool":
        agent = calling(lambda: clerk.run("go").output, pay, plugins=[plugin])
    else:
        agent = scripted(after_calling(call("clerk", task="go")), pay, subagents=[child], plugins=[plugin])
    result = agent.run("go")
    assert paid == []
    if isinstance(plugin, Guard):
        assert "is not allowed now" in result.output
    else:
        assert (agent.resume(result.thread, {result.pending[0].id: APPROVE}).output, paid) == ("paid", [5])


def test_guards_leave_a_descendants_other_tools_alone():
    def send(method: str) -> str:
        return method

    class Till:
        def pay(self) -> str:
            return "paid"

    ours = [partial(send, method="POST"), Till().pay]
    child = scripted(after_calling(call("send"), call("pay")), partial(send, method="GET"), Till().pay, name="child")
    script = after_calling(call("child", task="go"))
    assert scripted(script, *ours, subagents=[child], plugins=[Guard(["send", "pay"])]).run("go").output == "GET | paid"


@pytest.mark.parametrize("on_threads", [False, True])
@pytest.mark.parametrize("caller", ["node", "tool", "tool of a sync run"])
def test_agents_that_are_gathered_each_do_their_approved_work_once(caller, on_threads):
    paid = []

    async def pay(to: str) -> str:
        paid.append(to)
        await asyncio.sleep(0.1)
        return to

    def script(prompt):
        return prompt[-1].text if prompt[-1].type == "tool" else call("pay", to=prompt[-1].text)

    clerk = scripted(script, pay, plugins=[Approval(["pay"])], name="clerk")

    async def work() -> str:
        run = partial(asyncio.to_thread, clerk.run) if on_threads else clerk.arun
        return "".join(result.output for result in await asyncio.gather(*map(run, "abc")))

    async def node(state):
        return {"label": await work()}

    if caller == "node":
        graph, input, field = chain(Plain, a=node).compile(":memory:"), {}, "label"
    else:
        graph = scripted(after_calling(call("work")), work, checkpointer=":memory:").graph
        input, field = {"messages": "go"}, "final_output"

    async def main():
        invoke = partial(asyncio.to_thread, graph.invoke) if "sync" in caller else graph.ainvoke
        result = await invoke(input, THREAD)
        for _ in "abc":
            result = await invoke(Command(resume={result["__interrupt__"][0].id: APPROVE}), THREAD)
        return result[field]

    assert (asyncio.run(main()), sorted(paid)) == ("abc", ["a", "b", "c"])


def test_a_childs_pause_does_not_wait_for_a_stream_that_its_caller_left_open():
    talker = chain(Plain, a=lambda state: {"label": "a"}, b=lambda state: {"label": "b"}).compile()
    asker = scripted(after_calling(call("ask", question="ok?")), ask)

    async def node(state):
        async for _ in talker.astream({}):
            await asyncio.gather(asker.arun("go"))

    graph = chain(Plain, a=node).compile(":memory:")
    assert asyncio.run(asyncio.wait_for(graph.ainvoke({}, THREAD), 10))["__interrupt__"]
