"""Live values on their way through a `Send`, a plain LangGraph child or a cache."""

import asyncio
from array import array
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict
from unittest.mock import MagicMock

import pytest
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers import LangChainTracer
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import DeltaChannel
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph as LangGraph
from langgraph.types import CachePolicy, Command, interrupt
from pydantic import BaseModel, SecretStr

from schemakit import Live, Send, StateGraph, StateSchema, UpdateError, keyed
from tests.storage.support import on, raw_bytes
from tests.storage.test_secrets import MODES, SECRET, Spy, shows_secret

FIRST, RENEWED = SECRET + "1", SECRET + "2"


class Dict(TypedDict, total=False):
    token: Annotated[str, Live]
    seen: str


@dataclass
class Record:
    token: Annotated[str, Live]
    seen: str = ""


class Model(BaseModel):
    token: SecretStr
    seen: str = ""


class Strict(StateSchema):
    token: SecretStr
    seen: str = ""


@dataclass(frozen=True)
class Frozen:
    token: SecretStr
    seen: str = ""


class Marked(BaseModel):
    token: Annotated[str, Live]
    seen: str = ""


STATES = [Dict, Record, Frozen, Model, Marked, Strict]


def token_of(state):
    token = state["token"] if isinstance(state, dict) else state.token
    return token.get_secret_value() if isinstance(token, SecretStr) else token


def note(state):
    """Pauses, and then says which token it has."""
    interrupt("Go on?")
    return {"seen": token_of(state)[-1]}


class Theirs(TypedDict, total=False):
    token: Any
    seen: str


def plain_child(node=note):
    builder = LangGraph(Theirs).add_node("echo", lambda state: state).add_node("note", node)
    return builder.add_edge(START, "echo").add_edge("echo", "note").compile(name="child")


def sending(state, node, argument, db):
    builder = StateGraph(state).add_node("n", node)
    return builder.add_conditional_edges(START, lambda state: Send("n", argument(state))).compile(db)


def resumes_with_the_new_token(graph, db, config=None):
    config = on("t") | (config or {})
    chunks = graph.stream({}, config, context={"token": FIRST}, stream_mode=MODES, subgraphs=True)
    assert not shows_secret(list(chunks))
    assert graph.invoke(Command(resume=True), config, context={"token": RENEWED})["seen"] == "2"
    assert SECRET.encode() not in raw_bytes(db)


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize(
    "pack, unpack",
    [
        (lambda state: state, lambda arg: arg),
        (lambda state: {"items": [{"state": state}]}, lambda arg: arg["items"][0]["state"]),
        (lambda state: {"auth": token_of(state)}, lambda arg: {"token": arg["auth"]}),
    ],
    ids=["whole", "nested", "renamed"],
)
def test_a_send_carries_a_live_value_of_any_state_without_storing_it(state, pack, unpack, tmp_path):
    graph = sending(state, lambda arg: note(unpack(arg)), pack, tmp_path / "t.db")
    resumes_with_the_new_token(graph, tmp_path / "t.db", {"callbacks": [spy := Spy()]})
    assert not shows_secret(spy.payloads)


@pytest.mark.parametrize("state", STATES)
def test_a_pause_that_shows_any_state_holds_no_live_value(state, tmp_path):
    graph = StateGraph(state).add_node("n", lambda state: interrupt(state)).add_edge(START, "n")
    config = on("t") | {"callbacks": [spy := Spy()]}
    result = graph.compile(tmp_path / "t.db").invoke({"seen": "all"}, config, context={"token": FIRST})
    assert "all" in repr(result["__interrupt__"])
    assert not shows_secret([result, spy.payloads, raw_bytes(tmp_path / "t.db")])


@pytest.mark.parametrize("state", STATES)
def test_a_state_that_is_sent_to_a_plain_child_is_stored_without_its_live_values(state, tmp_path, drive):
    graph = sending(state, plain_child(), lambda state: state, tmp_path / "t.db")
    resumes_with_the_new_token(drive(graph), tmp_path / "t.db", {"callbacks": [spy := Spy()]})
    assert not shows_secret(spy.payloads)


@pytest.mark.parametrize("state", STATES)
def test_a_plain_child_that_is_a_node_gets_the_live_fields_that_it_declares(state, tmp_path, drive):
    graph = StateGraph(state).add_node("n", plain_child()).add_edge(START, "n").compile(tmp_path / "t.db")
    resumes_with_the_new_token(drive(graph), tmp_path / "t.db", {"callbacks": [spy := Spy()]})
    assert not shows_secret(spy.payloads)


