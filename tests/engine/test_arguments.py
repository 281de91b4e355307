"""Tools as people write them, arguments as models send them, and results as libraries make them."""

import json
import sys
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import pandas as pd
import pytest
from langchain_core.tools import StructuredTool, tool
from pydantic import BaseModel

from schemakit import Agent, Engine, LLMState, Plugin, StateGraph, StateSchema, Update
from schemakit.testing import ScriptedModel, call, check_schema

if TYPE_CHECKING:
    from decimal import Decimal


def answer_of(function, /, plugins=(), **args):
    engine = Engine(model := ScriptedModel(), tools=[function])
    model.script += [call(engine.tools[0].name, **args), "Done."]
    return Agent(engine, plugins=plugins).run("Go.").state.messages[2]


def shown(value):
    def give():
        return value

    return answer_of(give).content


class Phase(str, Enum):  # noqa: UP042
    OPEN = "open"


@pytest.mark.parametrize(
    ("annotation", "sent"),
    [
        (str, "open"),
        (str | None, "open"),
        (Literal["open", "closed"], "open"),
        (Annotated[Phase | None, "Which."], "open"),
        (list[str], ["open"]),
        (dict[str, int], {"open": 1}),
    ],
)
def test_a_parameter_named_state_that_is_no_state_is_the_models(annotation, sent):
    def issues(state: annotation) -> bool:
        return state == sent

    assert answer_of(issues, state=sent).content == "true"


def test_a_default_shows_that_a_bare_state_is_the_models():
    def issues(state="open"):
        return state

    assert (answer_of(issues).content, answer_of(issues, state="closed").content) == ("open", "closed")


@dataclass
class Talk:
    messages: list


@pytest.mark.parametrize("annotation", [Any, dict, dict[str, Any], LLMState, LLMState | None, Talk])
def test_a_parameter_that_could_be_a_state_gets_the_state(annotation):
    def peek(state: annotation) -> str:
        return state.messages[0].text

    assert answer_of(peek).content == "Go."


class Stop(BaseModel):
    town: str
    nights: int = 1
    prices: dict[str, int] = {}


def travel(stops: list[Stop], first: Stop | None = None, note: str = "none", most: int | None = 5) -> str:
    """Plan a trip."""
    return f"{[(stop.town, stop.nights, stop.prices) for stop in stops]} {first and first.town} {note} {most}"


@pytest.mark.parametrize("thing", [travel, tool(travel)], ids=["function", "langchain"])
@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"stops": '[{"town": "Ely"}]', "first": ' {"town": "Rye"}'}, "[('Ely', 1, {})] Rye none 5"),
        ({"stops": ['{"town": "Ely", "prices": [{"key": "a", "value": 2}]}']}, "[('Ely', 1, {'a': 2})] None none 5"),
        ({"stops": [{"town": "[1]", "prices": '{"a": 2}'}], "note": "{}"}, "[('[1]', 1, {'a': 2})] None {} 5"),
        ({"stops": [{"town": "Ely", "nights": None}], "note": None}, "[('Ely', 1, {})] None none 5"),
        ({"stops": [], "most": None}, "[] None none None"),
    ],
)
def test_json_text_is_decoded_and_null_is_the_default_unless_it_is_a_value(thing, args, expected):
    assert answer_of(thing, **args).content == expected


@pytest.mark.parametrize(
    "args",
    [
        {"stops": '[{"town": "El'},
        {"stops": None},
        {"stops": "{}"},
        {"stops": [], "stray": 1},
        {"stops": [], "stray": None},
    ],
)
def test_any_other_slip_is_an_error(args):
    assert "invalid arguments" in answer_of(travel, **args).content


