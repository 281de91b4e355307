"""Graphs that moved over with large values in a TypedDict: edits deep inside one, fresh JSON, and a crawler's queue."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from langgraph import graph as langgraph
from langgraph.graph import END, START
from pydantic import BaseModel
from typing_extensions import TypedDict

import schemakit
from benchmarks.graphs import Item
from benchmarks.measure import OURS, Row, Work, compare
from benchmarks.workload import LIMIT, new_path, sqlite_saver, unique

STEPS = 20


class Report(BaseModel):
    title: str = ""
    sections: list[list[Item]]


class Research(TypedDict, total=False):
    report: Report
    results: list[dict[str, Any]]
    queue: list[str]
    seen: set[str]
    size: int
    left: int


def retitle(state: Research) -> Research:
    return {"report": state["report"].model_copy(update={"title": str(state["left"])})}


def edit_in_place(state: Research) -> Research:
    state["report"].sections[0][0].number = state["left"]
    return {"report": state["report"]}


def search(state: Research) -> Research:
    hits = range(state["left"] * state["size"], (state["left"] + 1) * state["size"])
    return {"results": [{"id": at, "title": f"Hit {at}", "tags": ["a", "b"], "rank": {"score": 0.5}} for at in hits]}


def crawl(state: Research) -> Research:
    url, *queue = state["queue"]
    found = [f"{url}/a", f"{url}/b"]
    return {"queue": queue + found, "seen": state["seen"].union(found)}


LABELS = {
    retitle: "models in one, which is copied",
    edit_in_place: "models in one, edited",
    search: "new rows of JSON",
    crawl: "URLs in a queue and a set",
}


def row(work: Callable[[Research], Research], size: int, *, stored: bool) -> Row:
    def contender(kind: Any, checkpointer: Any) -> Work:
        builder = kind(Research).add_node("step", lambda state: {**work(state), "left": state["left"] - 1})
        builder.add_edge(START, "step").add_conditional_edges("step", lambda state: "step" if state["left"] else END)
        graph, input = builder.compile(checkpointer), {"size": size, "left": STEPS}
        if work is crawl:
            input |= {"queue": (urls := [f"https://example.org/{at}" for at in range(size)]), "seen": set(urls)}
        elif work is not search:
            sections = [[Item(number=at, name="row") for at in range(10)] for _ in range(size // 10)]
            input["report"] = Report(sections=sections)
        return lambda: graph.invoke(input, LIMIT | {"configurable": {"thread_id": unique()}})

    contenders = {
        OURS: contender(schemakit.StateGraph, new_path() if stored else None),
        "LangGraph": contender(langgraph.StateGraph, sqlite_saver() if stored else None),
    }
    return compare(f"{size:,} {LABELS[work]}, {'SQLite' if stored else 'no store'}", contenders, per=STEPS, rounds=5)


def large_values() -> Iterator[Row]:
    for work, size, stored in product(LABELS, (200, 2000), (True, False)):
        yield row(work, size, stored=stored)
