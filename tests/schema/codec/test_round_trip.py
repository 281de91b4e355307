"""A value comes back from a checkpoint equal and of the same type, at every depth."""

import dataclasses
import enum
import ipaddress
import numbers
import re
from array import array
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, UserString, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from types import MappingProxyType, SimpleNamespace
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given, settings, strategies as st
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, AnyMessage, ChatMessage, HumanMessage, SystemMessage, ToolMessage
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, PrivateAttr, RootModel
from typing_extensions import TypeAliasType, TypedDict

from schemakit import MessagesState, UpdateError
from tests.schema.threads import Thread, after_writes, state_of

T = TypeVar("T")


def anatomy(value):
    """All that can be told about a value, with a field's read-only container counted as the ordinary one."""
    kind = next((base for base in type(value).__bases__ if type(value).__name__.startswith("ReadOnly")), type(value))
    if isinstance(value, BaseModel):
        return kind, anatomy(sorted(value)), anatomy(value.__pydantic_private__)
    if dataclasses.is_dataclass(value):
        return kind, [anatomy(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return kind, [anatomy(item) for item in value.items()], getattr(value, "default_factory", None)
    if isinstance(value, set | frozenset):
        return kind, sorted(map(repr, map(anatomy, value)))
    if isinstance(value, list | tuple | deque):
        return kind, [anatomy(item) for item in value], getattr(value, "maxlen", None)
    return kind, repr(value)


def assert_round_trip(annotation, *values):
    thread = Thread(state_of(annotation, None))
    for value in values:
        returned = thread.write({"x": value})["x"]
        assert anatomy(thread.reload()["x"]) == anatomy(returned) == anatomy(value)


class Color(enum.Enum):
    RED = "red"
    MIXED = (1, 2)


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int
    when: date | None = None


@pydantic.dataclasses.dataclass
class Tagged(Generic[T]):
    value: T


class Pair(NamedTuple):
    left: Decimal
    right: tuple[int, ...] = ()


class Entry(TypedDict):
    id: UUID
    at: NotRequired[time]


class Page(BaseModel, Generic[T]):
    items: list[T]


class Tree(BaseModel):
    size: int = 0
    children: list["Tree"] = []


class Chain(BaseModel, Generic[T]):
    value: T
    rest: "Chain[T] | None" = None


@dataclasses.dataclass
class Holder(Generic[T]):
    held: T


@dataclasses.dataclass
class TreeHolder(Holder[Tree]):
    pass


class Days(RootModel[list[date]]):
    pass


class Cat(BaseModel):
    name: str = ""


class Dog(BaseModel):
    name: str = ""


class Kitten(Cat):
    age: int = 0


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Sum(BaseModel):
    term: "Sum | Product | Leaf"
    kind: Literal["sum"] = "sum"


class Product(BaseModel):
    term: "Sum | Product | Leaf"
    kind: Literal["product"] = "product"


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    user_id: int = Field(alias="userId")
    _visits: int = PrivateAttr(0)


Nest = TypeAliasType("Nest", "date | list[Nest]")

text = st.text(st.characters(), max_size=4) | st.sampled_from(["$", "v", "2030-01-31", "\ud800"])
zones = st.sampled_from(
    [None, UTC, ZoneInfo("Europe/Paris"), timezone(timedelta(hours=-3)), timezone(timedelta(0), "Z]")]
)
hashable = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.just(-(2**70)),
    text,
    st.binary(max_size=3),
    st.floats(allow_nan=False),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.complex_numbers(allow_nan=False),
    st.dates(),
    st.datetimes(timezones=zones),
    st.times(timezones=zones),
    st.timedeltas(),
    st.uuids(),
    st.ip_addresses(),
)
anything = st.recursive(
    hashable | st.just(float("nan")) | st.frozensets(hashable, max_size=2) | st.sets(hashable, max_size=2),
    lambda inner: st.one_of(
        [st.lists(inner, max_size=3).map(kind) for kind in (list, tuple, deque)]
        + [st.dictionaries(text | hashable, inner, max_size=3).map(kind) for kind in (dict, OrderedDict)]
    ),
    max_leaves=6,
)
words = st.text("ab$é", max_size=3)
json = st.dictionaries(words, st.none() | st.integers() | words | st.lists(words, max_size=2), max_size=2)
content = words | st.lists(json, max_size=2)
calls = st.lists(st.fixed_dictionaries({"name": words, "args": json, "id": words}), max_size=2)
messages = st.one_of(
    st.builds(HumanMessage, content, id=st.none() | words, name=st.none() | words, custom=words),
    st.builds(SystemMessage, content, additional_kwargs=json),
    st.builds(ChatMessage, content, role=words),
    st.builds(AIMessage, content, tool_calls=calls, response_metadata=json),
    st.builds(
        ToolMessage, content, tool_call_id=words, artifact=hashable, status=st.sampled_from(["success", "error"])
    ),
)
trees = st.recursive(st.builds(Tree), lambda inner: st.builds(Tree, children=st.lists(inner, max_size=2)), max_leaves=4)
pets = st.one_of([st.builds(kind, name=words) for kind in (Cat, Dog, Kitten)])
numbers_in = st.lists(st.integers(0, 3), max_size=2)


def in_key_order(entry):
    return {key: entry[key] for key in Entry.__annotations__ if key in entry}


GENERATED = {
    "any": (Any, anything),
    "message": (AnyMessage, messages),
    "message in any": (Any, messages),
    "enums": (Color | Level | Access | int | str, st.sampled_from([*Color, *Level, *Access, Access(3), 1, "red"])),
    "records": (
        Point | Pair | Entry,
        st.builds(Point, when=st.dates())
        | st.fixed_dictionaries({"id": st.uuids()}, optional={"at": st.times()}).map(in_key_order)
        | st.builds(Pair, st.just(Decimal(1))),
    ),
    "generic": (Page[date], st.builds(Page[date], items=st.lists(st.dates(), max_size=2))),
    "recursive": (Tree, trees),
    "root": (Days, st.lists(st.dates(), max_size=2).map(Days)),
    "same fields": (Cat | Dog | Kitten | dict[str, str], pets | st.fixed_dictionaries({"name": words})),
    "same text": (
        str | date | Path | Decimal,
        st.dates() | st.dates().map(str) | words.map(Path) | st.just(Decimal(1)),
    ),
    "same number": (float | int | bool, st.sampled_from([1, 1.0, True, 2**70])),
    "same items": (set[int] | tuple[int, ...] | list[int], st.one_of([numbers_in.map(k) for k in (set, tuple, list)])),
    "abstract in a union": (Sequence[int] | str, numbers_in | numbers_in.map(tuple) | words),
    "keys": (
        dict[date | str | tuple[int, int], int],
        st.dictionaries(st.dates() | words | st.just((1, 2)), st.integers()),
    ),
    "alias": (Nest, st.recursive(st.dates(), lambda inner: st.lists(inner, max_size=2), max_leaves=3)),
}


@pytest.mark.parametrize("case", GENERATED)
@settings(max_examples=12)
@given(data=st.data())
def test_generated_values_come_back_exactly(case, data):
    annotation, values = GENERATED[case]
    first = data.draw(st.lists(values, min_size=4, max_size=8))
    assert_round_trip(list[annotation], first, first[::-1])


STANDARD = [
    bytearray(b"a"),
    range(2**70, 2**70 + 2),
    slice(1, None),
    re.compile("a+", re.IGNORECASE),
    re.compile(b"a"),
    array("d", [1.5]),
    Path("a/b"),
    PurePosixPath("/a"),
    PureWindowsPath("C:/a"),
    ipaddress.ip_network("10.0.0.0/8"),
    ipaddress.ip_interface("::1/64"),
    ZoneInfo("Asia/Tokyo"),
    timezone(timedelta(hours=1), "CET"),
    datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    Decimal("1.50"),
    Fraction(1, 3),
    -0.0,
    Counter("aab"),
    defaultdict(list, a=[1]),
    deque([1], maxlen=2),
    ChainMap({"a": 1}, {"a": 2}),
    MappingProxyType({"a": 1}),
    SimpleNamespace(a=date(2030, 1, 1)),
    UserDict(a=1),
    UserList([1]),
    UserString("a"),
    Document("text", metadata={"page": 1}),
]


def test_standard_library_values_come_back_exactly_with_no_annotation():
    assert_round_trip(Any, STANDARD)


@pytest.mark.parametrize("value", STANDARD, ids=lambda value: type(value).__name__)
def test_standard_library_values_come_back_exactly_under_their_own_type(value):
    assert_round_trip(defaultdict[str, list] if type(value) is defaultdict else type(value), value)


Hex = Annotated[memoryview, PlainValidator(lambda v: memoryview(bytes.fromhex(v)) if type(v) is str else v)]


@pytest.mark.parametrize(
    ("annotation", "values"),
    [
        (pydantic.HttpUrl | str, [pydantic.HttpUrl("https://example.com/a"), "https://example.com/a"]),
        (pydantic.AnyUrl, [pydantic.AnyUrl("ftp://example.com"), pydantic.HttpUrl("https://example.com")]),
        (pydantic.ByteSize, [pydantic.ByteSize(5)]),
        (pydantic.AwareDatetime, [datetime(2030, 1, 1, tzinfo=UTC)]),
        (pydantic.IPvAnyAddress, [ipaddress.ip_address("::1")]),
        (pydantic.JsonValue, [{"a": [1, None, 1.5, {"$": "date"}]}]),
        (NewType("Id", UUID), [UUID(int=1)]),
        (Tagged[date], [Tagged(date(2030, 1, 1))]),
        (Literal[Color.RED, "red", 1, True], [Color.RED, "red", 1, True]),
        (tuple[int, Color] | tuple[()], [(1, Color.MIXED), ()]),
        (Chain[date], [Chain[date](value="2030-01-01", rest={"value": "2030-01-02"})]),
        (TreeHolder, [TreeHolder(Tree())]),
        (Mapping[str, int], [{"a": 1}]),
        (Collection[int], [[1], (1,), {1}]),
        (PurePath, [PurePosixPath("a")]),
        (tzinfo, [UTC, ZoneInfo("UTC")]),
        (numbers.Number, [1, 1.0, Fraction(1), Decimal(1)]),
        (Annotated[Sum | Product, Field(discriminator="kind")], [Product(term=Sum(term=Leaf()))]),
        (Cat, [Kitten(age=1)]),
        (Any, [Cat(), Color.RED, Pair(Decimal(1))]),
        (Open, [Open(userId=1, other=date(2030, 1, 1))]),
        (MessagesState, [MessagesState(messages=[HumanMessage("a")])]),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value)[:40],
)
def test_declared_types_come_back_exactly(annotation, values):
    assert_round_trip(annotation, *values)


def test_a_type_with_its_own_conversion_is_stored_by_it():
    assert after_writes(Annotated[Hex, PlainSerializer(memoryview.hex)], None, "ff") == b"\xff"


def test_a_deep_union_of_lookalike_models_loads_without_trying_every_path():
    term = Leaf()
    for _ in range(40):
        term = Product(term=term)
    assert after_writes(Sum | Product, None, term) == term


def test_a_model_remembers_which_fields_were_set():
    written = [Kitten(), Kitten(name=""), Kitten(age=1), Kitten(name="a", age=0)]
    loaded = after_writes(list[Kitten], [], written)
    assert [kitten.model_fields_set for kitten in loaded] == [kitten.model_fields_set for kitten in written]


def test_a_root_model_holds_nothing_but_its_root():
    assert vars(after_writes(Days, None, ["2030-01-31"])) == {"root": [date(2030, 1, 31)]}


def test_a_dataclass_keeps_what_its_post_init_set_and_does_not_run_it_again():
    @dataclasses.dataclass
    class Route:
        path: str

        def __post_init__(self):
            self.path, self.depth = "/r/" + self.path, 2

        @cached_property
        def handle(self):
            return object()

    route = Route("a")
    assert route.handle
    assert vars(after_writes(Route, None, route)) == {"path": "/r/a", "depth": 2}


class Odd(tzinfo):
    def utcoffset(self, moment):
        return timedelta(0)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Any, object(), "object cannot be stored"),
        (Any, defaultdict(lambda: 1), "factory"),
        (datetime, datetime(2030, 1, 1, tzinfo=Odd()), "zoneinfo"),
        (Point, Point("one"), r"x\.x: expected int"),
    ],
)
def test_a_value_that_would_come_back_different_is_refused(annotation, value, message):
    with pytest.raises(UpdateError, match=message):
        after_writes(annotation, None, value)
