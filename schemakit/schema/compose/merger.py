"""Several declarations of one field become one, or a list of conflicts. Their order never matters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations, permutations
from operator import attrgetter
from typing import Annotated, Any

from annotated_types import MultipleOf
from pydantic import AfterValidator, Field, Strict, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from schemakit.schema.codec.base import Misfit
from schemakit.schema.codec.constraints import excludes, tightest
from schemakit.schema.codec.infer import default_of, fixed_default
from schemakit.schema.compose.subtypes import is_narrower_type, with_rules_of
from schemakit.schema.fields import FieldSpec, reducer_in, type_name
from schemakit.schema.hints import VALIDATORS, constraints_in, flattened
from schemakit.schema.internals import copy_of
from schemakit.schema.markers import Key, Live, Private, Progress, Shared, Source
from schemakit.schema.reducers import twin_of
from schemakit.schema.validators import rule_of

_ALIASES = ("alias", "validation_alias", "serialization_alias")
_NOTES = (
    "title",
    "description",
    "examples",
    "json_schema_extra",
    "deprecated",
    "frozen",
    "validate_default",
    "exclude",
)


class Merger:
    """The declarations of one name, to be merged. `settled` is the base state's own, if it has one."""

    def __init__(self, declarations: Sequence[FieldSpec], settled: FieldSpec | None) -> None:
        self.all = list(declarations)
        if len(self.all) > 1:
            self.all.sort(key=lambda spec: (spec is not settled, spec.sources, repr(spec.info)))
        self.settled = settled
        self.name = self.all[0].name
        self.conflicts: list[str] = []

    def merged(self, inherited_rules: frozenset[Any]) -> tuple[Any, FieldInfo]:
        """The annotation and the `Field`. Decorators in `inherited_rules` reach the new class by inheritance."""
        if len(self.all) == 1 and not self.settled and not self.all[0].config and not self.all[0].decorators:
            alone = self.all[0]
            return alone.annotation, relabelled_info(alone.info, add=[Source(alone.sources)])
        if self._owners_clash():
            return Any, FieldInfo()
        annotation = self._narrowest()
        constraints = self._constraints()
        attributes = self._default() | {"repr": all(spec.info.repr for spec in self.all)}
        before = len(self.conflicts)
        for attribute in _ALIASES:
            if len(self.conflicts) == before:  # One `alias` sets all three, and is one conflict.
                attributes[attribute] = self._agreed(attribute.replace("_", " "), attrgetter(f"info.{attribute}"))
        attributes["discriminator"] = self._agreed("discriminator", attrgetter("info.discriminator"))
        for attribute in _NOTES:
            attributes[attribute] = next((v for s in self.all if (v := getattr(s.info, attribute)) is not None), None)
        reducer = self._agreed("reducer", lambda spec: twin_of(spec.reducer, annotation))
        self._check_markers()
        sources = Source(tuple(dict.fromkeys(source for spec in self.all for source in spec.sources)))
        metadata = [*constraints, *self._other_metadata(inherited_rules), *filter(None, [reducer]), sources]
        given: dict[str, Any] = {
            key: value for key, value in attributes.items() if value is not None or key == "default"
        }
        return Annotated[(annotation, *metadata)], Field(**given)

    def _conflict(self, one: FieldSpec, other: FieldSpec, say: Callable[[FieldSpec], str], advice: str) -> None:
        both = f"{say(one)} in {one.sources[0]} and {say(other)} in {other.sources[0]}"
        self.conflicts.append(f"{self.name!r} {both}. {advice}")

    def _owners_clash(self) -> bool:
        owned = next((spec for spec in self.all if spec.owner), None)
        for spec in self.all:
            if owned and spec.owner != owned.owner:
                self.conflicts.append(f"{self.name!r} in {spec.sources[0]} belongs to {owned.owner}. Rename the field.")
        return bool(self.conflicts)

    def _check_markers(self) -> None:
        for one, other in permutations(self.all, 2):
            for mine, theirs in ((Private, Shared), (Private, Key), (Live, Progress), (Live, Key), (Live, "reduced")):
                if mine in one.markers and (theirs in other.markers or (theirs == "reduced" and other.reducer)):
                    both = f"{mine} in {one.sources[0]} and {theirs} in {other.sources[0]}"
                    self.conflicts.append(f"{self.name!r} is {both}. It cannot be both.")

    def _narrowest(self) -> Any:
        for spec in self.all:
            if all(is_narrower_type(spec.annotation, other.annotation) for other in self.all):
                return reduce(with_rules_of, (other.annotation for other in self.all), spec.annotation)
        for one, other in combinations(self.all, 2):
            if not any(is_narrower_type(a.annotation, b.annotation) for a, b in ((one, other), (other, one))):
                self._conflict(one, other, lambda s: f"is {type_name(s.annotation)}", "Rename one, or make them agree.")
        return Any

    def _agreed(self, what: str, value_of: Callable[[FieldSpec], Any]) -> Any:
        """The one value that the declarations give. A declaration that gives none agrees with any."""
        givers = [spec for spec in self.all if value_of(spec) is not None]
        for one, other in combinations(givers, 2):
            if value_of(one) != value_of(other):
                self._conflict(one, other, lambda s: f"has the {what} {_shown(value_of(s))}", "Make them agree.")
        return value_of(givers[0]) if givers else None

    def _default(self) -> dict[str, Any]:
        offers = [spec for spec in ([self.settled] if self.settled else self.all) if not spec.required]
        givers = [spec for spec in offers if not spec.implied_default]
        for one, other in combinations(givers, 2):
            if not _same_default(one.info, other.info):
                self._conflict(one, other, self._default_phrase, "Declare it on the base state to settle the default.")
        # Of the defaults that are only implied, a reducer's empty value goes before None.
        for giver in givers[:1] or sorted(offers, key=lambda spec: spec.reducer is None):
            if (stricter := self._outgrown_by(giver)) is None:
                factory = giver.info.default_factory
                return {"default_factory": factory} if factory else {"default": giver.info.default}
            if givers and not (stricter.required or stricter.implied_default):
                self._conflict(giver, stricter, self._default_phrase, "The first does not fit the merged field.")
        return {}  # A source that needs a narrower value, and offers none, makes the field required.

    def _outgrown_by(self, giver: FieldSpec) -> FieldSpec | None:
        """The declaration that the giver's default does not fit."""
        default = fixed_default(giver.info)
        if giver.live or giver.owner or default is PydanticUndefined or not _fits(default, giver):
            return None
        return next((spec for spec in self.all if spec is not giver and not _fits(default, spec)), None)

    def _default_phrase(self, spec: FieldSpec) -> str:
        if any(other.live for other in self.all):
            return "has a default of its own"
        factory = spec.info.default_factory
        return f"has the default {f'{_shown(factory)}()' if factory else repr(spec.info.default)}"

    def _constraints(self) -> list[Any]:
        found = [(spec, item) for spec in self.all for item in constraints_in(spec.info.metadata)]
        kept = tightest([item for _, item in found])
        for spec, item in found:
            for other_spec, other in found:
                if excludes(item, other):
                    both = f"{item!r} in {spec.sources[0]} and {other!r} in {other_spec.sources[0]}"
                    self.conflicts.append(f"{self.name!r} must meet {both}, which no value does. Loosen one.")
        steps = [item for item in kept if isinstance(item, MultipleOf) and isinstance(item.multiple_of, int)]
        if len(steps) > 1:
            common = math.lcm(*(int(step.multiple_of) for step in steps))  # type: ignore[call-overload]
            kept = [*(item for item in kept if item not in steps), MultipleOf(common)]
        # Pydantic keeps only the last of two patterns, so the others become validators.
        patterns = [item for item in kept if getattr(item, "pattern", None)][1:]
        return [*(item for item in kept if item not in patterns), *map(_pattern_validator, patterns)]

    def _other_metadata(self, inherited_rules: frozenset[Any]) -> list[Any]:
        kept: list[Any] = []
        rules = set(inherited_rules)
        for spec in self.all:
            declared = list(flattened(spec.info.metadata))
            constraints = constraints_in(declared)
            for item in (*declared, *spec.decorators, *([Strict()] if spec.config.get("strict") else ())):
                if isinstance(item, VALIDATORS):
                    if rule_of(item) not in rules:
                        rules.add(rule_of(item))
                        kept.append(item)
                elif not (item in constraints or item in kept or reducer_in(item) or isinstance(item, Source)):
                    kept.append(item)
        return kept


