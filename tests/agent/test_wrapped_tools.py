"""A LangChain tool under a tracing library's wrappers, changed after the agent is built, or with an artifact."""

import functools
import threading
from dataclasses import dataclass
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import BaseTool, InjectedToolArg, StructuredTool, tool
from langchain_openai import custom_tool
from pydantic import BaseModel, Field, SecretStr, model_validator

from schemakit import Agent, Engine, Live, LLMState, Update
from schemakit.reducers import append
from schemakit.testing import ScriptedModel, call
from tests.agent.support import ask, results, scripted, texts

KEY = {"key": "sk-live-4242"}


class Notes(LLMState):
    notes: Annotated[list[str], append] = []
    key: Annotated[SecretStr, Live]


def note(text: str, state: Notes) -> Update:
    """Take a note."""
    if not text:
        raise ValueError(f"bad key {state.key.get_secret_value()}")
    return Update("ok", notes=[text])


class Traces(BaseCallbackHandler):
    def __init__(self):
        self.inputs, self.errors, self.labels = [], [], []

    def on_tool_start(self, *args, inputs, metadata, **kwargs):
        self.inputs.append(inputs)
        self.on_chat_model_start(metadata=metadata)

    def on_chat_model_start(self, *args, metadata, **kwargs):
        self.labels.append((metadata.get("lc_agent_name"), metadata.get("lc_tool_call_id")))

    def on_tool_error(self, error, **kwargs):
        self.errors.append(str(error))


def traced(owner, name, after=lambda result: result):
    real = getattr(owner, name)
    return patch.object(owner, name, functools.wraps(real)(lambda *args, **kwargs: after(real(*args, **kwargs))))


class Proxy:
    """Like wrapt's wrappers, it has every attribute of the function that it wraps."""

    def __init__(self, function, change):
        self.function, self.change = function, change

    def __getattr__(self, name):
        return getattr(self.function, name)

    def __get__(self, instance, owner):
        return Proxy(self.function.__get__(instance, owner), self.change)

    def __call__(self, input, *args, **kwargs):
        return self.function(self.change(input), *args, **kwargs)


class Counted(StructuredTool):
    runs: int = 0

    def run(self, *args, **kwargs):
        self.runs += 1
        return super().run(*args, **kwargs)


@pytest.mark.parametrize("kind", [StructuredTool, Counted])
@pytest.mark.parametrize("method", ["invoke", "run", "_parse_input", "_to_args_and_kwargs", "_run"])
def test_a_wrapper_loses_no_update_and_shows_no_secret_or_state(drive, kind, method):
    traces = Traces()
    with traced(StructuredTool, method):
        script = [call("note", text="milk"), call("note", text=""), "done"]
        agent = scripted(script, thing := kind.from_function(note), state=Notes)
        state = drive(agent).run("go", context=KEY, config={"callbacks": [traces]}).state
    assert (state.notes, results(state)[0].text) == (["milk"], "ok")
    assert traces.inputs == [{"text": "milk"}, {"text": ""}]
    assert "bad key **" in traces.errors[0]
    assert KEY["key"] not in traces.errors[0]
    assert kind is StructuredTool or thing.runs == 2


@pytest.mark.parametrize(
    "reword", [lambda m: m.model_copy(update={"content": "OK"}), lambda m: setattr(m, "content", "OK") or m]
)
def test_a_wrapper_that_rewords_a_result_keeps_its_update(reword):
    with traced(BaseTool, "run", reword):
        state = scripted([call("note", text="milk"), "done"], tool(note), state=Notes).run("go", context=KEY).state
    assert (state.notes, texts(results(state))) == (["milk"], ["OK"])


def test_a_wrapper_on_the_object_itself_keeps_an_update():
    thing = tool(note)
    vars(thing)["run"] = functools.partial(thing.run)
    state = scripted([call("note", text="milk"), "done"], thing, state=Notes).run("go", context=KEY).state
    assert (state.notes, texts(results(state))) == (["milk"], ["ok"])


