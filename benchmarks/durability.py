"""Kills at random points, and workers that compete for threads: is a turn ever lost or doubled?

Run it as `python -m benchmarks.durability`. It exits with 1 if anything went wrong. The tests run it small.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from schemakit import Agent, Engine, Key, LLMState, Shared, StoredStateError, ThreadBusy, Update
from schemakit.plugins import Keys
from schemakit.reducers import append
from schemakit.testing import ScriptedModel, call
from tests.postgres import find_binaries, temporary_server

FORK = multiprocessing.get_context("fork")
STEPS = ["alone", "batch-0", "batch-1", "batch-2", "clerk"]
"""The calls of one turn: one by itself, then three and a keyed child's side by side."""


class Ledger(LLMState):
    entries: Annotated[list[str], append, Shared] = []


class Desk(Ledger):
    desk: Annotated[str, Key]


@dataclass
class Outcome:
    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)


def build(database: str, on_call: Callable[[str], object] = id) -> Agent[Any, Any]:
    def enter(entry: str) -> Update:
        """Add an entry to the ledger."""
        on_call(entry)
        return Update(entry, entries=[entry])

    def lead(prompt: list[Any]) -> Any:
        turn = next(message.content for message in reversed(prompt) if message.type == "human")
        alone, *batch, for_clerk = entries_of(turn)
        if prompt[-1].type == "human":
            return call("enter", entry=alone)
        if prompt[-1].content == alone:
            return [*(call("enter", entry=entry) for entry in batch), call("clerk", task=for_clerk, desk="front")]
        return "done"

    def clerk(prompt: list[Any]) -> Any:
        return call("enter", entry=prompt[-1].content) if prompt[-1].type == "human" else "entered"

    child = Agent(Engine(ScriptedModel(clerk), tools=[enter]), name="clerk", state=Desk)
    engine = Engine(ScriptedModel(lead), tools=[enter])
    return Agent(engine, state=Ledger, subagents=[child], plugins=[Keys()], checkpointer=database)


def entries_of(turn: str) -> list[str]:
    return [f"{turn}/{step}" for step in STEPS]


def turns_in(state: Any) -> list[str]:
    return [message.content for message in state.messages if message.type == "human"]


def faults_in(agent: Agent[Any, Any], thread: str, turns: list[str]) -> Iterator[str]:
    """The thread must hold each of the turns once, whole, with nothing of another in between."""
    state, memory = agent.get_state(thread), agent.get_state(thread, child="clerk", key="front")
    order = turns_in(state)
    checks = {
        "turns": (sorted(order), sorted(turns)),
        "entries": (state.entries, [entry for turn in order for entry in entries_of(turn)]),
        "messages": (len(state.messages), 9 * len(turns)),
        "the child's turns": (turns_in(memory), [entries_of(turn)[-1] for turn in order]),
        "the child's messages": (len(memory.messages), 4 * len(turns)),
    }
    return (f"thread {thread}, {name}: {got} for {wanted}" for name, (got, wanted) in checks.items() if got != wanted)


def kills(database: str, count: int, seed: int, folder: Path) -> Outcome:
    """Kill a process at a random moment of each turn, and finish the turn in another. Ten turns share a thread."""
    rng, outcome, diary = random.Random(seed), Outcome(), folder / "calls"
    sent: dict[str, list[str]] = {}

    def note(entry: str) -> None:
        with diary.open("a") as file:
            file.write(entry + "\n")

    agent, longest = build(database, note), 0.5
    while outcome.counts["kills"] < count:
        number = outcome.counts["turns"]
        thread, turn = f"killed-{number // 10}", f"turn-{number}"
        sent.setdefault(thread, []).append(turn)
        diary.write_text("")
        killed = _run_and_kill(agent, thread, turn, rng.uniform(0, longest), is_async=number % 2 == 1)
        longest *= 1.1 if killed else 0.6  # This keeps the delays a little longer than a turn, on any machine.
        with agent:
            stored = _stored_state(agent, thread)
            calls_before = diary.read_text().split()
            if stored and turn in turns_in(stored):
                agent.resume(thread)
            else:
                outcome.counts["killed before the input was stored"] += 1
                agent.run(turn, thread=thread)
            repeated = set(diary.read_text().split()[len(calls_before) :]) & set(calls_before)
            if stored and (twice := repeated & set(stored.entries)):
                outcome.faults.append(f"thread {thread}: {sorted(twice)} ran again with a result stored")
            outcome.faults += faults_in(agent, thread, sent[thread])
        outcome.counts.update({"turns": 1, "kills": int(killed), "calls in flight that repeated": len(repeated)})
    return outcome


