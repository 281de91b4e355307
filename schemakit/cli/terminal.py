"""All that the command prints passes here, so that text from models, tools and users is only ever text."""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import fields, is_dataclass
from math import isfinite
from typing import Any, TextIO

from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

# Control characters but for tab and line feed, the marks that reorder or break a line, and lone surrogates.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNWRAPPED = 10_000


def inert(text: object) -> str:
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


def one_line(text: object, most: int | None = None) -> str:
    line = " ".join(str(text).split())
    return line if most is None or len(line) <= most else line[: most - 1] + "…"


def jsonable(value: Any) -> Any:
    """Strict JSON data for any value. Pydantic's encoder refuses the lone surrogates of a file name."""
    if isinstance(value, str):
        return value
    if isinstance(value, BaseModel):
        return jsonable(value.model_dump())
    if is_dataclass(value):
        return {field.name: jsonable(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, set | frozenset):
        return sorted(map(jsonable, value), key=repr)
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float) and not isfinite(value):
        return str(value)
    return to_jsonable_python(value, fallback=repr, bytes_mode="base64")


def as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(jsonable(value), ensure_ascii=False, indent=indent)


def counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'' if count == 1 else 's'}"


def usage_line(usage: Mapping[str, Any]) -> str:
    units = {"model_calls": "model call", "tool_calls": "tool call", "total_tokens": "token"}
    counts = {unit: usage.get(name, 0) for name, unit in units.items()}
    line = ", ".join(counted(count, unit) for unit, count in counts.items())
    return f"{line}, ${usage['cost']:.4f}" if usage.get("cost") else line


class Screen:
    """One output stream. What goes to a pipe or a file is not wrapped."""

    def __init__(self, stream: TextIO) -> None:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        self.stream, self.is_terminal = stream, stream.isatty()
        self._console = Console(file=stream, width=None if self.is_terminal else _UNWRAPPED)
        self._mid_line = False

    def write(self, text: object, style: str = "") -> None:
        if shown := inert(text):
            self._console.print(Text(shown, style), end="", soft_wrap=True)
            self._mid_line = not shown.endswith("\n")

    def line(self, text: object = "", style: str = "") -> None:
        self.write("\n" * self._mid_line + f"{text}\n", style)

    def ask(self, question: str) -> str | None:
        """A line from standard input, or None at its end."""
        self.write("\n" * self._mid_line + question, "bold")
        answer = sys.stdin.readline() if sys.stdin else ""
        self._mid_line = not (answer and self.is_terminal and sys.stdin.isatty())  # A terminal echoes the line feed.
        return answer.strip() if answer else None

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """On a narrow terminal cells are folded, but the first column's last: it names the row."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        cells = [[Text(inert(cell)) for cell in row] for row in rows]
        table.add_column(header[0], overflow="fold", no_wrap=all(len(row[0]) <= 24 for row in cells))
        for name in header[1:]:
            table.add_column(name, overflow="fold")
        for row in cells:
            table.add_row(*row)
        self.line(title, "bold")
        self._console.print(table)
        self.line()

    def progress(self, items: Sequence[str], title: str) -> Iterator[str]:
        """The items, with a bar that moves on a terminal. Elsewhere it is printed once, at the end."""
        columns = (title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
        with Progress(
            *columns, console=self._console, disable=not items, redirect_stdout=False, redirect_stderr=False
        ) as bar:
            yield from bar.track(items)

    def json(self, data: Any) -> None:
        print(json.dumps(jsonable(data), indent=2), file=self.stream)

    def verbatim(self, text: str) -> None:
        """Unlike `line`, it keeps tabs as they are."""
        print(inert(text), file=self.stream, flush=True)


class _Through:
    """A stand-in for a standard stream, which writes to a screen."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._screen.stream, name)

    def write(self, text: str) -> int:
        self._screen.write(text)
        return len(text)

    def isatty(self) -> bool:
        return False


@contextmanager
def aside(screen: Screen) -> Iterator[None]:
    """Keep what is printed and logged off standard output, and show it as text: a log quotes a tool's error."""
    stream: Any = _Through(screen)
    with redirect_stdout(stream), redirect_stderr(stream):
        yield
