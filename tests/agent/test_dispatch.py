import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.channels import EphemeralValue
from pydantic import BaseModel, Field

from schemakit import Agent, Engine, Inherit, LLMState, Refused, SchemaError, StateGraph, Update
from schemakit.reducers import add, append
from schemakit.testing import ScriptedModel, call
from tests.agent.support import after_calling, ask, echo, results, scripted, texts


class Notes(LLMState):
    notes: Annotated[list[str], append] = []
    stock: Annotated[int, add, Field(ge=0)] = 1
    title: str = ""


def note(text: str) -> Update:
    return Update("noted", notes=[text])


async def anote(text: str) -> Update:
    await asyncio.sleep(0)
    return Update("noted", notes=[text])


def write(fields: dict) -> Update:
    return Update("written", **fields)


@tool
def shout(text: str) -> str:
    """Say it loudly."""
    return text.upper()


class Double(BaseModel):
    """Double a number."""

    n: int

    def __call__(self):
        return 2 * self.n


class Report(BaseModel):
    text: str


def test_each_kind_of_tool_has_its_route_and_runs_by_it(run):
    calls = [call("echo", text="a"), call("shout", text="b"), call("Double", n=2), call("child", task="c")]
    child = scripted(["from child"], name="child")
    agent = scripted([calls, Report(text="z")], echo, shout, Double, output_schema=Report, subagents=[child])
    state = run(agent, "go").state
    assert texts(results(state))[:4] == ["a", "B", "4", "from child"]
    assert state.tool_routes == {
        "echo": "function",
        "shout": "langchain_tool",
        "Double": "pydantic_tool",
        "Report": "parse_output",
        "child": "agent",
    }
    assert [each.name for each in state.tools] == list(state.tool_instances) == list(state.tool_routes)
    about = state.tool_metadata["Double"]
    assert (about.description, about.engine, list(about.args_schema["properties"])) == (
        "Double a number.",
        "main",
        ["n"],
    )


def test_a_tool_sees_its_typed_state_with_messages_and_engines(run):
    def look(state: Notes) -> list:
        return [
            isinstance(state, Notes),
            [type(m) for m in state.messages] == [HumanMessage, AIMessage],
            *state.engines,
        ]

    agent = scripted(after_calling(call("look")), look, state=Notes, engines=[Engine(name="fast")])
    assert run(agent, "go").output == '[true,true,"main","fast"]'


def test_the_tools_of_another_engine_are_in_the_state_and_not_on_offer():
    agent = scripted(after_calling(call("shout", text="a")), echo, engines=[Engine(name="fast", tools=[echo, shout])])
    result = agent.run("go")
    assert "no tool 'shout'" in result.output and agent.engine.model.offered[0] == ["echo"]
    assert {name: about.engine for name, about in result.state.tool_metadata.items()} == {
        "echo": "main",
        "shout": "fast",
    }


def test_a_node_of_a_hand_built_graph_runs_tools_through_the_state(drive):
    graph = StateGraph(Notes).add_node("n", lambda state: {"title": state.tool_instances["note"].invoke({"text": "a"})})
    compiled = graph.set_entry_point("n").compile(engines=[Engine(ScriptedModel(), tools=[note])])
    output = drive(compiled).invoke({})
    assert (output["title"], output["notes"]) == ("noted", ["a"])


def test_no_model_reaches_a_dump_a_repr_a_stream_or_the_database(tmp_path):
    model = ScriptedModel([call("echo", text="a"), "done"], model_name="SECRET-MODEL")
    with Agent(Engine(model, tools=[echo]), checkpointer=tmp_path / "t.db") as agent:
        *events, result = agent.stream("go", thread="t")
    state = result.state
    shown = repr([events, result, state, state.engines, state.tools, state.model_dump()]) + state.model_dump_json()
    assert "SECRET-MODEL" not in shown and "engines" not in state.model_dump()
    assert b"SECRET-MODEL" not in (tmp_path / "t.db").read_bytes()


@pytest.mark.parametrize("model", [ScriptedModel(), Inherit("main")], ids=["own model", "inherited model"])
def test_clashing_names_and_missing_fields_are_refused_at_build_time(model):
    def needy(state: Notes) -> str:
        return state.title

    with pytest.raises(SchemaError, match=r"'needy'.*'notes'"):
        Agent(Engine(model, tools=[needy]))
    with pytest.raises(SchemaError, match="named 'echo'"):
        Agent(Engine(model, tools=[echo]), subagents=[scripted([], name="echo")])


def boom() -> str:
    raise KeyError("gone")


async def cancelled() -> str:
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    return await future


def exhausted() -> str:
    return next(iter(()))


MALFORMED = AIMessage("", invalid_tool_calls=[{"name": "echo", "args": "{text", "id": "c1", "error": None}])
MISTAKES = [
    (call("ecko", text="a"), "Did you mean 'echo'"),
    (call("echo", txt="a"), "text: Field required"),
    (MALFORMED, "JSON"),
    (call("write", fields={"notes": ["lost"], "stock": -2}), "stock"),
    (call("write", fields={"titel": "a"}), "Did you mean 'title'"),
    (call("write", fields={"step_count": 0}), "step_count"),
    (call("boom"), "KeyError: 'gone'"),
    (call("cancelled"), "was cancelled"),
    (call("exhausted"), "StopIteration"),
]


