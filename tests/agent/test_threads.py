import asyncio
import gc
import threading
from dataclasses import replace

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command

from schemakit import LLMState, Result, StoredStateError, ThreadBusy, Update, UpdateError
from schemakit.events import Custom, Pause, StateChange, Token, ToolCall, ToolResult
from schemakit.testing import call
from tests.agent.support import after_calling, ask, briefs, echo, results, scripted, texts


class Titled(LLMState):
    title: str = ""


def rename(title: str) -> Update:
    get_stream_writer()("renaming")
    return Update("renamed", title=title)


def test_a_thread_continues_forks_and_is_deleted(drive, checkpointer):
    with scripted(briefs, checkpointer=checkpointer) as one, scripted(briefs, checkpointer=checkpointer) as other:
        drive(one).run("a", thread="t")
        agent = drive(other)
        second = agent.run("b", thread="t")
        assert second.output == "a+b" and agent.get_state("t") == second.state
        history = agent.history("t")
        assert [(len(s.state.messages), s.next) for s in history] == [
            (4, ()),
            (3, ("model",)),
            (2, ()),
            (1, ("model",)),
        ]
        assert agent.run("c", thread="t", checkpoint=history[2].checkpoint).output == "a+c"
        assert agent.run("d", thread="t").output == "a+c+d"
        assert agent.run(None, thread="t", checkpoint=history[1].checkpoint).output == "a+b"
        agent.delete_thread("t")
        assert agent.history("t") == [] and agent.run("e", thread="t").output == "e"


def test_asking_for_what_a_thread_lacks_is_an_error_and_changes_nothing(drive):
    agent = drive(scripted(after_calling(call("ask", question="q")), ask))
    paused = agent.run("go", thread="t")
    with pytest.raises(StoredStateError, match="'nowhere'"):
        agent.resume("nowhere")
    with pytest.raises(StoredStateError, match="checkpoint"):
        agent.run("a", thread="t", checkpoint="1f000000-0000-6000-8000-000000000000")
    with pytest.raises(UpdateError, match="needs thread="):
        agent.run("a", checkpoint="any")
    with pytest.raises(UpdateError, match="not a pending pause"):
        agent.resume("t", {"nobody": 1})
    for answers in ("yes", {replace(paused.pending[0], value={}): "yes"}):
        with pytest.raises(UpdateError, match="by their ids"):
            agent.resume("t", answers)
    assert agent.resume("t").pending == paused.pending
    assert agent.resume("t", {paused.pending[0].id: 1}).output == agent.resume("t").output == "q=1"


def test_new_input_during_a_pause_keeps_the_calls_that_finished(drive):
    script = [[call("ask", question="q"), call("rename", title="kept")], "moved on"]
    agent = drive(scripted(script, ask, rename, state=Titled))
    agent.run("go", thread="t")
    result = agent.run("never mind", thread="t")
    assert (result.output, result.state.title, result.pending) == ("moved on", "kept", [])


def test_a_run_whose_model_failed_resumes_without_repeating_a_tool(drive):
    agent = drive(scripted([call("echo", text="a"), TimeoutError("slow"), "done"], echo))
    with pytest.raises(TimeoutError):
        agent.run("go", thread="t")
    assert texts(agent.resume("t").state.messages) == ["go", "", "a", "done"]


def savers():
    gc.collect()
    return sum(type(each) is InMemorySaver for each in gc.get_objects())


def test_a_run_with_no_thread_leaves_nothing_behind_unless_it_pauses(drive):
    child = scripted(["hello"] * 3, name="child")
    delegate = call("child", task="a")
    script = [delegate, "done", delegate, "done", delegate, lambda _: OSError(), call("ask", question="q"), "answered"]
    agent = drive(scripted(script, ask, subagents=[child]))
    before = savers()
    threads = [agent.run("go").thread, agent.stream("go")[-1].thread]
    with pytest.raises(OSError):
        agent.run("go")
    assert savers() <= before and [agent.history(thread) for thread in threads] == [[], []]
    paused = agent.run("go")
    assert agent.resume(paused.thread, {paused.pending[0].id: 1}).output == "answered"


