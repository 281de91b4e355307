"""One LangGraph program on a TypedDict, with LangGraph's `StateGraph` and with schemakit's."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage
from langgraph import graph as langgraph
from langgraph.graph import END, START, MessagesState

import schemakit
from benchmarks.measure import OURS, Row, Work, compare
from benchmarks.workload import LIMIT, new_path, sqlite_saver

STEPS = 50


class Chat(MessagesState):
    left: int


def _step(state: Chat) -> dict[str, Any]:
    return {"messages": [AIMessage(state["messages"][-1].text)], "left": state["left"] - 1}


def _route(state: Chat) -> str:
    return "step" if state["left"] else END


def contender(kind: Any, checkpointer: Any, size: int, handlers: list[BaseCallbackHandler]) -> Work:
    builder = kind(Chat).add_node("step", _step).add_edge(START, "step").add_conditional_edges("step", _route)
    graph, threads = builder.compile(checkpointer), count()
    input = {"messages": [HumanMessage("hello", id=str(at)) for at in range(size)], "left": STEPS}

    def work() -> int:
        config = LIMIT | {"callbacks": handlers, "configurable": {"thread_id": str(next(threads))}}
        return len(graph.invoke(input, config)["messages"])

    return work


def row(size: int, *, stored: bool, observed: bool, goal: float | None) -> Row:
    handlers = [BaseCallbackHandler()] * observed
    contenders = {
        OURS: contender(schemakit.StateGraph, new_path() if stored else None, size, handlers),
        "LangGraph": contender(langgraph.StateGraph, sqlite_saver() if stored else None, size, handlers),
    }
    label = f"{size:,} messages, {'SQLite' if stored else 'no store'}{', a callback handler' * observed}"
    return compare(label, contenders, per=STEPS, rounds=11 if size < 1000 else 5, goal=goal)


def one_import() -> Iterator[Row]:
    for size in (10, 1000):
        yield row(size, stored=False, observed=False, goal=0.9)
        for observed in (False, True):
            yield row(size, stored=True, observed=observed, goal=2 if size == 1000 else None)
