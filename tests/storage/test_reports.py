"""Credentials in text that code makes of an error which it has caught."""

import traceback
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

import httpx
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph import graph as langgraph
from langgraph.graph import START
from langgraph.types import Command, Overwrite, interrupt
from pydantic import BaseModel, SecretStr

from schemakit import Agent, Engine, Live, LLMState, Send, StateGraph, Update
from schemakit.reducers import append
from schemakit.testing import ScriptedModel, call, check_agent
from schemakit.writes import suspects
from tests.storage.support import agent_with, on, raw_bytes, said
from tests.storage.test_masking import STARS, Plain, alone
from tests.storage.test_secrets import MODES, SECRET, Spy, shows_secret


class Outcome(BaseModel):
    status: str = ""
    detail: str = ""


class Job(LLMState):
    key: SecretStr
    note: Any = None
    last_error: str = ""
    status: str = ""
    log: Annotated[list[str], append] = []
    outcomes: list[Outcome] = []


def catching(report, text=f"401 for {SECRET}"):
    try:
        raise PermissionError(text)
    except Exception as error:
        return report(error)


def everything_shown(graph, db):
    config = on("t") | {"callbacks": [spy := Spy()]}
    chunks = list(graph.stream({"messages": "go"}, config, context={"key": SECRET}, stream_mode=MODES, subgraphs=True))
    return [*chunks, *spy.payloads, raw_bytes(db)]


RESULTS = {
    "text": lambda e: f"Error: {e}",
    "str": lambda e: catching(str, f"{SECRET} was declined"),
    "repr": repr,
    "apology": lambda e: f"Something went wrong: {e}",
    "heading": lambda e: f"The request failed.\n{e}",
    "later line": lambda e: f"Fetching.\nCouldn't: {e}",
    "flag": lambda e: {"success": False, "message": str(e)},
    "dict": lambda e: {"error": str(e)},
    "sibling": lambda e: {"status": "failed", "detail": str(e)},
    "model": lambda e: Outcome(status="error", detail=str(e)),
    "traceback": lambda e: traceback.format_exc(),
    "blocks": lambda e: [{"type": "text", "text": f"It failed: {e}"}],
    "artifact": lambda e: ToolMessage("No luck", tool_call_id="", artifact={"error": str(e)}),
    "update": lambda e: Update("No luck", last_error=str(e)),
    "command": lambda e: Command(update={"last_error": str(e)}),
}


@pytest.mark.parametrize("kind", [lambda function: function, tool], ids=["function", "langchain"])
@pytest.mark.parametrize("report", RESULTS)
def test_a_tools_report_of_a_failure_shows_no_key_anywhere(report, kind, tmp_path):
    def fetch() -> Any:
        """Fetch."""
        return catching(RESULTS[report])

    model = ScriptedModel([call("fetch"), "done"])
    with Agent(Engine(model, tools=[kind(fetch)]), state=Job, checkpointer=tmp_path / "t.db") as agent:
        assert not shows_secret([*everything_shown(agent.graph, tmp_path / "t.db"), model.prompts])
        state = agent.get_state("t")
    assert STARS in repr([state.messages, state.last_error])


def test_a_report_that_middleware_makes_is_masked_in_the_agents_events():
    def fetch() -> str:
        """Fetch."""

    @wrap_tool_call
    def careless(request, handler):
        return catching(lambda e: ToolMessage(f"Error: {e}", tool_call_id=request.tool_call["id"]))

    agent = agent_with(call("fetch"), tools=[fetch], state=Job, plugins=[careless])
    events = repr(list(agent.stream("go", context={"key": SECRET})))
    assert (f"Error: 401 for {STARS}" in events, SECRET in events) == (True, False)


WRITES = {
    "text": lambda e: {"note": f"Error: {e}"},
    "field name": lambda e: {"last_error": str(e)},
    "key": lambda e: {"note": [{"errors": (str(e),)}]},
    "set": lambda e: {"note": {repr(e)}},
    "flag": lambda e: {"note": {"ok": False, "why": str(e)}},
    "status": lambda e: {"status": "failed", "note": str(e)},
    "record": lambda e: {"outcomes": [Outcome(status="error", detail=str(e))]},
    "reducer": lambda e: {"log": [traceback.format_exc()]},
    "overwrite": lambda e: {"log": Overwrite([repr(e)])},
    "message": lambda e: {"messages": [AIMessage(f"Could not fetch it: {e}")]},
    "pair": lambda e: {"messages": [("ai", repr(e))]},
    "command": lambda e: Command(update={"last_error": str(e)}),
    "send": lambda e: Command(goto=Send("other", {"error": str(e)})),
    "pause": lambda e: interrupt({"error": str(e)}),
}