def _run_and_kill(agent: Agent[Any, Any], thread: str, turn: str, delay: float, *, is_async: bool) -> bool:
    receiving, sending = FORK.Pipe(duplex=False)

    def work() -> None:
        _stored_state(agent, thread)  # Connect, so that the delay falls within the run.
        sending.send("ready")
        asyncio.run(agent.arun(turn, thread=thread)) if is_async else agent.run(turn, thread=thread)

    process = FORK.Process(target=work)
    process.start()
    sending.close()
    receiving.recv()
    process.join(delay)
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"{turn} failed by itself")
    return process.exitcode != 0


def _stored_state(agent: Agent[Any, Any], thread: str) -> Any:
    try:
        return agent.get_state(thread)
    except StoredStateError as error:
        if "there is no thread" not in str(error):
            raise
        return None


def workers(database: str, count: int, threads: int, seed: int) -> Outcome:
    """Each worker adds one turn to every thread. They go in nearly the same order, so that they often meet."""
    refusals = FORK.Value("i", 0)

    def work(worker: int) -> None:
        rng = random.Random(f"{seed}/{worker}")
        queue = sorted(range(threads), key=lambda thread: thread + rng.uniform(0, 3))
        with build(database) as agent:
            for thread in queue:
                try:
                    agent.run(f"worker-{worker}", thread=f"shared-{thread}")
                except ThreadBusy:
                    queue.append(thread)
                    with refusals.get_lock():
                        refusals.value += 1
                    time.sleep(0.01)

    processes = [FORK.Process(target=work, args=(worker,)) for worker in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    outcome = Outcome(Counter({"turns": count * threads, "refused as busy": refusals.value}))
    outcome.faults += [f"a worker ended with {process.exitcode}" for process in processes if process.exitcode]
    with build(database) as agent:
        for thread in range(threads):
            outcome.faults += faults_in(agent, f"shared-{thread}", [f"worker-{worker}" for worker in range(count)])
    return outcome


def databases(names: list[str], folder: Path) -> Iterator[tuple[str, str]]:
    if "sqlite" in names:
        yield "SQLite", os.fspath(folder / "threads.db")
    if "postgres" in names:
        with temporary_server(options="") as server:
            yield "PostgreSQL", server.new_database()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"kills": 200, "workers": 4, "threads": 500, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--databases", nargs="+", choices=["sqlite", "postgres"], default=["sqlite", "postgres"])
    options = parser.parse_args(arguments)
    if "postgres" in options.databases and find_binaries() is None:
        parser.error("PostgreSQL is not installed. Install it, or pass --databases sqlite.")
    faults = []

    def report(title: str, outcome: Outcome) -> None:
        counts = ", ".join(f"{name}: {count}" for name, count in outcome.counts.items())
        print(f"{title}: {counts}, faults: {len(outcome.faults)}", *outcome.faults, sep="\n  ", flush=True)
        faults.extend(outcome.faults)

    with tempfile.TemporaryDirectory() as folder:
        for name, database in databases(options.databases, Path(folder)):
            report(f"{name}, kill -9", kills(database, options.kills, options.seed, Path(folder)))
            title = f"{name}, {options.workers} workers over {options.threads} threads"
            report(title, workers(database, options.workers, options.threads, options.seed))
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
