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


def secrets_of(model: Any) -> list[SecretStr]:
    """A client's keys, also if it is wrapped by `bind` or `with_fallbacks`."""
    held = getattr(model, "__dict__", {})
    inner = [each for each in (held.get("bound"), held.get("runnable"), *(held.get("fallbacks") or ())) if each]
    own = [value for value in held.values() if isinstance(value, SecretStr)]
    return own + [secret for each in inner for secret in secrets_of(each)]
