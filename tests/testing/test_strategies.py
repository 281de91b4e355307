import dataclasses
import runpy
import subprocess
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypeVar
from uuid import UUID

import pytest
from hypothesis import Phase, find, given, settings, strategies as st
from langchain_core.messages import AIMessage, ToolMessage
from pydantic import (
    AfterValidator,
    AliasPath,
    AwareDatetime,
    BaseModel,
    Field,
    HttpUrl,
    JsonValue,
    RootModel,
    SecretStr,
    field_validator,
    model_validator,
)
from typing_extensions import TypedDict

from schemakit import (
    Engine,
    Live,
    LLMState,
    MessagesState,
    Private,
    ReactAgentState,
    SchemaComposer,
    SchemaError,
    StateGraph,
    StateSchema,
)
from schemakit.engine.providers.history import sendable
from schemakit.reducers import add, append
from schemakit.testing import ScriptedModel, check_schema, inference, states, updates

T = TypeVar("T")
few = settings(max_examples=15, suppress_health_check=[])


class Colour(Enum):
    RED = 1
    BLUE = 2


class Cat(BaseModel, frozen=True):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    owner_name: str = Field(alias="ownerName", min_length=1)
    city: str = Field(validation_alias=AliasPath("address", "city"))


class Tree(BaseModel):
    label: str
    children: list["Tree"] = []
    twin: "Tree | None" = None


class Box(BaseModel, Generic[T], strict=True):
    item: T


class Span(BaseModel):
    start: int
    end: int

    @model_validator(mode="after")
    def ordered(self):
        assert self.start < self.end
        return self


class Row(TypedDict):
    n: Annotated[int, Field(gt=5)]
    note: NotRequired[str]


class Pair(NamedTuple):
    left: int
    right: Cat


@dataclasses.dataclass
class Point:
    x: float
    y: float = 0


class Client:
    def __init__(self, address: str):
        raise AssertionError("a client was built from drawn arguments")


def holding(annotation):
    return SchemaComposer("Holder", StateSchema).add_field("value", annotation).build()


def graph_on(schema, node):
    return StateGraph(schema).add_node("node", node).set_entry_point("node").compile()


TYPES = [
    Annotated[int, Field(gt=1000, lt=2000, multiple_of=97)],
    Annotated[float, Field(gt=0, lt=1, multiple_of=0.25)],
    Annotated[int | float, Field(ge=500, le=501)],
    Annotated[Decimal, Field(max_digits=5, decimal_places=2, gt=0)],
    Annotated[Decimal, Field(gt=0, lt=Decimal("0.01"))],
    Annotated[Decimal, Field(multiple_of=Decimal("0.05"), max_digits=4)],
    Annotated[str, Field(pattern=r"^[A-Z]{3}-\d{4}$")],
    Annotated[str, Field(pattern=r"^[a-z]+!$", min_length=30, max_length=32)],
    Annotated[str, AfterValidator(str.lower), Field(pattern=r"^[a-f]{8}$")],
    Annotated[list[Annotated[int, Field(ge=90, le=99)]], Field(min_length=3, max_length=4)],
    Annotated[Sequence[Colour], Field(min_length=12)],
    Annotated[date, Field(gt=date(2500, 1, 1))],
    Annotated[Cat | Dog, Field(discriminator="kind")],
    tuple[datetime, AwareDatetime, time, timedelta, UUID, Path, IPv4Address, HttpUrl, bytes],
    tuple[Counter[str], defaultdict[str, int], deque[int], Mapping[Colour, Any], JsonValue],
    tuple[frozenset[Cat], Row, Pair, Point, RootModel[list[int]], Box[Cat], Box[tuple[Path, ...]]],
    Annotated[list[Span], Field(min_length=5)],
    Tree,
]


@pytest.mark.parametrize("annotation", TYPES, ids=range(len(TYPES)))
def test_a_type_is_drawn_within_the_health_checks_and_survives_a_checkpoint(annotation):
    class Holder(StateSchema):
        value: annotation

    drawn = []
    few(given(states(Holder))(lambda state: drawn.append(repr(state.value))))()
    assert len(set(drawn)) > 1
    check_schema(Holder, max_examples=5)


def test_each_validator_transforms_a_value_once():
    class Inner(BaseModel):
        text: Annotated[Literal["a"], AfterValidator(lambda text: text + "!")]

        @model_validator(mode="after")
        def shout(self):
            self.text += "?"
            return self

    class Loud(StateSchema):
        inner: list[Inner]
        name: Literal["b"]
        _mark = field_validator("name")(lambda name: name + "!")

    few(
        given(states(Loud))(
            lambda s: pytest.fail(repr(s)) if {s.name, *(i.text for i in s.inner)} - {"b!", "a!?"} else None
        )
    )()
    assert find(states(Loud), lambda state: state.inner).inner[0].text == "a!?"