@pytest.mark.parametrize("method", ["invoke", "run"])
def test_a_wrapper_on_the_object_itself_shows_no_secret_or_state(drive, method):
    traces, seen, both = Traces(), [], threading.Barrier(2, timeout=5)
    thing = StructuredTool.from_function(note, callbacks=[traces])
    real = getattr(thing, method)

    def wrapper(*args, **kwargs):
        seen.append(args[0])
        both.wait()
        return real(*args, **kwargs)

    vars(thing)[method] = wrapper
    before = thing.model_copy()
    script = [[call("note", text="milk"), call("note", text="")], "done"]
    state = drive(scripted(script, thing, state=Notes)).run("go", context=KEY).state
    assert sorted(traces.inputs, key=lambda input: input["text"]) == [{"text": ""}, {"text": "milk"}]
    assert (traces.errors, state.notes) == (["bad key **********"], ["milk"])
    assert len(seen) == 2 and "state" not in str(seen)
    assert (type(thing), thing) == (StructuredTool, before)


def test_a_wrapper_on_an_async_tool_itself_shows_no_state(drive):
    async def later(text: str, state: Notes) -> Update:
        """Take a note."""
        return note(text, state)

    thing, traces = tool(later), Traces()
    vars(thing)["arun"] = functools.partial(thing.arun)
    agent = drive(scripted([call("later", text="milk"), "done"], thing, state=Notes))
    state = agent.run("go", context=KEY, config={"callbacks": [traces]}).state
    assert (state.notes, traces.inputs) == (["milk"], [{"text": "milk"}])


def test_a_wrapped_tool_is_itself_for_a_caller_that_it_meets_during_a_call():
    def count(n: int) -> str:
        """Count down."""
        return f"{n} {thing.invoke({'n': str(n - 1)})}" if n else "0"

    thing = tool(count)
    vars(thing)["run"] = functools.partial(thing.run)
    assert texts(results(scripted([call("count", n=2), "done"], thing).run("go").state)) == ["2 1 0"]


def pay(amounts: list[int], user: Annotated[str, InjectedToolArg] = "nobody") -> str:
    """Pay."""
    return f"{user} paid {amounts}"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda input: {"amounts": ["5"]}, "nobody paid [5]"),
        (lambda input: input["amounts"].clear() or input, "nobody paid []"),
        (lambda input: input | {"user": "ada"}, "ada paid [100]"),
    ],
)
def test_a_wrapper_may_change_the_arguments(drive, change, said):
    with patch.object(BaseTool, "run", Proxy(BaseTool.run, change)):
        state = drive(scripted([call("pay", amounts=[100]), "done"], tool(pay))).run("go").state
    assert (texts(results(state)), state.messages[1].tool_calls[0]["args"]) == ([said], {"amounts": [100]})


def test_a_schema_that_is_assigned_later_is_shown_and_enforced():
    class Tight(BaseModel):
        amounts: list[int] = Field([1], max_length=1)

    model = ScriptedModel(["hello", call("pay", amounts=[1, 2]), call("pay"), "done"])
    agent = Agent(Engine(model, tools=[thing := tool(pay)]))
    agent.run("hi")
    thing.args_schema = Tight
    with patch.object(ScriptedModel, "bind_tools", autospec=True, side_effect=ScriptedModel.bind_tools) as bind:
        refused, paid = texts(results(agent.run("go").state))
    assert ("at most 1 item" in refused, paid) == (True, "nobody paid [1]")
    assert not bind.call_args.args[1][0]["function"]["parameters"].get("required")


def test_traces_name_the_agent_and_the_call_as_create_agents_do():
    def script():
        return [{"name": "pay", "args": {"amounts": []}, "id": "c1"}, "done"]

    ours, theirs = Traces(), Traces()
    scripted(script(), pay, name="bank").run("go", config={"callbacks": [ours], "metadata": {"mine": 1}})
    create_agent(ScriptedModel(script()), [pay], name="bank").invoke({"messages": "go"}, {"callbacks": [theirs]})
    assert ours.labels == theirs.labels == [("bank", None), ("bank", "c1"), ("bank", None)]


def test_a_childs_traces_have_its_own_name_and_the_call_that_started_it():
    script, traces = [{"name": "clerk", "args": {"task": "x"}, "id": "c1"}, "done"], Traces()
    scripted(script, name="bank", subagents=[scripted(["ok"], name="clerk")]).run("go", config={"callbacks": [traces]})
    assert traces.labels == [("bank", None), ("bank", "c1"), ("clerk", "c1"), ("bank", None)]


