"""What real programs add to the plain loop: short runs, callbacks, middleware, pauses and history."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelRetryMiddleware, ToolRetryMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import tool
from langgraph.types import Command

from benchmarks.interfaces import INTERFACES, theirs
from benchmarks.loop import PLENTY, their_guards, turns
from benchmarks.measure import OURS, Row, compare
from benchmarks.workload import Model, make_tools, new_path, peers, said, sqlite_saver, unique
from schemakit import Agent, Engine
from schemakit.plugins import Approval

APPROVE = {"type": "approve"}


class Listener(BaseCallbackHandler):
    """Is told everything and keeps nothing. Like LangSmith's tracer, it needs no thread."""

    run_inline = True

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        pass


def _retries() -> list[Any]:
    return [ModelRetryMiddleware(), ToolRetryMiddleware()]


def _pause_and_resume() -> Row:
    def ours() -> Any:
        paused = agent.run("1", thread=unique())
        return said(agent.resume(paused.thread, {pause.id: APPROVE for pause in paused.pending}).state.messages)

    def peer(graph: Any) -> Any:
        theirs(graph, "run", "1", thread := unique())
        answer: Any = Command(resume={"decisions": [APPROVE]})
        return said(graph.invoke(answer, {"configurable": {"thread_id": thread}}, durability="sync")["messages"])

    graphs = peers(Model(), make_tools(), sqlite_saver, middleware=[HumanInTheLoopMiddleware({"tool_1": True})])
    with Agent(Engine(Model(), tools=make_tools()), plugins=[Approval(["tool_1"])], checkpointer=new_path()) as agent:
        contenders = {OURS: ours} | {name: partial(peer, graph) for name, graph in graphs.items()}
        return compare("SQLite, a run that pauses for approval, and its resume", contenders, rounds=21, goal=2)


def _history() -> Row:
    def peer(graph: Any) -> Any:
        latest, *_ = graph.get_state_history({"configurable": {"thread_id": "t"}})
        return said(latest.values["messages"])

    graphs = peers(Model(), make_tools(), sqlite_saver)
    for graph in graphs.values():
        theirs(graph, "run", "50", "t")
    with Agent(Engine(Model(), tools=make_tools()), max_steps=PLENTY, checkpointer=new_path()) as agent:
        agent.run("50", thread="t")
        contenders = {name: partial(peer, graph) for name, graph in graphs.items()}
        contenders[OURS] = partial(lambda: said(agent.history("t")[0].state.messages))
        return compare("SQLite, the history of 50 turns", contenders, rounds=5, goal=2)


def features() -> Iterator[Row]:
    kinds: dict[str, dict[str, Any]] = {
        "A whole run with no call": {"number": 0},
        "A whole run with one call": {"number": 1},
        "A callback handler": {"config": {"callbacks": [Listener()]}},
        "`InMemorySaver`": {"store": "memory"},
        "Two retry middleware": {"plugins": _retries},
        "LangChain's three guards": {"plugins": their_guards},
    }
    for label, options in kinds.items():
        for interface in INTERFACES:
            yield turns(f"{label}, `{interface}`", interface=interface, **options)
    yield turns("LangChain's own tools", tools=list(map(tool, make_tools())))
    yield _pause_and_resume()
    yield _history()


def traced() -> Iterator[Row]:
    """Stored turns that a callback handler watches."""
    for interface in INTERFACES:
        label = f"SQLite, a callback handler, `{interface}`"
        yield turns(label, store="sqlite", interface=interface, config={"callbacks": [Listener()]})
