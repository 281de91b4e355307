from dataclasses import dataclass
from typing import Annotated, Generic, Literal, TypeVar

import pytest
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.messages import HumanMessage
from pydantic import BaseModel, Field, RootModel
from typing_extensions import TypedDict

from schemakit import Engine, PlanAgent
from schemakit.events import Partial
from schemakit.planning import Plan, Step
from schemakit.testing import ScriptedModel, call, check_agent
from tests.agent.support import echo, results, scripted

T = TypeVar("T")


class Answer(BaseModel):
    kind: Literal["answer"] = "answer"
    text: str


class Decline(BaseModel):
    kind: Literal["decline"] = "decline"
    text: str


class Page(BaseModel, Generic[T]):
    items: list[T]


@dataclass
class Point:
    x: int


class Size(TypedDict):
    width: int


YES, NO = Answer(text="Yes, by all means."), Decline(text="No.")
FORMS = {
    "union": (Answer | Decline, NO),
    "tagged union": (Annotated[Answer | Decline, Field(discriminator="kind")], NO),
    "list": (list[Answer], [YES, YES]),
    "list of a union": (list[Answer | Decline], [NO, YES]),
    "list of text": (list[str], ["a", "b"]),
    "empty list": (list[int], []),
    "list or model": (list[Answer] | Decline, [YES]),
    "model or prose": (Answer | str, "Perhaps."),
    "model or nothing": (Answer | None, None),
    "literal": (Literal["yes", "no"], "no"),
    "number": (Annotated[int, Field(gt=0)], 3),
    "generic": (Page[Answer], Page[Answer](items=[YES])),
    "root model": (RootModel[list[int]], RootModel[list[int]]([1])),
    "dataclass": (Point | Answer, Point(1)),
    "typed dict": (Size, {"width": 1}),
    "mapping": (dict[str, int], {"a": 1}),
    "tool strategy": (ToolStrategy(Answer | Decline), NO),
    "provider strategy": (ProviderStrategy(Page[Answer]), Page[Answer](items=[YES])),
    "provider's json schema": (
        ProviderStrategy({"type": "object", "properties": {"a": {"type": "integer"}}}),
        {"a": 1},
    ),
}


@pytest.mark.parametrize(("schema", "output"), FORMS.values(), ids=FORMS)
def test_each_form_of_output_is_played_returned_and_stored_with_its_type(schema, output):
    agent = scripted([call("echo", text="a"), output, output, output], echo, output_schema=schema)
    outputs = [
        agent.run("Go.", thread="t").output,
        agent.get_state("t").final_output,
        [*agent.stream("Go.")][-1].output,
    ]
    outputs.append(agent.engine.parse(agent.engine.invoke({"messages": [HumanMessage("Go.")]})))
    assert outputs == [output] * 4


@pytest.mark.parametrize("form", ["union", "list", "provider strategy"])
def test_a_check_plays_each_form(form):
    outputs = []
    agent = scripted([], output_schema=FORMS[form][0])
    check_agent(agent, lambda state: outputs.append(state.final_output), max_examples=5)
    assert any(output is not None for output in outputs)


@pytest.mark.parametrize("form", ["list", "provider strategy"])
def test_a_plan_agent_is_held_to_the_output_only_for_its_answer(form):
    schema, output = FORMS[form]
    plan = Plan(thought="Easy.", steps=[Step(description="Think", expected_outcome="A thought")])
    assert (
        PlanAgent(Engine(ScriptedModel([plan, "Thought.", output]), output_schema=schema)).run("Go.").output == output
    )


def test_each_member_of_a_union_is_a_tool_and_prose_is_asked_for_again():
    agent = scripted(["No.", NO], output_schema=Answer | Decline | list[int])
    assert "Answer or Decline or Answer_2" in agent.run("Go.").state.messages[2].text
    assert agent.engine.model.offered[0] == ["Answer", "Decline", "Answer_2"]


def test_an_invalid_native_output_is_asked_for_again_until_the_retries_run_out(drive):
    agent = scripted(["Yes.", "{}", YES, *["{}"] * 4], output_schema=ProviderStrategy(Answer))
    result = drive(agent).run("Go.")
    assert result.output == YES and "text: Field required" in result.state.messages[4].text
    assert drive(agent).run("Go.").stop_reason == "invalid_output"


@pytest.mark.parametrize("handling", ["Try harder", lambda error: "Try harder"])
def test_a_tool_strategys_messages_are_used(handling):
    schema = ToolStrategy(Answer, tool_message_content="Noted.", handle_errors=handling)
    refusal, receipt = results(scripted([call("Answer"), YES], output_schema=schema).run("Go.").state)
    assert "Try harder" in refusal.text and receipt.text == "Noted."


@pytest.mark.parametrize(
    ("handling", "reason"), [(False, "invalid_output"), (KeyError, "invalid_output"), (Exception, "completed")]
)
def test_a_tool_strategy_says_whether_to_retry(handling, reason):
    agent = scripted([call("Answer"), YES], output_schema=ToolStrategy(Answer, handle_errors=handling))
    assert agent.run("Go.").stop_reason == reason


@pytest.mark.parametrize("form", ["list", "generic", "provider strategy"])
def test_partial_outputs_grow_to_the_whole(drive, form):
    schema, output = FORMS[form]
    *events, result = drive(scripted([call("echo", text="a"), output], echo, output_schema=schema)).stream("Go.")
    partials = [event.output for event in events if isinstance(event, Partial)]
    sizes = [len(str(each)) for each in partials]
    assert len(sizes) > 3 and sizes == sorted(set(sizes))
    assert partials[-1] == result.to_dict()["output"]