class Row(BaseModel):
    id: int


@dataclass
class Page:
    rows: list[Row]
    more: Any = None


def giving(artifact, *replies, **options):
    query = tool("query", description="Query.", response_format="content_and_artifact")(lambda: ("rows", artifact))
    return scripted([call("query"), *replies, "done"], query, ask, **options)


@pytest.mark.parametrize("artifact", [Row(id=1), Page([Row(id=1)]), {"page": (Page([]),)}])
def test_an_artifact_comes_back_as_it_was(artifact, tmp_path):
    with giving(artifact, checkpointer=tmp_path / "db") as agent:
        assert results(agent.run("go", thread="t").state)[0].artifact == artifact
    with giving(None, checkpointer=tmp_path / "db") as agent:
        assert results(agent.get_state("t"))[0].artifact == artifact


def test_with_nothing_stored_any_object_is_an_artifact():
    lock = threading.Lock()
    assert giving(lock).graph.invoke({"messages": "go"})["messages"][2].artifact is lock


def circular():
    page = Page([])
    page.more = page
    return page


@pytest.mark.parametrize("how", ["sqlite", "thread", "no thread"])
@pytest.mark.parametrize("make", [threading.Lock, circular, lambda: Page([], threading.Lock()), lambda: iter([1])])
def test_an_artifact_that_cannot_be_stored_fails_neither_its_call_nor_a_pause(make, how, tmp_path):
    with giving(make(), call("ask", question="q"), checkpointer=tmp_path / "db" if how == "sqlite" else None) as agent:
        *events, paused = agent.stream("go", thread=None if how == "no thread" else "t")
        assert all(event.to_dict() for event in events)
        result = agent.resume(paused.thread, {paused.pending[0].id: "yes"})
    assert (result.output, texts(results(result.state))) == ("done", ["rows", "q=yes"])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"abc", "abc"),
        ({"n": np.int64(2)}, '{"n":2}'),
        ([{"type": "image", "url": "u", "likes": 3}], '[{"type":"image","url":"u","likes":3}]'),
        (Update("ok", notes=["milk"]), "ok"),
    ],
)
def test_the_content_beside_an_artifact_is_read_like_any_result(drive, content, said):
    query = tool("query", description="Query.", response_format="content_and_artifact")(lambda: (content, 7))
    state = drive(scripted([call("query"), "done"], query, state=Notes)).run("go", context=KEY).state
    assert [(result.content, result.artifact) for result in results(state)] == [(said, 7)]
    assert state.notes == (["milk"] if isinstance(content, Update) else [])


def test_a_custom_tools_result_stays_in_the_form_that_openai_takes():
    @custom_tool
    def shout(text: str) -> str:
        """Shout."""
        return text.upper()

    state = scripted([{"name": "shout", "args": {"__arg1": "a"}, "id": "c"}, "done"], shout).run("go").state
    assert results(state)[0].content == [{"type": "custom_tool_call_output", "output": "A"}]


def test_a_stray_argument_is_an_error_unless_the_schema_allows_for_it():
    class Lenient(BaseModel, extra="ignore"):
        amounts: list[int]

    class Renaming(BaseModel):
        amounts: list[int]

        @model_validator(mode="before")
        @classmethod
        def rename(cls, given):
            return given | {"amounts": given["sums"]}

    def said(schema):
        script = [call("pay", amounts=[1], sums=[2]), "done"]
        return results(scripted(script, tool(pay, args_schema=schema)).run("go").state)[0].text

    assert "sums: Extra inputs are not permitted" in said(None)
    assert (said(Lenient), said(Renaming)) == ("nobody paid [1]", "nobody paid [2]")


def test_an_injected_argument_that_the_schema_lacks_is_ignored():
    class Amounts(BaseModel):
        amounts: list[int]

    agent = scripted([call("pay", amounts=[1], user="eve"), "done"], tool(pay, args_schema=Amounts))
    assert texts(results(agent.run("go").state)) == ["nobody paid [1]"]
