"""Small states and tools that the plugins' tests share."""

from typing import Annotated

from langchain_core.messages import ToolMessage
from langgraph.types import interrupt

from schemakit import Agent, Engine, LLMState, Progress, Shared, Update
from schemakit.reducers import append, union
from schemakit.testing import ScriptedModel

APPROVE = {"type": "approve"}


class Book(LLMState):
    pages: Annotated[list[str], append, Shared, Progress] = []
    seen: Annotated[set[str], union, Progress] = set()
    phase: str = "draft"


def read(path: str) -> Update:
    """Read a file."""
    if path.startswith("missing"):
        raise FileNotFoundError(path)
    return Update(f"text of {path}", seen={path})


def write(text: str) -> Update:
    """Write a page."""
    return Update("written", pages=[text])


def set_phase(phase: str) -> Update:
    """Move to a phase."""
    return Update("moved", phase=phase)


def confirm(question: str) -> str:
    """Ask the user."""
    return str(interrupt(question))


def agent_of(script, *plugins, tools=(read, write, set_phase, confirm), **options):
    """An agent on `Book`. Its model is `agent.engine.model`."""
    return Agent(Engine(ScriptedModel(script), tools=tools), state=Book, plugins=plugins, **options)


def results(state):
    return [message for message in state.messages if isinstance(message, ToolMessage)]


def statuses(state):
    return [message.status for message in results(state)]


def answers(result, answer=APPROVE):
    return {pause.id: answer for pause in result.pending}
