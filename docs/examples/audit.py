"""Audit the Python files of a directory: a lead hands each module to a reviewer that remembers it.

    python docs/examples/audit.py [DIRECTORY] [--model provider:name] [--db audit.db]

Run it again and it continues its thread: it finishes an interrupted audit, or reviews the modules that changed.
"""

import argparse
import ast
import json
import os
import sys
import threading
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any

from langchain_core.messages import BaseMessage, ToolMessage
from pydantic import BaseModel, Field
from rich import box, progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from schemakit import (
    Agent,
    Engine,
    Key,
    Live,
    Progress,
    ReactAgentState,
    Result,
    SchemakitError,
    Shared,
    StoredStateError,
    Update,
)
from schemakit.events import StateChange, ToolResult
from schemakit.plugins import BatchCalls, Budget, Keys, LoopGuard, StallGuard
from schemakit.reducers import merge
from schemakit.testing import ScriptedModel, call

LARGEST_MODULE = 300_000
TOKENS_FOR_A_RUN = 500_000
TABLE_ROWS = 10

# The state


class Finding(BaseModel):
    line: int = Field(ge=1)
    kind: str = Field(description="A short name for the kind of problem, such as bare-except.")
    detail: str


class Review(BaseModel):
    digest: str
    findings: list[Finding]


class Audit(ReactAgentState):
    files: Annotated[Mapping[str, Path], Live]
    """Each module's file. The tools open nothing else, which confines them to the directory."""
    reviews: Annotated[dict[str, Review], merge, Shared, Progress] = {}


class ModuleAudit(Audit):
    module: Annotated[str, Key]
    digest_read: str = ""


class Kind(BaseModel):
    name: str
    findings: int
    example: str = Field(description="One finding, as 'module:line detail'.")


class Report(BaseModel):
    """The outcome of the audit."""

    modules: int
    findings: int
    kinds: list[Kind] = Field(description="The kinds of problem, the most common first.")


# The tools


def list_modules(state: Audit) -> str:
    """List the modules that are new, or have changed since their last review."""
    return json.dumps(unreviewed(state.files, state.reviews))


def tally(state: Audit) -> Report:
    """Count the findings in all the modules, and give one of each kind."""
    reviews = {module: state.reviews[module] for module in state.files if module in state.reviews}
    found = defaultdict(list)
    for module, review in reviews.items():
        for finding in review.findings:
            found[finding.kind].append(f"{module}:{finding.line} {finding.detail}")
    kinds = [Kind(name=name, findings=len(places), example=places[0]) for name, places in found.items()]
    kinds.sort(key=lambda kind: -kind.findings)
    return Report(modules=len(reviews), findings=sum(kind.findings for kind in kinds), kinds=kinds)


def read_module(state: ModuleAudit) -> Update | str:
    """Read your module, with line numbers."""
    if (path := state.files.get(state.module)) is None:
        return "Cannot read it: the directory has no such module."
    digest = digest_of(path)
    try:
        with tokenize.open(path) as file:  # It follows a BOM or a coding line, as Python does.
            source = file.read(LARGEST_MODULE + 1)
        if len(source) > LARGEST_MODULE:
            raise ValueError(f"it has more than {LARGEST_MODULE:,} characters")
    except (OSError, SyntaxError, ValueError, LookupError) as error:
        return Update(f"Cannot read it: {shown(error)}", digest_read=digest)
    numbered = (f"{number}|{line}" for number, line in enumerate(source.split("\n"), 1))
    return Update("\n".join(numbered), digest_read=digest)


def record(findings: list[Finding], state: ModuleAudit) -> Update:
    """Record all the findings in your module, or an empty list. They replace any earlier ones."""
    review = Review(digest=state.digest_read, findings=findings)
    return Update(f"Recorded {len(findings)}.", reviews={state.module: review})


def modules_in(root: Path) -> dict[str, Path]:
    """Python files by name, without hidden folders, virtual environments, or links that lead out of `root`."""
    found = {}
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name[0] != "." and not Path(folder, name, "pyvenv.cfg").exists()]
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            if os.path.isfile(path) and path.resolve().is_relative_to(root):
                found[os.fsencode(path.relative_to(root).as_posix()).decode(errors="backslashreplace")] = path
    return dict(sorted(found.items()))


def unreviewed(files: Mapping[str, Path], reviews: Mapping[str, Review]) -> list[str]:
    digests = {module: review.digest for module, review in reviews.items()}
    return [module for module, path in files.items() if digests.get(module) != digest_of(path)]


def digest_of(path: Path) -> str:
    try:
        return sha256(path.read_bytes()).hexdigest()[:16]
    except OSError:
        return "unreadable"


# The stand-in for a language model. It sees only what a real one would: the prompt, with the tools' results.


def lead_by_rules(prompt: list[BaseMessage]) -> Any:
    last = prompt[-1]
    if not isinstance(last, ToolMessage):
        return call("list_modules")
    if last.name == "tally":
        return Report.model_validate_json(last.text)
    modules = json.loads(last.text) if last.name == "list_modules" else []
    return [call("reviewer", task="Review it.", module=module) for module in modules] or call("tally")


def review_by_rules(prompt: list[BaseMessage]) -> Any:
    last = prompt[-1]
    if not isinstance(last, ToolMessage):
        return call("read_module")
    if last.name != "read_module":
        return last.text
    if not last.text.startswith("1|"):
        return call("record", findings=[Finding(line=1, kind="unreadable", detail=last.text)])
    source = "\n".join(line.partition("|")[2] for line in last.text.split("\n"))
    findings = [Finding(line=line, kind=kind, detail=detail) for line, kind, detail in sorted(problems_in(source))]
    return call("record", findings=findings)


