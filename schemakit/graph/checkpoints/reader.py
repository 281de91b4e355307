"""Reading stored checkpoints as today's graph sees them: typed, migrated, or moved in from another library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import END

from schemakit.errors import StoredStateError, quoted
from schemakit.graph.checkpoints.codec import Codec, Opened, opened
from schemakit.graph.checkpoints.foreign import moved_in
from schemakit.graph.upstream import TASKS, TRIGGER
from schemakit.modes import Mode
from schemakit.schema.layout import OUTBOX, Values
from schemakit.storage.access import Access
from schemakit.storage.format.pruning import unmarked
from schemakit.storage.format.records import STATE, Link, Reader, listed
from schemakit.storage.format.values import lacking, load_values
from schemakit.storage.format.writes import migrated_outbox
from schemakit.writes.draft import EMPTY


class Head(NamedTuple):
    link: Link
    known: Values
    """The values whose stored form is the link's, and so need not be converted again."""


async def read_to_continue(
    mode: Mode, saver: Access, codec: Codec, saved: CheckpointTuple, link: Link | None, *, runs: bool, forks: bool
) -> tuple[CheckpointTuple, Head | None, Opened]:
    program, layout = codec.program, codec.program.layout
    saved, head = await _read(mode, saver, codec, saved, link, None)
    finished = [] if forks else [write[1:] for write in saved.pending_writes or ()]  # A fork runs its tasks again.
    waiting = _nodes_started_by([*saved.checkpoint["channel_values"].items(), *finished])
    if gone := sorted(waiting - program.nodes - {END}):
        raise StoredStateError(
            f"the thread is paused at {quoted(gone)}, which the graph no longer has. "
            "Keep a node of that name until such threads have finished."
        )
    saved, found = opened(program, saved)
    awaits_input = runs and not waiting
    new = lacking(layout, head.link, found.values) if head and not awaits_input else ()
    if missing := [name for name in new if name in program.required]:
        raise StoredStateError(
            f"the thread has no value for {quoted(missing)}, which {layout.name} requires. "
            "Give the field a default, or raise the version and add a @migration that sets it."
        )
    return saved, head, found


def _nodes_started_by(channels: list[tuple[str, Any]]) -> set[str]:
    nodes: set[str] = set()
    for channel, value in channels:
        if channel.startswith(TRIGGER):
            nodes.add(channel.removeprefix(TRIGGER))
        elif channel == TASKS:
            nodes.update(send.node for send in (value if isinstance(value, list) else [value]))
        elif channel.startswith("join:") and isinstance(value, set):
            _, sources, node = channel.split(":")
            if value == set(sources.split("+")):
                nodes.add(node)
    return nodes


async def read_history(
    mode: Mode, saver: Access, codec: Codec, config: Any, is_own: Callable[[Any], bool], options: dict[str, Any]
) -> list[CheckpointTuple]:
    """Checkpoints of other namespaces stay as they are stored."""
    found = await _matching(mode, saver, config, options)
    reader, newer = Reader(saver, found), None
    for at, saved in enumerate(found):
        if is_own(saved.config):
            found[at], newer = await _read(mode, saver, codec, saved, await reader.link(mode, saved), newer)
    return found


async def _matching(mode: Mode, saver: Access, config: Any, options: dict[str, Any]) -> list[CheckpointTuple]:
    wanted = dict(options.get("filter") or {})
    if wanted.pop("source", None) != "loop":
        return await listed(mode, saver, config, **options)
    found = await listed(mode, saver, config, **options | {"filter": wanted, "limit": None})
    return [saved for saved in found if unmarked(saved.metadata).get("source") == "loop"][: options.get("limit")]


async def _read(
    mode: Mode, saver: Access, codec: Codec, saved: CheckpointTuple, link: Link | None, newer: Head | None
) -> tuple[CheckpointTuple, Head | None]:
    layout, pending = codec.program.layout, saved.pending_writes or []
    if link is None:
        saved = await moved_in(mode, saver, layout, saved._replace(pending_writes=codec.load_pending(pending, None)))
        return saved._replace(metadata=unmarked(saved.metadata)), None
    values, known = load_values(layout, link, newer and (newer.link.plain, newer.known))
    if link.version != layout.version and (outbox := values.get(OUTBOX.name)):
        values[OUTBOX.name] = migrated_outbox(layout, outbox, link)
    channels = {
        name: (values or EMPTY) if name == STATE else codec.load(name, value, link)
        for name, value in saved.checkpoint["channel_values"].items()
    }
    checkpoint: Any = {**saved.checkpoint, "channel_values": channels}
    writes, metadata = codec.load_pending(pending, link), unmarked(saved.metadata)
    return saved._replace(checkpoint=checkpoint, metadata=metadata, pending_writes=writes), Head(link, known)
