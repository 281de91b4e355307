"""Reading a model's reply, whichever provider gave it."""

from collections.abc import Sequence
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

_REASON_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_TRUNCATED = {"length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "pause_turn"}
_REFUSED = {
    *("refusal", "content_filter", "content_filtered", "guardrail_intervened"),
    *("safety", "recitation", "blocklist", "prohibited_content", "spii", "image_safety"),
}


def cut_short(reply: AIMessage) -> Literal["truncated", "refused"] | None:
    """Say why a reply is not a whole answer, if the provider reports that it is not."""
    about = reply.response_metadata
    if not about and not reply.additional_kwargs and isinstance(reply.content, str):
        return None
    reasons = {str(about[key]).lower() for key in _REASON_KEYS if key in about}
    if incomplete := about.get("incomplete_details"):
        reasons.add(str(incomplete.get("reason")))
    blocked = (about.get("prompt_feedback") or {}).get("block_reason")
    declined = reply.additional_kwargs.get("refusal") or any(b.get("type") == "refusal" for b in blocks_of(reply))
    if declined or blocked or reasons & _REFUSED:
        return "refused"
    return "truncated" if reasons & _TRUNCATED else None


def calls_of(reply: AIMessage) -> list[Any]:
    """Every call that needs a result: the well-formed ones, then those whose arguments did not parse."""
    return [*reply.tool_calls, *reply.invalid_tool_calls] if reply.invalid_tool_calls else reply.tool_calls


def blocks_of(message: BaseMessage) -> list[dict[str, Any]]:
    return [] if isinstance(message.content, str) else [b for b in message.content if isinstance(b, dict)]


def has_media(reply: AIMessage) -> bool:
    return any(block.get("type") in ("image", "image_url", "audio", "video", "file") for block in blocks_of(reply))


def last_exchange(messages: Sequence[BaseMessage]) -> tuple[AIMessage | None, list[ToolMessage]]:
    """The last reply, and the results that follow it."""
    results: list[ToolMessage] = []
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            return message, results[::-1]
        if isinstance(message, ToolMessage):
            results.append(message)
    return None, []


def open_calls(messages: Sequence[BaseMessage]) -> list[Any]:
    """The calls of the last reply that have no result yet."""
    reply, results = last_exchange(messages)
    answered = {result.tool_call_id for result in results}
    return [call for call in calls_of(reply) if call["id"] not in answered] if reply else []
