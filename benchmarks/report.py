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


def section(results: Sequence[Row | str]) -> str:
    rows = [each for each in results if isinstance(each, Row)]
    notes = [note for each in results for note in (each.notes if isinstance(each, Row) else [each])]
    table = "\n".join([HEADER, *map(line, rows)]) if rows else ""
    return "\n\n".join(filter(None, [table, "\n".join(f"- {note}" for note in notes)]))


def write(group: str, results: Sequence[Row | str]) -> None:
    """Replace what stands between the group's two marks in docs/benchmarks.md."""
    page = DOCS / "benchmarks.md"
    marked = re.compile(f"(<!-- {group} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(
        marked.sub(lambda found: f"{found[1]}{section(results)}\n{found[2]}", page.read_text("utf-8")), "utf-8"
    )


def chart(rows: Sequence[Row]) -> None:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "schemakit"})
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 3.8), layout="constrained")
    places = range(len(rows))
    axes.barh(
        [at + 0.2 for at in places], [row.wall[row.peer] for row in rows], 0.38, color="#b8bec6", label="best peer"
    )
    bars = axes.barh([at - 0.2 for at in places], [row.wall[OURS] for row in rows], 0.38, color="#1f6feb", label=OURS)
    axes.bar_label(bars, [f" {row.ratio:.1f}x" for row in rows])
    axes.set_yticks(places, [row.workload for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("Framework overhead, in milliseconds a turn")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, reverse=True)
    figure.savefig(DOCS / "benchmarks.svg", metadata={"Date": None, "Creator": None})
