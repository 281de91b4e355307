"""Every run takes LangGraph's steps. One that stores nothing must behave like one that does."""

import asyncio
from collections import Counter
from contextlib import aclosing, closing, suppress

import pytest
from hypothesis import given, settings, strategies as st
from langchain.agents.middleware import after_model, before_model
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import tool
from langgraph import graph as langgraph
from langgraph.config import get_config
from langgraph.constants import START
from langgraph.errors import GraphDrained, GraphInterrupt, GraphRecursionError
from langgraph.func import task
from langgraph.runtime import get_runtime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

from schemakit import MessagesState, Plugin, StateGraph, keyed
from schemakit.events import ToolCall, ToolResult
from schemakit.plugins import Approval
from schemakit.testing import call
from tests.agent.support import after_calling, ask, briefs, echo, results, scripted, texts
from tests.conftest import Driver
from tests.graph.support import Plain, chain

GO = {"messages": [("user", "go")]}


def step() -> str:
    """Say which step this is."""
    return str(get_config()["metadata"]["langgraph_step"])


def stepping():
    return scripted([call("step"), call("step"), "done"], step).graph


@pytest.mark.parametrize("options", [{}, {"thread": "t"}, {"config": {"callbacks": [BaseCallbackHandler()]}}])
def test_a_run_takes_the_same_steps_as_its_graph(drive, options):
    agent = scripted([call("step"), call("step"), "done"], step)
    counted = ["go", "", "2", "", "4", "done"]
    assert texts(drive(agent).run("go", **options).state.messages) == counted
    assert texts(drive(stepping()).invoke(GO)["messages"]) == counted


def test_streams_limits_and_breakpoints_see_every_step(drive):
    nodes = ["model", "tools", "model", "tools", "model"]
    assert [next(iter(update)) for update in drive(stepping()).invoke(GO, stream_mode="updates")] == nodes
    assert len(drive(stepping()).invoke(GO, interrupt_after=["tools"])["messages"]) == 3
    with pytest.raises(GraphRecursionError):
        drive(stepping()).invoke(GO, {"recursion_limit": 4})

    with pytest.raises(GraphRecursionError):
        drive(stepping().with_config(recursion_limit=4)).invoke(GO)
    counted = ["go", "", "2", "", "4", "done"]
    assert texts(drive(stepping()).invoke(GO, {"callbacks": [BaseCallbackHandler()]})["messages"]) == counted
    assert texts(asyncio.run(stepping().copy({"step_timeout": 60}).ainvoke(GO))["messages"]) == counted
    assert texts(drive(stepping()).invoke(Command(update=GO))["messages"])[-1] == "done"

    graph = stepping()
    parent = StateGraph(MessagesState).add_node("a", lambda state: graph.invoke(GO) and None).add_edge(START, "a")
    updates = drive(parent.compile()).stream(GO, stream_mode="updates", subgraphs=True)
    assert [next(iter(update)) for path, update in updates if path] == nodes


def test_invoke_without_a_saver_still_shows_a_pause(drive):
    output = drive(scripted([call("echo", text="x"), call("ask", question="why")], echo, ask).graph).invoke(GO)
    assert ([pause.value for pause in output["__interrupt__"]], len(output["messages"])) == (["why"], 4)


def test_each_call_has_a_task_id_of_its_own_which_outlasts_a_pause(drive):
    def pay(asks: bool) -> str:
        """Pay."""
        seen.append((get_config()["metadata"]["langgraph_node"], get_runtime().execution_info.task_id))
        return interrupt("sure?") if asks else "paid"

    seen = []
    agent = drive(scripted([call("pay", asks=False), call("pay", asks=True), "done"], pay))
    paused = agent.run("go")
    assert [snapshot.next for snapshot in agent.history(paused.thread)] == [("tools",)]
    assert agent.resume(paused.thread, {paused.pending[0].id: "yes"}).output == "done"
    first, second, again = seen
    assert (first[0], first != second, second) == ("tools", True, again)


def test_new_input_after_a_pause_starts_at_the_model(drive):
    agent = drive(scripted([call("echo", text="x"), call("ask", question="why"), "done"], echo, ask))
    result = agent.run("never mind", thread=agent.run("go").thread)
    assert texts(result.state.messages) == ["go", "", "x", "", "never mind", "done"]


