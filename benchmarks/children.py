"""One turn that calls many children at once. Each makes one tool call and answers."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

from deepagents.backends import StateBackend
from deepagents.middleware.subagents import SubAgentMiddleware
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, BaseMessage

from benchmarks.interfaces import INTERFACES, ours, theirs
from benchmarks.measure import OURS, Row, compare
from benchmarks.workload import Model, async_sqlite_savers, make_tools, new_path, said, sqlite_saver, unique
from schemakit import Agent, Engine, Key, LLMState
from schemakit.plugins import Keys


class Lead(Model):
    """The user's message says how many children to call."""

    tool: str = "worker"
    keyed: bool = False

    def reply(self, messages: list[BaseMessage]) -> AIMessage:
        if messages[-1].type != "human":
            return AIMessage("done")
        brief = {"description": "1", "subagent_type": "worker"} if self.tool == "task" else {"task": "1"}
        parts = ({"part": str(at)} if self.keyed else {} for at in range(int(messages[-1].text)))
        return AIMessage("", tool_calls=[{"name": self.tool, "args": brief | part, "id": unique()} for part in parts])


class Part(LLMState):
    part: Annotated[str, Key]


def fan_out(number: int, interface: str, *, keyed: bool) -> Row:
    """deepagents has no keys, so keyed children, which need a store, are set beside its plain ones on a store."""
    tools = make_tools()
    worker: Any = Agent(Engine(Model(), tools=tools), name="worker", state=Part if keyed else None)
    options: dict[str, Any] = {"plugins": [Keys()], "checkpointer": new_path()} if keyed else {}
    # Its sub-agent middleware alone, around plain agents, is deepagents at its fastest.
    spec: Any = {"name": "worker", "description": "Works.", "runnable": create_agent(Model(), tools)}
    middleware = [SubAgentMiddleware(backend=StateBackend(), subagents=[spec])]

    def play(turn: Any, target: Any) -> Any:
        return said(turn(target, interface, str(number), unique() if keyed else None))

    with Agent(Engine(Lead(keyed=keyed)), subagents=[worker], **options) as agent, async_sqlite_savers() as async_saver:
        saver = (async_saver if interface == "arun" else sqlite_saver)() if keyed else None
        graph = create_agent(Lead(tool="task"), middleware=middleware, checkpointer=saver)
        contenders = {OURS: partial(play, ours, agent), "deepagents": partial(play, theirs, graph)}
        label = f"{number} {'keyed children, SQLite' if keyed else 'children'}, `{interface}`"
        return compare(label, contenders, per=number, rounds=7 if number < 100 else 3, goal=2)


def children() -> Iterator[Row]:
    for keyed in (False, True):
        for number in (10, 100, 500):
            for interface in INTERFACES:
                yield fan_out(number, interface, keyed=keyed)