def test_a_chain_as_a_node_has_the_same_events_with_a_live_value_and_shows_none_in_its_input():
    async def events(state, input):
        chain = RunnableLambda(lambda _: "a") | RunnableLambda(lambda seen: {"seen": seen})
        graph = StateGraph(state).add_node("n", chain).add_edge(START, "n").compile()
        return [event async for event in graph.astream_events(input, version="v2")]

    live, plain = asyncio.run(events(Dict, {"token": FIRST, "seen": ""})), asyncio.run(events(Seen, {"seen": ""}))
    assert [(each["event"], each["name"]) for each in live] == [(each["event"], each["name"]) for each in plain]
    assert not shows_secret(live)


def test_langsmiths_tracer_gets_each_run_of_a_plain_child_once_and_no_live_value(drive):
    tracer = LangChainTracer(client=(client := MagicMock(tracing_queue=None)))
    graph = sending(Dict, plain_child(lambda state: {"seen": "all"}), lambda state: state, None)
    drive(graph).invoke({"token": FIRST}, {"callbacks": [tracer], "metadata": {"user": "ada"}})
    names = [made.kwargs["name"] for made in client.create_run.call_args_list]
    assert (names.count("echo"), names.count("note")) == (1, 1)
    assert SECRET not in repr(client.mock_calls)


def test_a_plain_child_gets_a_sent_live_value_on_every_database(database):
    resumes_with_the_new_token(sending(Strict, plain_child(), lambda s: {"token": s.token}, database), database)


@pytest.mark.parametrize("wrap", [lambda child: child, lambda child: keyed(child, "k")], ids=["invoked", "keyed"])
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_plain_child_that_a_node_calls_stores_no_live_value(wrap, durability, tmp_path):
    child = wrap(plain_child())
    builder = StateGraph(Strict).add_node("n", lambda state: {"seen": child.invoke({"token": token_of(state)})["seen"]})
    graph = builder.add_edge(START, "n").compile(tmp_path / "t.db")
    graph.invoke({}, on("t"), context={"token": FIRST}, durability=durability)
    assert graph.invoke(Command(resume=True), on("t"), context={"token": RENEWED})["seen"] == "2"
    assert SECRET.encode() not in raw_bytes(tmp_path / "t.db")


@pytest.mark.parametrize("state", STATES)
def test_an_entrypoint_as_a_node_stores_no_live_value(state, tmp_path):
    graph = StateGraph(state).add_node("n", entrypoint()(note)).add_edge(START, "n").compile(tmp_path / "t.db")
    resumes_with_the_new_token(graph, tmp_path / "t.db")


def test_a_plain_childs_delta_channel_gets_its_live_value_back(tmp_path):
    class Deltas(TypedDict):
        tokens: Annotated[list, DeltaChannel(lambda old, writes: [*old, *(item for each in writes for item in each)])]
        seen: str

    child = LangGraph(Deltas).add_node("n", lambda state: note({"token": state["tokens"][0]})).add_edge(START, "n")
    graph = sending(Dict, child.compile(), lambda state: {"tokens": [state["token"]]}, tmp_path / "t.db")
    resumes_with_the_new_token(graph, tmp_path / "t.db")


def test_a_paused_plain_child_is_read_and_edited_without_its_live_value(tmp_path):
    graph = sending(Dict, plain_child(), lambda state: state, tmp_path / "t.db")
    graph.invoke({}, on("t"), context={"token": FIRST})
    child = graph.get_state(on("t"), subgraphs=True).tasks[0].state
    assert child.values == {"token": "**********"}
    graph.update_state(child.config, {"seen": "edited"}, as_node="echo")
    graph.invoke(None, on("t"), context={"token": FIRST})
    assert graph.invoke(Command(resume=True), on("t"), context={"token": RENEWED})["seen"] == "2"


def test_a_plain_childs_error_is_stored_and_streamed_masked(tmp_path):
    def fail(state):
        raise PermissionError(f"{token_of(state)} was declined")

    graph, chunks = sending(Dict, plain_child(fail), lambda state: state, tmp_path / "t.db"), []
    with pytest.raises(PermissionError):
        for chunk in graph.stream({"token": FIRST}, on("t"), stream_mode="tasks", subgraphs=True):
            chunks.append(repr(chunk))
    assert "was declined" in "".join(chunks)
    assert not shows_secret([chunks, raw_bytes(tmp_path / "t.db")])


