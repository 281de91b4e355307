"""A lenient shape keeps a value that misses its hint, and stores one that fits as a strict shape does."""

import dataclasses
import enum
from collections import OrderedDict
from collections.abc import Sequence
from datetime import date
from typing import Annotated, Any, Literal

import numpy as np
import pytest
from annotated_types import Ge
from hypothesis import given, settings, strategies as st
from pydantic import SecretStr
from typing_extensions import TypedDict

from schemakit import Live
from schemakit.errors import path_of
from schemakit.schema.codec.base import Misfit, SecretMisfit
from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.codec.forms import Describer
from schemakit.schema.codec.infer import Inference
from schemakit.schema.codec.objects import keeping, noting_misses
from schemakit.schema.codec.records import without_marks
from tests.schema.codec.test_round_trip import GENERATED, Cat, Point, anatomy, anything

Count = Annotated[int, Ge(0)]


class Line(TypedDict):
    name: str
    count: Count


class Tone(enum.StrEnum):
    LOW = "low"


@dataclasses.dataclass
class Later:
    on: "date"
    rest: "list[Missing]"  # noqa: F821


def lenient(annotation):
    return Inference(lenient=True).shape(annotation)


def reloaded(annotation, value):
    with noting_misses() as misses:
        plain = lenient(annotation).dump(value)
    return lenient(annotation).load(unpack(pack(plain))), [miss.path for miss in misses]


@pytest.mark.parametrize("case", GENERATED)
@settings(max_examples=10)
@given(data=st.data())
def test_what_fits_is_stored_as_by_the_strict_shape_and_anything_else_is_kept(case, data):
    annotation, values = GENERATED[case]
    value, other = data.draw(values), data.draw(anything)
    with noting_misses() as misses:
        assert pack(lenient(annotation).dump(value)) == pack(Inference().shape(annotation).dump(value))
    assert not misses
    assert anatomy(reloaded(list[annotation], [value, other])[0]) == anatomy([value, other])


@pytest.mark.parametrize(
    ("annotation", "value", "paths"),
    [
        (str, None, [[]]),
        (date, "2030-01-01", [[]]),
        (list[int], [1, "a", None], [[1], [2]]),
        (Sequence[int], (1, "a"), [[1]]),
        (dict[str, list[int] | str] | None, {"a": [1, 1.5], 2: "b"}, [["a", 1], [2]]),
        (list[Line], [{"name": "a"}, {"name": "a", "count": 1, "more": 2}], [[0, "count"], [1, "more"]]),
        (Cat, {"name": "a"}, [[]]),
        (tuple[int, int], [1, 2], [[]]),
        (Literal["a"], "b", [[]]),
        (list[Point], [Point("one")], [[0, "x"]]),
        (dict[str, int], OrderedDict(a="b"), [["a"]]),
        (list[int] | list[str], ["a"], []),
        (tuple[int, str, float, float, dict], (True, Tone.LOW, np.float64(1), 1, OrderedDict(a=1)), []),
        (list[Any], [Point("one")], []),
        (Later, Later(date.min, [Cat()]), []),
    ],
)
def test_a_value_is_kept_and_each_real_miss_is_noted_with_its_path(annotation, value, paths):
    back, noted = reloaded(annotation, value)
    assert (anatomy(back), noted) == (anatomy(value), paths)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(Count, -5), (Count | None, -5.5), (Count | str, -5.5), (list[Count], (-1,)), (Line, {"count": -1})],
)
def test_constraints_hold_for_a_near_miss_too(annotation, value):
    with pytest.raises(Misfit, match="greater than or equal to 0"):
        reloaded(annotation, value)


@pytest.mark.parametrize("serde", [False, None])
def test_the_inside_of_a_model_stays_strict(serde):
    with keeping(serde), pytest.raises(Misfit, match=r"name: expected str") as caught:
        lenient(list[Cat | None]).dump([Cat.model_construct(name=1)])
    assert path_of(caught.value.path) == path_of([0, "name"])


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(list[SecretStr], [SecretStr("a")]), (str, SecretStr("a")), (list[Annotated[str, Live]], ("a",))],
)
def test_a_secret_is_refused_at_the_dump(annotation, value):
    shape = lenient(annotation)
    with pytest.raises(SecretMisfit):
        shape.dump(value)
    with keeping(None):
        assert shape.load(shape.dump(value)) == value


def test_a_list_with_an_odd_item_is_dumped_again_only_where_it_changed():
    shape, old = lenient(Sequence[Line]), [{"name": "a", "count": 1}, "odd"]
    before = shape.dump(old)
    with noting_misses() as misses:
        after = shape.redump([*old, None], old, before)
    assert (after[0] is before[0], after[1] is before[1], [miss.path for miss in misses]) == (True, True, [[2]])


def test_migrations_and_diff_do_not_see_the_leniency():
    assert without_marks(lenient(list[int]).dump([1, "2"])) == [1, "2"]
    assert Describer().form(lenient(list[Count | None])) == Describer().form(Inference().shape(list[Count | None]))
