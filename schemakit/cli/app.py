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

from schemakit.cli import conversation, differences, overview, pruning, tables
from schemakit.cli.database import read_only, without_password
from schemakit.cli.options import labels_of, moment_of
from schemakit.cli.reports import report_of, summary_of
from schemakit.cli.snapshot import read_snapshot, snapshot_of
from schemakit.cli.targets import BadInput, load_agent, load_subject
from schemakit.cli.terminal import Screen, as_json, aside, inert, one_line
from schemakit.cli.trial import trial_of
from schemakit.errors import SchemakitError, suggest
from schemakit.graph import Filters, matching, page
from schemakit.modes import SYNC, drive
from schemakit.storage.backends.store import storable_id, thread_key

FAILED, BAD_INPUT, PAUSED = 1, 2, 3

app = typer.Typer(
    help="See a schema or a thread, check a change against stored threads, prune them, or run an agent.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Target = Annotated[str, Argument(help="module:name or file.py:name.")]
Db = Annotated[str, Argument(help="A SQLite path or a postgresql:// URL.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Metadata = Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Only threads whose runs had this metadata.")]
_BEFORE = "Only threads last written before this: an age, such as 30d or 12h, or an ISO time."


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
    old: Annotated[Path, Argument(help="A snapshot from `show --json`.")],
    target: Target,
    db: Annotated[str | None, Option(help="Also open each thread of this database. Nothing is written.")] = None,
    metadata: Metadata = None,
    json: Json = False,
) -> int:
    """Say which changes since a snapshot are safe for stored threads. Exits 1 if one is not."""
    if metadata and db is None:
        raise BadInput("--metadata chooses among the threads of a database, so it needs --db.")
    out, err = Screen(sys.stdout), Screen(sys.stderr)
    with aside(err):
        before, after = read_snapshot(old), snapshot_of(subject := load_subject(target))
        found, renamed = (
            list(differences.changes_between(before, after)),
            {*differences.renamed_children(before, after)},
        )
        trial = None if db is None else trial_of(db, subject, labels_of(metadata), renamed, err)
    is_safe = differences.is_safe(found, trial)
    if json:
        out.json({"safe": is_safe, "changes": found, **({"threads": trial} if trial else {})})
    else:
        differences.print_changes(out, found, trial)
    return FAILED if is_safe is False else 0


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
def threads(
    db: Db,
    status: Annotated[str | None, Option(help="Such as paused, failed, unfinished or completed.")] = None,
    metadata: Metadata = None,
    before: Annotated[str | None, Option(metavar="WHEN", help=_BEFORE)] = None,
    limit: Annotated[int | None, Option(min=0, help="The most to list. All by default.")] = None,
    json: Json = False,
) -> None:
    """List a database's threads, the latest first. Nothing is written."""
    out = Screen(sys.stdout)
    filters = Filters(status, labels_of(metadata), None if before is None else moment_of(before), limit)
    with aside(Screen(sys.stderr)), read_only(db) as catalog:
        summaries = [summary_of(catalog.saver, info) for info in drive(page(SYNC, catalog, filters))]
    if json:
        out.json(summaries)
    else:
        tables.print_threads(out, summaries)


@app.command()
def prune(
    db: Db,
    before: Annotated[str, Option("--before", "--older-than", metavar="WHEN", help=_BEFORE)],
    compact: Annotated[bool, Option("--compact", help="Drop only their history.")] = False,
    delete: Annotated[bool, Option("--delete", help="Do it. Without this, nothing is written.")] = False,
    json: Json = False,
) -> int:
    """Expire or compact old threads, but for those that run. It only reports, unless it is given --delete."""
    out, err, moment = Screen(sys.stdout), Screen(sys.stderr), moment_of(before)
    with aside(err):
        plan = pruning.Pruning("compact" if compact else "expire", moment, pruning.idle_threads(db, moment))
        outcome = pruning.carry_out(db, plan, err) if delete else plan
    if json:
        out.json(outcome)
    else:
        pruning.print_pruning(out, outcome)
    return FAILED if outcome.failed else 0


@app.command()
def inspect(db: Db, thread: Annotated[str, Argument(help="A thread's id.")], json: Json = False) -> None:
    """Show what each step of a thread changed and who wrote it, its children, pauses and usage. Nothing is written."""
    out = Screen(sys.stdout)
    with aside(Screen(sys.stderr)), read_only(db) as catalog:
        stored = next(
            (each for each in (storable_id(thread), thread_key(thread)) if drive(catalog.last_written(SYNC, each))),
            None,
        )
        if stored is None:
            ids = drive(matching(SYNC, catalog, Filters().search))
            raise BadInput(f"there is no thread {thread!r}. {one_line(suggest(thread, ids), 200)}")
        report = report_of(catalog.saver, stored)
    if json:
        out.json({"thread": thread, **report})
    else:
        tables.print_report(out, f"Thread {thread}", report)
