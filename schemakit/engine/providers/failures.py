"""Model calls that raise although the provider has answered, and so will charge for them."""

from collections.abc import Mapping
from json import JSONDecodeError
from typing import Any

from langchain_core.messages import AIMessage
from pydantic import ValidationError


def reply_behind(error: BaseException, *, has_streamed: bool) -> AIMessage | None:
    """What an error tells of the reply, for counting it. None if nothing shows that there was one."""
    if isinstance(raw := getattr(error, "raw_message", None), AIMessage):
        return raw
    if getattr(response := getattr(error, "response", None), "status_code", None) == 200:
        return _with_usage_in(_body_of(response))
    return AIMessage("") if has_streamed or isinstance(error, ValidationError | JSONDecodeError) else None


def _body_of(response: Any) -> object:
    try:
        return response.json()
    except (ValueError, RuntimeError):  # It is no JSON, or it is a stream that has been read.
        return None


def _with_usage_in(body: object) -> AIMessage:
    """An empty reply with the usage in a body of either of OpenAI's APIs. No other client's errors carry one."""
    if not (isinstance(body, Mapping) and isinstance(usage := body.get("usage"), Mapping)):
        return AIMessage("")
    sent, received = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    input, output = usage.get(f"{sent}_tokens") or 0, usage.get(f"{received}_tokens") or 0
    cached = (usage.get(f"{sent}_tokens_details") or {}).get("cached_tokens") or 0
    reasoning = (usage.get(f"{received}_tokens_details") or {}).get("reasoning_tokens") or 0
    return AIMessage(
        "",
        response_metadata={"model_name": body.get("model"), "service_tier": body.get("service_tier")},
        usage_metadata={
            "input_tokens": input,
            "output_tokens": output,
            "total_tokens": input + output,
            "input_token_details": {"cache_read": cached},
            "output_token_details": {"reasoning": reasoning},
        },
    )
