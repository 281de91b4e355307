"""Steps with many tasks: approvals that are answered one by one, parallel calls, and a graph's fan-outs."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from typing import Annotated, Any

from langchain.agents import create_agent
from langgraph import graph as langgraph
from langgraph.types import Command, Send, interrupt
from pydantic import create_model
from typing_extensions import TypedDict

import schemakit
from benchmarks.graphs import Item
from benchmarks.interfaces import ours, theirs
from benchmarks.measure import OURS, Row, Work, compare
from benchmarks.workload import Model, async_sqlite_savers, make_tools, new_path, result_of, sqlite_saver, unique
from schemakit import Agent, Engine
from schemakit.plugins import Approval

ROUNDS = 3


def _asking(name: str) -> Callable[..., str]:
    def tool(item: int, query: str = "") -> str:
        """Look an item up."""
        interrupt({"tool": name, "args": {"item": item, "query": query}})
        return result_of(item)

    tool.__name__ = name
    return tool


def _results(messages: Sequence[Any]) -> int:
    return sum(message.type == "tool" and message.status == "success" for message in messages)


def _our_approvals(stack: ExitStack, calls: int, turns: int) -> Work:
    """Only the resumes are timed, so each round's threads are paused beforehand."""
    tools = make_tools()
    approval = Approval([tool.__name__ for tool in tools])
    agent = Agent(Engine(Model(calls=calls), tools=tools), plugins=[approval], checkpointer=new_path())
    stack.enter_context(agent)
    paused = [agent.run("1", thread=unique()) for _ in range(turns * (ROUNDS + 1))]

    def finish(result: Any) -> int:
        while result.pending:
            result = agent.resume(result.thread, {result.pending[0].id: {"type": "approve"}})
        return _results(result.state.messages)

    return lambda: sum(finish(paused.pop()) for _ in range(turns))


def _their_approvals(calls: int) -> Work:
    """LangChain's human in the loop wants all its answers at once, so the tools ask for themselves."""
    graph = create_agent(Model(calls=calls), [_asking(t.__name__) for t in make_tools()], checkpointer=sqlite_saver())
    runs = [partial(graph.invoke, config={"configurable": {"thread_id": unique()}}) for _ in range(ROUNDS + 1)]
    paused = [(run, run({"messages": [("user", "1")]})) for run in runs]

    def finish() -> int:
        run, output = paused.pop()
        while pauses := output.get("__interrupt__"):
            output = run(Command(resume={pauses[0].id: "approve"}), durability="sync")
        return _results(output["messages"])

    return finish


def _our_calls(stack: ExitStack, interface: str, calls: int, turns: int) -> Work:
    agent = stack.enter_context(Agent(Engine(Model(calls=calls), tools=make_tools()), checkpointer=new_path()))
    return lambda: sum(_results(ours(agent, interface, "1", unique())) for _ in range(turns))


def _their_calls(stack: ExitStack, interface: str, calls: int) -> Work:
    saver = stack.enter_context(async_sqlite_savers())() if interface == "arun" else sqlite_saver()
    graph = create_agent(Model(calls=calls), make_tools(), checkpointer=saver)
    return lambda: _results(theirs(graph, interface, "1", unique()))


def _rows(label: str, calls: int, work_of: Callable[[int, int], Work], peer: Work) -> Iterator[Row]:
    """One turn beside the peer's, and then beside ten of our own that are a tenth as wide."""
    yield compare(label, {OURS: work_of(calls, 1), "create_agent": peer}, per=calls, rounds=ROUNDS)
    contenders = {OURS: work_of(calls, 1), f"one of {calls // 10}": work_of(calls // 10, 10)}
    yield compare(label, contenders, per=calls, rounds=ROUNDS, goal=0.67)


def approvals() -> Iterator[Row]:
    with ExitStack() as stack:
        label = "One of a turn's 60 approvals, SQLite"
        yield from _rows(label, 60, partial(_our_approvals, stack), _their_approvals(60))


def wide_turns() -> Iterator[Row]:
    yield from approvals()
    for interface in ("run", "arun"):
        with ExitStack() as stack:
            label, peer = f"One of 3,000 parallel calls, SQLite, `{interface}`", _their_calls(stack, interface, 3000)
            yield from _rows(label, 3000, partial(_our_calls, stack, interface), peer)


def fan_out(sends: int, size: int, *, reducer: Any, sends_rows: bool) -> Row:
    """Each task adds a row to the state's list, and may have been sent that list."""
    rows: Any = Annotated[list[Item], reducer]
    input = {"rows": [Item(number=at, name="row") for at in range(size)]}

    def send(state: Any) -> list[Send]:
        return [Send("work", {"rows": state["rows"] if sends_rows else []}) for _ in range(sends)]

    def contender(builder: Any) -> Work:
        builder.add_node("work", lambda sent: {"rows": [Item(number=len(sent["rows"]), name="new")]})
        graph = builder.add_conditional_edges(langgraph.START, send, ["work"]).compile()
        return lambda: graph.invoke(input)["rows"][size:]

    contenders = {
        OURS: contender(schemakit.StateGraph(create_model("State", __base__=schemakit.StateSchema, rows=(rows, [])))),
        "TypedDict": contender(langgraph.StateGraph(TypedDict("State", {"rows": rows}))),
    }
    how = "each sent them" if sends_rows else "a built-in reducer" if reducer is operator.add else "your own reducer"
    return compare(f"One of {sends} tasks on {size:,} rows, {how}", contenders, per=sends, rounds=3)


def fan_outs() -> Iterator[Row]:
    kinds = (operator.add, False), (operator.add, True), (lambda old, new: old + new, False)
    for (sends, size), (reducer, sends_rows) in product(((50, 200), (500, 2000)), kinds):
        yield fan_out(sends, size, reducer=reducer, sends_rows=sends_rows)
