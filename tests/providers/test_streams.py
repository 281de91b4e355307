"""Each provider's stream through its real client: tokens, calls, endings and what it costs."""

import json

import pytest
from langchain.agents.middleware import ModelRetryMiddleware
from langchain.agents.structured_output import ProviderStrategy
from langchain_core.messages import SystemMessage
from pydantic import BaseModel

from schemakit import Agent, Engine
from schemakit.events import Discard, Partial, Token
from schemakit.plugins import Budget, WrapUp
from tests.providers.playback import CALLING, SAYING, STREAMS, candidate, stream_of

each_client = pytest.mark.parametrize("name", STREAMS)


class Report(BaseModel):
    title: str


@each_client
def test_tokens_calls_and_usage_arrive(server, wipe, wiped, name):
    server.bodies += [stream_of(name, "Let me.", ("wipe", '{"path": "/tmp"}')), stream_of(name, "Done.")]
    *events, result = Agent(Engine(getattr(server, name)(), tools=[wipe])).stream("Go.")
    assert (result.output, result.usage.total_tokens, wiped) == ("Done.", 20_000, ["/tmp"])
    last = result.state.messages[-1].id
    assert [event.text for event in events if isinstance(event, Token) and event.message_id == last] == ["Do", "ne."]


@each_client
def test_the_calls_of_a_cut_stream_do_not_run(server, wipe, wiped, name):
    server.bodies += [stream_of(name, "", ("wipe", "{}"), "MAX_TOKENS" if name == "gemini" else "max_tokens")]
    *_, result = Agent(Engine(getattr(server, name)(), tools=[wipe])).stream("Go.")
    assert (result.stop_reason, wiped) == ("truncated", [])


@pytest.mark.parametrize("name", ["mistral", "anthropic", "gemini"])
def test_a_stream_that_ends_before_its_reason_is_no_answer(server, name):
    server.bodies += [stream_of(name, "Half", ends=False)]
    assert list(Agent(Engine(getattr(server, name)())).stream("Go."))[-1].stop_reason == "truncated"


def test_a_stream_of_bedrocks_that_breaks_off_is_discarded(server):
    server.bodies += [stream_of("bedrock", "Half", ends=False), stream_of("bedrock", "Done.")]
    *events, result = Agent(Engine(server.bedrock().with_retry(wait_exponential_jitter=False))).stream("Go.")
    assert ([type(event) for event in events], result.output) == ([Token, Token, Discard, Token, Token], "Done.")


@pytest.mark.parametrize("name", ["mistral", "anthropic", "bedrock"])
def test_broken_json_is_not_completed(server, wipe, wiped, name):
    server.bodies += [stream_of(name, "", ("wipe", '{"path": "/home/u')), stream_of(name, "Done.")]
    *_, result = Agent(Engine(getattr(server, name)(), tools=[wipe])).stream("Go.")
    assert (result.state.messages[2].status, wiped) == ("error", [])


@each_client
def test_a_providers_own_output_arrives_in_parts(server, name):
    server.bodies += [stream_of(name, '{"title": "A rather long title"}')]
    *events, result = Agent(Engine(getattr(server, name)(), output_schema=ProviderStrategy(Report))).stream("Go.")
    assert [event.output["title"] for event in events if isinstance(event, Partial)] == ["A rat", result.output.title]


@each_client
@pytest.mark.parametrize("more", [[], [ModelRetryMiddleware()]], ids=["alone", "under middleware"])
def test_the_last_answer_is_offered_no_tool_that_was_bound_before(server, wipe, name, more):
    server.bodies += [CALLING[name]("wipe"), SAYING[name]("Done.")]
    model = getattr(server, name)().bind_tools(
        [{"name": "wipe", "description": "", "parameters": {}}], tool_choice="any"
    )
    assert Agent(Engine(model, tools=[wipe]), plugins=[WrapUp(), *more], max_steps=1).run("Go.").output == "Done."
    first, last = (request.keys() & {"tools", "tool_choice", "toolConfig"} for request in server.requests)
    assert first
    assert not last


def cost_of(model, **options):
    return list(Agent(Engine(model, **options), plugins=[Budget(cost=9)]).stream("Go."))[-1].usage.cost


@pytest.mark.parametrize(("life", "price"), [("5m", 3.75), ("1h", 6)])
def test_a_streamed_cache_write_costs_what_its_lifetime_does(server, life, price):
    events = stream_of("anthropic", "Done.")
    events[-2]["usage"] = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 1000}
    server.bodies += [events]
    system = SystemMessage([{"type": "text", "text": "Long.", "cache_control": {"type": "ephemeral", "ttl": life}}])
    assert cost_of(server.anthropic(), system=system) == pytest.approx(price / 1000)


@pytest.mark.parametrize(("model", "price"), [("gemini-2.5-flash", 0.035), ("gemini-3-pro-preview", 2 * 0.014)])
def test_geminis_searches_are_charged(server, model, price):
    plain = candidate({"text": "Done."}) | {"modelVersion": model}
    grounded = json.loads(json.dumps(plain))
    grounded["candidates"][0]["groundingMetadata"] = {"webSearchQueries": ["a", "b"]}
    server.bodies += [[grounded], [plain]]
    assert cost_of(server.gemini()) - cost_of(server.gemini()) == pytest.approx(price)


def test_geminis_images_are_charged_as_images(server):
    image = candidate({"inlineData": {"mimeType": "image/png", "data": "aGk="}})
    server.bodies += [[image | {"modelVersion": "gemini-2.5-flash-image"}]]
    assert cost_of(server.gemini()) == pytest.approx((9000 * 0.3 + 1000 * 30) / 1e6)