def test_a_child_does_not_inherit_the_work_of_one_that_failed(drive):
    child = scripted(lambda prompt: briefs(prompt) if prompt[-1].text == "second" else 1 / 0, name="child")
    script = [call("child", task="first"), call("child", task="second"), "done"]
    result = drive(scripted(script, subagents=[child], plugins=[Plugin()])).run("go")
    assert result.state.agent_outputs == {"child": "second"}


def test_a_drain_stops_the_run_after_the_call_that_asks_for_it(run):
    def drain() -> str:
        """Drain."""
        get_runtime().control.request_drain()
        return "draining"

    agent = scripted([call("drain"), "done"], drain)
    with pytest.raises(GraphDrained):
        run(agent, "go")
    assert len(agent.engines["main"].model.prompts) == 1


def test_a_subgraph_with_a_memory_of_its_own_keeps_it_from_call_to_call(run):
    def note(text: str) -> str:
        """Note."""
        return ",".join(notebook.invoke({"log": [text]})["log"])

    notebook = chain(Plain, kind=langgraph.StateGraph, a=lambda state: None).compile(checkpointer=True)
    script = [call("note", text="a"), [call("echo", text="x"), call("note", text="b")], call("note", text="c"), "done"]
    assert run(scripted(script, note, echo), "go").state.messages[-2].text == "a,b,c"


def test_a_store_that_is_set_after_a_run_reaches_the_next():
    def has_store() -> bool:
        """Look for the store."""
        return get_runtime().store is not None

    graph = scripted(after_calling(call("has_store")), has_store).graph
    assert graph.invoke(GO)["final_output"] == "false"
    graph.store = InMemoryStore()
    assert graph.invoke(GO)["final_output"] == "true"


def test_a_stream_takes_every_step(drive):
    *events, result = drive(scripted([call("step"), call("step"), "done"], step)).stream("go")
    assert [type(event).__name__ for event in events] == ["ToolCall", "ToolResult"] * 2 + ["Token"]
    assert result.output == "done"
    assert texts(results(result.state)) == ["2", "4"]


def test_an_async_stream_waits_for_its_reader():
    async def main():
        async with aclosing(agent.astream("go")) as events:
            await anext(events)
            await asyncio.sleep(0.05)

    notes = []
    agent = scripted([call("note"), "done"], tool("note", description="Note.")(lambda: notes.append("made")))
    asyncio.run(main())
    assert notes == []


def test_a_stream_that_is_closed_at_a_result_does_not_call_the_model_again():
    agent = scripted([call("echo", text="x"), "done"], echo)
    with closing(agent.stream("go")) as events:
        next(event for event in events if isinstance(event, ToolResult))
    assert len(agent.engines["main"].model.prompts) == 1


def test_a_stream_that_is_closed_at_a_call_does_not_make_it():
    def note() -> str:
        """Note."""
        notes.append("made")
        return "noted"

    notes = []
    with closing(scripted([call("note"), call("note"), "done"], note).stream("go")) as events:
        calls = (event for event in events if isinstance(event, ToolCall))
        next(calls), next(calls)
    assert notes == ["made"]


def test_middleware_that_jumps_in_circles_is_still_stopped():
    @before_model(can_jump_to=["model"])
    def circle(state, runtime):
        return {"jump_to": "model"}

    with pytest.raises(GraphRecursionError):
        scripted(["done"], plugins=[circle], max_steps=1).run("go")


