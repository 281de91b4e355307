import itertools
from typing import Annotated

import pytest
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr, field_validator, model_validator
from pydantic_core import core_schema

from schemakit import Live, LLMState, MessagesState, MultiAgentState, Private, ReactAgentState, StateSchema, ToolState
from schemakit.reducers import add, append, merge, union, upsert
from schemakit.testing import check_schema


def failure(schema, **options):
    with pytest.raises(AssertionError) as raised:
        check_schema(schema, **options)
    return str(raised.value)


class Item(BaseModel):
    id: int
    note: str = ""


class Sound(LLMState):
    owner: str
    key: SecretStr
    greeting: str = Field(default_factory=lambda data: f"hello {data['owner']}")
    items: Annotated[list[Item], upsert("id")] = []
    recent: Annotated[list[int], append, Field(max_length=2)] = []
    seen: Annotated[set[str], union, Private] = set()
    counts: Annotated[dict[str, int], merge] = {}
    total: Annotated[float, add] = 0
    best: Annotated[int, max] = 0


@pytest.mark.parametrize("schema", [StateSchema, MessagesState, ToolState, ReactAgentState, MultiAgentState, Sound])
def test_a_sound_state_passes(schema):
    assert check_schema(schema, max_examples=15) is None


def test_a_reducer_that_is_not_deterministic_fails():
    clock = itertools.count()

    class Stamped(StateSchema):
        total: Annotated[int, lambda old, new: old + new + next(clock)] = 0

    message = failure(Stamped)
    assert "Stamped.total: the reducer is not deterministic" in message
    assert "(0, 0)" in message


def test_a_reducer_that_changes_the_type_fails_with_the_smallest_example():
    def halve(old, new):
        return new / 2 if new > 10 else new

    class Mean(StateSchema):
        score: Annotated[int, halve] = 0

    message = failure(Mean)
    assert "Mean.score: the reducer gave 5.5, which is not of the type int" in message
    assert message.endswith("Smallest example: halve(0, 11)")
    assert failure(Mean) == message
    check_schema(Mean, writes={"score": st.integers(max_value=10)}, max_examples=10)


def test_a_reducer_that_crashes_fails():
    class Ratio(StateSchema):
        ratio: Annotated[int, lambda old, new: old // new] = 0

    assert "Ratio.ratio: the reducer raised ZeroDivisionError" in failure(Ratio)


def test_a_value_that_a_checkpoint_changes_fails():
    class Cents(int):
        @classmethod
        def __get_pydantic_core_schema__(cls, source, handler):
            lossy = core_schema.plain_serializer_function_ser_schema(lambda cents: min(int(cents), 99))
            return core_schema.no_info_after_validator_function(cls, core_schema.int_schema(), serialization=lossy)

    class Till(StateSchema):
        price: Cents

    message = failure(Till)
    assert message.startswith("Till.price ")
    assert message.endswith("Till(price=100)")


def test_a_live_value_that_reaches_a_stored_field_fails():
    class Leaky(StateSchema):
        token: Annotated[SecretStr, Live]
        header: str = ""

        @field_validator("header")
        @classmethod
        def sign(cls, header, info):
            return header + info.data["token"].get_secret_value()

    assert "Leaky.header carries the Live field 'token' into the checkpoint" in failure(Leaky)


def test_an_invalid_default_fails():
    class Retrying(StateSchema):
        retries: int = Field(0, ge=1)

    assert "Retrying.retries: the default, 0, is invalid" in failure(Retrying)


def test_defaults_that_break_a_rule_together_fail():
    class Range(StateSchema):
        low: int = 5
        high: int = 1

        @model_validator(mode="after")
        def ordered(self):
            assert self.low <= self.high, "low is above high"
            return self

    assert "low is above high" in failure(Range)
