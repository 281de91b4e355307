import io
import json
import sys
from dataclasses import dataclass

import pytest

from schemakit.cli import main


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    def row(self, *words):
        """Whether one line of the output has all of these."""
        return any(all(word in line for word in words) for line in self.out.splitlines())

    @property
    def error(self):
        """The message of a command that was refused: one line, and no output."""
        assert (self.code, self.out, self.err.count("\n")) == (2, "", 1)
        return self.err


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*args, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        return Outcome(main([str(arg) for arg in args]), *capsys.readouterr())

    return run
