"""Whether anything grows that should not: the cost of a late turn, and memory over many runs."""

import gc
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import Any

from benchmarks.loop import PLENTY
from benchmarks.workload import Model, make_tools, new_path
from schemakit import Agent, Engine


class Timed(Model):
    """Notes when each call starts and ends, so that the model client's own work can be left out."""

    spans: list[tuple[float, float]] = []

    def invoke(self, *args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        reply = super().invoke(*args, **options)
        self.spans.append((start, time.perf_counter()))
        return reply


def late_turns() -> Iterator[str]:
    for label, target in (("With no store", None), ("On SQLite", new_path())):
        model = Timed()
        with Agent(Engine(model, tools=make_tools()), checkpointer=target, max_steps=PLENTY) as agent:
            early, late = [], []
            for _ in range(3):
                model.spans.clear()
                agent.run("2020")
                gaps = [after[0] - before[1] for before, after in pairwise(model.spans)]
                early += gaps[5:35]
                late += gaps[1985:2015]
        first, last = median(early) * 1000, median(late) * 1000
        yield f"{label}, turn 20 takes {first:.2f} ms and turn 2,000 takes {last:.2f} ms: {last / first:.2f}x."


def many_runs() -> Iterator[str]:
    agent = Agent(Engine(Model(), tools=make_tools()))
    counts = []
    for runs in (1000, 9000):
        for _ in range(runs):
            agent.run("1")
        gc.collect()
        counts.append((len(gc.get_objects()), sys.getallocatedblocks()))
    (objects, blocks), (later_objects, later_blocks) = counts
    yield (
        f"From run 1,000 to run 10,000 the live objects change by {later_objects - objects:+,} "
        f"and the allocated blocks by {later_blocks - blocks:+,}."
    )
