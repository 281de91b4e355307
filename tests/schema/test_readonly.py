import copy
import json
import operator
import pickle
from typing import Annotated

import pytest
from pydantic import BaseModel

from schemakit import StateSchema, UpdateError
from schemakit.reducers import append
from tests.schema.threads import Thread


class Settings(BaseModel):
    tags: list[str] = []


class Bag(StateSchema):
    xs: Annotated[list[int], append] = [2, 1]
    names: dict[str, int] = {"a": 1}
    seen: set[int] = {1}
    settings: Settings = Settings()


def mutating(kind):
    """The methods that change an ordinary container, found by trying them."""
    sample = {list: [2, 1], dict: {"a": 1}, set: {1}}[kind]
    for name in sorted(set(dir(kind)) - {"__init__"}):
        for args in ((), (1,), (2,), ("a",), ("b", 2), (0, 5), ([1],), ({1},), ({2},), ({"b": 2},)):
            try:
                getattr(mine := sample.copy(), name)(*args)
            except (TypeError, ValueError, LookupError, AttributeError):
                continue
            if mine != sample:
                yield operator.methodcaller(name, *args)


@pytest.mark.parametrize(("field", "kind"), [("xs", list), ("names", dict), ("seen", set)])
def test_every_way_to_change_a_container_is_refused(field, kind):
    state, mutations, thread = Bag(), list(mutating(kind)), Thread(Bag)
    assert len(mutations) > 8
    for mutate in mutations:
        with pytest.raises(UpdateError, match=rf"state\.{field} .*Return an update"):
            mutate(state[field])
        with pytest.raises(UpdateError, match=rf"state\.{field} .*Return an update"):
            thread.write(lambda lent, mutate=mutate: (mutate(lent[field]), None)[1])
    assert state == Bag(**thread.reload()) == Bag()


def test_a_field_cannot_be_set_or_deleted():
    with pytest.raises(UpdateError, match="Return an update"):
        Bag().xs = []
    with pytest.raises(UpdateError, match="Return an update"):
        del Bag().xs


def test_whatever_is_made_from_a_container_is_an_ordinary_one():
    state = Bag()
    for value, kind in ((state.xs, list), (state.names, dict), (state.seen, set)):
        copies = [value.copy(), copy.copy(value), copy.deepcopy(value), pickle.loads(pickle.dumps(value))]
        assert isinstance(value, kind)
        assert [(type(each), repr(each)) for each in copies] == [(kind, repr(value))] * 4
    assert [type(v) for v in (state.xs + state.xs, state.xs[:], state.names | {}, state.seen | {2})] == [
        list,
        list,
        dict,
        set,
    ]
    assert json.dumps([state.xs, state.names]) == '[[2, 1], {"a": 1}]'


def test_the_state_holds_its_own_copy_of_what_was_written():
    mine, thread = Settings(tags=["a"]), Thread(Bag)
    result = thread.write(input={"settings": mine})
    mine.tags.append("b")
    assert result["settings"].tags == thread.reload()["settings"].tags == ["a"]
