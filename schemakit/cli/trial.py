"""`diff --db`: opening each stored thread under the new code, on a connection that cannot write."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from schemakit.agent.base import BaseAgent
from schemakit.agent.handoff.run import HandoffDefinition
from schemakit.agent.runtime.definition import AgentDefinition
from schemakit.agent.runtime.pauses import as_pause
from schemakit.cli.database import read_only
from schemakit.cli.targets import Subject
from schemakit.cli.terminal import Screen, counted, one_line
from schemakit.engine.providers.replies import open_calls
from schemakit.errors import SchemakitError, StoredStateError, quoted
from schemakit.graph import (
    CheckpointTree,
    CompiledGraph,
    Opened,
    Reached,
    child_graph,
    due_at,
    matching,
    open_stored,
    pauses_at,
)
from schemakit.modes import SYNC, drive
from schemakit.schema.codec.objects import keeping
from schemakit.schema.layout import Layout
from schemakit.schema.state import layout_of
from schemakit.storage.backends.catalog import Labels, Search
from schemakit.storage.backends.store import Store
from schemakit.storage.format.records import STATE
from schemakit.storage.format.steps import STEP, load_batches
from schemakit.storage.format.values import lacking, load_values


@dataclass
class Trial:
    """What came of opening a database's threads."""

    opened: int = 0
    failed: dict[str, str] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)
    """Those that opened, but hold a state for which the target has no class."""


class _Visit(NamedTuple):
    """A graph that has opened its checkpoint."""

    graph: CompiledGraph
    path: tuple[str, ...]
    """The names of the children that lead to it."""
    opened: Opened
    depth: int
    """The length of the path that its own pauses have. In a hand-off, that includes the speaker."""


def trial_of(db: str, subject: Subject, labels: Labels, renamed: Collection[str], screen: Screen) -> Trial:
    """`renamed` has the paths of the children whose memories would be left behind."""
    trial, root = Trial(), subject.graph if isinstance(subject, BaseAgent) else subject
    own = root.threads.store.given if isinstance(root, CompiledGraph) and root.checkpointer else None
    with read_only(db, own.serde if own else JsonPlusSerializer()) as catalog:
        for thread in screen.progress(drive(matching(SYNC, catalog, Search(labels=labels))), "open"):
            try:
                is_whole = _open(root, catalog.saver, thread, renamed)
            except Exception as error:  # A migration or a validator may raise anything.
                if type(error).__module__.startswith(("psycopg", "sqlite3")):
                    raise
                kind = "" if isinstance(error, SchemakitError) else f"{type(error).__name__}: "
                trial.failed[thread] = f"{kind}{error}"
            else:
                trial.opened += 1
                trial.unchecked += [] if is_whole else [thread]
    return trial


def print_trial(screen: Screen, trial: Trial) -> None:
    if trial.failed:
        rows = [(thread, one_line(error)) for thread, error in trial.failed.items()]
        screen.table("Threads that do not open", ("thread", "error"), rows)
    if trial.unchecked:
        some = one_line(", ".join(trial.unchecked), 200)
        screen.line(f"Opened only in part, since the target does not lead to each child's state: {some}", "yellow")
    total = counted(trial.opened + len(trial.failed), "stored thread")
    screen.line(f"Opened {trial.opened:,} of {total}.", "red" if trial.failed else "green")


def _open(root: CompiledGraph | type, saver: BaseCheckpointSaver[str], thread: str, renamed: Collection[str]) -> bool:
    """Whether every state that a run could reach was opened."""
    reachable = drive(drive(CheckpointTree.of(SYNC, saver, thread)).reachable(SYNC))
    if isinstance(root, type):
        with keeping(saver.serde):
            return all(each.caller is None and _fits(layout_of(root), each) for each in reachable)
    visits: dict[int, _Visit] = {}
    is_whole, store = True, Store(saver)
    for each in reachable:
        graph, path, depth = root, tuple[str, ...](), 1
        if each.caller:
            caller = visits.get(id(each.caller))
            if caller and (name := each.child or _called(caller, each)) and ".".join((*caller.path, name)) in renamed:
                raise StoredStateError(f"it has a memory of {name!r}, which no child would read any more.")
            if not (caller and isinstance(child := child_graph(root, caller.graph, each, name), CompiledGraph)):
                is_whole &= each.link is None or not (each.child or due_at(each.saved))
                continue
            graph, path, depth = child, (*caller.path, name or str(child.name)), caller.depth + 1
        try:
            opened = drive(open_stored(SYNC, graph, store, each))
        except StoredStateError as error:
            raise StoredStateError(f"in the child {'.'.join(path)!r}, {error}" if path else str(error)) from error
        if isinstance(graph.definition, AgentDefinition):
            graph.definition.refuse_absent(opened, depth)
        visits[id(each)] = _Visit(graph, path, opened, depth + isinstance(graph.definition, HandoffDefinition))
    return is_whole


def _called(caller: _Visit, call: Reached) -> str | None:
    """The name of the child that an agent is in the middle of calling, where its pause or the transcript tells."""
    if not isinstance(definition := caller.graph.definition, AgentDefinition):
        return None
    own, depth = {pause.id for pause in pauses_at(call.saved)}, caller.depth
    paths = [as_pause(pause, "").path for pause in caller.opened.pauses if pause.id in own]
    values = caller.opened.values
    called = {each["name"] for each in open_calls(values.get("messages", []))}
    if not isinstance(definition, HandoffDefinition):  # There it names the speaker, which is not called.
        called.update(values.get("team_round", ()))
    names = {path[depth].partition(":")[0] for path in paths if len(path) > depth} or called
    found = names & definition.subagents.keys()
    return found.pop() if len(found) == 1 and len(names) == 1 else None


def _fits(layout: Layout, reached: Reached) -> bool:
    """A class alone can open the state and its waiting writes. False for what plain LangGraph stored."""
    if (link := reached.link) is None:
        return False
    if missing := lacking(layout, link, load_values(layout, link)[0]):
        raise StoredStateError(f"the thread has no value for {quoted(missing)}, which {layout.name} requires.")
    writes = reached.saved.pending_writes or ()
    batches, notes = ([value for _, channel, value in writes if channel == name] for name in (STATE, STEP))
    load_batches(layout, batches, link, notes)
    return True
