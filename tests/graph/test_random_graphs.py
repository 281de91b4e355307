"""Random graphs on LangGraph and on schemakit give equal results, streams and histories.

A subgraph here shares only fields without reducers, since one that hands up only its writes is a listed difference.
"""

import dataclasses
import operator
import random
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage
from langgraph import graph as langgraph
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import END, START
from langgraph.errors import InvalidUpdateError
from langgraph.types import Command, Overwrite, Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

from schemakit import StateGraph
from tests.graph.support import THREAD
from tests.graph.test_like_langgraph import comparable


def merged(old, new):
    return old | new


class AsDict(TypedDict, total=False):
    label: str
    qty: int
    log: Annotated[list[str], operator.add]
    tally: Annotated[dict[str, int], merged]
    messages: Annotated[list, langgraph.add_messages]


@dataclasses.dataclass
class AsDataclass:
    log: Annotated[list[str], operator.add]
    tally: Annotated[dict[str, int], merged]
    messages: Annotated[list, langgraph.add_messages]
    label: str = ""
    qty: int = 0


class AsModel(BaseModel):
    label: str = ""
    qty: int = 0
    log: Annotated[list[str], operator.add] = []
    tally: Annotated[dict[str, int], merged] = {}
    messages: Annotated[list, langgraph.add_messages] = []


class Inner(TypedDict, total=False):
    label: str


def function(name, dice, later):
    """A node that writes some fields from what it reads, and may pause, jump or write twice."""
    fields = [
        *dice.sample(["log", "tally", "messages"], dice.randint(0, 3)),
        *dice.sample(["label", "qty"], dice.random() < 0.25),
    ]
    habit = dice.choice(["plain"] * 5 + ["pause", "jump", "twice", "overwrite"])
    target = dice.choice([*later, END])

    def node(state):
        held = state if isinstance(state, dict) else vars(state)
        seen = f"{name}:{len(held.get('log', ()))}:{held.get('label')}"
        seen += interrupt(name) if habit == "pause" else ""
        update = {"log": [seen], "tally": {name: len(seen)}, "messages": [AIMessage(seen, id=name)]}
        update = {field: (update | {"label": name, "qty": len(seen)})[field] for field in fields}
        if habit == "twice":
            return [Command(update=update), Command(update={"log": [name]})]
        if habit == "overwrite":
            return update | {"log": Overwrite([seen])}
        return Command(update=update, goto=target) if habit == "jump" else update or None

    return node


def random_graph(kind, seed):
    dice = random.Random(seed)
    builder, names = kind(dice.choice([AsDict, AsDataclass, AsModel])), [f"n{at}" for at in range(dice.randint(2, 6))]
    for at, name in enumerate(names):
        later = names[at + 1 :]
        if dice.random() < 0.1:
            inner = kind(Inner).add_node("inner", lambda state: {"label": state.get("label", "") + "+"})
            builder.add_node(name, inner.add_edge(START, "inner").compile())
        else:
            builder.add_node(name, function(name, dice, later), defer=dice.random() < 0.1)
        if at > 1 and dice.random() < 0.2:
            builder.add_edge(dice.sample(names[:at], 2), name)
        else:
            builder.add_edge(dice.choice([START, *names[:at]]), name)
        if later and (way := dice.random()) < 0.3:
            to = dice.choice(later)
            targets = [Send(to, {"log": ["sent"] * count}) for count in range(2)] if way < 0.15 else [to]
            builder.add_conditional_edges(name, lambda state, targets=targets: targets)
    return builder.compile(InMemorySaver())


def observed(kind, seed):
    """Two turns, with every pause answered. One task runs at a time, so that the order of chunks is fixed."""
    graph, seen, config = random_graph(kind, seed), [], THREAD | {"max_concurrency": 1}
    for input in ({"log": ["in"], "label": "first"}, {"tally": {"in": 1}}):
        while input is not None:
            try:
                chunks = list(graph.stream(input, config, stream_mode=["values", "updates"], durability="sync"))
            except InvalidUpdateError:
                return [*seen, "refused"]
            seen += [[chunk for mode, chunk in chunks if mode == "values" and "__interrupt__" not in chunk]]
            seen += [sorted(repr(comparable(chunk)) for mode, chunk in chunks if mode == "updates")]
            pauses = graph.get_state(THREAD).interrupts
            input = Command(resume=dict.fromkeys((pause.id for pause in pauses), "!")) if pauses else None
    for snapshot in graph.get_state_history(THREAD):
        results = [(task.name, task.result) for task in snapshot.tasks]
        seen.append((snapshot.values, snapshot.next, snapshot.metadata["step"], results))
    return seen


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_behaves_as_on_langgraph(seed):
    assert comparable(observed(StateGraph, seed)) == comparable(observed(langgraph.StateGraph, seed))
