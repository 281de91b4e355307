"""What model and tool calls have used."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import add, itemgetter, sub
from typing import Any

from langchain_core.messages import AIMessage
from pydantic import BaseModel, ConfigDict


class Usage(BaseModel):
    """Counts of tokens, calls and cost. Two of them can be added or subtracted."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    input_tokens: int = 0
    """The tokens that were sent."""
    output_tokens: int = 0
    """The tokens that were generated."""
    cached_tokens: int = 0
    """The part of the input that was read from the provider's cache."""
    reasoning_tokens: int = 0
    """The part of the output that was reasoning."""
    total_tokens: int = 0
    """Input and output together."""
    model_calls: int = 0
    """The calls of models."""
    tool_calls: int = 0
    """The tool calls that a model asked for."""
    cost: float = 0.0
    """In US dollars. Zero unless a plugin prices the calls, as `Budget(cost=...)` does."""

    @classmethod
    def of(cls, reply: AIMessage) -> Usage:
        """Count one model call.

        Args:
            reply: The reply that it gave.

        Returns:
            Its usage. A reply from LangChain's cache has no tokens.
        """
        calls = len(reply.tool_calls) + len(reply.invalid_tool_calls)
        tokens = reply.usage_metadata
        if not tokens or is_from_cache(reply):
            return cls(model_calls=1, tool_calls=calls)
        return cls(
            input_tokens=tokens["input_tokens"],
            output_tokens=tokens["output_tokens"],
            cached_tokens=detail_of(tokens.get("input_token_details"), "cache_read"),
            reasoning_tokens=detail_of(tokens.get("output_token_details"), "reasoning"),
            total_tokens=tokens["total_tokens"],
            model_calls=1,
            tool_calls=calls,
        )

    @property
    def tool_calls_per_turn(self) -> float:
        """The mean number of tool calls in a reply."""
        return self.tool_calls / self.model_calls if self.model_calls else 0.0

    def __add__(self, other: Usage) -> Usage:
        return self._with(other, add)

    def __sub__(self, other: Usage) -> Usage:
        return self._with(other, sub)

    def _with(self, other: Usage, operation: Callable[[Any, Any], Any]) -> Usage:
        counts = map(operation, _counts(self.__dict__), _counts(other.__dict__))
        return Usage(**dict(zip(_NAMES, counts, strict=True)))


_NAMES = tuple(Usage.model_fields)
_counts = itemgetter(*_NAMES)


def is_from_cache(reply: AIMessage) -> bool:
    """Whether LangChain's cache gave the reply, so that no provider was asked."""
    return reply.usage_metadata is not None and reply.usage_metadata.get("total_cost") == 0


def detail_of(details: Mapping[str, Any] | None, name: str) -> int:
    """One count among a reply's tokens. OpenAI's client puts the service tier before its name."""
    return (details.get(name) or details.get(f"priority_{name}") or details.get(f"flex_{name}") or 0) if details else 0
