"""Lists, sets, tuples and dicts."""

from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from itertools import chain, compress, count, repeat
from operator import is_, is_not
from types import MappingProxyType
from typing import Any
from zlib import crc32

import ormsgpack

from schemakit.schema.codec.base import TAG, Misfit, Shape, each, tag_of, tagged, unmarked
from schemakit.schema.codec.objects import Held, dump_subclass, hold, load_held
from schemakit.schema.readonly import kind_of

LoadedLists = dict[Shape, tuple[list[Any], list[Any]]]
"""For a shape of items, the last list that it loaded: its plain form and its values."""

reusing: ContextVar[LoadedLists | None] = ContextVar("reusing", default=None)
"""Set while one state after another is loaded, so that an item which they share is loaded once."""


Amend = Callable[[Any, Any, Any], Any]

_ONLY_TEXT = frozenset({str})
_FEW = 8
"""Where no more items are replaced than this, each is likely an edit of the old one, and to share parts with it."""


def pack(plain: Any) -> bytes:
    return ormsgpack.packb(plain, option=ormsgpack.OPT_NON_STR_KEYS)


def unpack(data: bytes) -> Any:
    return ormsgpack.unpackb(data, option=ormsgpack.OPT_NON_STR_KEYS)


class Items(Shape):
    """A list, tuple, set, frozenset or deque of one type of item. Each is stored as a list."""

    def __init__(self, kind: type, item: Shape) -> None:
        self.kind, self.item = kind, item
        self.label = f"{kind.__name__}[{item.label}]"
        self.native = kind is list

    def dump(self, value: Any) -> Any:
        if kind_of(value) is not self.kind:
            if self.kind is list:
                return dump_subclass(self, value, list)
            raise self.misfit(value)
        plain = list(value) if self.item.keeps(value) else each(self.item.dump, value)
        if self.kind in (set, frozenset):
            with suppress(TypeError):  # A held object cannot be packed, and its form needs no order.
                plain.sort(key=pack)
        elif self.kind is deque and value.maxlen is not None:
            return {**tagged("deque", plain), "maxlen": value.maxlen}
        return plain

    def load(self, plain: Any) -> Any:
        limit = None
        if type(plain) is not list:
            if tag_of(plain) != self.kind.__name__:
                return load_held(self, plain, self.kind)
            plain, limit = plain["v"], plain.get("maxlen")
        items = load_items(self.item, plain)
        if self.kind is list:
            return items
        try:
            value = deque(items, limit) if self.kind is deque else self.kind(items)
        except TypeError as error:
            raise Misfit(str(error)) from None
        if len(value) < len(items):
            raise Misfit(f"expected {self.label}, found repeated items")
        return value

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        if kind_of(value) is kind_of(old) is self.kind and type(old_plain) is list and len(old) == len(old_plain):
            if self.kind is list and not self.item.keeps(value):
                return _reconverted(self.item.dump, value, old, old_plain, self.item.redump)
            is_grown = self.kind is set and len(old) + len(added := value - old) == len(value)
            if is_grown and (
                self.item.exact or are_told_by_equality(old, value) or {*map(id, old)} <= {*map(id, value)}
            ):
                return old_plain + self.dump(added)
        return self.dump(value)


def are_told_by_equality(*groups: Collection[Any]) -> bool:
    """Whether all items are texts, or all ints. Then two that are equal are alike, as 1 and True are not."""
    return set(map(type, chain(*groups))) in ({str}, {int})


def load_items(shape: Shape, plain: list[Any]) -> list[Any]:
    if shape.keeps(plain):
        return plain.copy()
    if (lists := reusing.get()) is None:
        return each(shape.load, plain)
    items = _reconverted(shape.load, plain, *lists.pop(shape, ([], [])))
    lists[shape] = plain, items.copy()
    return items


def _reconverted(
    convert: Callable[[Any], Any], new: list[Any], old: list[Any], old_done: list[Any], amend: Amend | None = None
) -> list[Any]:
    """`each(convert, new)`, given what that made of an `old` list. `amend` does the same for one replaced item."""
    left, filled = changed_places(old, new)
    known = {id(old[at]): old_done[at] for at in left}
    done = old_done + [None] * (len(new) - len(old))
    del done[len(new) :]
    for at in filled:
        try:
            if id(item := new[at]) in known:
                done[at] = known[id(item)]
            elif amend and len(left) <= _FEW and at < len(old):
                done[at] = amend(item, old[at], old_done[at])
            else:
                done[at] = convert(item)
        except Misfit as misfit:
            raise misfit.at(at) from None
    return done


def changed_places(old: list[Any], new: list[Any]) -> tuple[list[int], list[int]]:
    """The places of each list that do not hold the very same item in the other, found at the speed of C."""
    both = [] if all(map(is_, old, new)) else list(compress(count(), map(is_not, old, new)))
    return [*both, *range(len(new), len(old))], [*both, *range(len(old), len(new))]


class Fixed(Shape):
    """A tuple with a type for each place."""

    def __init__(self, places: Sequence[Shape]) -> None:
        self.places = places
        self.label = f"tuple[{', '.join(place.label for place in places)}]"

    def dump(self, value: Any) -> Any:
        if type(value) is not tuple or len(value) != len(self.places):
            raise self.misfit(value)
        return each(lambda pair: pair[0].dump(pair[1]), zip(self.places, value, strict=True))

    def load(self, plain: Any) -> Any:
        if type(plain) is not list or len(plain) != len(self.places):
            raise self.misfit(plain)
        return tuple(each(lambda pair: pair[0].load(pair[1]), zip(self.places, plain, strict=True)))


