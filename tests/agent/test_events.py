import json
from datetime import date
from typing import Annotated

import pytest
from langchain.agents.middleware import ModelRetryMiddleware, wrap_model_call
from langchain_core.messages import AIMessage
from langgraph.config import get_stream_writer
from pydantic import SecretStr

from schemakit import Agent, Engine, LLMState, Private, Update
from schemakit.events import Discard, Token
from schemakit.testing import call
from tests.agent.support import ask, echo, scripted
from tests.providers.mock import Failure, MockProvider, Reply


def as_shown(events):
    """What a page would show, by the id of each message."""
    texts = {}
    for event in events:
        if isinstance(event, Token):
            texts[event.message_id] = texts.get(event.message_id, "") + event.text
        elif isinstance(event, Discard):
            del texts[event.message_id]
    return texts


def as_stored(result):
    return {message.id: message.text for message in result.state.messages if message.type == "ai" and message.text}


@pytest.mark.parametrize("reply_id", [None, "the same"])
def test_tokens_have_the_id_that_their_reply_is_stored_under(drive, reply_id):
    script = [
        AIMessage("Let me see.", tool_calls=[call("echo", text="a")], id=reply_id),
        AIMessage("It is a.", id=reply_id),
    ]
    *events, result = drive(scripted(script, echo)).stream("Go.")
    assert as_shown(events) == as_stored(result) and len(as_stored(result)) == 2


@pytest.mark.parametrize("how", ["retry", "fallback", "middleware"])
def test_a_reply_that_is_tried_again_is_discarded_first(drive, how):
    with MockProvider(Failure(after=Reply("Half a repl")), "A whole reply.") as provider:
        model, plugins = provider.openai(), [ModelRetryMiddleware(initial_delay=0)] if how == "middleware" else []
        if how != "middleware":
            model = model.with_retry(wait_exponential_jitter=False) if how == "retry" else model.with_fallbacks([model])
        *events, result = drive(Agent(Engine(model), plugins=plugins)).stream("Go.")
    assert [type(event) for event in events] == [*[Token] * 3, Discard, *[Token] * 3]
    assert as_shown(events) == as_stored(result)


@pytest.mark.parametrize("replaces", [False, True])
def test_a_reply_that_middleware_drops_is_discarded(replaces):
    @wrap_model_call
    def picky(request, handler):
        handler(request)
        return AIMessage("Second try.") if replaces else handler(request)

    *events, result = scripted(["First try.", "Second try."], plugins=[picky]).stream("Go.")
    assert as_shown(events) == as_stored(result) and result.output == "Second try."


def test_every_event_and_the_result_are_json_with_a_type():
    class Diary(LLMState):
        days: set[date] = set()
        note: Annotated[str, Private] = ""

    def write() -> Update:
        get_stream_writer()({"done": float("nan"), "key": SecretStr("hush")})
        return Update("Written.", days={date(2026, 1, 2)}, note="hush")

    agent = scripted(
        [["Well.", call("write")], call("ask", question="Sure?"), [7]], write, ask, state=Diary, output_schema=list[int]
    )
    first = [*agent.stream("Go.", thread="t")]
    items = [*first, *agent.stream(thread="t", answers={first[-1].pending[0].id: "yes"})]
    sent = {item["type"]: item for item in json.loads(json.dumps([item.to_dict() for item in items], allow_nan=False))}
    assert {*sent} == {"token", "tool_call", "custom", "tool_result", "state_change", "pause", "partial", "result"}
    assert sent["state_change"]["update"]["days"] == ["2026-01-02"] and "hush" not in str(sent)
    assert (sent["pause"]["value"], sent["tool_result"]["ok"], sent["result"]["output"]) == ("Sure?", True, [7])
    assert (first[-1].to_dict()["output"], first[-1].to_dict()["pending"]) == (None, [sent["pause"]])
    assert Discard(("a",), "m").to_dict() == {"type": "discard", "agent": "a", "path": ["a"], "message_id": "m"}
