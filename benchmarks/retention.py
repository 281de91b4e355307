"""What compacting, deleting and expiring threads take."""

import gc
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import product
from typing import Any

from benchmarks.loop import PLENTY
from benchmarks.workload import LOOP, Model, make_tools, new_path
from schemakit import Agent, Engine
from tests.postgres import temporary_server


def _timed(threads: Any, method: str, *args: Any, **kwargs: Any) -> str:
    gc.collect()
    wall, cpu = time.perf_counter(), time.process_time()
    result = getattr(threads, method)(*args, **kwargs)
    if method.startswith("a"):
        LOOP.run_until_complete(result)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return f"`{method}` {wall * 1000:,.1f} ms ({cpu * 1000:,.1f} of CPU)"


def _operations(database: str, new_target: Callable[[], str], size: int) -> Iterator[str]:
    with Agent(Engine(Model(), tools=make_tools()), checkpointer=new_target(), max_steps=PLENTY) as agent:
        threads = agent.threads
        for operation in ("compact", "delete", "expire"):
            times, is_one = [], operation != "expire"
            for method in (operation, "a" + operation):
                if is_one:
                    agent.run(str(size), thread=method)
                    times.append(_timed(threads, method, method))
                    continue
                for at in range(size):
                    agent.run("1", thread=str(at))
                times.append(_timed(threads, method, before=datetime.now(UTC)))
                if threads.list():
                    raise AssertionError(f"{database}: {method} left threads behind")
            yield f"{database}, {size} {'turns' if is_one else 'threads'}: {', '.join(times)}."


def retention() -> Iterator[str]:
    with temporary_server(options="") as server:
        databases = {"SQLite": new_path, "PostgreSQL": server.new_database}
        for database, size in product(databases, (20, 200)):
            yield from _operations(database, databases[database], size)
