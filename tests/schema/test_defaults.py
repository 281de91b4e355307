"""Defaults, which each thread gets for itself."""

from uuid import uuid4

import pytest
from langgraph.graph import START
from pydantic import BaseModel, ConfigDict, Field

from schemakit import StateGraph, StateSchema


class Ticket(BaseModel):
    id: str = Field(default_factory=lambda: uuid4().hex)


class ByField(StateSchema):
    ticket: Ticket = Field({}, validate_default=True)


class ByConfig(StateSchema):
    model_config = ConfigDict(validate_default=True)
    ticket: Ticket = {}


@pytest.mark.parametrize("schema", [ByField, ByConfig])
def test_a_validated_default_is_made_anew_for_each_thread(schema):
    graph = StateGraph(schema).add_node("a", lambda state: None).add_edge(START, "a").compile()
    assert len({graph.invoke({})["ticket"].id for _ in range(3)}) == 3
