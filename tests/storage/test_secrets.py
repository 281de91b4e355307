import asyncio
import dataclasses
import logging
from pathlib import Path
from traceback import format_exception
from typing import Annotated

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langgraph.graph import START
from langgraph.types import Command, interrupt
from pydantic import BaseModel, SecretBytes, SecretStr

from schemakit import Agent, Engine, Key, Live, LLMState, SchemaError, Send, StateGraph, UpdateError
from schemakit.plugins import Approval, Keys
from schemakit.testing import ScriptedModel, call
from tests.storage.support import agent_with, ask, on, raw_bytes, said, yes_to

SECRET = "hunter" + "2-opensesame"
LIVE = {"token": SECRET + "1", "key": SECRET + "2", "pem": SECRET.encode() + b"3"}
MODES = ["values", "updates", "messages", "custom", "checkpoints", "tasks", "debug"]


class Vault(LLMState):
    token: Annotated[str, Live]
    key: SecretStr
    pem: SecretBytes
    opened: bool = False


class Drawer(Vault):
    label: Annotated[str, Key]


def revealed(state):
    return {"token": state["token"], "key": state["key"].get_secret_value(), "pem": state["pem"].get_secret_value()}


def shows_secret(value, seen=None):
    """Looks inside objects too, since a repr may hide what a serializer would not."""
    seen = {} if seen is None else seen
    if isinstance(value, str | bytes):
        return SECRET in str(value)
    if id(value) in seen:
        return False
    seen[id(value)] = value
    if isinstance(value, BaseException):
        parts = [*format_exception(value), repr(value)]
    elif hasattr(value, "get_secret_value"):
        parts = [value.get_secret_value()]
    elif isinstance(value, dict):
        parts = list(value.values())
    elif isinstance(value, list | tuple | set):
        parts = value
    elif isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        parts = [repr(value), *getattr(value, "__dict__", {}).values()]
    else:
        parts = [repr(value)]
    return any(shows_secret(part, seen) for part in parts)


class Spy(BaseCallbackHandler):
    def __init__(self):
        self.payloads = []
        for name in (name for name in dir(BaseCallbackHandler) if name.startswith("on_")):
            setattr(self, name, lambda *args, **kwargs: self.payloads.append((args, kwargs)))


def use(state: Vault) -> str:
    """Use the secrets."""
    return str(revealed(state) == LIVE)


def fail(state: Vault) -> str:
    """Fail carelessly."""
    raise PermissionError(f"denied for {revealed(state)}")


def careless_lead(database):
    calls, tools = [call("use"), call("fail"), call("ask")], [use, fail, ask]
    child = agent_with(*calls, tools=tools, name="child", state=Drawer)
    options = {"subagents": [child], "plugins": [Keys()], "state": Vault, "checkpointer": database}
    return agent_with(*calls, call("child", task="go", label="k"), tools=tools, **options)


@pytest.mark.parametrize("through", ["context", "input"])
def test_an_agent_uses_its_secrets_and_shows_them_nowhere(database, drive, through, caplog):
    caplog.set_level(logging.DEBUG, "schemakit")
    config = {"callbacks": [spy := Spy()]}
    input, context = ("go", LIVE) if through == "context" else ({"messages": "go", **LIVE}, None)
    with careless_lead(database) as agent:
        events = drive(agent).stream(input, thread="t", context=context, config=config)
        events += drive(agent).stream(thread="t", answers=yes_to(events[-1]), context=LIVE, config=config)
        states = [agent.get_state("t"), agent.get_state("t", child="child", key="k")]
        assert not shows_secret([events, states, agent.history("t")])
        assert SECRET.encode() not in raw_bytes(database)
    for state in states:
        assert said(state, "tool")[0] == "True"
        assert "denied for" in said(state, "tool")[1]
    assert spy.payloads
    assert [payload for payload in spy.payloads if shows_secret(payload)] == []
    assert "denied for" in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize("through", ["context", "input"])
def test_no_stream_mode_of_an_agents_graph_shows_a_secret(tmp_path, drive, through):
    input, context = ({"messages": "go"}, LIVE) if through == "context" else ({"messages": "go", **LIVE}, None)
    config = on("t") | {"callbacks": [spy := Spy()]}
    with careless_lead(tmp_path / "t.db") as agent:
        chunks = drive(agent.graph).stream(input, config, context=context, stream_mode=MODES, subgraphs=True)
    assert {mode for _, mode, _ in chunks} >= set(MODES) - {"custom"}
    assert [each for each in [*chunks, *spy.payloads] if shows_secret(each)] == []
    assert SECRET.encode() not in raw_bytes(tmp_path / "t.db")


