import operator
from collections.abc import Sequence
from itertools import permutations
from typing import Annotated, Any, Literal, NotRequired

import pytest
from hypothesis import given, settings, strategies as st
from pydantic import AfterValidator, BaseModel, Field, ValidationError, create_model
from typing_extensions import TypeAliasType, TypedDict

from schemakit import Private, SchemaComposer, SchemaError, Shared, StateSchema
from schemakit.reducers import add, append
from tests.schema.threads import Thread


def sources(*declarations):
    return [create_model(name, x=declared) for name, declared in zip("ABCD", declarations, strict=False)]


def composed(models, base=StateSchema):
    composer = SchemaComposer("Composed", base=base)
    for model in models:
        composer.add_fields_from_model(model)
    return composer.build()


def accepted(state, values):
    def outcome(value):
        try:
            return [state(x=value).x]
        except ValidationError:
            return []

    return [result for value in values for result in outcome(value)]


class Animal(BaseModel):
    pass


class Cat(Animal):
    pass


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (int, Any),
        (int, float),
        (int, int | None),
        (int, TypeAliasType("Number", int | float)),
        (Literal["a"], str),
        (Literal["a"], Literal["a", "b"]),
        (list[int], list),
        (list[Cat], Sequence[Animal]),
        (dict[str, int], dict[str, Any] | None),
    ],
)
def test_the_narrower_type_wins_in_either_order(narrow, wide):
    for pair in permutations([narrow, wide]):
        assert composed(sources(*pair)).model_fields["x"].annotation == narrow


def bounded(kind=int, **constraints):
    return Annotated[kind, Field(**constraints)]


@pytest.mark.parametrize(
    ("one", "other", "tried", "expected"),
    [
        (bounded(ge=0, le=9), bounded(ge=3), [2, 3, 9, 10], [3, 9]),
        (bounded(gt=3), bounded(ge=3), [3, 4], [4]),
        (bounded(multiple_of=2), bounded(multiple_of=3), [2, 3, 6], [6]),
        (bounded(str, pattern="^a"), bounded(str, pattern="z$"), ["a", "z", "az"], ["az"]),
        (bounded(ge=0) | None, int, [None, -1, 0], [0]),
        (list[bounded(ge=0)], list[bounded(le=5)] | None, [[-1], [6], [5], None], [[5]]),
        (Annotated[str, AfterValidator(str.upper)], Annotated[str, AfterValidator(str.strip)], [" a "], ["A"]),
    ],
)
def test_the_constraints_and_validators_of_both_sources_hold(one, other, tried, expected):
    for pair in permutations([one, other]):
        assert accepted(composed(sources(*pair)), tried) == expected


def test_a_reducer_merges_with_its_twin_and_with_no_reducer():
    state = composed(
        sources((Annotated[list[int], operator.add], [0]), Annotated[list[int], append], Annotated[Any, add], list)
    )
    assert Thread(state).write({"x": [1]})["x"] == [0, 1]
    assert state.field_specs()["x"].sources == ("A", "B", "C", "D")


def test_every_conflict_is_listed_with_both_sources():
    class Grader(BaseModel):
        score: int
        tries: int = 1
        best: Annotated[int, max] = 0
        size: int = Field(ge=5)
        user: str = Field(alias="userId")
        note: Annotated[str, Private]

    class Judge(BaseModel):
        score: str
        tries: int = 2
        best: Annotated[int, min] = 0
        size: int = Field(lt=5)
        user: str = Field(alias="login")
        note: Annotated[str, Shared]

    with pytest.raises(SchemaError) as refused:
        composed([Judge, Grader])
    lines = str(refused.value).splitlines()
    assert {line.split("'")[1] for line in lines} == set(Grader.model_fields)
    assert len(lines) == 6
    assert all("Grader" in line and "Judge" in line for line in lines)
    assert "'score' is int in Grader and is str in Judge" in lines[0]


def test_the_base_states_own_declaration_settles_a_default():
    class Base(StateSchema):
        x: int = 7

    assert composed(sources((int, 1), (int, 2)), Base)().x == 7
    with pytest.raises(SchemaError, match="Declare it on the base state"):
        composed(sources((int, 1), (int, 2)))


def test_equal_defaults_agree_however_they_are_spelled():
    assert composed(sources((list[int], []), (list[int], Field(default_factory=list))))().x == []


@pytest.mark.parametrize(
    ("loose", "strict"),
    [((int | None, None), int), ((list[int], Field(default_factory=list)), bounded(list, min_length=1))],
)
def test_a_default_that_another_source_rules_out_makes_the_field_required(loose, strict):
    assert composed(sources(loose, strict)).model_fields["x"].is_required()


@pytest.mark.parametrize("key", [NotRequired[int], Annotated[int, operator.add]])
def test_a_typed_dict_has_no_default_to_conflict_with(key):
    assert composed([TypedDict("Keys", {"x": key}), *sources((int, 100))])().x == 100


TYPES = [int, float, int | None, Any, Literal[1, 2], bounded(ge=0) | None, str]
EXTRAS = [Field(ge=1), Field(le=1), Field(gt=1), add, max, Shared, Field(description="a"), Field(description="b")]
EXTRAS += [AfterValidator(lambda n: n and n * 2), AfterValidator(lambda n: n and n + 1)]


@st.composite
def declarations(draw):
    kind = draw(st.sampled_from(TYPES))
    annotation = kind if kind is str else Annotated[kind, draw(st.sampled_from(EXTRAS))]
    return annotation, draw(st.sampled_from([..., ..., 1, 2]))


def meaning(build):
    try:
        state = build()
    except SchemaError as error:
        return str(error)
    spec = state.field_specs()["x"]
    said = spec.annotation, spec.reducer, spec.markers, spec.sources, spec.info.default, spec.info.description
    return list(state.model_fields), said, accepted(state, [0, 1, 2, 3, 1.5, None])


def from_fields(fields):
    composer = SchemaComposer("Composed")
    for annotation, default in fields:
        composer.add_field("x", annotation, **({} if default is ... else {"default": default}))
    return composer.build()


@settings(max_examples=30)
@given(st.lists(declarations(), min_size=2, max_size=3))
def test_the_order_of_sources_never_changes_the_meaning(declared):
    for build, parts in ((composed, sources(*declared)), (from_fields, declared)):
        first, *others = [meaning(lambda: build(order)) for order in permutations(parts)]  # noqa: B023
        assert others == [first] * len(others)
