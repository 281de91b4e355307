"""Reading a model's reply, whichever provider gave it."""

import logging
import re
from collections.abc import Sequence
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

log = logging.getLogger("schemakit")

_NORMALISED = "normalized_finish_reason"
_REASON_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_GIVE_REASONS = ("chat", "responses", "openai", "azure", "anthropic", "google_genai", "amazon_bedrock", "mistral")
_MAY_OMIT_REASON = (None, "bedrock")
"""A reply that a patch or a seeded cache made up, and `ChatBedrock`, which reads the reasons of only some models."""

# A server may repeat its reason in a stream, or send "null" as text before it. LangChain then joins them.
_is_finished = re.compile(
    r"(null)*(stop|stop_sequence|stop_criteria_met|end|end_turn|endoftext|eos|eos_token|finish|finished|complete"
    r"|completed|normal|tool_calls?|tool_use|function_call)+"
).fullmatch
_is_refused = re.compile(r"refusal|content_filter|guardrail|safety|recitation|blocklist|prohibited|spii").search
_ANSWERS_WITHOUT_TEXT = {
    *("image", "image_url", "image_generation_call", "audio", "video", "file", "media"),
    *("mcp_approval_request", "computer_call", "apply_patch_call"),
}


def cut_short(reply: AIMessage) -> Literal["truncated", "refused"] | None:
    """Say why a reply is not a whole answer. If its provider gives a reason, that must be one for having finished."""
    about = reply.response_metadata
    if not about and not reply.additional_kwargs and isinstance(reply.content, str):
        return None
    normalised = str(about.get(_NORMALISED) or "")
    reasons = [str(about[key]).lower() for key in _REASON_KEYS if about.get(key)]
    if incomplete := about.get("incomplete_details"):
        reasons.append(str(incomplete.get("reason")))
    blocked = (about.get("prompt_feedback") or {}).get("block_reason")
    declined = reply.additional_kwargs.get("refusal") or any(b.get("type") == "refusal" for b in blocks_of(reply))
    if declined or blocked or any(map(_is_refused, [normalised, *reasons])):
        return "refused"
    if normalised and ("other" not in normalised or not reasons):  # `other` is any that the client does not know.
        reasons = [normalised]
    return None if all(map(_is_finished, reasons)) else "truncated"


def marked_if_unfinished(reply: AIMessage, api: str) -> AIMessage:
    """A reply that lacks the reason for stopping which its provider should give has been cut, though no error says so.

    A model that has no such notion, such as a fake, names no provider that we know and has no `finish_reason` key.
    """
    about = reply.response_metadata
    is_due = "finish_reason" in about or (api in _GIVE_REASONS and about.get("model_provider") not in _MAY_OMIT_REASON)
    if not is_due or _gives_reason(reply):
        return reply
    log.warning(
        "a reply gives no reason for stopping, so it counts as truncated. "
        "If this server never gives one, set require_finish_signal=False on the model."
    )
    return _with_reason(reply, "other")


def ending_as(source: AIMessage, reply: AIMessage) -> AIMessage:
    """A reply that was made from another is as cut as that, unless it gives a reason for stopping of its own."""
    if _gives_reason(reply) or not (cut := cut_short(source)):
        return reply
    return _with_reason(reply, "content_filter" if cut == "refused" else "other")


def _gives_reason(reply: AIMessage) -> bool:
    about = reply.response_metadata
    return any(map(about.get, (_NORMALISED, *_REASON_KEYS))) or about.get("status") == "completed"


def _with_reason(reply: AIMessage, reason: str) -> AIMessage:
    return reply.model_copy(update={"response_metadata": {**reply.response_metadata, _NORMALISED: reason}})


def is_suspended(reply: BaseMessage) -> bool:
    """Whether the provider has paused a long turn, which it continues when it is sent the reply back."""
    about = reply.response_metadata
    return about.get("finish_state") == "suspended" or about.get("stop_reason") == "pause_turn"


def answer_in(reply: AIMessage) -> str:
    """A reply's text without its commentary, which is what a model says of its work on the way to an answer."""
    if isinstance(reply.content, str):
        audio = reply.additional_kwargs.get("audio")  # Gemini's is bytes, with no transcript.
        return reply.content or str((isinstance(audio, dict) and audio.get("transcript")) or "")
    return str(AIMessage([part for part in reply.content if not is_commentary(part)]).text)


def is_commentary(part: str | dict[str, Any]) -> bool:
    return isinstance(part, dict) and (part.get("phase") or (part.get("extras") or {}).get("phase")) == "commentary"


def is_empty(reply: AIMessage) -> bool:
    """Whether a reply has no call, no answer, no media and no request for the user."""
    if calls_of(reply) or answer_in(reply).strip() or reply.additional_kwargs.keys() & {"audio", "images"}:
        return False
    blocks = (*blocks_of(reply), *reply.additional_kwargs.get("tool_outputs", ()))
    own = (block["value"] if block.get("type") == "non_standard" else block for block in blocks)
    return not any(block.get("type") in _ANSWERS_WITHOUT_TEXT for block in own)


def calls_of(reply: AIMessage) -> list[Any]:
    """Every call that needs a result: the well-formed ones, then those whose arguments did not parse."""
    return [*reply.tool_calls, *reply.invalid_tool_calls] if reply.invalid_tool_calls else reply.tool_calls


def blocks_of(message: BaseMessage) -> list[dict[str, Any]]:
    return [] if isinstance(message.content, str) else [b for b in message.content if isinstance(b, dict)]


def last_exchange(messages: Sequence[BaseMessage]) -> tuple[AIMessage | None, list[ToolMessage]]:
    """The last reply, and the results that follow it."""
    results: list[ToolMessage] = []
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            return message, results[::-1]
        if isinstance(message, ToolMessage):
            results.append(message)
    return None, []


def unanswered_ids(messages: Sequence[BaseMessage]) -> set[str]:
    """The ids of the calls, in any reply, that have no result."""
    asked = {call["id"] for message in messages if isinstance(message, AIMessage) for call in calls_of(message)}
    return asked - {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}


def open_calls(messages: Sequence[BaseMessage]) -> list[Any]:
    """The calls of the last reply that have no result yet."""
    reply, results = last_exchange(messages)
    answered = {result.tool_call_id for result in results}
    return [call for call in calls_of(reply) if call["id"] not in answered] if reply else []
