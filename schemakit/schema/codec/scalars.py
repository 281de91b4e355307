"""The standard library's single values, and pydantic's URLs."""

import ipaddress
import re
from array import array
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import AnyUrl
from pydantic_core import TzInfo

from schemakit.schema.codec.arrays import dump_numpy, is_numpy, load_numpy
from schemakit.schema.codec.base import Misfit, Shape, tag_of, tagged
from schemakit.schema.codec.objects import dump_subclass, hold, load_held

Convert = Callable[[Any], Any]


class Native(Shape):
    """A value that is its own stored form."""

    native = True

    def __init__(self, kind: type, *also: type) -> None:
        self.label = kind.__name__
        self.kinds = (kind, *also)
        self.as_is = frozenset(self.kinds)

    def dump(self, value: Any) -> Any:
        if type(value) in self.kinds:
            return value
        raise self.misfit(value)

    def load(self, plain: Any) -> Any:
        return Native.dump(self, plain)


class _Text(Shape):
    """A string."""

    label, native, exact = "str", True, True
    as_is = frozenset({str})

    def dump(self, value: Any) -> Any:
        if type(value) is not str:
            return dump_subclass(self, value, str)
        try:
            if not value.isascii():
                value.encode()
        except UnicodeEncodeError:  # A lone surrogate, as in a file name that is not UTF-8.
            return tagged("str", value.encode(errors="surrogatepass"))
        return value

    def load(self, plain: Any) -> Any:
        if type(plain) is str:
            return plain
        if tag_of(plain) == "str":
            return plain["v"].decode(errors="surrogatepass")
        return load_held(self, plain, str)


class _Integer(Shape):
    """An int, stored as text if it needs more than 64 bits."""

    label, native, exact = "int", True, True
    as_is = frozenset({int})

    def dump(self, value: Any) -> Any:
        if type(value) is not int:
            return dump_subclass(self, value, int)
        return value if -(2**63) <= value < 2**63 else tagged("int", hex(value))

    def load(self, plain: Any) -> Any:
        if type(plain) is int:
            return plain
        if tag_of(plain) == "int":
            return int(plain["v"], 16)
        return load_held(self, plain, int)


class _Float(Native):
    """A float, or an int in its place: pydantic leaves a default such as `0` as it is."""

    def dump(self, value: Any) -> Any:
        if type(value) is float:
            return value
        if isinstance(value, float) and is_numpy(value):
            return dump_numpy(value, TEXT.dump)
        if isinstance(value, int):
            return INTEGER.dump(value) if type(value) is int else dump_subclass(self, value, int)
        return dump_subclass(self, value, float)

    def load(self, plain: Any) -> Any:
        if type(plain) in self.kinds:
            return plain
        if tag_of(plain) == "numpy" and plain["shape"] is None and plain["dtype"] in ("<f8", ">f8"):
            return load_numpy(plain, TEXT.load)
        return INTEGER.load(plain) if tag_of(plain) else load_held(self, plain, self.kinds)


TEXT, INTEGER = _Text(), _Integer()


def _as_text(value: Any) -> Any:
    return TEXT.dump(str(value))


class Spelled(Shape):
    """A value that is stored as text, or as a few numbers."""

    def __init__(self, label: str, kind: type, read: Convert, write: Convert = _as_text, form: type = str) -> None:
        self.label, self.kind, self.read, self.write, self.form = label, kind, read, write, form

    def dump(self, value: Any) -> Any:
        if type(value) is not self.kind:
            if isinstance(value, self.kind) and type(value) not in SCALARS:
                return hold(value, self.misfit(value))
            raise self.misfit(value)
        return self.write(value)

    def load(self, plain: Any) -> Any:
        if tag_of(plain) == self.label:
            plain = plain["v"]
        if tag_of(plain) == "str":
            plain = TEXT.load(plain)
        if type(plain) is not self.form:
            return load_held(self, plain, self.kind)
        try:
            return self.read(plain)
        except (ValueError, TypeError, LookupError, ArithmeticError, OSError, re.error):
            raise Misfit(f"not a valid {self.label}") from None


