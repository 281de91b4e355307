"""Which text of a live value is masked in an error, and where."""

import json
import logging
import pickle
from base64 import b64encode, urlsafe_b64encode
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, TypedDict
from urllib.parse import quote, quote_plus

import httpx
import pytest
from hypothesis import given, strategies as st
from langchain.agents.middleware import ModelRetryMiddleware, before_model
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool, ToolException
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.graph import END, START
from langgraph.types import RetryPolicy, interrupt
from pydantic import BaseModel, PostgresDsn, SecretStr, TypeAdapter, ValidationError, field_validator, model_validator

from schemakit import Agent, Engine, Live, LLMState, Plugin, SchemaWarning, StateGraph, StateSchema, UpdateError
from schemakit.cli import main
from schemakit.plugins import Guard, Stop
from schemakit.testing import ScriptedModel, call
from schemakit.writes import mask
from tests.storage.support import agent_with, on, raw_bytes, said
from tests.storage.test_secrets import MODES, SECRET, Spy, shows_secret

STARS = "**********"


class Holder(StateSchema):
    held: Annotated[Any, Live]


def throw(error):
    raise error


def alone(node, state=Holder, db=None, **options):
    return StateGraph(state).add_node("n", node, **options).add_edge(START, "n").compile(db)


RAISES = alone(lambda state, runtime: throw(OSError(runtime.context["text"])))


def masked(text, held):
    with pytest.raises(OSError) as raised:
        RAISES.invoke({}, context={"held": held, "text": text})
    return str(raised.value)


class Plain:
    def __init__(self, value):
        self.value = value


@dataclass(slots=True)
class Slotted:
    value: object


class Model(BaseModel):
    value: Any


def cyclic(value):
    held = [value]
    held.append(held)
    return held


def closure(value):
    return lambda: value


@pytest.mark.parametrize(
    "hold",
    [
        str.encode,
        lambda text: bytearray(text.encode()),
        lambda text: {"a": [({"b": [[{text}]]},)]},
        lambda text: {text: "ada"},
        lambda text: Model(value=Slotted(SimpleNamespace(value=SecretStr(text)))),
        lambda text: Plain(Plain(Plain(text))),
        lambda text: partial(print, text),
        closure,
        cyclic,
        lambda text: f"redis://:{text}@host/0",
        lambda text: f"host=db password={text} user=ada",
        lambda text: f"https://host/path?api_key={text}&page=1",
        lambda text: TypeAdapter(PostgresDsn).validate_python(f"postgresql://ada:{text}@one,bob:other@two/db"),
        lambda text: httpx.URL(f"https://ada:{text}@host"),
        lambda text: httpx.Client(headers={"Authorization": f"Bearer {text}"}, transport=httpx.MockTransport(print)),
    ],
)
def test_text_is_found_at_any_depth_of_a_live_value(hold):
    assert masked(f"connection refused for {SECRET}.", hold(SECRET)) == f"connection refused for {STARS}."


def test_a_urls_password_is_masked_as_it_was_typed_and_as_it_is_decoded():
    assert masked("p%40ss/9 or p@ss/9", "postgresql://ada:p%40ss/9@host/db") == f"{STARS} or {STARS}"


SPELLINGS = [
    str,
    partial(quote, safe=""),
    quote,
    quote_plus,
    lambda text: quote(quote(text, safe=""), safe=""),
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1].replace("/", "\\/"),
    lambda text: repr(json.dumps(text))[2:-2],
    lambda text: ascii(text)[1:-1],
    lambda text: repr(text.encode())[2:-1],
    lambda text: b64encode(text.encode()).decode(),
    lambda text: urlsafe_b64encode(text.encode()).decode().rstrip("="),
    lambda text: quote(b64encode(text.encode()), safe=""),
]


@given(st.text("ab1 /+=&%\"'\\\n\té€😀?>~", max_size=10), st.sampled_from(SPELLINGS))
def test_a_secret_is_masked_however_it_is_encoded(middle, spell):
    secret = f"sk-9{middle}Zq42"
    assert masked(f"<{spell(secret)}>", SecretStr(secret)) == f"<{STARS}>"


