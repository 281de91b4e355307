"""Content blocks in a tool's result: telling them from data, and the forms that an image comes in."""

import re
from base64 import b64encode
from typing import Any

_MEDIA = ("image", "image_url", "audio", "video", "file")
_ANY_BLOCK: dict[str, Any] = {"type": str, "id": str, "index": int | str, "extras": dict, "cache_control": dict}
_ABOUT_MEDIA = {"mime_type": str, "filename": str, "detail": str, "metadata": dict, "source_type": str}
_ABOUT_DOCUMENT = {"title": str, "context": str, "citations": dict}
_FORMS: list[tuple[tuple[str, ...], dict[str, Any], dict[str, Any]]] = [
    (("text",), {"text": str}, {"annotations": list, "citations": list}),
    (("image_url",), {"image_url": dict | str}, {}),
    *((_MEDIA, {key: str}, _ABOUT_MEDIA) for key in ("url", "base64", "file_id")),
    (_MEDIA, {"source_type": str}, {"data": str, "text": str, **_ABOUT_MEDIA}),
    (("image", "document"), {"source": dict}, _ABOUT_DOCUMENT),
    (("file",), {"file": dict}, {}),
    (("custom_tool_call_output",), {"output": str | list}, {}),
    (("json",), {"json": object}, {}),
    (("search_result",), {"source": str, "content": list}, _ABOUT_DOCUMENT),
]
"""The types that a block of each form may have, the keys that hold its content, and its other keys."""

_IMAGE_STARTS = {"png": rb"\x89PNG\r\n", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8[79]a", "webp": rb"(?s)RIFF.{4}WEBP"}


def are_blocks(value: object) -> bool:
    """A row such as `{"type": "video", "title": ..., "url": ...}` is data: a block has no keys of its own."""
    return isinstance(value, list) and bool(value) and all(map(_is_block, value))


def _is_block(part: object) -> bool:
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        return False
    given = {key: value for key, value in part.items() if value is not None}
    forms = (_ANY_BLOCK | held | more for kinds, held, more in _FORMS if kind in kinds and held.keys() <= given.keys())
    return any(all(isinstance(value, form.get(key, ())) for key, value in given.items()) for form in forms)


def image_in(data: bytes) -> dict[str, str] | None:
    """The block for the bytes of an image file."""
    for kind, start in _IMAGE_STARTS.items():
        if re.match(start, data):
            return {"type": "image", "base64": b64encode(data).decode(), "mime_type": f"image/{kind}"}
    return None


def is_media(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _MEDIA


def in_openais_form(part: Any) -> Any:
    """An image in LangChain's form or Anthropic's as `image_url`, which every client reads. Other parts stay."""
    if not isinstance(part, dict) or part.get("type") != "image":
        return part
    source = part.get("source") or part
    data, kind = source.get("base64") or source.get("data"), source.get("mime_type") or source.get("media_type")
    if not (url := f"data:{kind};base64,{data}" if data and kind else source.get("url")):
        return part
    detail = part.get("detail") or (part.get("extras") or {}).get("detail")
    return {"type": "image_url", "image_url": {"url": url, **({"detail": detail} if detail else {})}}
