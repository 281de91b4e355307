"""The agents that the command is tried on. A message names the calls to make, as JSON."""

import json
import time
from pathlib import Path
from typing import Annotated

from langgraph.types import interrupt
from pydantic import SecretStr

from schemakit import Agent, Engine, Inherit, Key, Live, LLMState, MultiAgent, PlanAgent, Progress, Shared, Update
from schemakit.plugins import Approval, Keys, StallGuard
from schemakit.reducers import append
from schemakit.testing import ScriptedModel, call

NASTY = "[bold red]:smile:[/] \x1b]0;title\x07\x1b[2J\x9b31m\r\u202e"
SHOWN = r"[bold red]:smile:[/] \x1b]0;title\x07\x1b[2J\x9b31m"


class Shop(LLMState):
    notes: Annotated[list[str], append, Shared, Progress] = []
    city: str = "[red]Oslo[/red]"
    token: Annotated[SecretStr | None, Live] = SecretStr("hunter2")


class Desk(LLMState):
    customer: Annotated[str, Key]
    notes: Annotated[list[str], append, Shared] = []


def note(text: str) -> Update:
    print("noting", text)
    return Update(text, notes=[text])


def move(city: str) -> Update:
    return Update("moved", city=city)


def refund(amount: int) -> Update:
    return Update("refunded", notes=[f"refund {amount}"])


def fail(text: str) -> str:
    raise ValueError(text)


def ask(question: str) -> str:
    return repr(interrupt(question))


def where(state: Shop) -> str:
    return f"{state.city} {len(state.token.get_secret_value())}"


def wait() -> str:
    Path("waiting").touch()
    while not Path("go").exists():
        time.sleep(0.02)
    return "waited"


def obey(prompt):
    """Makes each turn's calls in the last message of the user's, and then repeats the last result."""
    start = max(at for at, message in enumerate(prompt) if message.type == "human")
    if not prompt[start].text.startswith("[["):
        return prompt[start].text
    turns, made = json.loads(prompt[start].text), sum(message.type == "ai" for message in prompt[start:])
    return [call(name, **args) for name, args in turns[made]] if made < len(turns) else prompt[-1].text


def orders(*turns):
    turns = [turn if isinstance(turn, list) else [turn] for turn in turns]
    return json.dumps([[[each["name"], each["args"]] for each in turn] for turn in turns])


clerk = Agent(Engine(tools=[note, Inherit("refund")]), name="clerk", state=Desk)
shop = Agent(
    Engine(ScriptedModel(obey), tools=[note, refund, fail, ask, where, wait, move]),
    name="shop",
    state=Shop,
    subagents=[clerk],
    plugins=[Keys(), Approval(["refund"]), StallGuard(5)],
)
bare = Agent(Engine(ScriptedModel(obey), name='odd "name" <b>'), name="bare")
team = MultiAgent([bare, PlanAgent(Engine(ScriptedModel()), name="planner")])
down = Agent(Engine(ScriptedModel(lambda prompt: ConnectionError(f"no route\n{NASTY}"))))
