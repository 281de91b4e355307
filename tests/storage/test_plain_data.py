import asyncio
import enum
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import NodeTimeoutError
from langgraph.func import task
from langgraph.graph import START
from langgraph.types import Command, interrupt
from pydantic import BaseModel, field_validator

from schemakit import LLMState, Send, StateGraph, StateSchema, Update
from schemakit.reducers import append
from schemakit.testing import call
from tests.storage.support import agent_with, ask, on, raw_bytes


class OldLevel(enum.Enum):
    HIGH = "high"


@dataclass
class OldPlace:
    line: int


class OldFinding(BaseModel):
    level: OldLevel
    place: OldPlace


class OldState(LLMState):
    findings: Annotated[list[OldFinding], append] = []


FINDING = OldFinding(level=OldLevel.HIGH, place=OldPlace(3))


def record() -> Update:
    """Record a finding."""
    return Update("ok", findings=[FINDING])


def assert_names_no_class(database):
    stored = raw_bytes(database)
    assert b"high" in stored
    assert [
        name for name in ("OldLevel", "OldPlace", "OldFinding", "OldState", __name__) if name.encode() in stored
    ] == []


def test_models_that_were_renamed_and_moved_come_back_as_the_new_classes(database):
    class Level(enum.Enum):
        HIGH = "high"

    class Place(BaseModel):
        line: int
        column: int = 0

    class Finding(BaseModel):
        level: Level
        place: Place

    class State(LLMState):
        findings: Annotated[list[Finding], append] = []

    calls = (call("record"), call("ask"))
    with agent_with(*calls, tools=[record, ask], state=OldState, checkpointer=database) as old:
        old.resume("t", {old.run("one", thread="t").pending[0].id: "yes"})
        old.run("two", thread="t")
    assert_names_no_class(database)
    with agent_with(state=State, checkpointer=database) as new:
        assert new.get_state("t").findings == [Finding(level=Level.HIGH, place=Place(line=3))] * 2


def test_sends_pauses_answers_and_task_results_of_undeclared_classes_come_back_typed(database):
    class Bare(StateSchema):
        same: bool = False

    @task
    def find():
        return FINDING

    def review(arg):
        found = find().result()
        answers = [interrupt({"about": FINDING}), interrupt("sure?")]
        return {"same": (arg, found, answers) == ({"level": "high"}, FINDING, [FINDING, OldLevel.HIGH])}

    builder = StateGraph(Bare).add_node(review)
    graph = builder.add_conditional_edges(START, lambda _: Send("review", {"level": "high"})).compile(database)
    graph.invoke({}, on("t"))
    assert graph.get_state(on("t")).interrupts[0].value == {"about": FINDING}
    graph.invoke(Command(resume=FINDING), on("t"))
    assert graph.invoke(Command(resume=OldLevel.HIGH), on("t"))["same"]
    assert f"{__name__}:OldFinding".encode() in raw_bytes(database)


def test_a_pause_whose_class_is_gone_is_plain_data_and_nothing_is_imported(tmp_path, monkeypatch):
    (tmp_path / "gone.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    module = ModuleType("gone")
    exec("import pydantic\nclass Question(pydantic.BaseModel):\n    text: str", vars(module))
    builder = StateGraph(OldState).add_node("ask", lambda _: interrupt(module.Question(text="?")))
    graph = builder.add_edge(START, "ask").compile(tmp_path / "t.db")
    graph.invoke({}, on("t"))
    module.Question.__qualname__ = "Renamed"
    assert graph.get_state(on("t")).interrupts[0].value == {"text": "?"}
    assert "gone" not in sys.modules


def test_loading_runs_no_validator_again(checkpointer):
    class Shout(LLMState):
        word: str = ""

        @field_validator("word")
        @classmethod
        def louder(cls, word):
            return word + "!"

    agent_with(state=Shout, checkpointer=checkpointer).run({"messages": "hi", "word": "hey"}, thread="t")
    assert agent_with(state=Shout, checkpointer=checkpointer).run("again", thread="t").state.word == "hey!"


def test_a_waiting_send_keeps_its_timeout():
    async def hang(arg):
        await asyncio.Future()

    builder = StateGraph(OldState).add_node(hang).add_conditional_edges(START, lambda _: Send("hang", 1, timeout=0.01))
    graph = builder.compile(InMemorySaver(), interrupt_before=["hang"])
    asyncio.run(graph.ainvoke({}, on("t")))
    with pytest.raises(NodeTimeoutError):
        asyncio.run(asyncio.wait_for(graph.ainvoke(None, on("t")), 60))
