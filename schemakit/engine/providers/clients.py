"""What an engine needs to know about chat model clients. The one module that uses their private names."""

from typing import Any

from langchain_core.runnables import Runnable, RunnableBinding, RunnableWithFallbacks
from pydantic import SecretStr

_READ_CHUNK = "_convert_chunk_to_generation_chunk"


def ready_to_stream(model: Any) -> Any:
    """The model, or a copy of OpenAI's client whose streams say all that its whole replies do.

    Given a `base_url`, that client does not ask for a stream's usage, so a budget would count nothing. And it drops
    the text of a streamed refusal, which leaves what looks like an empty reply. Only the second needs a private
    method, so usage is still counted if that is gone.
    """
    if isinstance(model, RunnableBinding):
        return model.model_copy(update={"bound": ready_to_stream(model.bound)})
    if isinstance(model, RunnableWithFallbacks):
        first, *others = map(ready_to_stream, model.runnables)
        return model.model_copy(update={"runnable": first, "fallbacks": others})
    if (read := getattr(type(model), _READ_CHUNK, None)) is None or not hasattr(model, "stream_usage"):
        return model.model_copy(update={"stream_usage": True}) if getattr(model, "stream_usage", 0) is None else model
    twin = model.model_copy(update={"stream_usage": model.stream_usage is not False})

    def read_with_refusal(chunk: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        generation = read(twin, chunk, *args, **kwargs)
        delta = (chunk.get("choices") or [{}])[0].get("delta") or {}
        if generation is not None and (refusal := delta.get("refusal")):
            generation.message.additional_kwargs.setdefault("refusal", refusal)
        return generation

    vars(twin)[_READ_CHUNK] = read_with_refusal
    return twin


def name_of_model(model: Any, default: str) -> str:
    names = (getattr(model, attribute, None) for attribute in ("model_name", "model", "model_id"))
    return next((name for name in names if isinstance(name, str)), default)


def always_streams(model: Any) -> bool:
    return any(vars(client).get("streaming") for client in layers_of(model))


def secrets_of(model: Any) -> list[SecretStr]:
    return [value for client in layers_of(model) for value in vars(client).values() if isinstance(value, SecretStr)]


def layers_of(model: Any) -> list[Any]:
    """The model with all that it wraps through `bind`, `with_retry` or `with_fallbacks`. The main client is first."""
    held = vars(model) if isinstance(model, Runnable) else {}
    inner = (held.get("bound"), held.get("runnable"), *(held.get("fallbacks") or ()))
    return [*(layer for each in inner if isinstance(each, Runnable) for layer in layers_of(each)), model]
