"""The cost of a turn: one model call and its tool calls."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelCallLimitMiddleware, ToolCallLimitMiddleware
from langgraph.checkpoint.memory import InMemorySaver

from benchmarks import frameworks
from benchmarks.interfaces import INTERFACES, ours, theirs
from benchmarks.measure import OURS, Row, compare
from benchmarks.workload import Model, async_sqlite_savers, make_tools, new_path, peers, said, sqlite_saver, unique
from schemakit import Agent, Engine
from schemakit.plugins import Approval, Budget, LoopGuard

PLENTY = 1_000_000


def guards() -> list[Any]:
    return [Budget(calls=PLENTY), LoopGuard(), Approval(["tool_9"])]


def their_guards() -> list[Any]:
    limits = ModelCallLimitMiddleware(run_limit=PLENTY), ToolCallLimitMiddleware(run_limit=PLENTY)
    return [*limits, HumanInTheLoopMiddleware({"tool_9": True})]


def turns(
    label: str,
    *,
    number: int = 20,
    store: Literal["sqlite", "memory"] | None = None,
    plugins: Callable[[], list[Any]] = list,
    interface: str = "run",
    goal: float = 2,
    tools: Any = None,
    config: Any = None,
    **script: Any,
) -> Row:
    model, tools = Model(**script), tools or make_tools()
    target = {"sqlite": new_path(), "memory": InMemorySaver(), None: None}[store]
    agent = Agent(Engine(model, tools=tools), max_steps=PLENTY, plugins=plugins(), checkpointer=target)

    def play(turn: Any, target: Any, **more: Any) -> Any:
        return said(turn(target, interface, str(number), unique() if store else None, config, **more))

    with agent, async_sqlite_savers() as async_saver:
        savers = {"sqlite": async_saver if interface == "arun" else sqlite_saver, "memory": InMemorySaver}
        middleware = their_guards() if plugins is guards else plugins()
        graphs = peers(model, tools, savers[store] if store else lambda: None, middleware=middleware)
        if store and number > 20:  # Without DeltaChannel it stores the square of this, and is several times slower.
            del graphs["create_agent"]
        contenders = {OURS: partial(play, ours, agent)} | {name: partial(play, theirs, g) for name, g in graphs.items()}
        unsafe = {
            f"{name}, default durability": partial(play, theirs, g, durability="async") for name, g in graphs.items()
        }
        also = unsafe if (store, interface) == ("sqlite", "run") else {}
        rounds = 21 if number <= 20 else 5
        return compare(label, contenders | also, per=number or 1, rounds=rounds, goal=goal, also=tuple(also))


def headline() -> Iterator[Row]:
    yield turns("No store, 1 call a turn", goal=3)
    yield turns("No store, 8 calls a turn", calls=8, goal=3)
    yield turns("No store, three guards", plugins=guards, goal=4)
    yield turns("SQLite, 1 call a turn", store="sqlite")
    yield turns("SQLite, 8 calls a turn", store="sqlite", calls=8, goal=2.5)
    yield turns("SQLite, 200 turns, three guards", number=200, store="sqlite", plugins=guards, goal=4)


def interfaces() -> Iterator[Row]:
    for interface in INTERFACES:
        if interface != "run":
            yield turns(f"No store, 1 call, `{interface}`", interface=interface)
            yield turns(f"No store, 8 calls, `{interface}`", interface=interface, calls=8)
            yield turns(f"SQLite, 1 call, `{interface}`", interface=interface, store="sqlite")
        yield turns(f"No store, 200 turns, `{interface}`", interface=interface, number=200)
        yield turns(f"SQLite, 200 turns, `{interface}`", interface=interface, number=200, store="sqlite")
    yield turns("No store, 80 calls a turn", calls=80, number=3)
    yield turns("No store, 100 tools, 10 kB results", tools=make_tools(100, 10_000))
    yield turns("No store, a model that binds tools for free", converts_tools=False)


def other_frameworks() -> Iterator[Row]:
    tools = make_tools()
    agent = Agent(Engine(Model(), tools=tools), max_steps=PLENTY)

    def results(number: int) -> list[Any]:
        return [message.content for message in ours(agent, "arun", str(number), None) if message.type == "tool"]

    for name, make in (("pydantic-ai", frameworks.pydantic_ai), ("openai-agents", frameworks.openai_agents)):
        for number in (20, 200):
            contenders = {OURS: partial(results, number), name: make(tools, number)}
            yield compare(f"No store, {number} turns, `arun`", contenders, per=number, rounds=7, goal=2)
