"""Gemini's counts of audio tokens, which cost more than text. Google's SDK has them, and LangChain drops them."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from inspect import isawaitable
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult


def with_audio_counted(model: Any) -> Any:
    """The model, or a copy of Gemini's whose replies say how many of their tokens are audio."""
    sdk = vars(model).get("client")
    if not type(sdk).__module__.startswith("google.genai."):
        return model
    audio, callbacks = _AudioTokens(), getattr(model.callbacks, "handlers", model.callbacks) or ()
    return model.model_copy(update={"client": _Watched(sdk, audio.seen), "callbacks": [audio, *callbacks]})


class _AudioTokens(BaseCallbackHandler):
    """A callback that adds the audio in one client's latest response to its reply, before that is priced."""

    run_inline = True

    def __init__(self) -> None:
        self._usage: Any = None

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        usage, self._usage = self._usage, None
        reply: Any = next((getattr(each, "message", None) for each in response.generations[0]), None)
        if usage is None or not getattr(reply, "usage_metadata", None):
            return
        sent = {
            "audio": _audio_in(usage.prompt_tokens_details) + _audio_in(usage.tool_use_prompt_tokens_details),
            "cache_read_audio": _audio_in(usage.cache_tokens_details),
        }
        received = {"audio": _audio_in(usage.candidates_tokens_details)}
        tokens = dict[str, Any](reply.usage_metadata)
        for name, counts in (("input_token_details", sent), ("output_token_details", received)):
            if counts["audio"]:
                tokens[name] = counts | tokens.get(name, {})
        reply.usage_metadata = tokens

    def seen(self, result: Any) -> Any:
        """A result is a response or a stream of them, and either may have to be awaited."""
        if isawaitable(result):
            return self._awaited(result)
        if isinstance(result, Iterator):
            return (self.seen(response) for response in result)
        if isinstance(result, AsyncIterator):
            return (self.seen(response) async for response in result)
        self._usage = result.usage_metadata or self._usage
        return result

    async def _awaited(self, result: Awaitable[object]) -> object:
        return self.seen(await result)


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
