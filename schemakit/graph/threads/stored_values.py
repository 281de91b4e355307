"""Messages and text inside a stored value, whose classes are not at hand. Plain LangGraph's messages are objects."""

from collections.abc import Callable, Iterator, Mapping
from operator import is_
from typing import Any

from langchain_core.messages import BaseMessage

from schemakit.schema.codec.base import TAG
from schemakit.storage.backends.catalog import DROPPED

Fields = Mapping[str, Any]

_KINDS = ("human", "ai", "tool", "system", "chat", "function")
_SAID: Fields = {"content": "", "tool_calls": [], "invalid_tool_calls": [], "artifact": None, "additional_kwargs": {}}


def fields_of(value: object) -> Fields:
    """Empty for anything but a message with an id."""
    value = vars(value) if isinstance(value, BaseMessage) else value
    if not isinstance(value, dict):
        return {}
    if TAG in value and "v" in value:
        return fields_of(value["v"])
    kind = str(value.get("type")).removesuffix("MessageChunk").lower()
    return value if kind in _KINDS and isinstance(value.get("id"), str) and "content" in value else {}


def said_in(fields: Fields) -> dict[str, Any]:
    """The fields of a message that hold its text."""
    return {name: fields[name] for name in _SAID if fields.get(name)}


def saying(message: Any, said: Fields) -> Any:
    """The same message, with these in place of the fields that hold its text."""
    if isinstance(message, BaseMessage):
        return message.model_copy(update={k: v for k, v in {**_SAID, **said}.items() if k in vars(message)})
    if TAG in message and "v" in message:
        return message | {"v": saying(message["v"], said)}
    return {name: value for name, value in message.items() if name not in _SAID} | {"content": "", **said}


def text_of(fields: Fields) -> str:
    parts = content if isinstance(content := fields.get("content", ""), list) else [content]
    return "".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in parts)


def arguments_of(fields: Fields) -> list[Fields]:
    return [call["args"] for call in fields.get("tool_calls") or () if isinstance(call.get("args"), dict)]


def messages_in(value: object) -> Iterator[Fields]:
    if fields := fields_of(value):
        yield fields
    else:
        for part in _parts(value):
            yield from messages_in(part)


def leaves(value: object) -> Iterator[str]:
    """Its text and its numbers, which are the same in its stored form as in its JSON."""
    if type(value) in (str, int, float):
        yield str(value)
    for part in _parts(value):
        yield from leaves(part)


def atoms(value: object) -> Iterator[object]:
    """Its text, bytes and numbers, and the keys of its maps."""
    if type(value) in (str, bytes, int, float):
        yield value
    if isinstance(value, dict):
        yield from (key for key in value if key != TAG)
    for part in _parts(value):
        yield from atoms(part)


def mapped(convert: Callable[[Any], Any], value: Any, kept: tuple[str, ...] = ()) -> Any:
    """A container with its parts converted, but for those under the `kept` keys. The same one, if none changes."""
    if type(value) is dict:
        new = {key: convert(part) if _is_part(value, key) and key not in kept else part for key, part in value.items()}
        return value if all(map(is_, new.values(), value.values())) else new
    if type(value) in (list, tuple):
        items = [convert(part) for part in value]
        return value if all(map(is_, items, value)) else type(value)(item for item in items if item is not DROPPED)
    return value


def untagged(value: Any) -> Any:
    """As data that any reader can load, whatever its parts have become."""
    if type(value) is dict and TAG in value:
        return untagged(value["v"] if "v" in value else {key: part for key, part in value.items() if key != TAG})
    return mapped(untagged, value)


def _parts(value: object) -> list[Any]:
    if isinstance(value, dict):
        return [part for key, part in value.items() if _is_part(value, key)]
    return list(value) if isinstance(value, list | tuple) else []


def _is_part(value: Mapping[Any, Any], key: object) -> bool:
    return key == "v" if isinstance(value.get(TAG), str) and "v" in value else key != TAG
