"""Whether anything grows that should not: the cost of a late turn, and memory over many runs."""

import gc
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import Any

from benchmarks.interfaces import INTERFACES, ours
from benchmarks.loop import PLENTY
from benchmarks.workload import Model, make_tools, new_path, unique
from schemakit import Agent, Engine


class Timed(Model):
    """Notes when each call starts and ends, so that the model client's own work can be left out."""

    spans: list[tuple[float, float]] = []

    def invoke(self, *args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        reply = super().invoke(*args, **options)
        self.spans.append((start, time.perf_counter()))
        return reply

    async def ainvoke(self, *args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        reply = await super().ainvoke(*args, **options)
        self.spans.append((start, time.perf_counter()))
        return reply


def _late_turn(interface: str, target: str | None) -> str:
    model, early, late = Timed(), [], []
    with Agent(Engine(model, tools=make_tools()), checkpointer=target, max_steps=PLENTY) as agent:
        for _ in range(3):
            model.spans.clear()
            ours(agent, interface, "2020", target and unique())
            gaps = [after[0] - before[1] for before, after in pairwise(model.spans)]
            early += gaps[5:35]
            late += gaps[1985:2015]
    first, last = median(early) * 1000, median(late) * 1000
    return f"`{interface}` {first:.2f} to {last:.2f} ({last / first:.2f}x)"


def late_turns() -> Iterator[str]:
    for label, target in (("With no store", None), ("On SQLite", new_path())):
        yield f"{label}: {', '.join(_late_turn(interface, target) for interface in INTERFACES)}."


def many_runs() -> Iterator[str]:
    agent = Agent(Engine(Model(), tools=make_tools()))
    for interface in INTERFACES:
        counts = []
        for runs in (1000, 9000):
            for _ in range(runs):
                ours(agent, interface, "1", None)
            gc.collect()
            counts.append((len(gc.get_objects()), sys.getallocatedblocks()))
        (objects, blocks), (later_objects, later_blocks) = counts
        yield f"`{interface}`: {later_objects - objects:+,} live objects, {later_blocks - blocks:+,} allocated blocks."
