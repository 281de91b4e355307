"""Results as Markdown, and as a chart."""

import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import OURS, Row

DOCS = Path(__file__).parent.parent / "docs"
HEADER = "| Workload | schemakit | Best peer | Ratio | CPU ratio | Goal | Others |\n|---|--:|---|--:|--:|--:|---|"


def _ms(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def line(row: Row) -> str:
    goal = "" if row.goal is None else f"{row.goal:g}" + ("" if row.ratio >= row.goal else ", missed")
    others = [name for name in row.also if name in row.wall]
    best_other = min(others, key=row.wall.__getitem__, default=None)
    cells = (
        row.workload,
        _ms(row.wall[OURS]),
        f"{_ms(row.wall[row.peer])} ({_short(row.peer)})",
        f"**{row.ratio:.2f}**",
        f"{row.cpu_ratio:.2f}" if row.cpu else "",
        goal,
        f"{_ms(row.wall[best_other])} ({_short(best_other)})" if best_other else "",
    )
    return "| " + " | ".join(cells) + " |"


def _short(name: str) -> str:
    return name.removeprefix("create_agent, ")


def table(rows: Sequence[Row]) -> str:
    """The rows as a reader of the docs wants them, with no goals."""
    lines = ["| Workload | schemakit, ms | Best peer, ms | Ratio |", "|---|--:|--:|--:|"]
    for row in rows:
        peer = f"{_ms(row.wall[row.peer])} ({row.peer.partition(',')[0]})"
        lines.append(f"| {row.workload} | {_ms(row.wall[OURS])} | {peer} | {_ratio(row)} |")
    return "\n".join(lines)


def _ratio(row: Row) -> str:
    return f"{row.ratio:.{1 if row.ratio >= 1 else 2}f}x"


def write(rows: Sequence[Row]) -> None:
    """Replace the table and the chart of docs/benchmarks.md."""
    page = DOCS / "benchmarks.md"
    marked = re.compile("(<!-- summary -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda found: f"{found[1]}{table(rows)}\n{found[2]}", page.read_text("utf-8")), "utf-8")
    chart(rows)


def chart(rows: Sequence[Row]) -> None:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "schemakit"})
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(9, 6.5), layout="constrained")
    colours = ["#1f6feb" if row.ratio >= 1 else "#d1741f" for row in rows]
    bars = axes.barh([row.workload for row in rows], [row.ratio - 1 for row in rows], left=1, color=colours)
    axes.bar_label(bars, [_ratio(row) for row in rows], padding=3)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(row.ratio for row in rows) / 1.8, max(row.ratio for row in rows) * 1.6)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("Speed beside the best peer; above 1x is faster")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "benchmarks.svg", metadata={"Date": None, "Creator": None})
