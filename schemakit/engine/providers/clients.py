"""What an engine needs to know about chat model clients. The one module that uses their private names."""

from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.configurable import DynamicRunnable
from pydantic import SecretStr

_READ_CHUNK = "_convert_chunk_to_generation_chunk"
_SHORTEST_KEY = 8
_ADDRESSES = ("openai_api_base", "azure_endpoint", "anthropic_api_url", "base_url", "endpoint")


def ready_to_stream(model: Any) -> Any:
    """The client, or a copy of OpenAI's whose streams say all that its whole replies do.

    Given a `base_url`, that client does not ask for a stream's usage, so a budget would count nothing. And it drops
    the text of a streamed refusal, which leaves what looks like an empty reply. Only the second needs a private
    method, so usage is still counted if that is gone.
    """
    if (read := getattr(model, _READ_CHUNK, None)) is None or not hasattr(model, "stream_usage"):
        return model.model_copy(update={"stream_usage": True}) if getattr(model, "stream_usage", 0) is None else model
    twin = model.model_copy(update={"stream_usage": model.stream_usage is not False})

    def read_with_refusal(chunk: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        generation = read(chunk, *args, **kwargs)
        delta = (chunk.get("choices") or [{}])[0].get("delta") or {}
        if generation is not None and (refusal := delta.get("refusal")):
            generation.message.additional_kwargs.setdefault("refusal", refusal)
        return generation

    vars(twin)[_READ_CHUNK] = read_with_refusal
    if twin.output_version == "v0":
        _keep_phases(twin)
    return twin


def _keep_phases(twin: Any) -> None:
    """A stream in the form "v0" does not say which text is commentary. One that is converted to that form does."""
    from langchain_openai.chat_models._compat import _convert_to_v03_ai_message

    newer = twin.model_copy(update={"output_version": None})  # The default form, which forces neither API.

    def converted(chunk: Any, seen: set[str]) -> Any:
        seen.update(_convert_to_v03_ai_message(chunk.message, has_reasoning="reasoning" in seen).additional_kwargs)
        return chunk

    def stream(*args: Any, **kwargs: Any) -> Iterator[object]:
        seen: set[str] = set()
        return (converted(chunk, seen) for chunk in newer._stream(*args, **kwargs))

    def astream(*args: Any, **kwargs: Any) -> AsyncIterator[object]:
        seen: set[str] = set()
        return (converted(chunk, seen) async for chunk in newer._astream(*args, **kwargs))

    vars(twin).update(_stream=stream, _astream=astream)


def is_configurable(model: object) -> bool:
    """Whether a run's config picks the client, as after `configurable_fields` or `init_chat_model()`."""
    return isinstance(model, DynamicRunnable) or type(model).__name__ == "_ConfigurableModel"


def configured(model: Any, config: RunnableConfig | None) -> tuple[Runnable[Any, Any], RunnableConfig | None]:
    return model.prepare(config) if isinstance(model, DynamicRunnable) else (model._model(config), config)


def api_of(client: Any, options: Mapping[str, object]) -> str:
    """`chat` or `responses` for OpenAI's two APIs, between which its client picks by itself. Else the provider."""
    if hasattr(type(client), "_use_responses_api"):
        return "responses" if client._use_responses_api({**client.model_kwargs, **options}) else "chat"
    return provider_of(client)


def provider_of(client: Any) -> str:
    """The provider's name as LangChain gives it to tracers."""
    about = getattr(client, "metadata", None) or {}
    if "ls_provider" not in about and hasattr(client, "_get_ls_params"):
        about = client._get_ls_params()
    return str(about.get("ls_provider", ""))


def address_of(client: Any) -> str | None:
    held = {**(getattr(client, "metadata", None) or {}), **getattr(client, "__dict__", {})}
    return next((address for name in _ADDRESSES if isinstance(address := held.get(name), str)), None)


def name_of_model(model: Any, default: str) -> str:
    names = (getattr(model, attribute, None) for attribute in ("model_name", "model", "model_id"))
    return next((name for name in names if isinstance(name, str)), default)


def may_stream(model: Any) -> bool:
    """Whether the model's own settings or callbacks could make it stream."""
    return any(
        held.get("streaming") or held.get("callbacks") or held.keys() & {"config", "_default_config"}
        for held in map(vars, layers_of(model))
    )


def secrets_of(model: Any) -> list[SecretStr]:
    """Its keys, without a stand-in such as "x" or "ollama", which a local server takes and any text may hold."""
    held = (value for client in layers_of(model) for value in vars(client).values())
    return [value for value in held if isinstance(value, SecretStr) and len(value) >= _SHORTEST_KEY]


def clients_of(model: Any) -> list[Any]:
    """Each client that may answer for the model: the main one, then its fallbacks."""
    return [layer for layer in layers_of(model) if len(layers_of(layer)) == 1]


def layers_of(model: Any) -> list[Any]:
    """The model with all that it wraps through `bind`, `with_retry` or `with_fallbacks`. The main client is first."""
    held = getattr(model, "__dict__", {})
    if held.keys().isdisjoint(("bound", "runnable")) or not isinstance(model, Runnable):
        return [model]
    inner = (held.get("bound"), held.get("runnable"), *(held.get("fallbacks") or ()))
    return [*(layer for each in inner if isinstance(each, Runnable) for layer in layers_of(each)), model]
