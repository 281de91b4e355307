"""The values that a run has and a thread never does."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from schemakit.errors import UpdateError, problems
from schemakit.schema.codec.infer import default_of
from schemakit.schema.layout import Layout
from schemakit.writes.mask import Mask

_ABSENT: Any = object()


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
            mask = Mask([*given_live(layout, live), *(() if value is _ABSENT else [value])])
            raise UpdateError(f"the context has an invalid value for {mask(problems(error))}.") from None
        # Validation copies a container, and the caller may be sharing it on purpose.
        live[name] = value if isinstance(value, list | dict | set) and checked == value else checked
    return live


def given_live(layout: Layout, live: Mapping[str, Any] | None) -> list[object]:
    """The live values that are the user's, and not the runtime's."""
    return [value for name, value in (live or {}).items() if value is not None and not layout.live[name].owner]