def test_data_that_looks_like_a_mark_is_given_no_live_value(tmp_path):
    lookalike = {"__schemakit_live__": [[[], ["token"]]], "value": None}
    child = plain_child(lambda state: interrupt("?") and {"seen": str(state["token"] == lookalike)})
    graph = sending(Dict, lambda _: {"seen": child.invoke({"token": lookalike})["seen"]}, str, tmp_path / "t.db")
    graph.invoke({"token": "none"}, on("t"))
    assert graph.invoke(Command(resume=True), on("t"), context={"token": FIRST})["seen"] == "True"


class Anything(StateSchema):
    held: Annotated[Any, Live] = None
    seen: str = ""


def test_a_stored_value_that_equals_a_live_one_stays_what_it_was(tmp_path):
    def node(arg):
        return interrupt("?") and {"seen": arg["owner"]}

    graph = sending(Anything, node, lambda state: {"owner": state.seen}, tmp_path / "t.db")
    graph.invoke({"seen": "user-12345", "held": "user-12345"}, on("t"))
    assert graph.invoke(Command(resume=True), on("t"), context={"held": "user-67890"})["seen"] == "user-12345"


def test_a_resume_that_lacks_the_part_of_a_live_value_that_was_sent_names_it(tmp_path):
    graph = sending(Anything, note, lambda state: {"token": state.held["key"]}, tmp_path / "t.db")
    graph.invoke({"held": {"key": FIRST}}, on("t"))
    with pytest.raises(UpdateError, match=r"held\.key"):
        graph.invoke(Command(resume=True), on("t"), context={"held": {"other": 1}})
    assert graph.invoke(Command(resume=True), on("t"), context={"held": {"key": RENEWED}})["seen"] == "2"


def cached(state, node, cache=None, **options):
    builder = StateGraph(state, **options).add_node("n", node, cache_policy=CachePolicy())
    return builder.add_edge(START, "n").compile(cache=cache or InMemoryCache())


def counting(runs):
    return lambda state: runs.append(state) or {"seen": str(len(runs))}


@pytest.mark.parametrize("state", STATES)
def test_a_cached_result_is_served_only_under_the_same_live_values(state, drive):
    graph = drive(cached(state, counting([]), cache := InMemoryCache()))
    seen = [graph.invoke({"seen": ""}, context={"token": token})["seen"] for token in (FIRST, RENEWED, FIRST, RENEWED)]
    assert seen == ["1", "2", "1", "2"]
    assert not shows_secret(vars(cache))


class Client:
    def __init__(self, user):
        self.user = user


@pytest.mark.parametrize(
    "one, other",
    [(1, True), (1, "1"), ([1], (1,)), ({"a": SecretStr("x")}, {"a": SecretStr("y")}), (Client(1), Client(1))],
)
def test_a_cache_tells_apart_live_values_that_look_alike(one, other):
    graph = cached(Anything, counting([]))
    assert [graph.invoke({"held": held})["seen"] for held in (one, other, one)] == ["1", "2", "1"]


def test_a_client_that_has_changed_is_another_live_value():
    def switch(state):
        user, state.held.user = state.held.user, 2
        return {"seen": str(user)}

    graph, client = cached(Anything, switch), Client(1)
    assert [graph.invoke({"held": client})["seen"] for _ in range(2)] == ["1", "2"]


def test_an_object_whose_content_has_changed_is_another_live_value():
    graph, held = cached(Anything, counting([])), array("i", [1])
    assert [graph.invoke({"held": held})["seen"] for _ in range(2)] == ["1", "1"]
    held[0] = 2
    assert graph.invoke({"held": held})["seen"] == "2"


class Seen(TypedDict):
    seen: str


@dataclass
class Context:
    token: str
    request: int


@pytest.mark.parametrize("context_schema, runs", [(None, ["1", "2", "3"]), (Context, ["1", "2", "1"])])
def test_a_cached_child_is_filed_by_the_live_values_that_only_it_declares(context_schema, runs):
    child = StateGraph(Dict).add_node("n", counting([])).add_edge(START, "n").compile()
    graph = cached(Seen, child, context_schema=context_schema)
    contexts = [Context(FIRST, 1), Context(RENEWED, 2), Context(FIRST, 3)]
    assert [graph.invoke({"seen": ""}, context=context)["seen"] for context in contexts] == runs


def test_a_plain_childs_chunks_reach_its_next_node_whole_and_the_events_with_no_live_value():
    child = plain_child(lambda state: {"seen": state["token"][-1]})
    graph = sending(Dict, child, lambda state: state, None)

    async def events():
        return [event async for event in graph.astream_events({}, context={"token": FIRST}, version="v2")]

    found = asyncio.run(events())
    assert ("on_chain_stream", "echo") in [(each["event"], each["name"]) for each in found]
    assert found[-1]["data"]["output"] == {"seen": "1"}
    assert not shows_secret(found)
