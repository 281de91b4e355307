"""What a stored write made of its field, from plain forms alone: the old types and reducers may be gone."""

from contextlib import suppress
from typing import Any

from langgraph.graph.message import REMOVE_ALL_MESSAGES

from schemakit.schema.codec.base import TAG
from schemakit.schema.codec.containers import pack

UNKNOWN: Any = object()


def outcome_of(op: str, old: Any, written: Any) -> Any:
    """The field after a write through the built-in reducer `op`, or `UNKNOWN` if the plain forms do not show it."""
    if not is_known(op, old):
        return UNKNOWN
    if written is None and op != "add":
        return old
    with suppress(TypeError, KeyError):
        if op == "add":
            return old + written
        if op == "merge" and TAG not in written:
            return old | written
        if op == "append" and type(written) is list:
            return old + written
        if op == "union" and type(written) is list:
            return old + [item for item in written if item not in old]
        if op == "add_messages":
            return _with_messages(old, written)
    return UNKNOWN


def is_known(op: str, old: Any) -> bool:
    """Text may stand for a `Decimal`, and a list for a `timedelta`, so only numbers are known to add as they look."""
    if op == "add":
        return type(old) in (int, float)
    if op == "merge":
        return type(old) is dict and TAG not in old
    return op in ("append", "union", "add_messages") and type(old) is list


def _with_messages(old: list[Any], written: list[Any]) -> list[Any]:
    by_id = {_fields(message)["id"]: message for message in old}
    for message in written:
        if (fields := _fields(message))["id"] == REMOVE_ALL_MESSAGES:
            by_id.clear()
        else:
            by_id[fields["id"]] = message
    return [message for message in by_id.values() if _fields(message)["type"] != "remove"]


def _fields(message: dict[str, Any]) -> Any:
    return message["v"] if TAG in message else message


def parts_added(old: Any, new: Any) -> list[Any]:
    """What a reducer might take to get from one value to the other, the least first."""
    parts: list[Any] = []
    if type(old) is type(new) is dict and TAG not in new:
        parts.append({key: item for key, item in new.items() if key not in old or old[key] != item})
    elif type(old) is type(new) and type(old) in (list, str, bytes) and new[: len(old)] == old:
        parts.append(new[len(old) :])
    if type(old) is type(new) and type(old) in (list, str, bytes) and old and new[-len(old) :] == old:
        parts.append(new[: -len(old)])
    if type(old) is type(new) is list:
        had = set(map(pack, old))
        parts.append([item for item in new if pack(item) not in had])
    return parts
