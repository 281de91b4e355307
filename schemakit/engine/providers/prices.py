"""What a reply cost, by the table in `genai-prices`. That comes with the package, and nothing here fetches a newer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from schemakit.engine.providers.clients import address_of, name_of_model, provider_of
from schemakit.engine.providers.replies import blocks_of
from schemakit.engine.usage import Usage, detail_of

CHARACTERS_PER_TOKEN = 4
_TIERS = ("priority", "flex")
_HOSTS_WITH_OWN_IDS = ("aws", "groq")
_SEARCHES = {"web_searches": ("web_search_call", "web_search"), "storage_searches": ("file_search_call", "file_search")}


def model_name(client: object) -> str:
    return name_of_model(client, type(client).__name__).removeprefix("models/")


def names_of(client: object, reply: AIMessage) -> list[str]:
    """The model that the reply says it came from, then the one that was asked for."""
    names = (reply.response_metadata.get("model_name"), getattr(client, "base_model_id", None), model_name(client))
    return list(dict.fromkeys(name.removeprefix("models/") for name in names if isinstance(name, str) and name))


def listed_cost(client: object, reply: AIMessage, usage: Usage, prompt: Sequence[BaseMessage]) -> float | None:
    """In US dollars, or None if the table does not have the model."""
    import genai_prices

    used, terms = genai_prices.Usage(**_amounts(reply, usage, prompt)), _terms(client, reply)
    for name, seller in product(names_of(client, reply), _sellers(client, reply)):
        with suppress(LookupError):
            return float(genai_prices.calc_price(used, name, price_context=terms, **seller).total_price)
    return None


def _sellers(client: object, reply: AIMessage) -> Iterator[dict[str, Any]]:
    """Ways to find whose prices apply, the surest first. With none given, the table goes by the model's name."""
    if address := address_of(client):
        yield {"provider_api_url": address}
    for provider in filter(None, (provider_of(client), reply.response_metadata.get("model_provider"))):
        yield {"provider_id": provider}
    yield {}
    yield from ({"provider_id": host} for host in _HOSTS_WITH_OWN_IDS)


def _amounts(reply: AIMessage, usage: Usage, prompt: Sequence[BaseMessage]) -> dict[str, int]:
    """From LangChain's counts, since a streamed reply lacks the provider's own."""
    tokens: Mapping[str, Any] = reply.usage_metadata or {}
    sent, received = tokens.get("input_token_details"), tokens.get("output_token_details")
    brief, lasting = (detail_of(sent, f"ephemeral_{life}_input_tokens") for life in ("5m", "1h"))
    written, audio = max(brief + lasting, detail_of(sent, "cache_creation")), detail_of(sent, "audio")
    if written and not (brief or lasting) and _caches_for_an_hour(prompt):  # A stream does not say for how long.
        lasting = written
    total = max(usage.input_tokens, usage.cached_tokens + written, audio)
    cached_audio = max(detail_of(sent, "cache_read_audio"), usage.cached_tokens + written + audio - total)
    amounts = {
        "input_tokens": total,
        "cache_read_tokens": usage.cached_tokens,
        "cache_write_tokens": written,
        "cache_write_5m_tokens": brief,
        "cache_write_1h_tokens": lasting,
        "input_audio_tokens": audio,
        "cache_audio_read_tokens": min(usage.cached_tokens, cached_audio),
        "output_tokens": usage.output_tokens,
        "output_reasoning_tokens": min(usage.reasoning_tokens, usage.output_tokens),
        "output_audio_tokens": detail_of(received, "audio"),
    }
    for unit, names in _SEARCHES.items():
        amounts[unit] = sum(_server_tool_of(block) in names for block in blocks_of(reply))
    if counted := _own_usage(reply).get("server_tool_use"):
        amounts["web_searches"] = counted.get("web_search_requests") or 0
    return amounts | _geminis_amounts(reply, usage)


def _caches_for_an_hour(prompt: Sequence[BaseMessage]) -> bool:
    marks = (block.get("cache_control") or block.get("cachePoint") for each in prompt for block in blocks_of(each))
    return any(mark and mark.get("ttl") == "1h" for mark in marks)


def _geminis_amounts(reply: AIMessage, usage: Usage) -> dict[str, int]:
    """Its client counts neither searches nor the tokens of images, which are taken to be all that is not text."""
    about, amounts = reply.response_metadata, {}
    if queries := set((about.get("grounding_metadata") or {}).get("web_search_queries") or ()):
        is_by_prompt = "gemini-2" in str(about.get("model_name"))  # Later models are billed for each query.
        amounts["web_searches"] = 1 if is_by_prompt else len(queries)
    has_image = any(block.get("type") in ("image", "image_url") for block in blocks_of(reply))
    if has_image and about.get("model_provider") == "google_genai":
        text = len(reply.text) // CHARACTERS_PER_TOKEN
        amounts["output_image_tokens"] = max(0, usage.output_tokens - usage.reasoning_tokens - text)
    return amounts


def _server_tool_of(block: Mapping[str, Any]) -> object:
    return block.get("name") if block.get("type") in ("server_tool_use", "server_tool_call") else block.get("type")


def _terms(client: object, reply: AIMessage) -> dict[str, str]:
    """The tier and the speed that the reply was served at."""
    about, tokens = reply.response_metadata, dict[str, Any](reply.usage_metadata or {})
    tier = next((tier for tier in _TIERS if tier in (tokens.get("input_token_details") or ())), None)
    terms = {
        "service_tier": tier or about.get("service_tier") or (about.get("serviceTier") or {}).get("type"),
        "speed": _own_usage(reply).get("speed") or getattr(client, "speed", None),
    }
    return {name: value for name, value in terms.items() if isinstance(value, str)}


def _own_usage(reply: AIMessage) -> Mapping[str, Any]:
    usage = reply.response_metadata.get("usage")
    return usage if isinstance(usage, Mapping) else {}
