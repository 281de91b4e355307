import re
import subprocess
import sys
from pathlib import Path

PROGRAM = """
from typing import Annotated, Generic, TypeVar

from schemakit import Key, LLMState, SchemaComposer, Shared
from schemakit.reducers import append

T = TypeVar("T")


class Review(LLMState, Generic[T], version=2):
    module: Annotated[str, Key]
    findings: Annotated[list[T], append, Shared] = []


state = Review[int](module="m")
reveal_type(state.findings)
reveal_type(state.usage.total_tokens)
reveal_type(SchemaComposer("More", base=Review[str]).add_field("n", int).build()(module="m").findings)
state.modul
Review[int](module=1)
"""

TEAMS = """
from pydantic import BaseModel

from schemakit import Agent, Engine, MultiAgent, MultiAgentState


class Grade(BaseModel):
    score: int


class Desk(MultiAgentState):
    customer: str


writer, grader = Agent(Engine()), Agent(Engine(output_schema=Grade))
reveal_type(MultiAgent([grader, grader]).run("").output.score)
reveal_type(MultiAgent((writer, grader)).run("").output.score)
reveal_type(MultiAgent([writer], mode="parallel").run("").output)
reveal_type(MultiAgent([writer], mode="conditional", route=lambda state: None).run("").output)
reveal_type(MultiAgent([writer], name="desk").run("").state.step_count)
reveal_type(MultiAgent([writer], mode="handoff").run("").output)
reveal_type(MultiAgent([writer], mode="handoff").get_state("t").active_agent)
reveal_type(MultiAgent([writer], mode="handoff", state=Desk).run("").state.customer)
MultiAgent([writer]).run("").state.active_agent
MultiAgent([writer], handoffs={})
"""


def checked(tmp_path, program):
    """The types that mypy reveals, and the codes of its errors."""
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "program.py")]
    output = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2]).stdout
    revealed = re.findall(r'Revealed type is "(.*)"', output.replace("builtins.", ""))
    return revealed, re.findall(r"error: .*\[(.*)\]$", output, re.MULTILINE)


def test_mypy_sees_the_fields(tmp_path):
    assert checked(tmp_path, PROGRAM) == (["list[int]", "int", "list[str]"], ["attr-defined", "arg-type"])


def test_mypy_sees_a_teams_output_and_state(tmp_path):
    revealed, errors = checked(tmp_path, TEAMS)
    assert revealed == ["int", "int", "dict[str, str]", "str | dict[str, str] | None", "int", "str", "str", "str"]
    assert errors == ["attr-defined", "call-overload"]
