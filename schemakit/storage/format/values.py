"""Between a state's typed values and their plain form. Types are checked here, once, when a thread is opened."""

from collections.abc import Collection
from contextlib import suppress
from copy import copy
from typing import Any

from pydantic import ValidationError

from schemakit.errors import StoredStateError
from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.containers import LoadedLists, pack, reusing
from schemakit.schema.codec.infer import fixed_default
from schemakit.schema.codec.records import noting_defaults
from schemakit.schema.fields import FieldSpec
from schemakit.schema.layout import Layout, Values
from schemakit.schema.readonly import read_only
from schemakit.schema.versions import migrated
from schemakit.storage.format.marks import ERASED, OWNED, defaults_in, marks_for, owned_in
from schemakit.storage.format.records import Link, Plain

UNSET = "$unset"
"""The required fields that had no value yet, as against those that the state did not have."""


def dump_values(layout: Layout, values: Values, known: Values, before: Link | None, filled: Collection[str]) -> Plain:
    """`known` holds the values whose form is in `before`, so only what differs from them is converted.

    The fields that are `filled` are known to hold a default that nothing has written.
    """
    old = before.plain if before else {}
    defaults, owned = defaults_in(old), owned_in(old)
    kept = owned | defaults if before and before.version == layout.version else owned  # A migration may rename one.
    plain = {name: item for name, item in old.items() if name in values or name in kept}
    for name, value in values.items():
        if (name in known and known[name] is value) or not (spec := layout.writable[name]).stored:
            continue
        if before and (written := before.converted.get(name)) and written.value is value:
            item = written.plain
        else:
            item = spec.shape.redump(value, known[name], old[name]) if name in known else spec.shape.dump(value)
        plain[name] = item
        if name in old:
            is_default = name in defaults and pack(item) == pack(old[name])
        else:
            is_default = name in layout.held and (name in filled or _is_fixed_default(spec, item))
        (owned.add if spec.owner else owned.discard)(name)
        (defaults.add if is_default and not spec.owner else defaults.discard)(name)
    plain |= marks_for(owned, defaults & plain.keys())
    if values and (unset := [name for name in layout.required if name not in values]):
        plain[UNSET] = unset
    return plain


def _is_fixed_default(spec: FieldSpec, plain: Any) -> bool:
    with suppress(Misfit):
        return not spec.required and bool(spec.shape.dump(fixed_default(spec.info)) == plain)
    return False


class LoadedFields:
    """What each field of a thread's states was last loaded as. The next state shares what has not changed."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[Any, Any]] = {}
        self._lists: dict[str, LoadedLists] = {}

    def value(self, layout: Layout, name: str, plain: Any, *, migrated: bool) -> Any:
        if name not in self._last or self._last[name][0] is not plain:
            token = reusing.set(self._lists.setdefault(name, {}))
            try:
                self._last[name] = plain, read_only(loaded_value(layout, name, plain, migrated=migrated), name)
            finally:
                reusing.reset(token)
        return self._last[name][1]


def load_values(layout: Layout, link: Link, earlier: LoadedFields | None = None) -> tuple[Values, Values, Values]:
    """All values, those of them that stand in the link as they are, and those that it lacks, which are defaults."""
    load = earlier.value if earlier else loaded_value
    moved = link.version != layout.version
    plain = migrate(layout, link.plain, link.version) if moved else link.plain
    owned = link.plain.get(OWNED, ())
    values: Values = {}
    known: Values = {}
    for name, item in plain.items():
        spec = layout.writable.get(name)
        if name in (OWNED, UNSET) or (name in owned and (spec is None or not spec.stored)):
            continue
        with noting_defaults() as filled:
            try:
                value, is_as_stored = load(layout, name, item, migrated=moved), not moved
            except StoredStateError:
                if spec and not spec.owner and _is_erased(item):
                    continue
                if not (spec and spec.owner):
                    raise
                # A field with an owner follows the agent's definition, so what no longer fits starts afresh.
                if not (value := _fitting_entries(spec, item)):
                    continue
                is_as_stored = False
        values[name] = read_only(value, name)
        if is_as_stored and not filled:
            known[name] = values[name]
    if plain:
        layout.fill_defaults(values)
    return values, known, {name: value for name, value in values.items() if name not in plain}


def _is_erased(plain: Any) -> bool:
    return pack(ERASED) in pack(plain)


def _fitting_entries(spec: FieldSpec, plain: Any) -> dict[Any, Any]:
    entries: dict[Any, Any] = {}
    for key, item in plain.items() if type(plain) is dict else ():
        with suppress(Misfit):
            entry = spec.shape.load({key: item})
            entries |= entry if isinstance(entry, dict) else {}
    return entries


def loaded_value(layout: Layout, name: str, plain: Any, *, migrated: bool, whole: bool = True) -> Any:
    spec = layout.writable.get(name)
    holder = "the migrated thread" if migrated else "the thread"
    advice = "Check that a @migration" if migrated else f"Raise {layout.name}'s version, and add a @migration that"
    if spec is None or not spec.stored:
        raise StoredStateError(
            f"{holder} holds {name!r}, which {layout.name} does not store. {advice} moves or drops it."
        )
    shape = spec.shape if whole else spec.change_shape
    try:
        return shape.load(plain)
    except Misfit as misfit:
        if migrated:  # A migration may return anything that pydantic would take.
            with suppress(Misfit, ValidationError):
                return shape.load(shape.dump(spec.validate_items(plain, {})))
        raise StoredStateError(f"a stored value no longer fits: {misfit.at(name)}. {advice} converts it.") from None


def lacking(layout: Layout, link: Link, values: Values) -> list[str]:
    """The required fields that the state has gained since the link was stored."""
    unset = link.plain.get(UNSET, ())
    if not values or (unset and link.version != layout.version):  # A migration may have renamed those.
        return []
    absent = [name for name in layout.required if name not in values and name not in unset and layout.held[name].stored]
    return [name for name in absent if not _is_erased(link.plain.get(name))]


def migrate(layout: Layout, plain: Plain, version: int, to: int | None = None) -> Plain:
    to = to or layout.version
    fields = {name: item for name, item in plain.items() if name[0] != "$"}
    if not fields and version < to:
        return plain
    hidden = {name: item for name, item in plain.items() if name[0] == "$"}
    return migrated(_copied(fields), version, to, layout.migrations, layout.name) | hidden


def _copied(plain: Any) -> Any:
    """A migration may change what it is given. Unlike `deepcopy`, this leaves no list or dict in two places."""
    if type(plain) is dict:
        return {key: _copied(item) for key, item in plain.items()}
    return [_copied(item) for item in plain] if type(plain) is list else copy(plain)
