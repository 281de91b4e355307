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


def test_mypy_sees_the_fields(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "program.py")]
    output = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2]).stdout
    assert re.findall(r'Revealed type is "(.*)"', output.replace("builtins.", "")) == ["list[int]", "int", "list[str]"]
    assert re.findall(r"error: .*\[(.*)\]$", output, re.MULTILINE) == ["attr-defined", "arg-type"]
