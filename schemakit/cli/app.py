"""The commands, their arguments and their exit codes."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from traceback import format_exc
from typing import Annotated
from uuid import uuid4

import typer
from typer import Argument, Option

from schemakit.cli import conversation, differences, overview, tables
from schemakit.cli.database import read_only, without_password
from schemakit.cli.reports import report_of, summary_of
from schemakit.cli.snapshot import read_snapshot, snapshot_of
from schemakit.cli.targets import BadInput, load_agent, load_subject
from schemakit.cli.terminal import Screen, as_json, aside, inert, one_line
from schemakit.errors import SchemakitError, suggest
from schemakit.storage.backends.store import thread_key

FAILED, BAD_INPUT, PAUSED = 1, 2, 3

app = typer.Typer(
    help="See a schema or a thread, check a change against stored threads, or run an agent.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Target = Annotated[str, Argument(help="module:name or file.py:name.")]
Db = Annotated[str, Argument(help="A SQLite path or a postgresql:// URL.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]


def main(args: Sequence[str] | None = None) -> int:
    try:
        return app(args, prog_name="schemakit", standalone_mode=False) or 0
    except typer.TyperException as error:
        return _fail(f"{error.format_message()} See schemakit --help.", BAD_INPUT)
    except SchemakitError as error:
        return _fail(error, BAD_INPUT)
    except Exception as error:
        return _fail(f"{type(error).__name__}: {error}", BAD_INPUT)


def _fail(error: object, code: int) -> int:
    screen = Screen(sys.stderr)
    if os.environ.get("SCHEMAKIT_TRACEBACK"):
        screen.line(format_exc())
    screen.line(f"error: {one_line(error)}", "red")
    return code


@app.command()
def show(
    target: Target,
    json: Json = False,
    mermaid: Annotated[bool, Option("--mermaid", help="Print an agent as a Mermaid flowchart.")] = False,
) -> None:
    """Show a state's fields, and an agent's engines, tools and children."""
    if json and mermaid:
        raise BadInput("--json and --mermaid exclude each other.")
    out = Screen(sys.stdout)
    with aside(Screen(sys.stderr)):
        snapshot = snapshot_of(load_subject(target))
    if json:
        out.json(snapshot.model_dump(exclude_defaults=True))
    elif mermaid:
        out.verbatim(overview.mermaid(snapshot))
    else:
        overview.print_tables(out, snapshot)


@app.command()
def diff(
    old: Annotated[Path, Argument(help="A snapshot from `show --json`.")], target: Target, json: Json = False
) -> int:
    """Say which changes since a snapshot are safe for stored threads. Exits 1 if a migration is missing."""
    out = Screen(sys.stdout)
    with aside(Screen(sys.stderr)):
        found = list(differences.changes_between(read_snapshot(old), snapshot_of(load_subject(target))))
    is_safe = all(change.verdict != "needs migration" for change in found)
    if json:
        out.json({"safe": is_safe, "changes": found})
    else:
        differences.print_changes(out, found)
    return 0 if is_safe else FAILED


@app.command()
def run(
    target: Target,
    text: Annotated[str | None, Argument(help="The user's message. With no input, --thread is resumed.")] = None,
    thread: Annotated[str | None, Option(help="The thread to start or continue. A new one by default.")] = None,
    db: Annotated[str | None, Option(help=f"By default the agent's own, or else {conversation.DEFAULT_DB}.")] = None,
    input: Annotated[Path | None, Option(metavar="FILE", help="A JSON file of input fields.")] = None,
    max_steps: Annotated[int | None, Option(min=1, help="The most model calls in the run.")] = None,
    max_steps_without_progress: Annotated[
        int | None, Option(min=0, help="Stop after this many steps that change no Progress field. 0 never stops.")
    ] = None,
    json: Json = False,
) -> int:
    """Run an agent, with live progress and approvals at the terminal. Ctrl-C leaves a resumable thread."""
    out, err = Screen(sys.stdout), Screen(sys.stderr)
    with aside(err):
        agent = load_agent(target)
        given, context = conversation.input_of(agent, text, input)
        if given is None and thread is None:
            raise BadInput("run needs an input, --input FILE, or a --thread to resume.")
        if not db and agent.graph.checkpointer is None:  # A thread in memory would end with the process.
            db = conversation.DEFAULT_DB
        thread = thread or uuid4().hex[:8]
        options = {"thread": thread, "db": db, "max-steps": max_steps}
        options["max-steps-without-progress"] = max_steps_without_progress
        flags = [str(word) for name, value in options.items() if value is not None for word in (f"--{name}", value)]
        resume = inert(without_password(f"To resume: {shlex.join(['schemakit', 'run', target, *flags])}", db))
        with conversation.configured(agent, db or None, max_steps, max_steps_without_progress) as agent:
            dialogue = conversation.Conversation(agent, err, thread, context)
            try:
                with conversation.interruptible(f"Interrupted. {resume}"):
                    result = dialogue.run(given)
            except KeyboardInterrupt:
                return conversation.INTERRUPTED
            except SchemakitError:
                raise
            except Exception as error:
                return _fail(without_password(f"{type(error).__name__}: {error} {resume}", db), FAILED)
    err.line(
        resume if result.pending else without_password(f"thread {thread}" + (f" in {db}" if db else ""), db), "dim"
    )
    if json:
        out.json(conversation.as_report(result))
    elif result.stop_reason == "completed" and not (out.is_terminal and dialogue.has_shown(result.output)):
        out.verbatim(result.output if isinstance(result.output, str) else as_json(result.output, indent=2))
    return {"completed": 0, "paused": PAUSED}.get(result.stop_reason, FAILED)


@app.command()
def threads(db: Db, json: Json = False) -> None:
    """List a database's threads, the latest first. Nothing is written."""
    out = Screen(sys.stdout)
    with aside(Screen(sys.stderr)), read_only(db) as (saver, ids):
        summaries = [summary_of(saver, thread) for thread in ids]
    summaries.sort(key=lambda summary: summary["updated"], reverse=True)
    if json:
        out.json(summaries)
    else:
        tables.print_threads(out, summaries)


@app.command()
def inspect(db: Db, thread: Annotated[str, Argument(help="A thread's id.")], json: Json = False) -> None:
    """Show what each step of a thread changed and who wrote it, its children, pauses and usage. Nothing is written."""
    out = Screen(sys.stdout)
    with aside(Screen(sys.stderr)), read_only(db) as (saver, ids):
        if (stored := thread if thread in ids else thread_key(thread)) not in ids:
            raise BadInput(f"there is no thread {thread!r}. {one_line(suggest(thread, ids), 200)}")
        report = report_of(saver, stored)
    if json:
        out.json({"thread": thread, **report})
    else:
        tables.print_report(out, f"Thread {thread}", report)
