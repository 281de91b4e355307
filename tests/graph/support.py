"""What the tests of hand-built graphs share."""

import gc
import operator
import sys
from collections import Counter
from contextlib import contextmanager
from typing import Annotated

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from pydantic import Field
from typing_extensions import TypedDict

from schemakit import StateGraph, StateSchema

THREAD = {"configurable": {"thread_id": "t"}}


class State(StateSchema):
    qty: Annotated[int, Field(ge=0)] = 0
    label: str = ""
    count: Annotated[int, operator.add] = 0
    log: Annotated[list[str], operator.add] = []


class Plain(TypedDict, total=False):
    """The same fields, for LangGraph's own graph."""

    qty: int
    label: str
    count: Annotated[int, operator.add]
    log: Annotated[list[str], operator.add]


@contextmanager
def no_garbage_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def counting_calls(*functions):
    """Counts this thread's calls of these Python functions, or of all, by name."""
    calls, wanted = Counter(), {function.__code__ for function in functions}

    def count(frame, event, argument):
        if event == "call" and (not wanted or frame.f_code in wanted):
            calls[frame.f_code.co_qualname] += 1

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def chain(state, *, kind=StateGraph, **nodes):
    """A builder whose nodes run one after another."""
    return kind(state).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def fan(state, *, kind=StateGraph, **nodes):
    """A builder whose nodes all run in one step."""
    builder = kind(state)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder


def saved(builder, **options):
    return builder.compile(InMemorySaver(), **options)


def writes(**update):
    return lambda state: update


def nothing(state):
    return None
