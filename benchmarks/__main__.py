"""`python -m benchmarks [GROUP ...] [--write]`."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import (
    children,
    features,
    graphs,
    growth,
    handoffs,
    large_values,
    loop,
    moved,
    partials,
    report,
    retention,
    savers,
    serving,
    startup,
    summary,
    threads,
    wide_steps,
)
from benchmarks.measure import Row

GROUPS: dict[str, Callable[[], Iterator[Any]]] = {
    "summary": summary.summary,
    "turns": loop.headline,
    "interfaces": loop.interfaces,
    "features": features.features,
    "traced": features.traced,
    "bare-saver": savers.bare_saver,
    "hand-offs": handoffs.handoffs,
    "partial-outputs": partials.partial_outputs,
    "frameworks": loop.other_frameworks,
    "graphs": graphs.steps,
    "one-import": moved.one_import,
    "whole-values": graphs.whole_values,
    "large-values": large_values.large_values,
    "edits": graphs.edits,
    "one-more-turn": threads.one_more_turn,
    "slow-link": threads.over_a_link,
    "opening": threads.opening,
    "history": threads.history,
    "listing": threads.listing,
    "retention": retention.retention,
    "late-turns": growth.late_turns,
    "wide-turns": wide_steps.wide_turns,
    "fan-outs": wide_steps.fan_outs,
    "children": children.children,
    "concurrency": serving.concurrent_runs,
    "many-runs": growth.many_runs,
    "tokens": serving.tokens,
    "startup": startup.startup,
    "examples": startup.examples,
}

parser = argparse.ArgumentParser(description="Time schemakit beside its peers.")
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}; all if none is given")
parser.add_argument("--write", action="store_true", help="put the summary into docs/benchmarks.md")
arguments = parser.parse_args()
if unknown := set(arguments.groups) - set(GROUPS):
    parser.error(f"there is no group {unknown.pop()!r}")

for group in arguments.groups or GROUPS:
    print(f"\n{group} (milliseconds)\n{report.HEADER}", flush=True)
    results = []
    for result in GROUPS[group]():
        results.append(result)
        print("\n".join([report.line(result), *result.notes]) if isinstance(result, Row) else result, flush=True)
    if arguments.write and group == "summary":
        report.write(results)
