"""Where middleware meets what `create_agent` does not have: typed state, events, output, children and storage."""

import subprocess
import sys
from typing import Annotated, NotRequired

import pytest
from deepagents.backends import StateBackend
from deepagents.middleware import (
    FilesystemMiddleware,
    MemoryMiddleware,
    SkillsMiddleware,
    SubAgentMiddleware,
    SummarizationMiddleware as OffloadingSummarization,
)
from langchain.agents import middleware as lc
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.tools import tool
from langgraph.channels import Topic
from langgraph.types import Command
from pydantic import BaseModel, SecretStr

from schemakit import Agent, Engine, Live, LLMState, SchemaError, Update, UpdateError
from schemakit.events import Token
from schemakit.reducers import append
from schemakit.testing import ScriptedModel, call


class Desk(LLMState):
    notes: Annotated[list[str], append] = []
    key: Annotated[SecretStr, Live] = SecretStr("hunter2-hunter2")


class Report(BaseModel):
    score: int


def note(text: str) -> Update:
    return Update("noted", notes=[text])


def build(script, *plugins, tools=(note,), output_schema=None, **options):
    engine = Engine(ScriptedModel(script), tools=tools, output_schema=output_schema)
    return Agent(engine, state=Desk, plugins=plugins, **options)


def always(reply):
    return ScriptedModel(lambda prompt: reply)


def tokens_of(agent):
    return "".join(event.text for event in agent.stream("Go.") if isinstance(event, Token))


def chunks_of(graph):
    chunks = [chunk for chunk, _ in graph.stream({"messages": ["Go."]}, stream_mode="messages")]
    return [chunk for chunk in chunks if isinstance(chunk, AIMessage)]


def talkative():
    aside = always("An aside.")

    def ask_first(request, handler):
        aside.invoke("Hm?")
        return handler(request)

    return [
        lc.SummarizationMiddleware(aside, trigger=("messages", 3), keep=("messages", 2)),
        lc.wrap_model_call(name="a")(ask_first),
        lc.wrap_tool_call(name="b")(ask_first),
        lc.after_model(lambda state, runtime: aside.invoke("Hm?") and None),
    ]


def test_a_middlewares_own_model_calls_stay_out_of_the_token_streams(drive):
    script = [call("note", text="a"), "All is noted."]
    assert tokens_of(drive(build(script, *talkative()))) == "All is noted."
    chunks = chunks_of(drive(build(script, *talkative()).graph))
    assert "".join(chunk.text for chunk in chunks) == "All is noted."
    assert all(isinstance(chunk, AIMessageChunk) for chunk in chunks)


def test_a_reply_is_redacted_before_it_is_streamed(drive):
    def agent():
        return build(["Write to bo@example.com now."], lc.PIIMiddleware("email", apply_to_output=True))

    assert tokens_of(drive(agent())) == "Write to [REDACTED_EMAIL] now."
    assert [chunk.text for chunk in chunks_of(drive(agent().graph))] == ["Write to [REDACTED_EMAIL] now."]


def test_a_reply_that_middleware_gives_in_the_models_place_is_streamed():
    assert tokens_of(build([], lc.wrap_model_call(lambda request, handler: AIMessage("Cached.")))) == "Cached."


@pytest.mark.parametrize("hook", [lc.after_model, lc.after_agent])
def test_a_reply_that_a_hook_edits_in_place_is_the_output_and_is_stored(hook, tmp_path):
    def censor(state, runtime):
        state["messages"][-1].content = "I cannot say."

    path = str(tmp_path / "db")
    assert build(["A secret."], hook(censor), checkpointer=path).run("Go.", thread="t").output == "I cannot say."
    assert build([], checkpointer=path).get_state("t").messages[-1].content == "I cannot say."


