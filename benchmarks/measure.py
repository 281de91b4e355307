"""Timing contenders side by side."""

import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median
from typing import Any

OURS = "schemakit"
Work = Callable[[], Any]


@dataclass
class Row:
    workload: str
    wall: dict[str, float]
    """Median milliseconds for each contender."""
    cpu: dict[str, float]
    goal: float | None = None
    also: tuple[str, ...] = ()
    """Contenders that are reported, but are not the peer to beat."""
    notes: list[str] = field(default_factory=list)

    @property
    def peer(self) -> str:
        return min((name for name in self.wall if name != OURS and name not in self.also), key=self.wall.__getitem__)

    @property
    def ratio(self) -> float:
        return self.wall[self.peer] / self.wall[OURS]

    @property
    def cpu_ratio(self) -> float:
        return self.cpu[self.peer] / self.cpu[OURS]


@contextmanager
def frozen_heap() -> Iterator[None]:
    """What earlier workloads left behind is no contender's garbage."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@frozen_heap()
def compare(
    workload: str,
    contenders: Mapping[str, Work],
    *,
    per: int = 1,
    rounds: int = 11,
    goal: float | None = None,
    also: tuple[str, ...] = (),
) -> Row:
    """Run each contender once to warm it, then `rounds` times in a rotating order. All must return the same."""
    names = list(contenders)
    walls: dict[str, list[float]] = {name: [] for name in names}
    cpus: dict[str, list[float]] = {name: [] for name in names}
    for at in range(rounds + 1):
        results = {}
        for name in names[at % len(names) :] + names[: at % len(names)]:
            gc.collect()
            wall, cpu = time.perf_counter(), time.process_time()
            results[name] = contenders[name]()
            walls[name].append((time.perf_counter() - wall) * 1000 / per)
            cpus[name].append((time.process_time() - cpu) * 1000 / per)
        if differing := [name for name in names if results[name] != results[OURS]]:
            raise AssertionError(f"{workload}: {differing} did not give what {OURS} gave")
    wall_ms, cpu_ms = ({name: median(times[name][1:]) for name in names} for times in (walls, cpus))
    return Row(workload, wall_ms, cpu_ms, goal, also)


def peak(work: Work) -> str:
    gc.collect()
    tracemalloc.start()
    work()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{most / 1e6:.1f} MB"
