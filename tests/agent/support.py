"""What the tests of agents share."""

import json
import subprocess
import sys
from pathlib import Path

from langgraph.types import interrupt

from schemakit import Agent, Engine
from schemakit.testing import ScriptedModel


def scripted(script, *tools, output_schema=None, system=None, **options):
    return Agent(Engine(ScriptedModel(script), tools=tools, output_schema=output_schema, system=system), **options)


def after_calling(*calls):
    """A script for any turn: make these calls, then answer with their results."""

    def script(prompt):
        if prompt[-1].type != "tool":
            return list(calls)
        return " | ".join(message.text for message in prompt[-len(calls) :])

    return script


def briefs(prompt):
    """A script that answers with all that it has been told, which shows what it remembers."""
    return "+".join(message.text for message in prompt if message.type == "human")


def results(state):
    return [message for message in state.messages if message.type == "tool"]


def texts(messages):
    return [message.text for message in messages]


def echo(text: str) -> str:
    """Repeat the text."""
    return text


def ask(question: str) -> str:
    """Ask the user."""
    return f"{question}={interrupt(question)}"


def in_another_process(function, *args):
    """Call a test module's function in a new interpreter. Its arguments and its value travel as JSON."""
    code = (
        "import json, runpy, sys; print(json.dumps(runpy.run_path(sys.argv[1])[sys.argv[2]](*json.loads(sys.argv[3]))))"
    )
    command = [sys.executable, "-c", code, function.__code__.co_filename, function.__name__, json.dumps(args)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=120)
    assert done.returncode <= 0, done.stderr
    return done.returncode or json.loads(done.stdout)
