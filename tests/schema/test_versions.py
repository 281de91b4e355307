import pytest
from pydantic import BaseModel

from schemakit import SchemaComposer, SchemaError, StateSchema, StoredStateError, migration
from tests.schema.threads import Thread


class Item(BaseModel):
    name: str
    qty: int = 1


class First(StateSchema):
    item: Item | None = None
    a: int = 1
    b: int = 2


@pytest.fixture
def stored():
    thread = Thread(First)
    thread.write({"item": {"name": "nail"}})
    return thread


def test_a_migration_gets_plain_fields_and_is_inherited_with_the_version(stored):
    seen = []

    class Second(First, version=2):
        @migration(to=2)
        @classmethod
        def double(cls, fields):
            seen.append(fields)
            return fields | {"a": fields["a"] * 2}

    class Third(Second, version=3):
        @classmethod
        @migration(to=3)
        def _increment(cls, fields):
            return fields | {"a": fields["a"] + 1}

    assert stored.opened_as(SchemaComposer("Composed", base=Third).build()).reload()["a"] == 3
    assert seen[0] == {"item": {"name": "nail", "qty": 1}, "a": 1, "b": 2}


def test_the_migrations_of_two_bases_to_one_version_both_run(stored):
    class Left(First, version=2):
        left = migration(to=2)(lambda cls, fields: fields | {"a": 10})

    class Right(First, version=2):
        right = migration(to=2)(lambda cls, fields: fields | {"b": 20})

    class Both(Left, Right):
        pass

    class Replaced(Both):
        own = migration(to=2)(lambda cls, fields: fields | {"a": 5})

    assert [(v["a"], v["b"]) for v in (stored.opened_as(s).reload() for s in (Both, Replaced))] == [(10, 20), (5, 2)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"c": 1}, "migrated thread holds 'c'.* Check that a @migration moves"),
        ({"a": []}, "Check that a @migration con"),
    ],
)
def test_a_migrations_own_mistake_is_not_blamed_on_the_version(stored, mistake, message):
    class Second(First, version=2):
        step = migration(to=2)(lambda cls, fields: fields | mistake)

    with pytest.raises(StoredStateError, match=message):
        stored.opened_as(Second).reload()


@pytest.mark.parametrize("version", [0, "2", 1.5, True])
def test_a_version_is_a_whole_number_from_one(version):
    with pytest.raises(SchemaError, match="whole number"):

        class Bad(StateSchema, version=version):
            pass


def unchanged(cls, fields):
    return fields


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([(3, unchanged)], "is at version 2. Add version=3"),
        ([(1, unchanged)], "first migration has to=2"),
        ([("2", unchanged)], "whole number"),
        ([(2, lambda cls, fields: fields), (2, lambda cls, fields: fields)], "second one"),
        ([(2, lambda fields: fields)], r"must take \(cls, fields\)"),
    ],
)
def test_a_migration_that_could_never_run_is_refused_when_the_class_is_defined(steps, message):
    with pytest.raises(SchemaError, match=message):
        members = {f"step{at}": migration(to=to)(step) for at, (to, step) in enumerate(steps)}
        type("Bad", (StateSchema,), {"__module__": __name__, **members}, version=2)