_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, bool, tuple)}


class Entries(Shape):
    """A dict or one of its standard kin. Keys that are not text or ints make it a flat list of keys and values."""

    def __init__(self, kind: type, key: Shape, value: Shape) -> None:
        self.kind, self.key, self.value = kind, key, value
        self.label = f"{kind.__name__}[{key.label}, {value.label}]"
        self.native = kind is dict

    def dump(self, value: Any) -> Any:
        if kind_of(value) is not self.kind:
            if self.kind is dict:
                return dump_subclass(self, value, dict)
            raise self.misfit(value)
        if self._keeps_keys(value):
            plain = dump_entries(self.value, value)
        else:
            plain = _as_plain(_convert(value.items(), self.key.dump, self.value.dump))
        if self.kind is not defaultdict:
            return plain
        factory: str | Held | None = next(
            (name for name, kind in _FACTORIES.items() if kind is value.default_factory), None
        )
        if factory is None and value.default_factory is not None:
            refusal = Misfit("a defaultdict can be stored only if its factory is a built-in type")
            factory = hold(value.default_factory, refusal)
        return {**tagged("defaultdict", plain), "factory": factory}

    def load(self, plain: Any) -> Any:
        if self.kind is dict and type(plain) is dict and self._keeps_keys(plain):
            return load_entries(self.value, plain)
        plain, factory = unmarked(plain), None
        if self.kind is not dict and tag_of(plain) == self.kind.__name__:
            plain, named = plain["v"], plain.get("factory")
            factory = named.value if type(named) is Held else _FACTORIES.get(named)
        if type(plain) is not dict or plain.get(TAG, "dict") != "dict":
            return load_held(self, plain, self.kind)
        pairs = zip(plain["v"][::2], plain["v"][1::2], strict=True) if TAG in plain else plain.items()
        try:
            value = dict(_convert(pairs, self.key.load, self.value.load))
        except TypeError as error:
            raise Misfit(str(error)) from None
        if self.kind is defaultdict:
            return defaultdict(factory, value)
        return value if self.kind is dict else self.kind(value)

    def redump(self, value: Any, old: Any, old_plain: Any) -> Any:
        if not (kind_of(value) is kind_of(old) is dict and type(old_plain) is dict and TAG not in old_plain):
            return self.dump(value)
        if (fresh := fresh_items(old, value)) is not None:
            pairs = list(fresh)
            edited = {key: item for key, item in pairs if key in old and key in old_plain} if len(pairs) <= _FEW else {}
            plain = self.dump(dict(pair for pair in pairs if pair[0] not in edited) if edited else dict(pairs))
            for key, item in edited.items():
                plain[key] = self.value.redump(item, old[key], old_plain[key])
            return self.dump(value) if TAG in plain else old_plain | plain
        known = dict(zip(map(id, old.values()), old_plain.values(), strict=False))

        def dump(item: Any) -> Any:
            return known[id(item)] if id(item) in known else self.value.dump(item)

        return _as_plain(_convert(value.items(), self.key.dump, dump))

    def _keeps_keys(self, keys: Collection[Any]) -> bool:
        """Whether the keys are their own stored form, as they are in JSON."""
        is_text = str in self.key.as_is and _ONLY_TEXT.issuperset(map(type, keys))
        return is_text and TAG not in keys and "".join(keys).isascii()


def dump_entries(shape: Shape, value: Mapping[str, Any]) -> dict[str, Any]:
    plain, as_is = {**value}, shape.as_is
    try:
        for key, item in value.items():
            if (kind := type(item)) not in as_is or kind is int or (kind is str and not item.isascii()):
                plain[key] = shape.dump(item)
    except Misfit as misfit:
        raise misfit.at(key) from None
    return plain


def load_entries(shape: Shape, plain: dict[Any, Any]) -> dict[Any, Any]:
    value, as_is = plain.copy(), shape.as_is
    try:
        for key, item in plain.items():
            if type(item) not in as_is:
                value[key] = shape.load(item)
    except Misfit as misfit:
        raise misfit.at(key) from None
    return value


DICT_KINDS = (dict, OrderedDict, defaultdict, UserDict, MappingProxyType)


def fresh_items(old: dict[Any, Any], new: dict[Any, Any]) -> Iterator[tuple[Any, Any]] | None:
    """The items that were replaced or added, found at the speed of C. None if a key was removed or has moved."""
    if len(new) < len(old) or not all(map(is_, old, new)):
        return None
    return compress(new.items(), chain(map(is_not, old.values(), new.values()), repeat(True)))


def _convert(pairs: Any, key: Callable[[Any], Any], value: Callable[[Any], Any]) -> list[tuple[Any, Any]]:
    done = []
    for name, item in pairs:
        try:
            done.append((key(name), value(item)))
        except Misfit as misfit:
            raise misfit.at(name) from None
    return done


def _as_plain(pairs: list[tuple[Any, Any]]) -> Any:
    for key, _ in pairs:
        if key == TAG or type(key) not in (str, int):
            return tagged("dict", [part for pair in pairs for part in pair])
    return dict(pairs)


def checksum(shape: Shape) -> int:
    return crc32(shape.label.encode())
