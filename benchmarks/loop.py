"""The cost of a turn: one model call and its tool calls."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelCallLimitMiddleware, ToolCallLimitMiddleware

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
    stored: bool = False,
    guarded: bool = False,
    interface: str = "run",
    goal: float = 2,
    tools: Any = None,
    **script: Any,
) -> Row:
    model, tools = Model(**script), tools or make_tools()
    options: dict[str, Any] = {"plugins": guards() if guarded else [], "checkpointer": new_path() if stored else None}

    def play(turn: Any, target: Any, **more: Any) -> Any:
        return said(turn(target, interface, str(number), unique() if stored else None, **more))

    with Agent(Engine(model, tools=tools), max_steps=PLENTY, **options) as agent, async_sqlite_savers() as async_saver:
        saver = (async_saver if interface == "arun" else sqlite_saver) if stored else lambda: None
        graphs = peers(model, tools, saver, middleware=their_guards() if guarded else [])
        if stored and number > 20:  # Without DeltaChannel it stores the square of this, and is several times slower.
            del graphs["create_agent"]
        contenders = {OURS: partial(play, ours, agent)} | {name: partial(play, theirs, g) for name, g in graphs.items()}
        unsafe = {
            f"{name}, default durability": partial(play, theirs, g, durability="async") for name, g in graphs.items()
        }
        also = unsafe if stored and interface == "run" else {}
        rounds = 15 if number <= 20 else 5
        return compare(label, contenders | also, per=number, rounds=rounds, goal=goal, also=tuple(also))


def headline() -> Iterator[Row]:
    yield turns("No store, 1 call a turn", goal=3)
    yield turns("No store, 8 calls a turn", calls=8, goal=3)
    yield turns("No store, three guards", guarded=True, goal=4)
    yield turns("SQLite, 1 call a turn", stored=True)
    yield turns("SQLite, 8 calls a turn", stored=True, calls=8, goal=2.5)
    yield turns("SQLite, 200 turns, three guards", number=200, stored=True, guarded=True, goal=4)


def interfaces() -> Iterator[Row]:
    for interface in INTERFACES:
        if interface != "run":
            yield turns(f"No store, 1 call, `{interface}`", interface=interface)
            yield turns(f"No store, 8 calls, `{interface}`", interface=interface, calls=8)
            yield turns(f"SQLite, 1 call, `{interface}`", interface=interface, stored=True)
        yield turns(f"No store, 200 turns, `{interface}`", interface=interface, number=200)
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
