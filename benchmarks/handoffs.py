"""Two agents that pass a conversation back and forth, beside langgraph-swarm."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, BaseMessage
from langgraph_swarm import create_handoff_tool, create_swarm

from benchmarks.interfaces import INTERFACES, ours, theirs
from benchmarks.loop import PLENTY
from benchmarks.measure import OURS, Row, compare
from benchmarks.workload import Model, async_sqlite_savers, make_tools, new_path, sqlite_saver, unique
from schemakit import Agent, Engine, MultiAgent

OTHER = {"triage": "billing", "billing": "triage"}


class Passer(Model):
    """Every other call is a transfer."""

    to: str

    def reply(self, messages: list[BaseMessage]) -> AIMessage:
        reply = super().reply(messages)
        for call in reply.tool_calls:
            if int(str(call["id"]).partition("-")[0]) % 2:
                call["name"], call["args"] = f"transfer_to_{self.to}", {}
        return reply


def row(interface: str, number: int, *, stored: bool) -> Row:
    def play(turn: Any, target: Any) -> Any:
        messages = turn(target, interface, str(2 * number), unique() if stored else None)
        return [message.name for message in messages if message.type == "ai"]

    tools = make_tools()
    agents = [Agent(Engine(Passer(to=to), tools=tools), name=name, max_steps=PLENTY) for name, to in OTHER.items()]
    peers: Any = [
        create_agent(Passer(to=to), [*tools, create_handoff_tool(agent_name=to)], name=name)
        for name, to in OTHER.items()
    ]
    team = MultiAgent(agents, mode="handoff", max_steps=PLENTY, checkpointer=new_path() if stored else None)
    with team, async_sqlite_savers() as async_saver:
        saver = (async_saver if interface == "arun" else sqlite_saver)() if stored else None
        swarm = create_swarm(peers, default_active_agent="triage").compile(saver)
        contenders = {OURS: partial(play, ours, team), "langgraph-swarm": partial(play, theirs, swarm)}
        label = f"{'SQLite' if stored else 'No store'}, {number} hand-offs, `{interface}`"
        return compare(label, contenders, per=number, rounds=9 if number < 10 else 3, goal=1)


def handoffs() -> Iterator[Row]:
    """Each hand-off is followed by one tool call."""
    for stored, number, interface in product((False, True), (4, 40), INTERFACES):
        yield row(interface, number, stored=stored)