@pytest.mark.parametrize("user", ["al", "ada", "adam"])
def test_a_password_is_masked_inside_basic_authentication(user):
    shown = masked(b64encode(f"{user}:{SECRET}".encode()).decode(), SecretStr(SECRET))
    assert shown.endswith(STARS)
    assert len(shown) <= len(STARS) + 6


def test_bytes_that_are_no_text_are_masked():
    key = bytes(range(250, 256)) + b"\0'k"
    assert masked(f"{key} {key.hex()} {b64encode(key).decode()}", key) == f'b"{STARS}" {STARS} {STARS}'


@pytest.mark.parametrize("held", ["prod", SecretStr("prod"), {"env": "prod"}, "postgresql://ada:prod@host"])
def test_a_plain_word_is_masked_only_as_a_whole_word(held):
    assert masked("no product to reproduce in prod", held) == f"no product to reproduce in {STARS}"


def test_secrets_that_overlap_leave_no_part():
    assert masked("abcd1234efgh5678", ["abcd1234efgh", "1234efgh5678"]) == STARS


class Dict(TypedDict):
    key: Annotated[str, Live]


@dataclass
class Record:
    key: SecretStr


class Loose(BaseModel):
    key: Annotated[str, Live]


class Strict(StateSchema):
    key: SecretStr


class Rendered(Exception):
    def __init__(self, response):
        self.response = response

    def __str__(self):
        return f"refused {self.response.value}"


def chained():
    try:
        raise KeyError(SECRET)
    except KeyError as error:
        raise LookupError("no luck") from error


def noted():
    (error := ValueError("no luck")).add_note(SECRET)
    raise error


FAILURES = {
    PermissionError: lambda: throw(PermissionError(13, f"denied {SECRET}", f"/{SECRET}")),
    LookupError: chained,
    ValueError: noted,
    Rendered: lambda: throw(Rendered(Plain(SECRET))),
    ExceptionGroup: lambda: throw(ExceptionGroup("several", [OSError(SECRET)])),
    UnicodeDecodeError: lambda: (SECRET.encode() + b"\xff").decode(),
    ValidationError: lambda: TypeAdapter(int).validate_python(SECRET),
}


def leaks_of(graph, raises, db, caplog):
    caplog.set_level(logging.DEBUG)
    config, chunks = on("t") | {"callbacks": [spy := Spy(), tracer := RunCollectorCallbackHandler()]}, []
    with pytest.raises(raises) as raised:
        for chunk in graph.stream({}, config, context={"key": SECRET}, stream_mode=MODES, subgraphs=True):
            chunks.append(chunk)
    runs = list(tracer.traced_runs)
    for run in runs:
        runs += run.child_runs
    assert runs[0].error
    places = [raised.value, *chunks, *spy.payloads, *(run.error for run in runs), caplog.text, raw_bytes(db)]
    return [place for place in places if shows_secret(place)]


@pytest.mark.parametrize("kind", FAILURES)
def test_a_nodes_error_keeps_its_class_and_shows_no_secret_anywhere(kind, tmp_path, caplog):
    retry = RetryPolicy(retry_on=kind, max_attempts=2, initial_interval=0, jitter=False)
    graph = alone(lambda state: FAILURES[kind](), Strict, tmp_path / "t.db", retry_policy=retry)
    assert leaks_of(graph, kind, tmp_path / "t.db", caplog) == []
    assert "Retrying" in caplog.text


@pytest.mark.parametrize("state", [Dict, Record, Loose, Strict])
@pytest.mark.parametrize("place", ["node", "chain", "router"])
def test_an_error_is_masked_wherever_it_starts_and_for_every_kind_of_state(state, place, tmp_path, caplog):
    def fail(_):
        chained()

    node = {"node": fail, "chain": RunnableLambda(lambda _: 1) | RunnableLambda(fail), "router": lambda _: None}[place]
    builder = StateGraph(state).add_node("n", node).add_edge(START, "n").add_conditional_edges("n", fail, [END])
    assert leaks_of(builder.compile(tmp_path / "t.db"), LookupError, tmp_path / "t.db", caplog) == []


