"""What works when a release of pydantic has dropped one of the private names that schemakit uses."""

import runpy
import sys
from types import SimpleNamespace
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, PrivateAttr, RootModel
from pydantic.fields import FieldInfo

from schemakit import StateGraph, StateSchema
from schemakit.reducers import append
from schemakit.schema import internals


def loaded_without(owner, *names):
    """The names come back once the module has looked for them, since this pydantic still needs them itself."""
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.delattr(owner, name)
        return SimpleNamespace(**runpy.run_path(internals.__file__))


def test_a_model_is_made_without_the_slots_of_base_model():
    class Open(BaseModel, extra="allow"):
        n: int
        _note: str = PrivateAttr("kept")

    plain = loaded_without(BaseModel, "__pydantic_extra__", "__pydantic_private__")
    assert plain.new_model(Open, {"n": 1}, {"n", "more"}, {"more": 2}, {"_note": "kept"}) == Open(n=1, more=2)
    assert vars(plain.new_model(RootModel[int], {"root": 1}, {"root"})) == {"root": 1}


def test_a_field_is_copied_without_the_slots_of_field_info():
    info = Field(3, gt=1, description="A count.")
    twin = loaded_without(FieldInfo, "__slots__").copy_of(info)
    assert twin is not info
    assert twin.asdict() == info.asdict()


def test_a_model_is_rebuilt_without_the_namespace_argument(monkeypatch):
    class Deferred(BaseModel, defer_build=True):
        n: int

    real = BaseModel.model_rebuild.__func__
    monkeypatch.setattr(BaseModel, "model_rebuild", classmethod(lambda cls, *, force=False: real(cls, force=force)))
    loaded_without(BaseModel).rebuild(Deferred, {"Other": int})
    assert Deferred.__pydantic_complete__


def test_a_state_runs_without_the_flag_for_resolved_fields(monkeypatch):
    flag = type(BaseModel).__pydantic_fields_complete__

    def only_for_pydantic(cls):
        if not sys._getframe(1).f_globals["__name__"].startswith("pydantic"):
            raise AttributeError("__pydantic_fields_complete__")
        return flag.fget(cls)

    monkeypatch.setattr(type(BaseModel), "__pydantic_fields_complete__", property(only_for_pydantic))

    class Notes(StateSchema):
        notes: Annotated[list[str], append] = ["a"]

    assert not hasattr(Notes, "__pydantic_fields_complete__")
    graph = StateGraph(Notes).add_node("note", lambda state: {"notes": ["b"]}).set_entry_point("note").compile()
    assert graph.invoke({})["notes"] == ["a", "b"]
