"""What an engine needs to know about particular chat model clients."""

from __future__ import annotations

from typing import Any

from langchain_core.runnables import RunnableBinding, RunnableWithFallbacks
from pydantic import SecretStr

_READ_CHUNK = "_convert_chunk_to_generation_chunk"


def ready_to_stream(model: Any) -> Any:
    """The model, or a copy of OpenAI's client whose streams say all that its whole replies do.

    Given a `base_url`, that client does not ask for a stream's usage, so a budget would count nothing. And it drops
    the text of a streamed refusal, which leaves what looks like an empty reply.
    """
    if isinstance(model, RunnableBinding):
        return model.model_copy(update={"bound": ready_to_stream(model.bound)})
    if isinstance(model, RunnableWithFallbacks):
        first, *others = map(ready_to_stream, model.runnables)
        return model.model_copy(update={"runnable": first, "fallbacks": others})
    if (read := getattr(type(model), _READ_CHUNK, None)) is None or not hasattr(model, "stream_usage"):
        return model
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
    return any(vars(client).get("streaming") for client in _clients_in(model))


def secrets_of(model: Any) -> list[SecretStr]:
    return [value for client in _clients_in(model) for value in vars(client).values() if isinstance(value, SecretStr)]


def _clients_in(model: Any) -> list[Any]:
    """The model, or those that it wraps through `bind`, `with_retry` or `with_fallbacks`."""
    held = vars(model)
    if "bound" in held:
        return _clients_in(held["bound"])
    if "fallbacks" in held and "runnable" in held:
        return [client for each in (held["runnable"], *held["fallbacks"]) for client in _clients_in(each)]
    return [model]
