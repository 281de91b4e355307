"""A budget's charge against what genai-prices makes of the provider's own body."""

import genai_prices
import pytest
from langchain_core.caches import InMemoryCache

from schemakit import Agent, Engine, SchemaError
from schemakit.plugins import Budget
from schemakit.testing import ScriptedModel, check_agent
from tests.providers import mock
from tests.providers.playback import CLAUDE, SAYING, candidate, completion, conversation, message, output_text, response


def cost_of(model, **options):
    return Agent(Engine(model), plugins=[Budget(cost=100, **options)]).run("Go.").usage.cost


def listed(body, provider, flavor="default", model=None, **terms):
    found = genai_prices.extract_usage(body, provider_id=provider, api_flavor=flavor)
    price = genai_prices.calc_price(found.usage, model or found.model.id, provider_id=provider, price_context=terms)
    return pytest.approx(float(price.total_price))


CACHED = {"prompt_tokens_details": {"cached_tokens": 6000}, "completion_tokens_details": {"reasoning_tokens": 300}}
AUDIO = {"prompt_tokens_details": {"audio_tokens": 6000}, "completion_tokens_details": {"audio_tokens": 300}}


@pytest.mark.parametrize(
    ("model", "usage", "tier"),
    [
        ("gpt-5.5", CACHED, "priority"),
        ("gpt-5.5", CACHED, "flex"),
        ("gpt-5.5", CACHED, "default"),
        ("gpt-audio", AUDIO, "default"),
    ],
)
def test_openais_tiers_and_audio(server, model, usage, tier):
    server.bodies += [body := completion(model=model, usage=usage, service_tier=tier)]
    assert cost_of(server.chat(model, use_responses_api=False)) == listed(body, "openai", "chat", service_tier=tier)


@pytest.mark.parametrize(
    "usage",
    [
        {"cache_creation_input_tokens": 5000, "cache_read_input_tokens": 700},
        {
            "cache_creation_input_tokens": 5000,
            "cache_creation": {"ephemeral_5m_input_tokens": 1000, "ephemeral_1h_input_tokens": 4000},
        },
        {"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 0}},
    ],
)
def test_anthropics_cache_writes_and_searches(server, usage):
    server.bodies += [body := message("Done.", **usage)]
    assert cost_of(server.anthropic()) == listed(body, "anthropic")


def test_a_search_of_the_responses_api(server):
    search = {
        "type": "web_search_call",
        "id": "ws_1",
        "status": "completed",
        "action": {"type": "search", "query": "x"},
    }
    server.bodies += [response(output_text("Done.")), response(search, output_text("Done."))]
    plain, searched = (cost_of(server.responses()) for _ in range(2))
    assert searched - plain == pytest.approx(
        float(genai_prices.calc_price(genai_prices.Usage(web_searches=1), "gpt-5").total_price)
    )
    assert searched > plain


def test_bedrocks_and_geminis_models(server):
    bedrock, gemini = conversation({"text": "Done."}, cacheWriteInputTokens=4000), SAYING["gemini"]("Done.")
    server.bodies += [bedrock, gemini]
    assert cost_of(server.bedrock()) == listed(bedrock, "aws", model=f"us.anthropic.{CLAUDE}")
    assert cost_of(server.gemini()) == listed(gemini, "google", model="gemini-2.5-flash")


def test_groqs_ids(server):
    server.bodies += [body := completion(model="openai/gpt-oss-120b")]
    assert cost_of(server.chat("openai/gpt-oss-120b")) == listed(body, "groq")


def test_a_twin_has_the_price_that_its_models_provider_asks():
    model = ScriptedModel(model_name="meta-llama/llama-3.3-70b-instruct", metadata={"ls_provider": "openrouter"})
    check_agent(Agent(Engine(model), plugins=[Budget(cost=1)]), lambda state: state.usage.cost > 0, max_examples=1)


def test_the_model_that_answered_is_charged(provider, run):
    provider.script += [mock.Failure(), mock.Reply("Done.", usage=mock.Usage(9000, 1000))] * 2
    model = provider.openai(model="gpt-4o-mini").with_fallbacks([provider.anthropic()])
    for prices, cost in (({}, listed(message(), "anthropic")), ({CLAUDE: (1, 2), "gpt-4o-mini": (0, 0)}, 0.011)):
        assert run(Agent(Engine(model), plugins=[Budget(cost=1, prices=prices)]), "Go.").usage.cost == cost


def test_a_fallback_with_no_price_is_refused_when_the_agent_is_built(server):
    with pytest.raises(SchemaError, match="no price for the model 'homemade'"):
        cost_of(server.chat().with_fallbacks([server.chat("homemade")]))


def test_a_cache_hit_costs_nothing(server):
    server.bodies += [body := completion()]
    model = server.chat(cache=InMemoryCache())
    assert [cost_of(model), cost_of(model)] == [listed(body, "openai", "chat"), 0]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("cached", [0, 2000])
def test_geminis_audio(server, drive, streams, cached):
    def split(text, audio):
        return [{"modality": "TEXT", "tokenCount": text}, {"modality": "AUDIO", "tokenCount": audio}]

    body = candidate({"text": "Done."}) | {"modelVersion": "gemini-3-flash-preview"}
    body["usageMetadata"] |= {"promptTokensDetails": split(3000, 6000), "cachedContentTokenCount": cached}
    body["usageMetadata"] |= {"cacheTokensDetails": split(cached // 2, cached // 2)}
    server.bodies += [[candidate({"text": "So. "}, None), body] if streams else body, SAYING["gemini"]("Done.")]
    agent = drive(Agent(Engine(server.gemini()), plugins=[Budget(cost=100)]))
    assert (agent.stream("Go.")[-1] if streams else agent.run("Go.")).usage.cost == listed(body, "google")
    assert agent.run("Go.").usage.cost == listed(SAYING["gemini"]("Done."), "google", model="gemini-2.5-flash")