def _write_moment(moment: datetime | time) -> Any:
    """ISO 8601, then `[fold]` in an hour that repeats, then `[Europe/Paris]`, or `[=CET]` for a named offset."""
    zone = moment.tzinfo
    key = isinstance(zone, ZoneInfo) and zone.key
    if not (key or zone is None or isinstance(zone, timezone | TzInfo)):
        return hold(
            moment, Misfit(f"a time zone of type {type(zone).__name__} cannot be stored; use zoneinfo.ZoneInfo")
        )
    notes = [*(["fold"] if moment.fold else []), *([key] if key else (f"={name}" for name in _own_name(zone)))]
    return TEXT.dump(moment.isoformat() + "".join(f"[{note}]" for note in notes))


def _read_moment(kind: Any, text: str) -> Any:
    text, folded, rest = text.partition("[fold]")
    stamp, _, zone = (text + rest).removesuffix("]").partition("[")
    moment = kind.fromisoformat(stamp)
    if zone:
        moment = moment.replace(tzinfo=timezone(moment.utcoffset(), zone[1:]) if zone[0] == "=" else ZoneInfo(zone))
    return moment.replace(fold=1) if folded else moment


def _write_span(span: timedelta) -> list[int]:
    return [span.days, span.seconds, span.microseconds]


def _write_offset(zone: timezone) -> list[Any]:
    return [*_write_span(zone.utcoffset(None)), *_own_name(zone)]


def _own_name(zone: Any) -> list[str]:
    """The name that a fixed offset was given, if it has one."""
    return [zone.tzname(None)] if type(zone) is timezone and len(zone.__reduce__()[1]) > 1 else []


def _write_range(span: range) -> list[Any]:
    return [INTEGER.dump(part) for part in (span.start, span.stop, span.step)]


def _write_pattern(pattern: re.Pattern[Any]) -> list[Any]:
    return [TEXT.dump(pattern.pattern) if isinstance(pattern.pattern, str) else pattern.pattern, pattern.flags]


def _read_pattern(parts: list[Any]) -> re.Pattern[Any]:
    source, flags = parts
    return re.compile(source if type(source) is bytes else TEXT.load(source), flags)


_ADDRESSES: list[Any] = [
    getattr(ipaddress, f"IPv{v}{kind}") for v in (4, 6) for kind in ("Address", "Network", "Interface")
]
_URLS: list[Any] = [AnyUrl, *(kind for kind in AnyUrl.__subclasses__() if kind.__module__ == AnyUrl.__module__)]

SPELLED = [
    Spelled("datetime", datetime, lambda text: _read_moment(datetime, text), _write_moment),
    Spelled("time", time, lambda text: _read_moment(time, text), _write_moment),
    Spelled("date", date, date.fromisoformat),
    Spelled("timedelta", timedelta, lambda parts: timedelta(*parts), _write_span, list),
    Spelled("timezone", timezone, lambda p: timezone(timedelta(*p[:3]), *p[3:]), _write_offset, list),
    Spelled("zone", ZoneInfo, ZoneInfo),
    Spelled("decimal", Decimal, Decimal),
    Spelled("fraction", Fraction, Fraction),
    Spelled("complex", complex, complex),
    Spelled("uuid", UUID, UUID),
    Spelled("path", type(Path()), Path),
    Spelled("posix path", PurePosixPath, PurePosixPath),
    Spelled("windows path", PureWindowsPath, PureWindowsPath),
    Spelled("bytearray", bytearray, bytearray, bytes, bytes),
    Spelled("range", range, lambda parts: range(*map(INTEGER.load, parts)), _write_range, list),
    Spelled("array", array, lambda parts: array(*parts), lambda items: [items.typecode, items.tolist()], list),
    Spelled("pattern", re.Pattern, _read_pattern, _write_pattern, list),
    *(Spelled(kind.__name__.lower(), kind, kind) for kind in (*_ADDRESSES, *_URLS)),
]

SCALARS: dict[Any, Shape] = {
    str: TEXT,
    int: INTEGER,
    float: _Float(float, int),
    **{kind: Native(kind) for kind in (bool, bytes, type(None))},
    **{shape.kind: shape for shape in SPELLED},
}
SCALARS[Path] = SCALARS[type(Path())]
