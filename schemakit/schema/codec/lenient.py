"""Shapes for hints that promise nothing. A value that misses its hint is kept as it is, under a tag."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from schemakit.schema.codec.anything import ANY, Anything
from schemakit.schema.codec.base import LOOSE, TAG, LiveMisfit, Misfit, SecretMisfit, Shape, tag_of, tagged
from schemakit.schema.codec.containers import Entries, Fixed, Items
from schemakit.schema.codec.objects import hold, noted, noting_misses, strictly
from schemakit.schema.codec.records import DictRecord, Record
from schemakit.schema.codec.scalars import SCALARS
from schemakit.schema.codec.unions import OneOf
from schemakit.schema.codec.wrappers import Constrained, Wrapper

_KINDS = {shape: kind for kind, shape in SCALARS.items()}
_COLLECTIONS = (list, tuple, set, frozenset)


class Miss(Misfit):
    """A value that was kept though it misses its hint."""

    def __init__(self, misfit: Misfit, within: Any) -> None:
        super().__init__(misfit.reason)
        self.path, self.within = misfit.path, within
        """`within` is the stored form at which the path starts."""


class Loose(Wrapper):
    """A type, or any other value. What holds it adds its own step to the path of each miss."""

    def dump(self, value: Any) -> Any:
        known = len(misses) if (misses := noted.get()) else 0
        try:
            plain = self.inner.dump(value)
        except Misfit as misfit:
            return self._keep(value, misfit, known)
        return _locate(misses, known, plain) if misses and len(misses) > known else plain

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        known = len(misses) if (misses := noted.get()) else 0
        was_loose = tag_of(old_plain) == LOOSE
        try:
            plain = self.inner.dump(value) if was_loose else self.inner.redump(value, old, old_plain)
        except Misfit as misfit:
            return self._keep(value, misfit, known, (old, old_plain["v"]) if was_loose else None)
        return _locate(misses, known, plain) if misses and len(misses) > known else plain

    def load(self, plain: Any) -> Any:
        if type(plain) is not dict or plain.get(TAG) != LOOSE:
            return self.inner.load(plain)
        value = ANY.load(plain["v"])
        _check(self.inner, value, dumping=False)
        return value

    def may_read(self, plain: Any) -> bool:
        return tag_of(plain) == LOOSE or self.inner.may_read(plain)

    def _keep(self, value: Any, misfit: Misfit, known: int, old: tuple[Any, Any] | None = None) -> Any:
        if (misses := noted.get()) is False or misfit.is_firm or isinstance(misfit, SecretMisfit):
            raise misfit
        _check(self.inner, value, dumping=True)
        plain = tagged(LOOSE, ANY.redump(value, *old) if old else ANY.dump(value))
        if misses is not None:
            misses[known:] = [Miss(each, plain) for each in self._real_misses(value, misfit)]
        return plain

    def _real_misses(self, value: Any, misfit: Misfit) -> list[Misfit]:
        """An instance of a subclass is no miss, though what it contains may be."""
        for kind in _kinds(self.inner):
            if isinstance(value, kind) and type(value) is not kind:
                with noting_misses() as inside:
                    if kind in (*_COLLECTIONS, dict):
                        self.dump(kind(value))
                return inside
        return [misfit]


class LooseScalar(Loose):
    """A `Loose` builtin scalar, with a shortcut for a value that is its own stored form."""

    def __init__(self, inner: Shape) -> None:
        super().__init__(inner)
        self.kind, self.as_is = _KINDS[inner], inner.as_is

    def dump(self, value: Any) -> Any:
        kind = type(value)
        if kind is self.kind and (value.isascii() if kind is str else kind is not int or -(2**63) <= value < 2**63):
            return value
        return super().dump(value)

    def load(self, plain: Any) -> Any:
        return plain if type(plain) is self.kind else super().load(plain)


class BestOf(OneOf):
    """A union of lenient members, which prefers one that the value fits all through."""

    def dump(self, value: Any) -> Any:
        if noted.get() is not False:
            with suppress(Misfit):
                return strictly(super().dump, value)
        return super().dump(value)


class Unstored(Anything):
    """A part that is marked `Live`, inside a value that is not."""

    as_is = frozenset[type]()

    def dump(self, value: Any) -> Any:
        return None if value is None else hold(value, LiveMisfit())

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        return self.dump(value)


def loosened(shape: Shape) -> Shape:
    if isinstance(shape, Anything):
        return shape
    return LooseScalar(shape) if _KINDS.get(shape) in (str, int, float, bool) else Loose(shape)


def _kinds(shape: Shape) -> Iterator[Any]:
    """The builtin and standard types that a shape stands for."""
    match shape:
        case Wrapper():
            yield from _kinds(shape.inner)
        case OneOf():
            yield from (kind for member in shape.members for kind in _kinds(member))
        case Items() | Entries():
            yield shape.kind
        case Fixed() | DictRecord():
            yield tuple if isinstance(shape, Fixed) else dict
        case _ if kind := _KINDS.get(shape):
            yield from (float, int) if kind is float else (kind,)


def _check(shape: Shape, value: Any, *, dumping: bool) -> None:
    """Applies what a hint does promise to a value that misses it: `Live` at a dump, and constraints at a load."""
    if isinstance(shape, Unstored) and dumping:
        shape.dump(value)
    elif isinstance(shape, Wrapper):
        if isinstance(shape, Constrained) and not dumping:
            shape.constraints.check(value)
        _check(shape.inner, value, dumping=dumping)
    elif isinstance(shape, OneOf):
        _check_members(shape, value, dumping=dumping)
    for step, inner, part in _parts(shape, value):
        try:
            _check(inner, part, dumping=dumping)
        except Misfit as misfit:
            raise misfit.at(step) from None


def _check_members(union: OneOf, value: Any, *, dumping: bool) -> None:
    """One of the members that have something to say about the value must accept it."""
    broken = None
    for member in union.members:
        if isinstance(member, Wrapper) or isinstance(value, tuple(_kinds(member))) or any(_parts(member, value)):
            try:
                _check(member, value, dumping=dumping)
            except SecretMisfit:
                raise
            except Misfit as misfit:
                broken = broken or misfit
            else:
                if not dumping:
                    return
    if broken:
        raise broken


def _parts(shape: Shape, value: Any) -> Iterator[tuple[object, Shape, Any]]:
    """The parts of a near miss, such as a tuple for a list or a dict for a model, each with its step and its shape."""
    if isinstance(value, Mapping) and isinstance(shape, Entries):
        for key, part in value.items():
            yield from ((key, shape.key, key), (key, shape.value, part))
    elif isinstance(value, Mapping) and isinstance(shape, Record):
        yield from ((name, inner, value[name]) for name, inner in shape.fields.items() if name in value)
    elif isinstance(value, _COLLECTIONS) and isinstance(shape, Items):
        yield from ((at, shape.item, part) for at, part in enumerate(value))
    elif isinstance(value, list | tuple) and isinstance(shape, Fixed):
        yield from zip(range(len(value)), shape.places, value, strict=False)


def _locate(misses: list[Any], known: int, plain: Any) -> Any:
    """Starts the paths of the new misses at `plain`. One that is not in it came from an attempt that was given up."""
    waiting: dict[int, list[Miss]] = {}
    for miss in misses[known:]:
        waiting.setdefault(id(miss.within), []).append(miss)
    places: list[tuple[tuple[object, ...], Any]] = [((), plain)]
    for path, form in places:
        for miss in waiting.pop(id(form), ()):
            miss.path[:0], miss.within = path, plain
        if not waiting:
            break
        places += [((*path, *step), part) for step, part in _steps(form) if type(part) in (list, dict)]
    misses[known:] = [miss for miss in misses[known:] if miss.within is plain]
    return plain


def _steps(form: Any) -> list[tuple[tuple[object, ...], Any]]:
    if (tag := tag_of(form)) == "dict":
        keys = [key["v"] if tag_of(key) == LOOSE else key for key in form["v"][::2]]
        return [((keys[at // 2],), part) for at, part in enumerate(form["v"])]
    if type(tag) is str:
        return [((), form["v"])]
    return [((step,), part) for step, part in (enumerate(form) if type(form) is list else form.items())]
