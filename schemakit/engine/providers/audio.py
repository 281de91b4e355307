"""Gemini's counts of audio tokens, which cost more than text. Google's SDK has them, and LangChain drops them."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from inspect import isawaitable
from typing import Any

from langchain_core.messages import AIMessage


class AudioTokens:
    """The audio in the latest response that one client got."""

    def __init__(self) -> None:
        self._usage: Any = None

    def watching(self, model: Any) -> Any:
        """The model, or a copy of Gemini's whose responses pass through here."""
        sdk = getattr(model, "__dict__", {}).get("client")
        if not type(sdk).__module__.startswith("google.genai."):
            return model
        return model.model_copy(update={"client": _Watched(sdk, self._seen)})

    def added_to(self, reply: AIMessage) -> AIMessage:
        usage, self._usage = self._usage, None
        if usage is None or not reply.usage_metadata:
            return reply
        sent = {
            "audio": _audio_in(usage.prompt_tokens_details) + _audio_in(usage.tool_use_prompt_tokens_details),
            "cache_read_audio": _audio_in(usage.cache_tokens_details),
        }
        received = {"audio": _audio_in(usage.candidates_tokens_details)}
        tokens = dict[str, Any](reply.usage_metadata)
        for name, counts in (("input_token_details", sent), ("output_token_details", received)):
            if counts["audio"]:
                tokens[name] = counts | tokens.get(name, {})
        return reply.model_copy(update={"usage_metadata": tokens})

    def _seen(self, result: Any) -> Any:
        """A result is a response or a stream of them, and either may have to be awaited."""
        if isawaitable(result):
            return self._awaited(result)
        if isinstance(result, Iterator):
            return (self._seen(response) for response in result)
        if isinstance(result, AsyncIterator):
            return (self._seen(response) async for response in result)
        self._usage = result.usage_metadata or self._usage
        return result

    async def _awaited(self, result: Awaitable[object]) -> object:
        return self._seen(await result)


class _Watched:
    """The SDK's client, or a part of it, with what it generates shown to `seen`."""

    def __init__(self, part: object, seen: Callable[[object], object]) -> None:
        self._part, self._seen = part, seen

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_part"), name)
        if name in ("generate_content", "generate_content_stream"):
            return lambda *args, **kwargs: self._seen(found(*args, **kwargs))
        return _Watched(found, self._seen) if name in ("aio", "models") else found


def _audio_in(counts: Any) -> int:
    return sum(each.token_count or 0 for each in counts or () if each.modality == "AUDIO")