def test_a_routers_validation_error_is_masked(tmp_path, caplog):
    builder = StateGraph(Strict).add_conditional_edges(START, lambda _: FAILURES[ValidationError](), [END])
    assert leaks_of(builder.compile(tmp_path / "t.db"), ValidationError, tmp_path / "t.db", caplog) == []


def test_the_caller_gets_the_same_error_with_its_other_attributes(drive):
    error = Rendered(response := Plain(SECRET))
    with pytest.raises(Rendered) as raised:
        drive(alone(lambda state: throw(error))).invoke({"held": SECRET})
    assert (raised.value, raised.value.response, str(error)) == (error, response, f"refused {STARS}")
    assert type(pickle.loads(pickle.dumps(error))) is Rendered


def test_both_ends_of_a_secret_that_pydantic_shortens_are_masked():
    key = "sk-" + "".join(f"{n}x" for n in range(40))
    with pytest.raises(ValidationError) as raised:
        alone(lambda state: TypeAdapter(int).validate_python(state.held)).invoke({"held": key})
    assert (key[:10] in str(raised.value), key[-10:] in str(raised.value)) == (False, False)


def test_a_pause_inside_an_except_block_does_not_trace_the_error():
    def node(state):
        try:
            chained()
        except LookupError:
            interrupt("Go on?")

    alone(node, db=":memory:").invoke({"held": SECRET}, on("t") | {"callbacks": [spy := Spy()]})
    assert not shows_secret(spy.payloads)


def test_a_validator_that_quotes_a_live_value_is_masked(caplog):
    class Checked(StateSchema):
        key: Annotated[str, Live]
        count: int = 0

        @field_validator("key")
        @classmethod
        def is_long(cls, key):
            return key if len(key) > len(SECRET) else throw(ValueError(f"{key} is short"))

        @model_validator(mode="after")
        def is_allowed(self):
            return throw(ValueError(f"{self.key} may not count")) if self.count else self

    for input in ({"key": SECRET}, {"key": SECRET + "1", "count": 1}):
        with pytest.raises(UpdateError, match=r"\*+ (is short|may not count)") as raised:
            alone(lambda state: None, Checked).invoke(input)
        assert not shows_secret([raised.value, caplog.text])


def test_a_secret_deep_in_the_context_is_masked_and_its_other_text_is_not():
    graph = alone(lambda state: throw(OSError(f"{SECRET} in europe")))
    with pytest.raises(OSError, match=r"^\*+ in europe"):
        graph.invoke({"held": 1}, context=SimpleNamespace(region="europe", login=Record(SecretStr(SECRET))))


def test_a_warning_that_names_a_live_value_is_masked():
    with pytest.warns(SchemaWarning, match=r"wrote '\*+'"):
        alone(lambda state: {state["key"]: 1}, Dict).invoke({"key": SECRET})


class Keyed(LLMState):
    key: Annotated[str, Live]


class Careless(Plugin):
    def before_model(self, state):
        raise PermissionError(f"{state.key} was declined")


def test_a_plugins_error_is_masked(tmp_path, caplog):
    with agent_with(state=Keyed, plugins=[Careless()], checkpointer=tmp_path / "t.db") as agent:
        assert leaks_of(agent.graph, PermissionError, tmp_path / "t.db", caplog) == []


def test_what_a_plugin_logs_is_masked(caplog):
    def look() -> str:
        """Look."""

    guard = Guard(["look"], when=lambda state: throw(PermissionError(f"{state.key} was declined")))
    agent_with(state=Keyed, tools=[look], plugins=[guard]).run("go", context={"key": SECRET})
    assert f"{STARS} was declined" in caplog.text
    assert SECRET not in caplog.text


def test_a_models_error_reaches_neither_its_own_callbacks_nor_a_reply_that_middleware_makes():
    model = ScriptedModel(lambda prompt: throw(OSError(f"bad {SECRET}")))
    model.callbacks = [spy := Spy()]
    agent = Agent(Engine(model), state=Keyed, plugins=[ModelRetryMiddleware(max_retries=0)])
    assert f"bad {STARS}" in agent.run("go", context={"key": SECRET}).output
    assert not shows_secret(spy.payloads)


