"""Editing a thread in the middle of a step, such that the step's pauses and finished tasks stay."""

from collections.abc import Mapping

from langchain_core.messages import RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command, StateUpdate

from schemakit.engine.providers.replies import last_exchange, open_calls
from schemakit.errors import UpdateError
from schemakit.graph.checkpoints.reader import due_nodes
from schemakit.graph.checkpoints.saver import ThreadSaver
from schemakit.graph.definition import GraphDefinition, Opened
from schemakit.graph.execution.run import GraphRun
from schemakit.graph.snapshots import StoredGraph
from schemakit.modes import Mode
from schemakit.schema.layout import OUTBOX
from schemakit.storage.format.records import STATE
from schemakit.writes.commands import AnyCommand, updates_of
from schemakit.writes.draft import INPUT, Batch, Draft
from schemakit.writes.step import combine

_EDITOR = "update_state"


async def edit_within_step(
    mode: Mode, graph: StoredGraph, run: GraphRun, config: RunnableConfig, update: StateUpdate
) -> RunnableConfig | None:
    """Store an edit beside the latest checkpoint, where it waits as the update of a `Command` does.

    Tasks and pauses have their ids from that checkpoint, so a new one would lose them. Gives None, and stores nothing,
    if no step is under way, or the edit is meant to steer the graph or takes the step's work away.
    """
    definition, where = graph.definition, config["configurable"]
    command: AnyCommand = update.values if isinstance(update.values, Command) else Command(update=update.values)
    if run.saver is None or command.goto or command.graph or _steers(definition, update):
        return None
    saver = ThreadSaver(run.saver, run.saver.codec, run.around)
    latest = {"thread_id": run.thread, "checkpoint_ns": where.get("checkpoint_ns") or ""}
    stored = await saver.forward(mode, "get_tuple", {"configurable": latest})
    if stored is None or where.get("checkpoint_id") not in (None, stored.config["configurable"]["checkpoint_id"]):
        return None
    is_due = definition.after_update and due_nodes(stored.checkpoint.get("channel_values", {}).items())
    if not (is_due or any(channel == INTERRUPT for _, channel, _ in stored.pending_writes or ())):
        return None
    saved, opened = await saver.on_get_tuple(mode, {"configurable": latest}), saver.opened
    if saved is None or opened is None or not (is_due or opened.pauses):
        return None
    updates = list(updates_of(command, _EDITOR, plain=definition.layout.is_plain))
    if definition.after_update and any(_takes_back_calls(each, opened) for each in updates):
        return None
    draft = Draft(definition.layout, opened.values, _EDITOR, run.workspace)
    for each in updates:
        draft.write(definition.as_edit(each, draft), owner=definition.editor)
    if draft.changes:
        draft.check()
        _refuse_clashes(definition, draft, opened)
        definition.check_edit(draft.values, opened)
        batch = _as_input(draft)
        await saver.on_put_writes(mode, saved.config, *graph.with_input(saved, (STATE, batch)), "")
        await saver.restate(mode, saved.config)
    return {"configurable": latest | {"checkpoint_id": saved.checkpoint["id"]}}


def _steers(definition: GraphDefinition, update: StateUpdate) -> bool:
    """A node that routes itself leads nowhere when an edit is written in its name, unless `after_update` says where."""
    if (node := update.as_node) is None:
        return update.task_id is not None
    routes_itself = bool(definition.after_update) and node in definition.nodes
    return not routes_itself or node in definition.after_update


def _takes_back_calls(update: Mapping[str, object], opened: Opened) -> bool:
    """Whether an edit only removes messages, and among them the reply whose calls an agent's step is making."""
    written, messages = update.get("messages"), opened.values.get("messages", [])
    changes = written if isinstance(written, list | tuple) else [written]
    removed = [each.id for each in changes if isinstance(each, RemoveMessage)]
    reply = last_exchange(messages)[0]
    if not (reply and open_calls(messages)) or len(removed) < len(changes):
        return False
    return reply.id in removed or REMOVE_ALL_MESSAGES in removed


def _refuse_clashes(definition: GraphDefinition, edit: Draft, opened: Opened) -> None:
    """The finished tasks' writes will land on top of the edit. Neither may undo the other."""
    for batch in opened.finished:
        for theirs in batch.changes:
            if any(c.spec.name == theirs.spec.name and None in (c.reducer, theirs.reducer) for c in edit.changes):
                raise UpdateError(
                    f"{_EDITOR} wrote {theirs.spec.name!r}, as {batch.author} has in the step that is under way, so "
                    "one write would be lost. Resume the thread first, or write a change to the field's reducer."
                )
    try:
        combine(definition.layout, opened.values, opened.finished, None)
    except UpdateError:  # An agent's calls clash among themselves, whatever the edit.
        return
    combine(definition.layout, edit.values, opened.finished, None)


def _as_input(edit: Draft) -> Batch:
    """Input does not go up to a child's parent by itself, and an edit does."""
    draft = Draft(edit.layout, edit.base, INPUT, edit.workspace)
    for change in edit.changes:
        draft.apply(change)
    if outbox := edit.values.get(OUTBOX.name):
        draft.record(**{OUTBOX.name: outbox})
    return draft.batch()
