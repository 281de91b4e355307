"""Awkward tool and output schemas, from an agent through a real client and back."""

import datetime
from typing import Annotated, Any, Literal

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool, tool
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import custom_tool
from pydantic import BaseModel, Field

from schemakit import Agent, Engine, SchemaError
from schemakit.testing import ScriptedModel
from tests.providers.mock import Call, Reply


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: set[str] = set()


class Tree(BaseModel):
    label: str
    children: list["Tree"] = []


class Awkward(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    point: tuple[int, str]
    scores: dict[str, float]
    level: Literal[1, 2]
    tree: Tree
    anything: Any
    day: datetime.date
    content_type: str = Field(alias="content-type", pattern=r"\w+/\w+")


SENT = {
    "pets": [{"kind": "cat", "lives": 9}, {"kind": "dog", "tricks": ["sit"]}],
    "point": [1, "a"],
    "scores": [{"key": "x", "value": 0.5}],
    "level": 2,
    "tree": {"label": "root", "children": ['{"label": "leaf"}']},
    "anything": {"as_json": "[1, null]"},
    "day": "2024-02-29",
    "content_type": "text/plain",
}
MEANT = Awkward(
    pets=[Cat(kind="cat", lives=9), Dog(kind="dog", tricks={"sit"})],
    point=(1, "a"),
    scores={"x": 0.5},
    level=2,
    tree=Tree(label="root", children=[Tree(label="leaf")]),
    anything=[1, None],
    day=datetime.date(2024, 2, 29),
    **{"content-type": "text/plain"},
)
ONE_OF_TWO = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "path": {"type": "string"}},
    "anyOf": [{"required": ["id"]}, {"required": ["path"]}],
}
EDITS = {"type": "object", "properties": {"edits": {"type": "array", "items": ONE_OF_TWO}}, "required": ["edits"]}


def test_awkward_arguments_and_output_arrive_as_the_original_types(provider, client, run):
    received = []

    def take(value: Awkward) -> str:
        received.append(value)
        return "ok"

    provider.script += [Reply(calls=[Call("take", {"value": SENT})]), Reply(calls=[Call("Awkward", SENT)])]
    result = run(Agent(Engine(client(), tools=[take], output_schema=Awkward)), "Go.")
    assert received == [MEANT]
    assert result.output == MEANT


@pytest.mark.parametrize(
    ("schema", "bad", "good"),
    [(ONE_OF_TWO, {}, {"id": 1}), (EDITS, {"edits": [{}]}, {"edits": [{"path": "a"}]})],
    ids=["root", "nested"],
)
def test_a_rule_that_was_taken_out_is_described_and_still_enforced(provider, client, schema, bad, good):
    received = []
    edit = StructuredTool(name="edit", args_schema=schema, func=lambda **args: received.append(args))
    provider.script += [Reply(calls=[Call("edit", bad)]), Reply(calls=[Call("edit", good)]), "Done."]
    result = Agent(Engine(client(), tools=[edit])).run("Go.")
    assert "at least one of: 'id' or 'path'" in str(provider.requests[0]["tools"]).replace("\\'", "'")
    assert result.state.messages[2].status == "error"
    assert received == [good]


def test_a_json_schema_can_describe_the_output(provider, client, tmp_path):
    provider.script += [Reply(calls=[Call("Target", {})]), Reply(calls=[Call("Target", {"id": 1})])]
    engine = Engine(client(), output_schema={"title": "Target", **ONE_OF_TWO})
    assert Agent(engine, checkpointer=str(tmp_path / "db")).run("Go.", thread="t").output == {"id": 1}


def test_a_tools_options_for_its_provider_are_sent_beside_the_portable_schema(provider):
    @tool(extras={"cache_control": {"type": "ephemeral"}})
    def plot(point: tuple[int, int]) -> str:
        """Plot."""

    provider.script += ["Done."]
    Agent(Engine(provider.anthropic(), tools=[plot])).run("Go.")
    assert provider.requests[0]["tools"][0]["cache_control"] == {"type": "ephemeral"}


def test_a_freeform_tool_is_sent_without_a_schema_and_gets_its_text(provider):
    @custom_tool
    def execute(code: str) -> str:
        """Run code."""
        return code.upper()

    engine = Engine(provider.openai(), tools=[execute])
    assert engine.bound_to(tuple(engine.tools)).kwargs["tools"][0]["type"] == "custom"
    model = ScriptedModel([{"name": "execute", "args": {"__arg1": "pass"}, "id": None}, "Done."])
    assert "PASS" in str(Agent(Engine(model, tools=[execute])).run("Go.").state.messages[2].content)


def test_geminis_adapter_keeps_every_field_of_an_agents_tools():
    edit = StructuredTool(name="edit", args_schema=EDITS, func=print)
    model = ChatGoogleGenerativeAI(model="gemini-2.5-flash", api_key="unused")
    engine = Engine(model, tools=[edit], output_schema=Awkward)
    request = model._prepare_request([HumanMessage("Go.")], **engine.bound_to(tuple(engine.tools)).kwargs)
    edits, output = (each.parameters.properties for each in request["config"].tools[0].function_declarations)
    assert set(edits["edits"].items.properties) == {"id", "path"}
    assert set(output) == set(SENT)
    assert set(output["pets"].items.properties) == {"kind", "lives", "tricks"}
    assert set(output["scores"].items.properties) == {"key", "value"}
    assert output["point"].items.type is not None


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tools": [StructuredTool(name="read file", args_schema=EDITS, func=print)]}, "'read file'.*'read_file'"),
        (
            {"tools": [StructuredTool(name="x", args_schema={"properties": {"a": {"$ref": "b.json"}}}, func=print)]},
            "tool 'x', at properties.a",
        ),
        ({"tools": [{"type": "function", "function": {"name": "x"}}]}, "nothing to run"),
        ({"system": HumanMessage("Hi")}, "a SystemMessage or a function"),
        ({"output_schema": {"type": "array"}}, "must be an object"),
        ({"output_schema": "Cat"}, "takes a type"),
    ],
)
def test_what_cannot_be_sent_is_refused_when_the_engine_is_built(options, complaint):
    with pytest.raises(SchemaError, match=complaint):
        Engine(ScriptedModel(), **options)


def test_a_model_that_cannot_take_tools_is_refused_when_the_engine_is_built():
    with pytest.raises(SchemaError, match="RunnableLambda cannot take"):
        Engine(RunnableLambda(str).with_retry(), output_schema=Cat)