def test_examples_shrink_to_the_smallest():
    class Forest(LLMState):
        trees: list[Tree] = []
        score: int = Field(0, ge=0, alias="Score")

    state = find(states(Forest), lambda s: s.score > 40 and any(tree.children for tree in s.trees))
    assert (state.score, state.messages) == (41, [])
    assert state.trees == [Tree(label="", children=[Tree(label="")])]


@few
@given(states(ReactAgentState))
def test_conversations_need_no_repair_and_engines_are_fakes(state):
    assert sendable(state.messages)[: len(state.messages)] == state.messages
    assert len({message.id for message in state.messages}) == len(state.messages)
    assert isinstance(state.engines["main"].invoke(state), AIMessage)


def test_conversations_include_tool_calls():
    state = find(states(MessagesState), lambda s: any(isinstance(m, ToolMessage) for m in s.messages))
    assert [message.type for message in state.messages] == ["human", "ai", "tool"]


def test_a_composed_states_engines_are_faked_and_give_typed_answers():
    real = ScriptedModel([])
    schema = SchemaComposer("Judged").add_fields_from_engine(Engine(real, name="judge", output_schema=Cat)).build()
    state = find(states(schema), lambda state: True)
    assert state.engines["judge"].parse(state.engines["judge"].invoke(state)) == Cat(kind="cat", lives=1)
    assert real.prompts == []


class Shop(LLMState):
    key: SecretStr
    pets: Annotated[list[Cat], append, Field(max_length=2)] = []
    total: Annotated[int, add, Field(ge=0)] = 0
    tags: Annotated[list[str], lambda old, new: old + new] = []
    hidden: Annotated[int, Private] = 0
    low: int = 0
    high: int = 10

    @model_validator(mode="after")
    def ordered(self):
        assert self.low <= self.high
        return self


@few
@given(states(Shop), updates(Shop))
def test_a_drawn_state_is_a_valid_input_and_a_drawn_update_a_valid_write(state, update):
    assert graph_on(Shop, lambda _: None).invoke(state)["pets"] == state.pets
    written = graph_on(Shop, lambda _: update).invoke({}, context={"key": "k"})
    assert written["pets"] == update.get("pets", [])


def test_an_update_has_the_type_that_its_reducer_takes():
    def push(old: list[str], new: str) -> list[str]:
        return [*old, new]

    class Log(StateSchema):
        lines: Annotated[list[str], push] = []

    assert find(updates(Log), bool) == {"lines": ""}


@few
@given(states(Shop, total=st.integers(5, 6), tags=["x"]), updates(Shop, total=3))
def test_an_override_is_a_strategy_or_a_value(state, update):
    assert (state.total in (5, 6), state.tags, update["total"]) == (True, ["x"], 3)


def test_an_unknown_override_is_refused():
    with pytest.raises(SchemaError, match="Did you mean 'total'"):
        states(Shop, totl=1)


def test_a_type_that_cannot_be_generated_is_named_with_the_way_out():
    class Connected(StateSchema):
        db: Annotated[Client, Live]
        spare: Annotated[Client | None, Live] = None

    with pytest.raises(SchemaError, match=r"Connected\.db cannot be generated.*Client.*states\(Connected, db="):
        states(Connected)
    client = object.__new__(Client)
    assert find(states(Connected, db=client), lambda state: True).db is client


def test_a_validator_that_no_draw_meets_is_named():
    class Picky(StateSchema):
        iban: Annotated[str, AfterValidator(lambda text: text if len(text) == 900 else int("no"))]

    with pytest.raises(SchemaError, match=r"no valid Picky was drawn \(iban: .*iban=\.\.\."):
        settings(phases=[Phase.generate])(given(states(Picky))(lambda state: None))()


def test_a_registered_strategy_is_used_for_a_nested_model():
    class Special(BaseModel):
        n: int

    st.register_type_strategy(Special, st.just(Special(n=77)))
    assert find(states(holding(list[Special])), lambda state: state.value).value == [Special(n=77)]


def test_from_type_draws_any_state():
    class Late(MessagesState):
        code: Annotated[str, Field(pattern="^x[0-9]$")]

    assert find(st.from_type(list[Late]), bool)[0].code == "x0"


def test_the_inference_hook_leaves_other_users_of_hypothesis_alone(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "schemakit"]:
        monkeypatch.delitem(sys.modules, name)
    runpy.run_path(inference.__file__)["install"]()
    assert find(st.from_type(Point), lambda point: True) == Point(0)
    assert "schemakit.schema" not in sys.modules
    monkeypatch.undo()
    inference.install()


def test_the_inference_hook_does_not_load_langgraph():
    program = "import sys, hypothesis; from schemakit.testing.inference import install; install(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"langgraph", "langchain_core"} & set(loaded)


def test_states_are_drawn_when_hypothesis_has_moved_its_tables(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("hypothesis.strategies._internal.types._global_extra_lookup")
        patch.delattr("hypothesis.strategies._internal.types._global_type_lookup")
        inference.install()
        drawn = states(holding(Point))
    assert isinstance(find(drawn, lambda state: True).value, Point)
