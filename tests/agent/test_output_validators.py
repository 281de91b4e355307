"""A state's validators for `final_output` hold for every kind of answer."""

import pytest
from langchain.agents.structured_output import ProviderStrategy
from langchain_core.tools import tool
from pydantic import BaseModel, field_validator

from schemakit import LLMState, MultiAgent, UpdateError
from schemakit.testing import call
from tests.agent.support import echo, scripted


class Report(BaseModel):
    text: str


class Polite(LLMState):
    @field_validator("final_output", check_fields=False)
    @classmethod
    def polite(cls, output):
        if "rude" in str(output):
            raise ValueError("be polite")
        return output + "!" if isinstance(output, str) else output


def test_prose_that_is_refused_is_asked_for_again(run):
    result = run(scripted(["rude", "fine"], state=Polite), "go")
    assert (result.output, "be polite" in result.state.messages[2].text) == ("fine!", True)
    assert run(scripted(["rude"] * 4, state=Polite), "go").stop_reason == "invalid_output"


@pytest.mark.parametrize("schema", [Report, ProviderStrategy(Report)])
def test_a_typed_output_that_is_refused_is_asked_for_again(schema):
    agent = scripted([Report(text="rude"), Report(text="fine")], output_schema=schema, state=Polite)
    assert agent.run("go").output == Report(text="fine")


@pytest.mark.parametrize(
    "make",
    [
        lambda text: scripted([call("echo", text=text)], tool(echo, return_direct=True), state=Polite),
        lambda text: MultiAgent([scripted([text], name="member")], state=Polite),
    ],
)
def test_an_answer_that_no_model_can_mend_is_validated_too(make):
    assert make("fine").run("go").output == "fine!"
    with pytest.raises(UpdateError, match="be polite"):
        make("rude").run("go")
