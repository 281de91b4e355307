"""The last changes to a sendable history: those that depend on the model which is about to read it."""

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from schemakit.engine.providers.calls import has_portable_ids, issuer_of, with_unique_ids
from schemakit.engine.providers.media import in_openais_form, is_media

_TEXT_RESULTS_ONLY = ("chat", "groq", "fireworks", "openrouter")
_OPENAIS_IMAGES_ONLY = ("responses", "mistral", "google_genai", "ollama", *_TEXT_RESULTS_ONLY)
_NO_RESPONSE_ITEMS = ("anthropic", "amazon_bedrock", "mistral", "google_genai", "ollama", *_TEXT_RESULTS_ONLY)


def in_dialect(history: list[BaseMessage], api: str, model: str) -> list[BaseMessage]:
    """The history for this model, on this API. A message that needs no change is sent as it is."""
    prompt: list[BaseMessage] = []
    ids: dict[str | None, str | None] = {}
    moved: list[str | dict[str, Any]] = []
    for message in history:
        if message.type == "tool":
            if ids or type(message.content) is not str:
                message = _result(message, api, ids, moved)
        else:
            if moved:
                prompt.append(HumanMessage(moved))
                moved = []
            if message.response_metadata and isinstance(message, AIMessage):
                message = _reply(message, api, model, ids)
        prompt.append(message)
    return [*prompt, HumanMessage(moved)] if moved else prompt


def _reply(reply: AIMessage, api: str, model: str, ids: dict[str | None, str | None]) -> AIMessage:
    """Only the model that issued an unusual id takes it back, and only the Responses API takes its own items."""
    if api in _NO_RESPONSE_ITEMS and reply.response_metadata.get("object") == "response":
        text = str(reply.text) if reply.text.strip() else "" if reply.tool_calls else "(no text)"
        reply = AIMessage(text, tool_calls=reply.tool_calls, name=reply.name, id=reply.id)
    if has_portable_ids(reply) or issuer_of(reply) == model:
        return reply
    renamed = with_unique_ids(reply, (), portable=True)
    ids.update((old["id"], new["id"]) for old, new in zip(reply.tool_calls, renamed.tool_calls, strict=True))
    return renamed


def _result(result: Any, api: str, ids: dict[str | None, str | None], moved: list[str | dict[str, Any]]) -> ToolMessage:
    """Chat Completions takes media only from the user, so there it is `moved` to a message after the results."""
    changes: dict[str, Any] = {"tool_call_id": ids[result.tool_call_id]} if result.tool_call_id in ids else {}
    if api in _OPENAIS_IMAGES_ONLY and not isinstance(result.content, str) and any(map(is_media, result.content)):
        changes["content"] = parts = [in_openais_form(part) for part in result.content]
        if api in _TEXT_RESULTS_ONLY:
            moved += [{"type": "text", "text": f"From the result of {result.name or 'the tool'}:"}]
            moved += filter(is_media, parts)
            note = {"type": "text", "text": "(The attachment follows the results.)"}
            changes["content"] = [note if is_media(part) else part for part in parts]
    changed: ToolMessage = result.model_copy(update=changes) if changes else result
    return changed