def test_plugins_judge_the_mended_arguments_of_a_json_schema_too():
    seen = []

    class Witness(Plugin):
        def before_tool(self, state, call):
            seen.append(call.args)

    schema = {"properties": {"ids": {"type": "array", "items": {"type": "integer"}}, "page": {"type": "integer"}}}
    thing = StructuredTool(name="fetch", args_schema=schema, func=lambda **args: str(args))
    assert answer_of(thing, [Witness()], ids="[1]", page=None).content == str(seen[0]) == "{'ids': [1]}"


def test_star_args_are_ignored():
    def search(query: str, *args: int, limit: int = 1) -> str:
        return f"{query} {args} {limit}"

    class Search(BaseModel):
        def __call__(self, *args, **kwargs):
            return "found"

    assert (answer_of(search, query="a", limit=2).content, answer_of(Search).content) == ("a () 2", "found")
    assert answer_of(search, query="a", args=[1]).status == "error"


@pytest.mark.parametrize(
    "row",
    [
        {"type": "video", "title": "Cats", "url": "cats.mp4"},
        {"type": "text", "text": "Hi", "author": "Ann"},
        {"type": "file", "content": "print()"},
        {"type": "image", "id": 7, "url": "a.png"},
        {"type": "document", "source": "wiki"},
        {"type": "audio", "data": "loud"},
    ],
)
def test_rows_of_data_are_not_taken_for_content_blocks(row):
    assert json.loads(shown([row])) == [row]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.int64(3), 3),
        ({np.int64(1): np.float32(0.5), "ok": np.bool_(True)}, {"1": 0.5, "ok": True}),
        (np.arange(2000).reshape(2, -1), [[*range(1000)], [*range(1000, 2000)]]),
        ([np.datetime64("2026-01-02T00:00:00", "ns")], ["2026-01-02T00:00:00.000000000"]),
        (pd.DataFrame({"n": pd.array([1, None])}), [{"n": 1}, {"n": None}]),
        (pd.DataFrame({"n": [1]}, index=["a"]), [{"index": "a", "n": 1}]),
        (pd.Series({"a": 1}), {"a": 1}),
        ({"when": pd.NaT, "then": pd.Timestamp("2026-01-02")}, {"when": None, "then": "2026-01-02T00:00:00"}),
        (b"\xff\xfe", {"base64": "//4="}),
        ({"head": b"\xffab"}, {"head": "/2Fi"}),
        (pd.DataFrame({"at": [pd.NaT], "name": [b"a"]}), [{"at": None, "name": "a"}]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_numbers_tables_and_bytes_arrive_as_json(value, expected):
    assert json.loads(shown(value)) == expected


def test_bytes_arrive_as_the_text_or_the_image_that_they_hold():
    assert shown("Café\n".encode()) == "Café\n"
    assert shown(b"\x89PNG\r\n") == [{"type": "image", "base64": "iVBORw0K", "mime_type": "image/png"}]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_deferred_annotations_work_for_tools_reducers_and_hooks():
    def longest(old: Decimal, new: Decimal) -> Decimal:
        return max(old, new, key=len)

    class Trip(LLMState):
        town: Annotated[str, longest] = "Ely"

    def visit(place: Place, state: Trip) -> Decimal:  # noqa: F821
        return Update(state.town, town=place.town)

    class Count(BaseModel):
        def __call__(self, state: Trip) -> Decimal:
            return state.town

    class Quiet(Plugin):
        def before_model(self, state: Decimal) -> Decimal:
            return None

    class Place(BaseModel):
        town: str

    model = ScriptedModel([call("visit", place={"town": "Bath"}), call("Count"), "Done."])
    state = Agent(Engine(model, tools=[visit, Count]), state=Trip, plugins=[Quiet()]).run("Go.").state
    assert (state.town, state.messages[4].text) == ("Bath", "Bath")

    class Town(StateSchema):
        town: Annotated[str, longest] = "Ely"

    graph = StateGraph(Town).add_node("move", lambda state: {"town": "Bath"}).set_entry_point("move").compile()
    assert graph.invoke({})["town"] == "Bath"
    check_schema(Town, max_examples=3)