@pytest.mark.parametrize("kind", [lambda function: function, RunnableLambda], ids=["function", "runnable"])
@pytest.mark.parametrize("report", WRITES)
def test_a_nodes_report_of_a_failure_shows_no_key_anywhere(report, kind, tmp_path):
    builder = StateGraph(Job).add_node("n", kind(lambda state: catching(WRITES[report]))).add_edge(START, "n")
    graph = builder.add_node("other", lambda arg: {"note": arg["error"]}).compile(tmp_path / "t.db")
    assert not shows_secret(everything_shown(graph, tmp_path / "t.db"))
    assert f"401 for {STARS}" in repr(graph.get_state(on("t")))


def test_a_report_that_is_made_in_place_is_masked_and_the_data_beside_it_is_not():
    def node(state):
        state.outcomes[1].detail = catching(repr)
        return {"outcomes": state.outcomes}

    builder = StateGraph(Job).add_sequence([("n", node), ("read", lambda state: {"note": state.outcomes[1].detail})])
    given = [Outcome(detail=f"invalid {SECRET}"), *(Outcome() for _ in range(100))]
    state = builder.add_edge(START, "n").compile().invoke({"outcomes": given}, context={"key": SECRET})
    assert state["outcomes"][0] == given[0]
    assert state["outcomes"][1].detail == state["note"] == f"PermissionError('401 for {STARS}')"


def test_a_childs_report_for_its_parent_is_masked():
    child = alone(lambda state: Command(graph=Command.PARENT, update={"note": catching(repr)}), Job)
    parent = alone(lambda state: child.invoke({}, context={"key": SECRET}), TypedDict("Parent", {"note": str}))
    assert parent.invoke({}) == {"note": f"PermissionError('401 for {STARS}')"}


def test_a_plain_langgraph_childs_report_is_not_stored(tmp_path):
    def fetch() -> str:
        """Fetch."""
        return catching(repr)

    inner = langgraph.StateGraph(TypedDict("Inner", {"last_error": str}))
    inner = inner.add_node("n", lambda _: {"last_error": catching(str)}).add_edge(START, "n").compile()
    agent = create_agent(ScriptedModel([call("fetch"), "done"]), [fetch])
    builder = StateGraph(Job).add_sequence([("inner", inner), ("agent", agent)]).add_edge(START, "inner")
    state = builder.compile(tmp_path / "t.db").invoke({"messages": "go"}, on("t"), context={"key": SECRET})
    assert not shows_secret([state["messages"], state["last_error"], raw_bytes(tmp_path / "t.db")])


class Holder(LLMState):
    held: Annotated[Any, Live]


def reported(text, **context):
    def fetch() -> Any:
        """Fetch."""
        return text

    return said(agent_with(call("fetch"), tools=[fetch], state=Holder).run("go", context=context).state, "tool")[0]


@dataclass
class Settings:
    api_key: str


@pytest.mark.parametrize(
    "held",
    [
        SecretStr(SECRET),
        {"db": {"password": SECRET}},
        Settings(SECRET),
        f"postgresql://ada:{SECRET}@host/db",
        Plain(Plain(SECRET)),
        httpx.Client(headers={"X-Api-Key": SECRET}, transport=httpx.MockTransport(print)),
        httpx.Client(headers={"Authorization": f"Bearer {SECRET}"}, transport=httpx.MockTransport(print)),
    ],
    ids=lambda held: type(held).__name__,
)
def test_a_credential_is_masked_in_a_report(held):
    assert reported(f"Error: {SECRET}", held=held) == f"Error: {STARS}"


def test_a_live_field_with_a_credentials_name_and_a_secret_in_the_context_are_masked():
    class State(TypedDict):
        api_key: Annotated[str, Live]
        note: str

    graph = alone(lambda state: {"note": f"Error: {SECRET} or s3cr3t-pin"}, State)
    assert graph.invoke({}, context={"api_key": SECRET, "pin": SecretStr("s3cr3t-pin")}) == {
        "note": f"Error: {STARS} or {STARS}"
    }


