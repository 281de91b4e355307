import importlib
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

PUBLIC = {
    "schemakit": """
        Agent Engine Inherit Key LLMState Live MessagesState MultiAgent MultiAgentState PlanAgent Plugin Private
        Progress ReactAgentState Refused Result RunStopped SchemaComposer SchemaError SchemakitError Send Shared
        SchemaWarning StateGraph StateSchema Stop StoredStateError ThreadBusy Threads ToolState Update UpdateError Usage
        keyed migration""",
    "schemakit.reducers": "add append merge union upsert",
    "schemakit.events": "Custom Discard Event Partial Pause StateChange Token ToolCall ToolResult",
    "schemakit.planning": "Plan PlanPlugin PlanState Replan Step StepResult ToolOutcome needs_replan",
    "schemakit.plugins": """
        Approval Ask BatchCalls Blueprint Budget Call Deny Guard Keys LoopGuard ModelCall PerRun Plugin Price Remember
        ReplanTrigger StallGuard Stop Tally Timeout WrapUp""",
    "schemakit.serving": "Run Runs",
    "schemakit.testing": "ScriptedModel call check_agent check_schema states updates",
}

TYPED_PROGRAM = """
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from pydantic import BaseModel
from schemakit import Agent, Engine, LLMState, MultiAgent, PlanAgent

class Review(LLMState):
    module: str

class Report(BaseModel):
    summary: str

result = Agent(Engine("p:m", output_schema=Report), state=Review).run("go")
reveal_type(result.state)
reveal_type(result.state.module)
reveal_type(result.output)
plain = Agent(Engine("p:m"))
reveal_type(plain.run("go").state)
reveal_type(plain.run("go").output)
reveal_type(plain.get_state("t"))
reveal_type(MultiAgent([plain]).run("go").state)
reveal_type(PlanAgent(Engine("p:m", output_schema=Report)).run("go").state)
reveal_type(PlanAgent(Engine("p:m", output_schema=Report)).run("go").output)
reveal_type(Agent(Engine("p:m", output_schema=list[Report])).run("go").output[0])
reveal_type(Agent(Engine("p:m", output_schema=ToolStrategy(Report))).run("go").output)
reveal_type(Agent(Engine("p:m", output_schema=ProviderStrategy(Report))).run("go").output)
either = Agent(Engine("p:m", output_schema=Report | int)).run("go").output
assert not isinstance(either, Report)
reveal_type(either)
"""


def python(*args, cwd=ROOT):
    done = subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, public) for public in module.__all__)


def test_mypy_infers_a_results_state_and_output(tmp_path):
    (tmp_path / "program.py").write_text(TYPED_PROGRAM)
    revealed = re.findall(r'Revealed type is "(?:[\w.]*\.)?(\w+)"', python("-m", "mypy", tmp_path / "program.py"))
    expected = "Review str Report ReactAgentState str ReactAgentState TeamState PlanState Report"
    expected += " Report Report Report int"
    assert revealed == expected.split()


def test_running_an_agent_imports_no_extra_and_nothing_of_the_command():
    program = """
import sys
from schemakit import Agent, Engine
from schemakit.testing import ScriptedModel
assert Agent(Engine(ScriptedModel(["hi"]))).run("hello").output == "hi"
print(*sys.modules)
"""
    loaded = set(python("-c", program).split())
    assert not loaded & {"hypothesis", "langchain", "psycopg", "typer", "genai_prices", "schemakit.cli"}


def test_the_wheel_holds_the_whole_package_and_runs_without_the_checkout(tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    sources = {path.relative_to(ROOT).as_posix() for path in (ROOT / "schemakit").rglob("*.py")}
    assert sources | {"schemakit/py.typed"} <= names
    assert python("-c", "import schemakit; print(schemakit.__file__)", cwd=tmp_path / "site").startswith(str(tmp_path))


def test_langgraphs_private_names_are_in_one_module():
    private = re.compile(r"langgraph[a-z_.]*\._|from langgraph\S* import _|__pregel_")
    users = [path.name for path in (ROOT / "schemakit").rglob("*.py") if private.search(path.read_text("utf-8"))]
    assert users == ["upstream.py"]
