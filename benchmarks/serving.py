"""Many runs at once, and streamed tokens."""

import asyncio
import tracemalloc
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.measure import OURS, Row, compare
from benchmarks.workload import LOOP, Model, StreamingModel, make_tools, peers, said
from schemakit import Agent, Engine
from schemakit.events import Token

INPUT = {"messages": [("user", "3")]}


def concurrent_runs() -> Iterator[Row]:
    """Each run makes four model calls that sleep for 50 ms."""
    model, tools = Model(delay=0.05), make_tools()
    agent = Agent(Engine(model, tools=tools))

    async def run_ours() -> Any:
        return said((await agent.arun("3")).state.messages)

    async def run_graph(graph: Any) -> Any:
        return said((await graph.ainvoke(INPUT))["messages"])

    def together(run: Any, number: int) -> Any:
        async def gather() -> Any:
            return await asyncio.gather(*(run() for _ in range(number)))

        return LOOP.run_until_complete(gather())

    others = {name: partial(run_graph, graph) for name, graph in peers(model, tools).items()}
    for number, interface in ((200, "arun"), (200, ".graph"), (2000, "arun")):
        runs = {OURS: run_ours if interface == "arun" else partial(run_graph, agent.graph), **others}
        contenders = {name: partial(together, run, number) for name, run in runs.items()}
        row = compare(
            f"{number:,} runs at once, `{interface}`", contenders, per=number, rounds=3 if number < 1000 else 1, goal=2
        )
        if (number, interface) == (200, "arun"):
            peaks = []
            for name in (OURS, row.peer):
                tracemalloc.start()
                contenders[name]()
                peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
                tracemalloc.stop()
            rates = f"{1000 / row.wall[OURS]:.0f} runs a second, against {1000 / row.wall[row.peer]:.0f}"
            row.notes.append(f"200 at once make {rates}, and peak at {peaks[0]:.1f} MB, against {peaks[1]:.1f} MB.")
            others = {row.peer: others[row.peer]}
        yield row


def tokens() -> Iterator[Row]:
    for chunks in (500, 5000):
        model = StreamingModel(chunks=chunks)
        agent, graph = Agent(Engine(model)), peers(model, [])["create_agent"]
        yield from _token_rows(chunks, model, agent, graph)


def _token_rows(chunks: int, model: Any, agent: Any, graph: Any) -> Iterator[Row]:
    def collect(stream: Any) -> list[Any]:
        async def drain() -> list[Any]:
            return [item async for item in stream]

        return LOOP.run_until_complete(drain()) if hasattr(stream, "__aiter__") else list(stream)

    def events(method: str) -> str:
        return "".join(event.text for event in collect(getattr(agent, method)("0")) if isinstance(event, Token))

    def messages(target: Any, method: str) -> str:
        return "".join(chunk.content for chunk, _ in collect(getattr(target, method)(INPUT, stream_mode="messages")))

    def alone(method: str) -> str:
        return "".join(chunk.content for chunk in collect(getattr(model, method)("0")))

    for label, method, work in (
        ("stream", "stream", partial(events, "stream")),
        ("astream", "astream", partial(events, "astream")),
        (".graph", "stream", partial(messages, agent.graph, "stream")),
    ):
        contenders = {
            OURS: work,
            "create_agent": partial(messages, graph, method),
            "the model alone": partial(alone, method),
        }
        yield compare(
            f"{chunks:,} chunks, `{label}`", contenders, per=chunks, rounds=7, goal=2, also=("the model alone",)
        )
