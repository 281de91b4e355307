"""The last changes to a sendable history: those that depend on the model which is about to read it."""

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from schemakit.engine.providers.calls import has_portable_ids, issuer_of, with_unique_ids
from schemakit.engine.providers.history import CONTINUE
from schemakit.engine.providers.media import in_openais_form, is_media
from schemakit.engine.providers.replies import is_suspended

_TEXT_RESULTS_ONLY = ("chat", "groq", "fireworks", "openrouter")
_OPENAIS_IMAGES_ONLY = ("responses", "mistral", "google_genai", "ollama", *_TEXT_RESULTS_ONLY)
_CLAUDES_APIS = ("anthropic", "amazon_bedrock")
_KNOWN_APIS = (*_CLAUDES_APIS, *_OPENAIS_IMAGES_ONLY)
_API_OF_PROVIDER = {
    "anthropic": "anthropic",
    "bedrock": "amazon_bedrock",
    "bedrock_converse": "amazon_bedrock",
    "google_genai": "google_genai",
    "mistralai": "mistral",
}
"""By the `model_provider` of a reply that may hold blocks of that API's own."""


def in_dialect(history: list[BaseMessage], api: str, model: str, *, has_tools: bool) -> list[BaseMessage]:
    """The history for this model, on this API. A message that needs no change is sent as it is."""
    # With no tools on offer, Bedrock's client writes each result as text, and drops the rest of it.
    moves_media = api in _TEXT_RESULTS_ONLY or (api == "amazon_bedrock" and not has_tools)
    prompt: list[BaseMessage] = []
    ids: dict[str | None, str | None] = {}
    moved: list[str | dict[str, Any]] = []
    for message in history:
        if message.type == "tool":
            if ids or type(message.content) is not str:
                message = _result(message, api, ids, moved if moves_media else None)
        else:
            if moved:
                prompt.append(HumanMessage(moved))
                moved = []
            if message.response_metadata and isinstance(message, AIMessage):
                stored, message = message, _reply(message, api, model, ids)
                if message is not stored and _is_left_hanging(stored, message):
                    prompt.append(message)
                    message = CONTINUE
        prompt.append(message)
    return [*prompt, HumanMessage(moved)] if moved else prompt


def _reply(reply: AIMessage, api: str, model: str, ids: dict[str | None, str | None]) -> AIMessage:
    """Only the model that issued an unusual id takes it back, and only an API itself takes its own blocks."""
    if api in _KNOWN_APIS and _api_of_blocks(reply) not in (None, api):
        text = str(reply.text) if reply.text.strip() else "" if reply.tool_calls else "(no text)"
        thinking = _claudes_thinking(reply) if api in _CLAUDES_APIS and "claude" in model else []
        content = [*thinking, *([{"type": "text", "text": text}] if text else ())] if thinking else text
        reply = AIMessage(content, tool_calls=reply.tool_calls, name=reply.name, id=reply.id)
    if has_portable_ids(reply) or issuer_of(reply) == model:
        return reply
    renamed = with_unique_ids(reply, (), portable=True)
    ids.update((old["id"], new["id"]) for old, new in zip(reply.tool_calls, renamed.tool_calls, strict=True))
    return renamed


def _is_left_hanging(stored: AIMessage, sent: AIMessage) -> bool:
    """Only its own API goes on from a suspended reply. Any other needs a result or a user's message after it."""
    return is_suspended(stored) and not is_suspended(sent) and not sent.tool_calls


def _api_of_blocks(reply: AIMessage) -> str | None:
    about = reply.response_metadata
    if about.get("object") == "response":
        return "responses"
    is_plain = isinstance(reply.content, str) and not is_suspended(reply)
    return None if is_plain else _API_OF_PROVIDER.get(about.get("model_provider", ""))


def _claudes_thinking(reply: AIMessage) -> list[str | dict[str, Any]]:
    """Claude needs its signed thinking back, whoever hosts it."""
    blocks: list[Any] = reply.content_blocks if "claude" in (issuer_of(reply) or "") else []
    return [
        {"type": "thinking", "thinking": block.get("reasoning", ""), "signature": signature}
        for block in blocks
        if block["type"] == "reasoning" and (signature := block.get("extras", {}).get("signature"))
    ]


def _result(
    result: Any, api: str, ids: dict[str | None, str | None], moved: list[str | dict[str, Any]] | None
) -> ToolMessage:
    """Where only the user may send media, as in Chat Completions, it is `moved` to a message after the results."""
    changes: dict[str, Any] = {"tool_call_id": ids[result.tool_call_id]} if result.tool_call_id in ids else {}
    if not isinstance(parts := result.content, str) and any(map(is_media, parts)):
        if api in _OPENAIS_IMAGES_ONLY:
            changes["content"] = parts = [in_openais_form(part) for part in parts]
        if moved is not None:
            moved += [{"type": "text", "text": f"From the result of {result.name or 'the tool'}:"}]
            moved += filter(is_media, parts)
            note = {"type": "text", "text": "(The attachment follows the results.)"}
            changes["content"] = [note if is_media(part) else part for part in parts]
    changed: ToolMessage = result.model_copy(update=changes) if changes else result
    return changed
