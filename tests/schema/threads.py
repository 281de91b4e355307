"""One thread in a real SQLite database, written by a node and read back by a graph that has never seen it."""

import sqlite3

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START
from pydantic import create_model

from schemakit import StateGraph, StateSchema

CONFIG = {"configurable": {"thread_id": "t"}}


class Thread:
    def __init__(self, state, database=None):
        self.state = state
        self.database = database or sqlite3.connect(":memory:", check_same_thread=False)

    def graph(self, *nodes):
        """The nodes run in parallel. One that is not callable is the update that it returns."""
        builder = StateGraph(self.state)
        for at, node in enumerate(nodes or [None]):
            builder.add_node(f"node{at}", node if callable(node) else lambda state, node=node: node)
            builder.add_edge(START, f"node{at}")
        return builder.compile(SqliteSaver(self.database))

    def write(self, *nodes, input=None, **options):
        return self.graph(*nodes).invoke(input or {}, CONFIG, **options)

    def reload(self):
        return self.graph().get_state(CONFIG).values

    def opened_as(self, state):
        return Thread(state, self.database)


def state_of(annotation, default=...):
    """A state with the one field `x`."""
    return create_model("S", __base__=StateSchema, x=(annotation, default))


def after_writes(annotation, default, *writes):
    """The value of a field after a turn for each write, which a reload must agree with."""
    thread = Thread(state_of(annotation, default))
    for write in writes:
        result = thread.write({"x": write})
    assert thread.reload()["x"] == result["x"]
    return thread.reload()["x"]