def test_each_mistake_costs_a_turn_and_says_how_to_fix_it(run, caplog):
    script = [*(reply for reply, _ in MISTAKES), "done"]
    result = run(scripted(script, echo, write, boom, cancelled, exhausted, state=Notes), "go")
    assert (result.output, result.state.notes) == ("done", [])
    for message, (_, advice) in zip(results(result.state), MISTAKES, strict=True):
        assert message.status == "error" and advice in message.text
    assert 'raise KeyError("gone")' in caplog.text


def test_calls_overlap_and_land_in_call_order(run):
    done = [threading.Event() for _ in range(4)]

    def last_first(n: int) -> Update:
        assert n == 3 or done[n + 1].wait(20)
        done[n].set()
        return Update(n, notes=[str(n)])

    state = run(scripted([[call("last_first", n=n) for n in range(4)], "done"], last_first, state=Notes), "go").state
    assert texts(results(state)) == state.notes == ["0", "1", "2", "3"]


def test_the_pool_is_bounded_and_refills_while_a_slow_call_runs(run):
    running, peaks, last = set(), [], threading.Event()

    def work(n: int) -> bool:
        running.add(n)
        peaks.append(len(running))
        if n == 11:
            last.set()
        finished = n > 0 or last.wait(20)
        running.remove(n)
        return finished

    agent = scripted([[call("work", n=n) for n in range(12)], "done"], work)
    assert texts(results(run(agent, "go", config={"max_concurrency": 2}).state)) == ["true"] * 12
    assert max(peaks) == 2


@pytest.mark.parametrize("clash", [{"title": "a"}, {"stock": -1}])
def test_of_two_updates_that_clash_the_first_lands_and_the_second_is_told(run, clash):
    calls = [call("write", fields={**clash, "notes": [n]}) for n in "12"] + [call("anote", text="3")]
    state = run(scripted([calls, "done"], write, anote, state=Notes), "go").state
    assert [m.status for m in results(state)] == ["success", "error", "success"]
    assert state.notes == ["1", "3"]


def test_a_value_that_lasts_one_step_is_gone_at_the_next_call(run):
    class Brief(LLMState):
        flash: Annotated[str, EphemeralValue] = ""

    def swap(state: Brief) -> Update:
        return Update(f"<{state.flash}>", flash="set")

    state = run(scripted([call("swap"), call("swap"), "done"], swap, state=Brief), "go").state
    assert texts(results(state)) == ["<>", "<>"]


def test_tools_called_from_threads_and_from_each_other_all_write(run):
    async def inner(text: str, state) -> str:
        return await state.tool_instances["note"].ainvoke({"text": text})

    def outer(state) -> list:
        with ThreadPoolExecutor(8) as pool:
            return list(set(pool.map(lambda n: state.tool_instances["inner"].invoke({"text": str(n)}), range(24))))

    result = run(scripted(after_calling(call("outer")), outer, inner, note, state=Notes), "go")
    assert result.output == '["noted"]' and sorted(map(int, result.state.notes)) == list(range(24))
    assert len(results(result.state)) == 1


def test_code_gets_a_tools_exception_and_cannot_call_it_after_the_run():
    def careful(state) -> str:
        with pytest.raises(KeyError):
            state.tool_instances["boom"].invoke({})
        return "caught"

    result = scripted(after_calling(call("careful")), careful, boom).run("go")
    assert result.output == "caught"
    with pytest.raises(Refused, match="only inside"):
        result.state.tool_instances["boom"].invoke({})


def test_any_tool_may_pause_and_its_finished_siblings_do_not_run_again(run, drive):
    ran = []

    def once() -> Update:
        ran.append(1)
        return Update("ran", notes=["once"])

    async def aask(question: str) -> str:
        return ask(question)

    calls = call("ask", question="a"), call("once"), call("aask", question="b")
    agent = scripted(after_calling(*calls), ask, once, aask, state=Notes)
    result = run(agent, "go")
    assert [(p.value, p.tool, p.agent) for p in result.pending] == [("a", "ask", "agent"), ("b", "aask", "agent")]
    for answer in "21":
        assert (result.stop_reason, result.state.notes) == ("paused", ["once"])
        result = drive(agent).resume(result.thread, {result.pending[-1].id: answer})
    assert (result.output, ran) == ("a=1 | ran | b=2", [1])


def test_calls_that_finish_around_pauses_are_shown_in_call_order(drive, checkpointer):
    notes = [call("note", text=str(n)) for n in range(6)]
    calls = [*notes[:3], call("ask", question="a"), call("ask", question="b"), *notes[3:]]
    with scripted([calls, "moved on"], note, ask, state=Notes, checkpointer=checkpointer) as built:
        agent = drive(built)
        first = agent.run("go", thread="t").pending[0]
        states = [agent.resume("t", {first.id: 1}).state, agent.get_state("t"), agent.run("stop", thread="t").state]
    for state in states:
        assert state.notes == list("012345") and texts(results(state))[3] == "a=1"


def test_an_exception_too_long_to_store_still_costs_only_a_turn(caplog):
    caplog.set_level("CRITICAL", "schemakit")

    def verbose() -> str:
        raise ValueError("x" * 34_000_000)

    output = scripted(after_calling(call("verbose")), verbose).run("go").output
    assert len(output) < 11_000 and "ValueError" in output and output.endswith("another way.")