def test_the_models_key_is_masked_in_a_report():
    class Keyed(ScriptedModel):
        api_key: SecretStr = SecretStr(SECRET)

    def fetch() -> str:
        """Fetch."""
        return catching(repr)

    result = Agent(Engine(Keyed([call("fetch"), "done"]), tools=[fetch])).run("go")
    assert said(result.state, "tool") == [f"PermissionError('401 for {STARS}')"]


USER = "0b1f6c1e-52d7-4c59-9f0e-7a41c3d2e8b5"


class Client:
    def __init__(self):
        self.user_id, self.region, self.env, self.url = USER, "us-east-1", "prod", "https://api.example.com/v1"


@pytest.mark.parametrize("held", ["prod", USER, {"env": "prod", "sort_key": "prod", USER: [USER]}, Client()], ids=type)
def test_plain_live_data_stays_in_a_report(held):
    text = f"3 errors in prod for {USER} in us-east-1 at https://api.example.com/v1"
    assert reported(text, held=held) == text


@pytest.mark.parametrize("value", [SECRET, {"key": SECRET, "error": None}, "error" + SECRET * 500], ids=len)
def test_a_key_that_is_returned_on_purpose_is_data(value):
    assert SECRET in reported(value, held=SecretStr(SECRET))


@pytest.mark.parametrize(
    ("held", "text"),
    [
        ("postgresql://postgres:postgres@db/shop", "dropdb postgres || echo failed"),
        (SecretStr("admin"), "Error: admin is not a user"),
        ({"s3_key": "reports/2024/q1.csv", "project_key": "PROJ2024"}, "PROJ2024 failed on reports/2024/q1.csv"),
        ("https://shop.example.com/?key=shoes&sort_key=price", "Error: shoes have no price"),
        (SecretStr(SECRET), f"services:\n  restart: on-failure\n  environment: [KEY={SECRET}]\n"),
    ],
    ids=["a weak password", "a weak secret", "keys to look up", "a query", "a file"],
)
def test_what_only_resembles_a_leak_is_left_alone(held, text):
    assert reported(text, held=held) == text


@pytest.mark.parametrize("key", ["x", "test", "ollama", "EMPTY"])
def test_a_stand_in_for_a_models_key_is_no_secret(key):
    class Local(ScriptedModel):
        api_key: SecretStr = SecretStr(key)

    def fetch() -> str:
        """Fetch."""
        raise ValueError(f"{key} is down")

    result = Agent(Engine(Local([call("fetch"), "done"]), tools=[fetch])).run("go")
    assert f"ValueError: {key} is down" in said(result.state, "tool")[0]


def test_what_the_user_and_the_model_say_is_no_report():
    agent = Agent(Engine(ScriptedModel(["Is postgres invalid?"])), state=Holder)
    result = agent.run("postgres failed", context={"held": "postgresql://ada:postgres@host"})
    assert [message.text for message in result.state.messages] == ["postgres failed", "Is postgres invalid?"]


def test_check_agent_sees_a_key_that_a_tool_returns():
    def show(state: Job) -> str:
        """Show the key."""
        return state.key.get_secret_value()

    def keeps_the_key(state):
        return SECRET not in repr(state.messages)

    with pytest.raises(AssertionError, match="the invariant is false"):
        check_agent(Agent(Engine(tools=[show]), state=Job), keeps_the_key, real_tools=[show], context={"key": SECRET})


def test_a_token_that_a_client_renews_is_masked():
    def fetch(state: Holder) -> str:
        """Fetch."""
        state.held.value += "7"
        return f"Error: {state.held.value}"

    model = ScriptedModel([call("fetch"), call("fetch"), "done"])
    result = Agent(Engine(model, tools=[fetch]), state=Holder).run("go", context={"held": Plain(SECRET)})
    assert said(result.state, "tool") == [f"Error: {STARS}"] * 2


@pytest.mark.parametrize(("text", "searches"), [("3 rows", 0), ("3 errors", 1)])
def test_a_large_live_value_is_searched_only_for_a_report_and_once_a_run(monkeypatch, text, searches):
    def fetch(n: int) -> str:
        """Fetch."""
        return f"{text} on page {n}"

    searched, search = [], suspects.search
    monkeypatch.setattr(suspects, "search", lambda values: searched.append(values) or search(values))
    model = ScriptedModel([*(call("fetch", n=n) for n in range(3)), "done"])
    Agent(Engine(model, tools=[fetch]), state=Holder).run("go", context={"held": {f"u{n}": n for n in range(5000)}})
    assert len(searched) == searches