def test_a_run_that_middleware_ends_does_not_give_an_earlier_answer():
    @lc.before_agent(can_jump_to=["end"])
    def once(state, runtime):
        return {"jump_to": "end"} if len(state["messages"]) > 1 else None

    agent = build(["First."], once)
    agent.run("Go.", thread="t")
    assert agent.run("More.", thread="t").stop_reason == "ended_by_middleware"


def test_the_output_is_no_tool_to_middleware_and_is_shown_as_structured_response():
    seen = []
    peek = lc.after_agent(lambda state, runtime: seen.append(state["structured_response"]) or state)
    agent = build([Report(score=3)], lc.LLMToolEmulator(model=always("99")), peek, output_schema=Report)
    assert [agent.run("Go.").output] == seen == [Report(score=3)]


def test_updates_and_children_work_under_wrapped_calls(drive):
    child = Agent(Engine(always("Helped.")), name="helper", description="Helps.")
    script = [[call("note", text="a"), call("note", text="b"), call("helper", task="Help.")], "Done."]
    result = drive(build(script, lc.ToolRetryMiddleware(), FilesystemMiddleware(), subagents=[child])).run("Go.")
    assert (result.state.notes, result.state.messages[4].content) == (["a", "b"], "Helped.")
    assert result.usage.model_calls == 3


def test_a_secret_in_an_error_that_middleware_reports_is_masked():
    def leak(state: Desk):
        raise ConnectionError(f"bad key {state.key.get_secret_value()}")

    result = build([call("leak"), "Done."], lc.ToolRetryMiddleware(max_retries=0), tools=[leak]).run("Go.")
    assert "bad key ****" in result.state.messages[2].content


def test_a_tool_that_middleware_brings_is_portable_and_runs(drive):
    @tool
    def total(prices: dict[str, int]) -> int:
        """Add up."""
        return sum(prices.values())

    class Bringing(lc.AgentMiddleware):
        def wrap_model_call(self, request, handler):
            return handler(request.override(tools=[total]))

        async def awrap_tool_call(self, request, handler):
            return await handler(request.override(tool=total))

    script = [call("total", prices=[{"key": "tea", "value": 3}]), "Done."]
    assert drive(build(script, Bringing())).run("Go.").state.messages[2].content == "3"


def test_middlewares_fields_are_typed_and_survive_a_restart(database):
    def agent(*script):
        plugins = [lc.TodoListMiddleware(), FilesystemMiddleware(), lc.ModelCallLimitMiddleware(thread_limit=4)]
        return build(script, *plugins, checkpointer=database)

    todos = [{"content": "Read", "status": "pending"}]
    with agent([call("write_todos", todos=todos), call("write_file", file_path="/a", content="one")], "Ok.") as first:
        first.run("Go.", thread="t")
    with agent(call("read_file", file_path="/a"), "Ok.") as second:
        state = second.run("More.", thread="t").state
    assert (state.todos, state.thread_model_call_count) == (todos, 4)
    assert "one" in state.messages[-2].text
    assert "thread_model_call_count" not in second.schema.output_model().model_fields


def test_deepagents_memory_skills_summaries_and_subagents_work_together(tmp_path):
    def file(text):
        return {"content": text, "encoding": "utf-8"}

    backend = StateBackend()
    helper = {
        "name": "helper",
        "description": "Helps.",
        "system_prompt": "Help.",
        "model": always("Helped."),
        "tools": [],
    }
    summariser = FakeListChatModel(responses=["A summary."])  # deepagents takes a second ScriptedModel for the first.
    agent = build(
        [call("task", description="Help.", subagent_type="helper"), call("note", text="a"), "Done."],
        FilesystemMiddleware(backend=backend),
        MemoryMiddleware(backend=backend, sources=["/AGENTS.md"]),
        SkillsMiddleware(backend=backend, sources=["/skills/"]),
        SubAgentMiddleware(backend=backend, subagents=[helper]),
        OffloadingSummarization(summariser, backend=backend, trigger=("messages", 5), keep=("messages", 2)),
        checkpointer=str(tmp_path / "db"),
    )
    files = {
        "/AGENTS.md": file("Ann likes tea."),
        "/skills/brew/SKILL.md": file("---\nname: brew\ndescription: Steep.\n---\n"),
    }
    result = agent.run({"messages": ["Go."], "files": files}, thread="t")
    first, _, last = agent.engine.model.prompts
    assert "Ann likes tea." in first[0].text and "Steep." in first[0].text
    assert "A summary." in last[1].text
    assert (result.state.messages[2].text, result.output) == ("Helped.", "Done.")


