"""A digest of a call's input that is the same when the node makes that call again, in any process."""

from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from schemakit.storage.backends.store import digest

_DEEPEST = 32


def fingerprint(child: object, input: object, live: Collection[str]) -> str:
    """It leaves out the `live` fields, which may be secret, and the ids of messages, which are new each time."""
    if (named := _by_name(input)) is not None:
        input = {name: value for name, value in named.items() if name not in live}
    return digest(child, _stable(input, ()))


def _stable(value: object, within: tuple[int, ...]) -> object:
    if value is None or isinstance(value, str | int | float | bytes):
        return value
    if id(value) in within or len(within) > _DEEPEST:
        return None
    within = (*within, id(value))
    if isinstance(value, BaseMessage):
        return value.type, value.name, _stable(value.content, within)
    if (named := _by_name(value)) is not None:
        skipped = "id" if "content" in named and ("role" in named or "type" in named) else None
        items = [(str(name), _stable(item, within)) for name, item in named.items() if name != skipped]
        return sorted(items, key=lambda item: item[0])
    if isinstance(value, list | tuple):
        return [_stable(item, within) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(ascii(_stable(item, within)) for item in value)
    return type(value).__name__ if " at 0x" in (shown := repr(value)) else shown


def _by_name(value: object) -> Mapping[str, object] | None:
    if isinstance(value, BaseModel) and not isinstance(value, BaseMessage):
        return dict(value)
    if is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in fields(value)}
    return value if isinstance(value, Mapping) else None
