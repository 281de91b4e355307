"""Stored values name no declared class, so the classes may change."""

import dataclasses
from typing import Any
from uuid import UUID, uuid4

import pytest
from pydantic import Field, create_model

from schemakit import StoredStateError
from tests.schema.threads import Thread, state_of

Cat, Dog, Kitten, Puppy = (create_model(name, name=str) for name in ("Cat", "Dog", "Kitten", "Puppy"))


def reopened(before, value, after):
    thread = Thread(state_of(before, None))
    thread.write({"x": value})
    return thread.opened_as(state_of(after, None))


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (Dog | Cat, Cat),
        (Kitten | Dog, Kitten),
        (Dog | Kitten, Kitten),
        (Kitten | Puppy, Kitten),
        (Puppy | Dog | int | Cat, Cat),
    ],
)
def test_the_members_of_a_union_may_be_renamed_and_reordered(after, expected):
    assert reopened(Cat | Dog, Cat(name="a"), after).reload() == {"x": expected(name="a")}


@pytest.mark.parametrize(("before", "after"), [(Cat | Dog, Dog | int), (Cat, Dog | Cat)])
def test_a_value_is_never_taken_for_another_member(before, after):
    with pytest.raises(StoredStateError, match="x: "):
        reopened(before, Cat(name="a"), after).reload()


def test_a_union_may_gain_a_member_with_other_fields():
    bird = create_model("Bird", name=str, wings=(int, 2))
    assert reopened(Cat, Cat(name="a"), bird | Cat).reload() == {"x": Cat(name="a")}


def test_a_model_may_be_renamed_gain_a_default_and_become_a_dataclass():
    old = create_model("Old", name=str, size=(int, 1))
    new = dataclasses.make_dataclass("New", [("name", str), ("size", int, 2), ("age", int, 3)])
    assert reopened(old, {"name": "a"}, new).reload() == {"x": new("a", 1, 3)}


def test_an_id_added_to_a_stored_model_is_made_once():
    identified = create_model("Cat", name=str, id=(UUID, Field(default_factory=uuid4)))
    thread = reopened(list[Cat], [{"name": "a"}], list[identified])
    assert thread.write() == thread.reload() == thread.write()


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"name": int}, "name"),
        ({}, "name"),
        ({"name": str, "age": int}, "age"),
        ({"name": (str, Field(min_length=2))}, "name"),
    ],
)
def test_a_stored_value_that_no_longer_fits_is_named(fields, path):
    with pytest.raises(StoredStateError, match=rf"x\[0\]\.{path}"):
        reopened(list[Cat], [{"name": "a"}], list[create_model("Cat", **fields)]).reload()


@pytest.mark.parametrize("after", [dict[str, int], Any])
def test_a_model_with_unset_fields_may_become_a_dict(after):
    assert reopened(create_model("Size", width=(int, 1)), {}, after).reload() == {"x": {"width": 1}}