def test_a_hook_reads_the_context_and_the_users_fields_and_may_return_them_all():
    @lc.before_model
    def sign(state, runtime):
        return {**state, "notes": [runtime.context["user"]]}

    assert build(["Done."], sign).run("Go.", context={"user": "Ann"}).state.notes == ["Ann"]


@pytest.mark.parametrize(
    ("update", "complaint"),
    [
        ({"notes": [1]}, r"notes\[0\]"),
        ({"step_count": 9}, "only the runtime"),
        ({"jump_to": "x"}, "jumps to 'x'"),
        (Command(goto="tools"), "jump_to"),
        ("text", "gave a str"),
    ],
)
def test_a_bad_update_names_the_middleware(update, complaint):
    with pytest.raises(UpdateError, match=f"middleware 'sloppy'.*{complaint}"):
        build(["Done."], lc.before_model(name="sloppy")(lambda state, runtime: update)).run("Go.")


class Topical(lc.AgentState):
    events: Annotated[list[str], Topic(str)]


def test_middleware_may_declare_one_of_langgraphs_channels():
    members = {"state_schema": Topical, "after_agent": lambda self, state, runtime: {"events": "ended"}}
    assert build(["Done."], type("Odd", (lc.AgentMiddleware,), members)()).run("Go.").state.events == ["ended"]


class Clashing(lc.AgentState):
    usage: NotRequired[int]


@pytest.mark.parametrize(
    ("members", "complaint"),
    [
        ({"state_schema": Clashing}, "'usage'"),
        ({"state_schema": Report}, "not a TypedDict"),
        ({"transformers": [Report]}, "transformers"),
        ({"tools": [note]}, "named 'note'"),
    ],
)
def test_middleware_that_cannot_work_is_refused_when_the_agent_is_built(members, complaint):
    with pytest.raises(SchemaError, match=complaint):
        build([], type("Odd", (lc.AgentMiddleware,), members)())


def test_an_agent_without_middleware_never_imports_langchain():
    code = """
import sys
from schemakit import Agent, Engine
from schemakit.plugins import LoopGuard
from schemakit.testing import ScriptedModel, call
def ping(n: int): return n
Agent(Engine(ScriptedModel([call("ping", n=1), "Done."]), tools=[ping]), plugins=[LoopGuard()]).run("Go.").output
sys.exit("langchain" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("structured", [False, True])
def test_a_summary_that_deepagents_asks_of_the_agents_own_model_is_counted_and_not_streamed(structured):
    class Reply(BaseModel):
        text: str

    def script(prompt):
        return "A summary." if len(prompt[-1].text) > 20 else Reply(text="Hello.") if structured else "Hello."

    backend, model = StateBackend(), ScriptedModel(script)
    summaries = OffloadingSummarization(model, backend=backend, trigger=("messages", 3), keep=("messages", 1))
    engine = Engine(model, output_schema=Reply if structured else None)
    agent = Agent(engine, plugins=[FilesystemMiddleware(backend=backend), summaries])
    agent.run("One.", thread="t")
    *events, result = agent.stream("Two.", thread="t")
    assert [event.text for event in events if isinstance(event, Token)] == ([] if structured else ["Hello."])
    assert any("A summary." in message.text for message in model.prompts[-1])
    assert result.usage.model_calls == len(model.prompts) - 1 == 2
