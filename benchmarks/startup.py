"""What is paid once: importing, composing a schema, building an agent, and drawing test data."""

import compileall
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

from hypothesis import given, settings
from langchain.agents import create_agent
from pydantic import BaseModel, Field, create_model

import schemakit
from benchmarks.measure import OURS, Row, compare
from benchmarks.workload import Model, make_tools, said
from schemakit import Agent, Engine, LLMState, SchemaComposer, StateSchema
from schemakit.reducers import append, union


class Finding(BaseModel):
    path: str
    line: int = Field(ge=1)


_KINDS = [(int, 0), (str, ""), (list[Finding], []), (dict[str, float], {}), (Annotated[int, Field(ge=0)], 1)]


def _composing(number: int) -> Row:
    fields: dict[str, Any] = {f"field_{at}": _KINDS[at % len(_KINDS)] for at in range(number)}

    def compose() -> Any:
        composer = SchemaComposer("State")
        for name, (kind, default) in fields.items():
            composer.add_field(name, kind, default=default)
        return sorted(composer.build().model_fields.keys() & fields.keys())

    contenders = {OURS: compose, "create_model": lambda: sorted(create_model("State", **fields).model_fields)}
    return compare(f"Composing {number} fields", contenders, rounds=31, goal=0.5)


def _building(number: int, *, runs: bool) -> Row:
    def ours() -> Any:
        agent = Agent(Engine(Model(), tools=make_tools(number)))
        return said(agent.run("1").state.messages) if runs else agent.graph is not None

    def theirs() -> Any:
        graph = create_agent(Model(), make_tools(number))
        return said(graph.invoke({"messages": "1"})["messages"]) if runs else graph is not None

    label = f"Building an agent with {number} tools" + (", and its first run" if runs else "")
    return compare(label, {OURS: ours, "create_agent": theirs}, goal=1)


def startup() -> Iterator[Row]:
    yield from map(_composing, (20, 200))
    yield from (_building(number, runs=runs) for number in (10, 100) for runs in (False, True))

    compileall.compile_dir(schemakit.__path__[0], quiet=1)  # As pip does when it installs a package.

    def python(code: str) -> int:
        return subprocess.run([sys.executable, "-c", code], check=True).returncode

    theirs = "import langgraph.graph"
    for ours in ("import schemakit", "from schemakit import StateGraph, StateSchema", "from schemakit import *"):
        row = compare(f"`{ours}`", {OURS: partial(python, ours), theirs: partial(python, theirs)}, goal=0.91)
        row.cpu = {}  # It is spent in another process.
        yield row


class Fields(BaseModel):
    module: str
    depth: int = Field(0, ge=0, le=9)
    findings: Annotated[list[Finding], append] = []
    files_read: Annotated[set[str], union] = set()


class Small(Fields, StateSchema):
    pass


class WithMessages(Fields, LLMState):
    pass


def _examples_a_second(schema: Any) -> float:
    from schemakit.testing import states

    drawn = []

    @settings(max_examples=500, database=None, derandomize=True, deadline=None)
    @given(states(schema))
    def draw(state: Any) -> None:
        drawn.append(state)

    start = time.perf_counter()
    draw()
    return len(drawn) / (time.perf_counter() - start)


def examples() -> Iterator[str]:
    fields = {f"{name}_{at}": (each.annotation, each) for name, each in Fields.model_fields.items() for at in range(10)}
    large = create_model("Large", __base__=StateSchema, **fields)
    for label, schema in (("four fields", Small), ("the same with a conversation", WithMessages), ("forty", large)):
        yield f"`states()` draws {_examples_a_second(schema):,.0f} examples a second for {label}."