def test_astream_events_shows_no_secret(tmp_path):
    async def events(graph):
        return [event async for event in graph.astream_events({"messages": "go", **LIVE}, on("t"), version="v2")]

    with careless_lead(tmp_path / "t.db") as agent:
        found = asyncio.run(events(agent.graph))
    assert found
    assert [event for event in found if shows_secret(event)] == []


@pytest.mark.parametrize(
    "argument", [lambda state: state, lambda state: {name: state[name] for name in LIVE}], ids=["state", "dict"]
)
def test_a_send_carries_secrets_to_its_node_without_storing_them(database, drive, argument):
    builder = StateGraph(Vault).add_node("open", lambda arg: {"opened": interrupt("?") and revealed(arg) == LIVE})
    graph = drive(builder.add_conditional_edges(START, lambda state: Send("open", argument(state))).compile(database))
    config = on("t") | {"callbacks": [spy := Spy()]}
    chunks = graph.stream(dict(LIVE), config, stream_mode=MODES)
    assert graph.invoke(Command(resume=True), config, context=LIVE)["opened"]
    assert SECRET.encode() not in raw_bytes(database)
    assert [each for each in [*chunks, *spy.payloads] if shows_secret(each)] == []


class Login(BaseModel):
    password: SecretStr


@pytest.mark.parametrize(
    "node",
    [
        lambda state: Send("node", {"other": state.key}),
        lambda state: interrupt({"key": state.key}),
        lambda state: interrupt(Login(password=state.key)),
        lambda state: interrupt([Path(__file__).stat(), state.key]),
    ],
    ids=["send", "pause", "pause with a model", "pause with a strange value"],
)
def test_a_secret_in_a_send_or_a_pause_is_refused(tmp_path, node):
    graph = StateGraph(Vault).add_node("node", node).add_edge(START, "node").compile(tmp_path / "t.db")
    with pytest.raises(UpdateError, match="secret") as raised:
        graph.invoke({}, on("t"), context=LIVE)
    assert not shows_secret(raised.value)
    assert SECRET.encode() not in raw_bytes(tmp_path / "t.db")


def test_a_pause_that_shows_the_whole_state_stores_no_secret(tmp_path):
    graph = (
        StateGraph(Vault)
        .add_node("node", lambda state: interrupt(state))
        .add_edge(START, "node")
        .compile(tmp_path / "t.db")
    )
    graph.invoke({"opened": True}, on("t"), context=LIVE)
    assert graph.get_state(on("t")).interrupts[0].value.opened
    assert SECRET.encode() not in raw_bytes(tmp_path / "t.db")


def test_a_nodes_error_is_stored_masked(database, drive):
    graph = drive(StateGraph(Vault).add_node(fail).add_edge(START, "fail").compile(database))
    with pytest.raises(PermissionError):
        graph.invoke({}, on("t"), context=LIVE)
    assert "denied for" in str(graph.get_state(on("t")).tasks[0].error)
    assert SECRET.encode() not in raw_bytes(database)


def test_a_secret_in_a_commands_update_is_used_and_not_stored(tmp_path):
    builder = StateGraph(Vault).add_node("open", lambda state: {"opened": interrupt("?") and revealed(state) == LIVE})
    graph = builder.add_edge(START, "open").compile(tmp_path / "t.db")
    graph.invoke({}, on("t"), context=LIVE)
    assert graph.invoke(Command(resume=True, update=LIVE), on("t"))["opened"]
    assert SECRET.encode() not in raw_bytes(tmp_path / "t.db")


def test_a_live_value_that_is_missing_at_resume_is_named_and_the_pause_stays(tmp_path, drive):
    options = {"state": Vault, "plugins": [Approval(["use"])], "checkpointer": tmp_path / "t.db"}
    with agent_with(call("use"), tools=[use], **options) as agent:
        answers = {agent.run({"messages": "go", **LIVE}, thread="t").pending[0].id: {"type": "approve"}}
        with pytest.raises(UpdateError, match="'token'") as raised:
            drive(agent).resume("t", answers, context={"key": LIVE["key"], "pem": LIVE["pem"]})
        assert not shows_secret(raised.value)
        assert said(drive(agent).resume("t", answers, context=LIVE).state, "tool") == ["True"]


def test_an_invalid_live_value_is_not_echoed():
    with pytest.raises(UpdateError, match="token") as raised:
        agent_with(state=Vault).run("go", context=LIVE | {"token": [SECRET]})
    assert not shows_secret(raised.value)


def test_a_secret_inside_a_stored_model_is_refused_when_the_class_is_defined():
    with pytest.raises(SchemaError, match="password"):

        class Leaky(LLMState):
            logins: list[Login] = []


@pytest.mark.parametrize("field", ["token", "key"])
def test_a_live_field_in_a_system_template_is_refused_when_the_agent_is_built(field):
    with pytest.raises(SchemaError, match=field):
        Agent(Engine(ScriptedModel(), system=f"Use {{{field}}}."), state=Vault)
