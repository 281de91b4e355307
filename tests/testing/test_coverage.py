from typing import Annotated, Literal

import pytest
from langgraph.types import Command
from pydantic import BaseModel

from schemakit import Agent, Engine, LLMState, MultiAgent, Shared, Update
from schemakit.plugins import Guard
from schemakit.testing import ScriptedModel, check_agent


class Desk(LLMState):
    refunded: Annotated[bool, Shared] = False


class Topic(BaseModel):
    name: Literal["sales", "repairs", "jobs", "press", "billing"]


def refund() -> Update:
    return Update("Refunded.", refunded=True)


def member(name, *tools, **options):
    return Agent(Engine(ScriptedModel(), tools=tools, **options), name=name, state=Desk)


def by_topic(state):
    if not state.step_count:
        return "triage"
    return "clerk" if state.step_count == 1 and state.agent_outputs["triage"].name == "billing" else None


def by_word(state):
    return None if state.step_count else "clerk" if "my money" in state.messages[0].text.lower() else "triage"


@pytest.mark.parametrize("route", [by_topic, by_word])
def test_a_check_finds_its_way_to_a_tool_behind_a_route(route):
    members = [member("triage", output_schema=Topic), member("clerk", refund)]
    team = MultiAgent(members, mode="conditional", route=route, state=Desk)
    with pytest.raises(AssertionError, match=r"(?s)the invariant is false.*team.clerk calls refund\(\)"):
        check_agent(team, lambda state: not state.refunded, real_tools=[refund], max_examples=8)


def test_a_check_finds_its_way_down_to_a_grandchilds_tool():
    agent = member("clerk", refund)
    for name in ("manager", "director"):
        agent = member(name).with_options(subagents=[agent])
    with pytest.raises(AssertionError, match="the invariant is false"):
        check_agent(agent, lambda state: not state.refunded, real_tools=[refund], max_examples=1)


def test_a_real_tool_that_never_ran_fails_the_check():
    agent = member("clerk", refund).with_options(plugins=[Guard(["refund"])])
    with pytest.raises(AssertionError, match="'refund' of real_tools never ran"):
        check_agent(agent, real_tools=[refund], max_examples=2)


@pytest.mark.parametrize("update", [Update("Refunded.", refundd=True), Command(update={"refundd": True})])
def test_a_write_to_a_field_that_does_not_exist_fails_the_check(update):
    def slip():
        return update

    with pytest.raises(AssertionError, match=r"tool 'slip' wrote 'refundd', .* Did you mean 'refunded'"):
        check_agent(member("clerk", slip), real_tools=[slip], max_examples=2)