def relabelled(spec: FieldSpec, source: str, *, add: Sequence[Any] = (), drop: Sequence[Any] = ()) -> FieldSpec:
    """The same declaration from another source, with other markers."""
    return replace(spec, info=relabelled_info(spec.info, add=add, drop=drop), sources=(source,))


def relabelled_info(info: FieldInfo, *, add: Sequence[Any], drop: Sequence[Any] = ()) -> FieldInfo:
    twin = copy_of(info)
    kept = [item for item in info.metadata if not isinstance(item, Source) and not any(item is d for d in drop)]
    twin.metadata = [*kept, *add]
    return twin


def _pattern_validator(pattern: Any) -> AfterValidator:
    adapter: TypeAdapter[Any] = TypeAdapter(Annotated[str | None, pattern])
    return AfterValidator(lambda value: adapter.validate_python(value))


def _fits(value: Any, spec: FieldSpec) -> bool:
    """Whether the declaration admits the value as it is. None of its validators runs."""
    if not spec.stored:
        return True
    try:
        shape = spec.inference.field(spec.bare, constraints_in(spec.metadata), PydanticUndefined)
        shape.load(shape.dump(value))
    except Misfit:
        return False
    return True


def _same_default(one: FieldInfo, other: FieldInfo) -> bool:
    if one.default_factory is not None and one.default_factory == other.default_factory:
        return True
    if one.default_factory_takes_validated_data or other.default_factory_takes_validated_data:
        return False
    return bool(default_of(one, {}) == default_of(other, {}))


def _shown(value: Any) -> str:
    return value.__name__ if type(value).__name__ in ("function", "builtin_function_or_method", "type") else repr(value)
