"""Values whose class no annotation declares: the user's own, NumPy's, and other objects."""

import dataclasses
import enum
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from datetime import date, datetime
from typing import Annotated, Any, Protocol

import numpy as np
import pandas as pd
import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel, PositiveInt, SecretStr, create_model

from schemakit import Live
from schemakit.schema.codec.anything import ANY
from schemakit.schema.codec.base import Misfit, SecretMisfit
from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.codec.infer import Inference
from schemakit.schema.codec.objects import keeping
from schemakit.schema.limits import check_size
from schemakit.storage.format.payloads import dump_payload, load_payload
from tests.schema.codec.test_round_trip import Cat, Chain, Color, Kitten, Odd, Page, Pair, Point, anatomy

PICKLING = JsonPlusSerializer(pickle_fallback=True)


class Note(HumanMessage):
    on: date


class Login(BaseModel):
    token: SecretStr


class Name(str):
    pass


class Tags(list):
    pass


class Box:
    def __init__(self, inside):
        self.inside = inside


class Speaks(Protocol):
    def speak(self): ...


@dataclasses.dataclass
class Session:
    token: Annotated[str, Live]


def reloaded(annotation, value):
    shape = Inference().shape(annotation)
    return shape.load(unpack(pack(shape.dump(value))))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Any, [Cat(), Point(1, date.min), Point("odd"), Pair(1), Color.MIXED, {Point(1)}]),
        (Any, [Page[date](items=[date.min]), Page[list[date]](items=[[date.min]]), Page(items=[date.min])]),
        (Any, Chain[date](value=date.min, rest={"value": date.max})),
        (Any, AIMessage("", additional_kwargs={"parsed": Cat()})),
        (BaseModel, Kitten(age=2)),
        (enum.Enum, Color.RED),
        (Cat | int | None, Kitten(age=2)),
        (list[AnyMessage], [Note("a", on=date.min), BaseMessage("b", type="own")]),
        (HumanMessage, Note("a", on=date.min)),
    ],
)
def test_an_undeclared_class_comes_back(annotation, value):
    assert anatomy(reloaded(annotation, value)) == anatomy(value)


def test_a_declared_class_is_not_named():
    assert b"Kitten" not in pack(Inference().shape(Cat | Kitten).dump(Kitten()))


def test_a_reference_is_read_only_as_a_subclass_of_what_is_declared():
    with pytest.raises(Misfit, match="Point is not defined as a subclass of Cat"):
        Inference().shape(Cat).load(ANY.dump(Point(1)))


def test_classes_of_one_name_are_told_apart():
    values = [create_model("Twin", size=int)(size=1) for _ in range(3)]
    assert [*map(type, reloaded(Any, values))] == [*map(type, values)]


def test_a_class_that_was_defined_again_reads_what_the_earlier_stored():
    plain = ANY.dump(create_model("Again", size=int)(size=1))
    later = create_model("Again", size=int, color=(str, "red"))
    assert ANY.load(plain) == later(size=1, color="red")


@pytest.mark.parametrize("cls", [create_model("Stock", items=list[PositiveInt]), Page[PositiveInt]])
def test_the_constraints_of_an_undeclared_class_are_checked(cls):
    with pytest.raises(Misfit, match=r"items\[0\]: .*greater than 0"):
        reloaded(Any, cls.model_construct(items=[-1]))


SCRIPT = """
import sys, datetime, typing, pydantic
from schemakit.schema.codec.containers import pack, unpack
from schemakit.schema.codec.infer import Inference
T = typing.TypeVar("T")
class Crate(pydantic.BaseModel, typing.Generic[T]):
    item: T
if __name__ == "__main__":
    sys.stdout.buffer.write(pack(Inference().shape(object).dump(Crate[datetime.date](item="2030-01-01"))))
    assert "numpy" not in sys.modules
"""


def test_a_class_of_a_script_is_found_once_that_is_imported_and_named_until_then(tmp_path, monkeypatch):
    (script := tmp_path / "crates.py").write_text(SCRIPT)
    plain = unpack(subprocess.run([sys.executable, script], capture_output=True, check=True).stdout)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Misfit, match="crates:Crate is not defined"):
        ANY.load(plain)
    import crates

    value = ANY.load(plain)
    assert (type(value), value.item) == (crates.Crate[date], date(2030, 1, 1))


