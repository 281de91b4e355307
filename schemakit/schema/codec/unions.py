"""Unions. A value is marked with its member only if another member would read it differently."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from schemakit.schema.codec.base import TAG, Misfit, SecretMisfit, Shape, tag_of, tagged
from schemakit.schema.codec.containers import checksum
from schemakit.schema.codec.records import Member, Record
from schemakit.schema.codec.scalars import SCALARS
from schemakit.schema.codec.wrappers import Wrapper
from schemakit.schema.readonly import kind_of


class Nullable(Wrapper):
    """A type or None."""

    def dump(self, value: Any) -> Any:
        if value is None:
            return None
        plain = self.inner.dump(value)
        if plain is None:
            raise Misfit(f"this {self.label} is stored as None, so it cannot be told from None")
        return plain

    def load(self, plain: Any) -> Any:
        return None if plain is None else self.inner.load(plain)

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        return self.dump(value) if value is None or old is None else self.inner.redump(value, old, old_plain)


class OneOf(Shape):
    """A union. A value's mark is a checksum of its member's name, its position, and the checksums of its rivals.

    So the members may be renamed or reordered, and one that was removed is not mistaken for another.
    """

    def __init__(self, members: Sequence[Shape]) -> None:
        self.members = members
        self.preferred = sorted(members, key=lambda member: not member.native)
        self.by_class = {
            member.cls: [member, *(other for other in self.preferred if other is not member)]
            for member in reversed(members)
            if isinstance(member, Record | Member)
        }
        """A declared class goes before its base and `Any`, which would store a reference to it."""
        self.label = " or ".join(dict.fromkeys(member.label for member in members))

    def dump(self, value: Any) -> Any:
        member, plain = self._first(lambda member: member.dump(value), value, self.by_class.get(type(value)))
        others = (other for other in self.members if other is not member and other.native >= member.native)
        rivals = [checksum(rival) for rival, read in _readings(others, plain) if not _same(read, value)]
        if rivals or tag_of(plain) == "one of":  # The mark of a union inside this one is not this one's.
            return {**tagged("one of", plain), "member": [checksum(member), self.members.index(member), *rivals]}
        return plain

    def load(self, plain: Any) -> Any:
        if tag_of(plain) == "one of":
            return self._load_marked(plain["v"], *plain["member"])
        for at, member in enumerate(self.preferred):
            for _, value in _readings([member], plain):
                return self._among_records(member, value, plain, at) if isinstance(member, Record) else value
        return self._first(lambda member: member.load(plain), plain)[1]

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        """The values of a union's only native container, as in a `Sequence`, are never marked."""
        found = [member for member in self.members if member.native and member not in SCALARS.values()]
        if len(found) == 1 and kind_of(value) is kind_of(old) is getattr(first := found[0], "kind", None):
            with suppress(Misfit):
                if tag_of(old_plain) is None and tag_of(plain := first.redump(value, old, old_plain)) != "one of":
                    return plain
        return self.dump(value)

    def _load_marked(self, plain: Any, mark: int, position: int, *rivals: int) -> Any:
        nearest = [*self.members[position : position + 1], *self.members]
        for member in nearest:
            if checksum(member) == mark:
                return member.load(plain)
        renamed = dict(_readings((member for member in self.members if checksum(member) not in rivals), plain))
        for member, value in renamed.items():
            if len(renamed) == 1 or self.members.index(member) == position:
                return value
        raise Misfit(f"expected {self.label}, found a member that the union no longer has")

    def _among_records(self, member: Record, value: Any, plain: Any, at: int) -> Any:
        """A class that joined the union after the value was stored may read it too."""
        later = (other for other in self.preferred[at + 1 :] if isinstance(other, Record))
        rivals = [(rival, read) for rival, read in _readings(later, plain) if not _same(read, value)]
        if not rivals:
            return value
        stored = plain.keys() - {TAG}
        exact = [read for record, read in [(member, value), *rivals] if record.fields.keys() == stored]
        if len(exact) != 1:
            raise Misfit(f"the stored value could be a {member.label} or a {rivals[0][0].label}")
        return exact[0]

    def _first(
        self, convert: Callable[[Shape], Any], subject: Any, order: Sequence[Shape] | None = None
    ) -> tuple[Shape, Any]:
        closest = None
        for member in order or self.preferred:
            try:
                return member, convert(member)
            except SecretMisfit:
                raise
            except Misfit as misfit:
                closest = misfit if len(misfit.path) > len(closest.path if closest else ()) else closest
        raise closest or self.misfit(subject)


def one_of(members: Sequence[Shape]) -> Shape:
    return members[0] if len(members) == 1 else OneOf(members)


def _readings(members: Iterable[Any], plain: Any) -> list[tuple[Any, Any]]:
    """The members that can read a stored value, with what each makes of it."""
    found = []
    for member in members:
        if member.may_read(plain):
            with suppress(Misfit):
                found.append((member, member.load(plain)))
    return found


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    try:
        if kind_of(one) is not kind_of(other) or one != other:
            return False
    except (ValueError, TypeError):  # An array has no single answer.
        return False
    if isinstance(one, dict):
        return all(map(_same, one.items(), other.items()))
    if isinstance(one, set | frozenset):
        return {(type(item), item) for item in one} == {(type(item), item) for item in other}
    return all(map(_same, one, other)) if isinstance(one, list | tuple) else True