@pytest.mark.parametrize("thread", [None, "t"])
def test_a_stream_has_typed_events_and_last_the_result(drive, thread):
    agent = drive(
        scripted([call("rename", title="new"), call("ask", question="q"), "all done"], rename, ask, state=Titled)
    )
    events = agent.stream("go", thread=thread)
    assert list(map(type, events)) == [ToolCall, Custom, ToolResult, StateChange, ToolCall, Pause, Result]
    asked, custom, answered, change, _, pause, result = events
    assert (asked.name, asked.args, custom.data) == ("rename", {"title": "new"}, "renaming")
    assert (answered.content, answered.ok, change.update) == ("renamed", True, {"title": "new"})
    *events, result = agent.stream(thread=result.thread, answers={pause.id: 1})
    assert [event.text for event in events if isinstance(event, Token)] == ["all", " done"]
    assert result.output == "all done"


def test_closing_a_stream_early_frees_the_thread_and_leaves_it_resumable(checkpointer):
    with scripted(after_calling(call("echo", text="a")), echo, checkpointer=checkpointer) as agent:
        stream = agent.stream("go", thread="t")
        next(stream)
        with pytest.raises(ThreadBusy):
            agent.run("go", thread="t")
        stream.close()

        async def close_early():
            stream = agent.astream("go", thread="u")
            await anext(stream)
            await stream.aclose()
            return await agent.aresume("u")

        for result in (agent.resume("t"), asyncio.run(close_early())):
            assert texts(result.state.messages) == ["go", "", "a", "a"]


def test_a_cancelled_run_resumes_with_only_the_calls_that_were_in_flight(checkpointer):
    ran, started = [], asyncio.Event()

    async def work(name: str) -> str:
        ran.append(name)
        if name == "slow" and not started.is_set():
            started.set()
            await asyncio.Event().wait()
        return name

    async def cancel_and_resume(agent):
        running = asyncio.create_task(agent.arun("go", thread="t", config={"max_concurrency": 1}))
        await started.wait()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        return await agent.aresume("t")

    script = after_calling(call("work", name="quick"), call("work", name="slow"))
    with scripted(script, work, checkpointer=checkpointer) as agent:
        assert asyncio.run(cancel_and_resume(agent)).output == "quick | slow"
    assert ran == ["quick", "slow", "slow"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("calls", [1, 2])
def test_ctrl_c_in_a_tool_leaves_a_resumable_thread(tmp_path, is_async, calls):
    first = threading.Lock()

    def work() -> str:
        if first.acquire(blocking=False):
            raise KeyboardInterrupt
        return "worked"

    async def awork() -> str:
        return work()

    script = after_calling(*[call("awork" if is_async else "work")] * calls)
    with scripted(script, work, awork, checkpointer=tmp_path / "t.db") as agent:
        with pytest.raises(KeyboardInterrupt):
            agent.run("go", thread="t")
        assert texts(results(agent.resume("t").state)) == ["worked"] * calls


def test_run_works_inside_a_running_event_loop(tmp_path):
    async def aecho(text: str) -> str:
        await asyncio.sleep(0)
        return text

    async def notebook(agent):
        return agent.run("go", thread="t").output

    script = after_calling(call("aecho", text="a"), call("echo", text="b"))
    with scripted(script, aecho, echo, checkpointer=tmp_path / "t.db") as agent:
        assert asyncio.run(notebook(agent)) == "a | b"


def test_an_agent_that_a_tool_runs_is_a_run_of_its_own(run):
    inner = scripted(briefs)

    async def consult(text: str) -> str:
        return inner.run(text, thread="inner").output

    outer = scripted([call("consult", text="a"), call("consult", text="b"), "done"], consult)
    assert texts(results(run(outer, "go").state)) == ["a", "a+b"]
    assert texts(inner.get_state("inner").messages) == ["a", "a", "b", "a+b"]


def test_the_graph_runs_by_itself_and_shares_threads_with_the_agent(drive):
    bare = scripted(after_calling(call("echo", text="a")), echo).graph
    assert bare.checkpointer is None and drive(bare).invoke({"messages": "go"})["final_output"] == "a"
    agent = scripted(briefs, checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    drive(agent.graph).invoke({"messages": "a"}, config)
    assert drive(agent).run("b", thread="t").output == "a+b"
    assert drive(agent.graph).get_state(config).values["final_output"] == "a+b"


def test_the_graph_is_a_node_of_a_plain_graph_and_pauses_it(drive):
    agent = scripted(after_calling(call("ask", question="q")), ask)
    parent = StateGraph(MessagesState).add_node("agent", agent.graph).set_entry_point("agent").compile(InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    assert drive(parent).invoke({"messages": "go"}, config)["__interrupt__"][0].value == "q"
    assert texts(drive(parent).invoke(Command(resume=1), config)["messages"]) == ["go", "", "q=1", "q=1"]