def test_an_error_that_a_tool_handles_by_itself_is_masked():
    def reports() -> ToolMessage:
        """Report."""
        return ToolMessage(f"bad {SECRET}", tool_call_id="", status="error")

    def raises() -> str:
        """Raise."""
        raise ToolException(f"bad {SECRET}")

    tools = [reports, StructuredTool.from_function(raises, handle_tool_error=True)]
    result = agent_with(call("reports"), call("raises"), tools=tools, state=Keyed).run("go", context={"key": SECRET})
    assert said(result.state, "tool") == [f"bad {STARS}"] * 2


CARELESS = agent_with(state=Keyed, plugins=[Careless()])


def test_the_command_prints_no_secret(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SCHEMAKIT_TRACEBACK", "1")
    (given := tmp_path / "input.json").write_text(json.dumps({"key": SECRET}))
    db = str(tmp_path / "t.db")
    assert main(["run", f"{__name__}:CARELESS", "go", "--input", str(given), "--db", db, "--thread", "t"]) == 1
    assert main(["inspect", db, "t", "--json"]) == 0
    printed = "".join(capsys.readouterr())
    assert f"{STARS} was declined" in printed
    assert SECRET not in printed


def test_no_value_is_searched_unless_there_is_both_a_secret_and_an_error(monkeypatch):
    searches = []
    monkeypatch.setattr(mask, "texts_in", lambda values: searches.append(values) or {})
    config = {"callbacks": [Spy()]}
    agent_with(state=Keyed).run("go", context={"key": SECRET}, config=config)
    agent_with(call("missing")).run("go", config=config)
    assert searches == []
    agent_with(call("missing"), state=Keyed).run("go", context={"key": SECRET})
    assert searches


CROWD = [f"entry {n:05}" for n in range(60)]
SPELLINGS = [
    str,
    quote,
    json.dumps,
    lambda text: text.encode().hex(),
    lambda text: quote(b64encode(f"user:{text}".encode()), safe=""),
    lambda text: urlsafe_b64encode(f"u{text}!".encode()).decode(),
    lambda text: b64encode(text.encode()).decode().replace("/", "\\/"),
    lambda text: f"{text[:9]}...{text[-9:]}",
]


@given(st.text(min_size=4).map("sk-42{}".format) | st.text(min_size=8), st.sampled_from(SPELLINGS), st.text("a%/ "))
def test_a_secret_among_many_is_masked_as_it_is_alone(secret, spell, before):
    text = f"{before} {spell(secret)} was declined"
    assert mask.Mask([SecretStr(secret), CROWD])(text) == mask.Mask([SecretStr(secret)])(text)


def test_of_a_large_live_value_only_what_an_error_may_spell_is_looked_for(monkeypatch):
    held, looked_for, spans = [f"customer {n:06}" for n in range(100_000)], set(), mask._spans
    monkeypatch.setattr(mask, "_spans", lambda secret, *rest: looked_for.add(secret.text) or spans(secret, *rest))
    assert masked("no mail for customer 054321 today", held) == f"no mail for {STARS} today"
    assert looked_for == {"customer 054321"}


@pytest.mark.parametrize("author", ["node", "middleware"])
def test_an_error_result_is_masked_whoever_writes_it(tmp_path, author):
    def failed(*_):
        return {"messages": [ToolMessage(f"{SECRET} was declined", tool_call_id="c", status="error")]}

    db = tmp_path / "t.db"
    agent = agent_with(state=Keyed, plugins=[before_model(failed)], checkpointer=db)
    graph = alone(failed, Keyed, db) if author == "node" else agent.graph
    returned = graph.invoke({"messages": "go"}, on("t"), context={"key": SECRET})["messages"]
    assert returned[1].text == f"{STARS} was declined"
    assert returned == graph.get_state(on("t")).values["messages"]
    assert SECRET.encode() not in raw_bytes(db)


@pytest.mark.parametrize(("reason", "shown"), [("{} was declined", f"{STARS} was declined"), ("no_{}", "no_credit")])
def test_a_plugins_reason_for_stopping_is_masked_unless_it_is_a_name(reason, shown):
    class Stopper(Plugin):
        def before_model(self, state):
            return Stop(reason.format(state.key))

    assert agent_with(state=Keyed, plugins=[Stopper()]).run("go", context={"key": "credit"}).stop_reason == shown
