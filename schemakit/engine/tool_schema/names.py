"""Names for tools and their fields that every provider takes."""

import re
import unicodedata
from collections.abc import Container

from schemakit.errors import SchemaError

_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def check_tool_name(name: str) -> None:
    """Raise `SchemaError` for a name that some provider refuses."""
    if not _TOOL_NAME.fullmatch(name):
        raise SchemaError(
            f"tool name {name!r} is refused by some providers: a name has 1 to 64 ASCII letters, digits, '_' or '-', "
            f"and starts with a letter or '_'. Rename it, for example to {_identifier(name, 'tool')!r}."
        )


def field_names(names: list[str]) -> dict[str, str]:
    chosen = {name: name for name in names if name.isascii() and name.isidentifier() and len(name) <= 64}
    for name in names:
        if name not in chosen:
            chosen[name] = unused(_identifier(name, "field"), chosen.values())
    return chosen


def _identifier(name: str, fallback: str) -> str:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    plain = re.sub(r"\W+", "_", plain).strip("_") or fallback
    return (f"_{plain}" if plain[0].isdigit() else plain)[:58]  # Leaves room for a number.


def unused(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