def played(turns, hook, is_async, **options):
    """All that a user can see of a run whose pauses are answered: results, questions, and how often each part ran."""
    ran = Counter()

    def work(name, asks):
        ran[name] += 1
        return f"{name}:{interrupt(name)}" if asks else name

    def plain(name: str, asks: bool) -> str:
        """Work."""
        return work(name, asks)

    def guarded(name: str, asks: bool) -> str:
        """Work, once approved."""
        return work(name, False)

    def deaf(name: str, asks: bool) -> str:
        """Swallow a pause."""
        with suppress(GraphInterrupt):
            interrupt(name)
        return work(name, False)

    def subgraph(name: str, asks: bool) -> str:
        """Work in a graph."""
        nodes = {
            "a": lambda state: {"log": [work("before " + name, False)]},
            "b": lambda s: {"label": work(name, asks)},
        }
        return str(chain(Plain, kind=langgraph.StateGraph, **nodes).compile().invoke({"qty": 0}))

    def memory(name: str, asks: bool) -> str:
        """Work in a keyed graph."""
        graph = chain(Plain, kind=langgraph.StateGraph, a=lambda state: {"log": [work(name, asks)]})
        return str(keyed(graph.compile(name="memory"), "k").invoke({"qty": 0}))

    def twice(name: str, asks: bool) -> str:
        """Work twice."""
        return work(name, asks) + work("again " + name, asks)

    def tasks(name: str, asks: bool) -> str:
        """Work in a task, and then ask."""
        return task(lambda: work("before " + name, False))().result() + work(name, asks)

    async def atasks(name: str, asks: bool) -> str:
        """Work in a task, and then ask."""

        async def before():
            return work("before " + name, False)

        return await task(before)() + work(name, asks)

    def childs_script(prompt):
        if prompt[-1].type == "tool":
            return prompt[-1].text
        name, asks = prompt[-1].text.split()
        return call("plain", name=name, asks=asks == "True")

    def script(prompt):
        at = sum(message.type == "ai" for message in prompt)
        ran[f"model {at}"] += 1
        named = [(kind, f"{at}.{place}", asks) for place, (kind, asks) in enumerate([*turns, []][at])]
        calls = [call(k, task=f"{n} {a}") if k == "child" else call(k, name=n, asks=a) for k, n, a in named]
        return calls or "done"

    def check(state, runtime=None):
        work(f"hook {len(state['messages'])}", len(state["messages"]) in (3, 4))

    class Checking(Plugin):
        def before_model(self, state):
            check(state)

    atasks.__name__ = "tasks"
    hooks = {"plugin": [Checking()], "before": [before_model(check)], "after": [after_model(check)], None: []}[hook]
    plugins = [*hooks, *([Approval(["guarded"])] if any(kind == "guarded" for t in turns for kind, _ in t) else ())]
    tools = plain, twice, guarded, deaf, subgraph, memory, atasks if is_async else tasks
    child = scripted(childs_script, plain, name="child")
    agent = Driver(scripted(script, *tools, plugins=plugins, subagents=[child]), is_async)
    result, seen = agent.run("go", **options), []
    while result.pending:
        seen.append([texts(result.state.messages), [(pause.path, pause.tool) for pause in result.pending]])
        answers = {p.id: {"type": "approve"} if p.tool == "guarded" else f"to {p.value}" for p in result.pending}
        result = agent.resume(result.thread, answers)
    return seen, texts(result.state.messages), result.usage.model_calls, ran


KINDS = ["plain", "twice", "guarded", "deaf", "subgraph", "memory", "tasks", "child"]
TURNS = st.lists(
    st.tuples(st.sampled_from(KINDS), st.booleans()), min_size=1, max_size=2, unique_by=lambda each: each[0]
)
HOOKS = st.sampled_from([None, None, "plugin", "before", "after"])


@pytest.mark.parametrize("first", KINDS)
@pytest.mark.parametrize("second", KINDS)
def test_a_call_can_pause_after_any_other(first, second):
    turns = [[(first, False)], [(second, True)]]
    assert played(turns, None, False) == played(turns, None, False, thread="t")


@settings(max_examples=40)
@given(st.lists(TURNS, min_size=2, max_size=4), HOOKS, st.booleans())
def test_a_run_that_stores_nothing_does_what_a_stored_one_does(turns, hook, is_async):
    assert played(turns, hook, is_async) == played(turns, hook, is_async, thread="t")


def test_a_pause_of_a_run_without_a_thread_can_be_resumed_under_callbacks(drive):
    class Names(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, *, name, **options):
            names.append(name)

    names = []
    agent = drive(scripted([call("ask", question="why"), "done"], ask))
    paused = agent.run("go")
    result = agent.resume(paused.thread, {paused.pending[0].id: "so"}, config={"callbacks": [Names()]})
    assert (texts(result.state.messages), names) == (["go", "", "why=so", "done"], ["agent", "tools", "model"])