def test_a_payload_falls_back_to_plain_data_without_its_class():
    stored = dump_payload(ANY, [Point(1, date.min)])
    assert load_payload(ANY, stored) == [Point(1, date.min)]
    stored["typed"] = stored["typed"].replace(b"Point", b"Pivot")
    assert load_payload(ANY, stored) == [{"x": 1, "when": date.min}]


@pytest.mark.parametrize(
    "value",
    [
        np.arange(6.0).reshape(2, 3).T,
        np.array(1),
        np.zeros((0, 2)),
        np.array([[Cat(), None], [(1, 2), "a"]], object),
        np.array([(1, "a")], [("n", "i4"), ("s", "U2")]),
        *(np.float64(1), np.float32(1), np.bool_(True), np.str_(""), np.datetime64("2030-01-01")),
    ],
)
def test_numpy_values_come_back_equal_and_writable(value):
    back = reloaded(Any, ToolMessage("", tool_call_id="1", artifact=value)).artifact
    assert (type(back), back.dtype, back.shape, back.tolist()) == (
        type(value),
        value.dtype,
        value.shape,
        value.tolist(),
    )
    assert np.isscalar(back) or back.flags.writeable
    assert repr(reloaded(np.ndarray | list[int] | Cat, value)) == repr(value)


@pytest.mark.parametrize(("hint", "value"), [(str, AIMessage("a").text), (str, Name("")), (list[int], Tags([1]))])
def test_a_stateless_subclass_of_a_builtin_comes_back_equal(hint, value):
    assert reloaded(Any, value) == reloaded(hint, value) == value


def test_a_subclass_with_state_is_refused():
    (tags := Tags()).owner = "me"
    with pytest.raises(Misfit, match="Tags cannot be stored"):
        ANY.dump(tags)


def test_another_object_goes_through_a_serializer_that_gives_it_back():
    table = pd.DataFrame({"a": [1]})
    with keeping(PICKLING):
        plain = unpack(pack(ANY.dump([table])))
        assert ANY.load(plain)[0].equals(table)
    with pytest.raises(Misfit, match="DataFrame can be read only"):
        ANY.load(plain)
    for serde, value in ((JsonPlusSerializer(), table), (PICKLING, threading.Lock()), (PICKLING, ValueError())):
        with keeping(serde), pytest.raises(Misfit, match=f"{type(value).__name__} cannot be stored.*Live"):
            ANY.dump(value)


@pytest.mark.parametrize("value", [SecretStr("a"), Login(token="a"), Box([SecretStr("a")]), Session("a")])
def test_no_serializer_is_given_a_secret(value):
    with keeping(PICKLING), pytest.raises(SecretMisfit):
        ANY.dump([value])


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (FakeListChatModel, FakeListChatModel(responses=["a"])),
        (BaseModel, Login(token="a")),
        (Callable[[int], int], abs),
        (type[Cat], Cat),
        (Speaks | None, threading.Lock()),
        (Any, iter([1])),
        (Any, SecretStr("a")),
        (pd.DataFrame | str, pd.DataFrame({"a": [1, 2]})),
        (datetime, datetime(2030, 1, 1, tzinfo=Odd())),
        (str, Name("a")),
        (list[int], Tags([1])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_with_no_checkpointer_any_object_is_held(annotation, value):
    for shape in (Inference().shape(annotation), Inference(lenient=True).shape(annotation), ANY):
        with keeping(None):
            plain = shape.dump(value)
        assert shape.load(plain) is value
        with pytest.raises(TypeError):
            pack(plain)


def test_with_no_checkpointer_containers_of_objects_are_rebuilt():
    value = {"set": {abs, threading.Lock()}, "counts": defaultdict(lambda: 1), "text": AIMessage("a").text, abs: Cat()}
    with keeping(None):
        back = Inference().shape(dict[any, any]).load(ANY.dump(value))
    assert (back, back["counts"]["new"], type(back["text"])) == (value | {"counts": {"new": 1}}, 1, str)


def test_the_limits_count_an_object_as_one_value_and_an_array_by_its_bytes():
    client = FakeListChatModel(responses=["a"], metadata={"rows": iter([])})
    assert check_size([pd.DataFrame({"a": [1]}), np.zeros(3_000_000, "u1"), client]) == 1
    assert check_size([iter([])], iterators=True) == 1
    with pytest.raises(Misfit, match="32 MiB"):
        check_size(np.zeros(2**22 + 1))