_parsing = threading.Lock()  # Python 3.11's parser fails when two threads are in it.


def statements_in(tree: ast.Module) -> list[ast.AST]:
    found: list[ast.AST] = [tree]
    for node in found:
        for block in ("body", "orelse", "finalbody", "handlers", "cases"):
            found += getattr(node, block, ())
    return found


def problems_in(source: str) -> Iterator[tuple[int, str, str]]:
    try:
        with _parsing:
            tree = ast.parse(source, "<audited>")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        yield getattr(error, "lineno", None) or 1, "syntax-error", getattr(error, "msg", repr(error))
        return
    for node in statements_in(tree):
        if isinstance(node, ast.ExceptHandler) and node.type is None:
            yield node.lineno, "bare-except", "it catches Ctrl-C too"
        elif isinstance(node, ast.Global):
            yield node.lineno, "global", f"it rebinds {', '.join(node.names)}"
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if any(isinstance(each, ast.List | ast.Dict | ast.Set) for each in node.args.defaults):
                yield node.lineno, "mutable-default", f"the calls of {node.name} share a default"
            if (length := (node.end_lineno or 0) - node.lineno + 1) > 35:
                yield node.lineno, "long-function", f"{node.name} has {length} lines"


# The agents


def build(model: Any = None, db: str | None = None) -> Agent[Audit, Report]:
    """With a `model`, the reviewers inherit it from the lead."""
    reviewing: dict[str, Any] = {} if model else {"model": ScriptedModel(review_by_rules)}
    reviewer = Agent(
        Engine(
            **reviewing,
            tools=[read_module, record],
            system="You review the Python module {module}. Read it, record its real problems, and reply in one line.",
        ),
        name="reviewer",
        description="Reviews one module, and records its findings.",
        state=ModuleAudit,
        plugins=[StallGuard(4)],
    )
    return Agent(
        Engine(
            model or ScriptedModel(lead_by_rules),
            tools=[list_modules, tally],
            output_schema=Report,
            system="You lead a code audit. List the modules, give each to the reviewer, tally, and report.",
        ),
        name="lead",
        state=Audit,
        subagents=[reviewer],
        plugins=[Keys(), BatchCalls(), LoopGuard(), *([Budget(tokens=TOKENS_FOR_A_RUN)] if model else [])],
        checkpointer=db,
    )


# The terminal


def shown(text: object) -> str:
    """One line on which no control character takes effect."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def audit(lead: Agent[Audit, Report], root: Path) -> Result[Audit, Report]:
    thread, files, reviews = shown(root), modules_in(root), {}
    request: str | None = "Audit the directory."
    try:
        earlier = lead.get_state(thread)
    except StoredStateError:
        print(f"Starting a thread for {thread}.")
    else:
        reviews = earlier.reviews
        print(f"Continuing the thread for {thread}, which holds {len(reviews)} reviews.")
        request = request if earlier.stop_reason else None  # With no input, an interrupted run is resumed.
    console, reviewed = Console(), set()
    columns = "Reviewing", progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task("", total=len(unreviewed(files, reviews)))
        for event in lead.stream(request, thread=thread, context={"files": files}):
            if isinstance(event, StateChange) and event.agent == "reviewer":
                reviewed.update(event.update.get("reviews", ()))
                bar.update(task, completed=len(reviewed))
            elif isinstance(event, ToolResult) and not event.ok:
                console.print(Text(f"{event.agent}: {shown(event.content)}"), soft_wrap=True)
    print(f"Reviewed {len(reviewed)} of {len(files)} modules.")
    assert isinstance(event, Result)  # A stream ends with its result.
    return event


def table_of(report: Report) -> Table:
    """Each cell is a `Text`, since rich would read a string as markup."""
    columns = Column("Kind", overflow="fold"), Column("Found", justify="right"), Column("For example", overflow="fold")
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for kind in report.kinds[:TABLE_ROWS]:
        table.add_row(Text(shown(kind.name)), Text(str(kind.findings)), Text(shown(kind.example)))
    if rest := report.kinds[TABLE_ROWS:]:
        table.add_row(Text(f"{len(rest)} more"), Text(str(sum(kind.findings for kind in rest))))
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", nargs="?", type=Path, default=Path(__file__).resolve().parents[2])
    parser.add_argument("--model", metavar="provider:name", help="a real model, in place of the rule-driven one")
    parser.add_argument("--db", default="audit.db", help="where the thread is kept (default: %(default)s)")
    options = parser.parse_args()
    if not options.directory.is_dir():
        parser.error(f"{shown(options.directory)} is not a directory")
    sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", module="<audited>")
    if not options.model:
        print("Using a small rule-driven model, not a language model. For a real one: --model provider:name")
    try:
        with build(options.model, options.db) as lead:
            result = audit(lead, options.directory.resolve())
    except SchemakitError as error:
        sys.exit(f"error: {shown(error)}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run it again to continue.")
    if result.stop_reason != "completed":
        sys.exit(f"The audit stopped with {result.stop_reason}. Its reviews are kept: run it again to continue.")
    report = result.output
    print(f"This run made {result.usage.model_calls} model calls, and the thread {result.state.usage.model_calls}.")
    print(f"\nReport: {report.findings} findings in {report.modules} modules")
    if report.kinds:
        Console().print(table_of(report))
    return 0


if __name__ == "__main__":
    sys.exit(main())
