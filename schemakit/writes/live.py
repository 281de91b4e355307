"""The values that a run has and a thread never does."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from schemakit.errors import UpdateError, problems
from schemakit.schema.codec.infer import default_of
from schemakit.schema.layout import Layout

_ABSENT: Any = object()
_SHORTEST_SECRET = 4


def live_values(
    layout: Layout, supplied: Mapping[str, Any], given: Mapping[str, Any], context: object
) -> dict[str, Any]:
    """Each live field from the runtime, else from the input, else from `context`, else from its default."""
    live: dict[str, Any] = {}
    for name, spec in layout.live.items():
        if spec.owner:
            live[name] = supplied[name] if name in supplied else default_of(spec.info, live)
            continue
        value = given.get(name, _ABSENT)
        for key in (name, spec.info.alias):
            if value is _ABSENT and key:
                value = context.get(key, _ABSENT) if isinstance(context, Mapping) else getattr(context, key, _ABSENT)
        if value is _ABSENT and spec.required and spec.lenient:
            continue
        if value is _ABSENT and spec.required:
            raise UpdateError(
                f"{layout.name} needs the live value {name!r}, which is never stored. "
                f"Pass context={{{name!r}: ...}} to every run and resume."
            )
        try:
            checked = default_of(spec.info, live) if value is _ABSENT else spec.validate(value, live)
        except ValidationError as error:
            raise UpdateError(f"the context has an invalid value for {problems(error)}.") from None
        # Validation copies a container, and the caller may be sharing it on purpose.
        live[name] = value if isinstance(value, list | dict | set) and checked == value else checked
    return live


def masked(text: str, live: Iterable[Any]) -> str:
    """The text without any secret that the live values hold."""
    for secret in sorted({s for value in live for s in _secrets_in(value, 3)}, key=len, reverse=True):
        for spelling in (secret, repr(secret)[1:-1]):
            text = text.replace(spelling, "**********")
    return text


def _secrets_in(value: Any, depth: int) -> Iterator[str]:
    if hasattr(value, "get_secret_value"):
        secret = value.get_secret_value()
        if secret and isinstance(secret, bytes):
            yield from (secret.decode(errors="replace"), repr(secret)[2:-1])
        elif secret:
            yield str(secret)
    elif isinstance(value, str):
        if len(value) >= _SHORTEST_SECRET:
            yield value
    elif depth and isinstance(value, Mapping | BaseModel | list | tuple):
        held = vars(value) if isinstance(value, BaseModel) else value
        for part in held.values() if isinstance(held, Mapping) else held:
            if not isinstance(part, str) or not isinstance(value, BaseModel):
                yield from _secrets_in(part, depth - 1)
