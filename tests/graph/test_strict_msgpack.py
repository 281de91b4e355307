"""LangGraph reads LANGGRAPH_STRICT_MSGPACK when it is imported, so this file also runs as a program."""

import dataclasses
import enum
import operator
import os
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import pytest
from langchain_core.messages import AIMessage
from langgraph import graph as langgraph
from langgraph.constants import START
from langgraph.types import Command, Overwrite, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

from schemakit import MessagesState, Send, StateGraph


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass(frozen=True)
class Point:
    at: tuple[int, int]


class Item(BaseModel):
    colour: Colour
    point: Point


class Rich(MessagesState):
    items: Annotated[list[Item], operator.add] = []
    either: Point | Item | None = None
    loose: Any = None


class Theirs(TypedDict):
    items: Annotated[list[Item], operator.add]


ITEM = Item(colour=Colour.RED, point=Point((1, 2)))
LOOSE = {"when": datetime(2020, 1, 2, tzinfo=UTC), 1: (Decimal("1.10"), {Path("a")}, b"\x00")}


def build(path):
    child = StateGraph(Rich).add_node("a", lambda state: {"items": [interrupt(ITEM)]}).add_edge(START, "a").compile()
    builder = StateGraph(Rich).add_node("child", child)
    builder.add_node("done", lambda state: {"either": ITEM.point, "loose": LOOSE, "messages": [AIMessage("a", id="1")]})
    builder.add_node("sent", lambda item: {"items": [item] if interrupt("?") else Overwrite([])}).add_edge(
        START, "done"
    )
    return builder.add_conditional_edges(START, lambda s: [Send("sent", ITEM), Send("child", s, key="k")]).compile(path)


def main(path, with_plain_child):
    thread = {"configurable": {"thread_id": "t"}}
    pauses = build(path).invoke({"items": [ITEM]}, thread)["__interrupt__"]
    assert ITEM in [pause.value for pause in build(path).get_state(thread).interrupts]
    result = build(path).invoke(Command(resume={pause.id: ITEM for pause in pauses}), thread)
    expected = {"messages": [AIMessage("a", id="1")], "items": [ITEM] * 3, "either": ITEM.point, "loose": LOOSE}
    assert repr(result) == repr(next(build(path).get_state_history(thread)).values) == repr(expected)
    if with_plain_child:
        child = langgraph.StateGraph(Theirs).add_node("a", lambda state: {"items": [ITEM]}).add_edge(START, "a")
        child.add_node("ask", lambda state: interrupt("?") and None).add_edge("a", "ask")
        graph = StateGraph(Rich).add_node("child", child.compile()).add_edge(START, "child").compile(path + "2")
        graph.invoke({}, thread)
        assert graph.invoke(Command(resume=1), thread)["items"] == [ITEM]


@pytest.mark.parametrize("strict", ["true", "false"])
def test_typed_values_come_back_with_no_warning(tmp_path, strict):
    command = [sys.executable, __file__, str(tmp_path / "threads.db"), strict]
    done = subprocess.run(
        command, env=os.environ | {"LANGGRAPH_STRICT_MSGPACK": strict}, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


if __name__ == "__main__":
    # A plain child is stored by LangGraph, which warns of its types unless it is strict.
    main(sys.argv[1], with_plain_child=sys.argv[2] == "true")
