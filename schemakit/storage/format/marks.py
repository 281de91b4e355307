"""The keys of a plain state that say which of its fields a reader need not know."""

from collections.abc import Mapping
from typing import Any

OWNED = "$owned"
"""The stored fields that may outlive their declaration: the runtime's, the plugins' and those under `DEFAULTS`."""

DEFAULTS = "$defaults"
"""The fields that still hold the default that they started with. Code that lacks one of them leaves it as it is."""

ERASED = "[erased]"
"""What compacting leaves in place of a copy of text that was removed. A field that cannot hold it has no value."""


def defaults_in(plain: Mapping[str, Any]) -> set[str]:
    """A worker that knows only of `OWNED` takes a field off that list when it writes the field."""
    return set(plain.get(DEFAULTS, ())).intersection(plain.get(OWNED, ()))


def owned_in(plain: Mapping[str, Any]) -> set[str]:
    """The fields of the runtime and the plugins."""
    return set(plain.get(OWNED, ())).difference(plain.get(DEFAULTS, ()), [DEFAULTS])


def marks_for(owned: set[str], defaults: set[str]) -> dict[str, list[str]]:
    if defaults:
        return {DEFAULTS: sorted(defaults), OWNED: sorted({*owned, *defaults, DEFAULTS})}
    return {OWNED: sorted(owned)} if owned else {}
