"""Many runs at once, and streamed tokens."""

import asyncio
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import httpx
from langchain_openai import ChatOpenAI

from benchmarks.interfaces import MODES, ours, theirs
from benchmarks.measure import OURS, Row, compare, peak
from benchmarks.workload import LOOP, Model, StreamingModel, make_tools, peers, said
from schemakit import Agent, Engine
from schemakit.events import Token

INPUT = {"messages": [("user", "3")]}


async def _ours(agent: Any, interface: str) -> Any:
    if interface == "arun":
        return said((await agent.arun("3")).state.messages)
    if interface == "astream":
        return said([event async for event in agent.astream("3")][-1].state.messages)
    return await _theirs(agent.graph, interface)


async def _theirs(graph: Any, interface: str) -> Any:
    if interface == "astream":
        states = [data async for mode, data in graph.astream(INPUT, stream_mode=MODES) if mode == "values"]
        return said(states[-1]["messages"])
    return said((await graph.ainvoke(INPUT))["messages"])


def _together(target: Any, interface: str, number: int) -> Any:
    is_ours = isinstance(target, Agent)
    if interface == "run":
        with ThreadPoolExecutor(200) as threads:
            play = ours if is_ours else theirs
            return list(threads.map(lambda _: said(play(target, "run", "3", None)), range(number)))

    async def gather() -> Any:
        return await asyncio.gather(*((_ours if is_ours else _theirs)(target, interface) for _ in range(number)))

    return LOOP.run_until_complete(gather())


def concurrent_runs() -> Iterator[Row]:
    """Each run makes four model calls that sleep for 50 ms."""
    model, tools = Model(delay=0.05), make_tools()
    targets = {OURS: Agent(Engine(model, tools=tools)), **peers(model, tools)}
    for number, interface in product((200, 2000), ("arun", "astream", ".graph", "run")):
        contenders = {name: partial(_together, target, interface, number) for name, target in targets.items()}
        label = f"{number:,} runs at once, `{interface}`" + (" on 200 threads" if interface == "run" else "")
        row = compare(label, contenders, per=number, rounds=5 if number < 1000 else 1, goal=2)
        if (number, interface) == (200, "arun"):
            peaks = f"{peak(contenders[OURS])}, against {peak(contenders[row.peer])}"
            rates = f"{1000 / row.wall[OURS]:.0f} runs a second, against {1000 / row.wall[row.peer]:.0f}"
            row.notes.append(f"200 at once through `arun` make {rates}, and peak at {peaks}.")
            targets = {name: targets[name] for name in (OURS, row.peer)}
        yield row


def _openai(chunks: int) -> ChatOpenAI:
    """A provider's own client, which reads a recorded stream from memory."""

    def event(delta: dict[str, str], reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return json.dumps({"id": "reply", "object": "chat.completion.chunk", "model": "gpt", "choices": [choice]})

    events = [event({"role": "assistant"}), *[event({"content": "word "})] * chunks, event({}, "stop"), "[DONE]"]
    body, headers = "".join(f"data: {each}\n\n" for each in events), {"content-type": "text/event-stream"}
    transport = httpx.MockTransport(lambda request: httpx.Response(200, headers=headers, text=body))
    clients = {
        "http_client": httpx.Client(transport=transport),
        "http_async_client": httpx.AsyncClient(transport=transport),
    }
    return ChatOpenAI(model="gpt", api_key="none", base_url="http://127.0.0.1/v1", **clients)


def tokens() -> Iterator[Row]:
    """A model class of your own has two more listeners than a provider's client, since it may call other models."""
    for chunks in (500, 5000):
        yield from _token_rows(chunks, StreamingModel(chunks=chunks), "")
    yield from _token_rows(500, _openai(500), " from ChatOpenAI")


def _token_rows(chunks: int, model: Any, source: str) -> Iterator[Row]:
    agent, graph = Agent(Engine(model, tools=make_tools())), peers(model, make_tools())["create_agent"]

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
        name = f"{chunks:,} chunks{source}, `{label}`"
        yield compare(name, contenders, per=chunks, rounds=21, goal=1, also=("the model alone",))
