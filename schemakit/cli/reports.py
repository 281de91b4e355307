"""What a thread's checkpoints say, read without the code that wrote them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR
from langgraph.constants import START
from langgraph.types import Interrupt
from pydantic import ValidationError

from schemakit.agent.runtime.pauses import as_pause, owed_usage
from schemakit.cli.terminal import jsonable
from schemakit.engine.usage import Usage
from schemakit.errors import StoredStateError
from schemakit.graph import ThreadInfo, due_at, parts_of, pointer_in, status_at, unfinished_at
from schemakit.modes import SYNC, drive
from schemakit.schema.codec.anything import ANY
from schemakit.schema.codec.arrays import load_numpy
from schemakit.schema.codec.base import TAG, Misfit, tag_of
from schemakit.schema.codec.containers import unpack
from schemakit.schema.layout import MEMORY
from schemakit.storage.backends.store import thread_key
from schemakit.storage.format.damage import as_read_error
from schemakit.storage.format.patches import diff
from schemakit.storage.format.payloads import MARK
from schemakit.storage.format.records import STATE, Plain, RecordReader
from schemakit.storage.format.writes import unpatched
from schemakit.writes.draft import INPUT

Report = dict[str, Any]


def summary_of(saver: BaseCheckpointSaver[Any], info: ThreadInfo) -> Report:
    """How a thread stands. One that cannot be read says so, and does not hide the others."""
    thread, listed = info.thread, {"updated": info.updated_at.isoformat(), "metadata": info.metadata}
    try:
        head = saver.get_tuple({"configurable": {"thread_id": thread_key(thread), "checkpoint_ns": ""}})
        if head is None:
            raise StoredStateError("it has no checkpoint")
        return {"thread": thread, **_standing(head, _stored(RecordReader(saver), head)[1]), **listed}
    except Exception as error:
        if not isinstance(problem := as_read_error(error, thread), StoredStateError):
            raise
        return {"thread": thread, "status": f"unreadable: {problem}", "usage": {}, "pending": [], **listed}


def report_of(saver: BaseCheckpointSaver[Any], thread: str, namespace: str = "", head: str | None = None) -> Report:
    """The steps that led to `head`, which is the latest checkpoint unless given, and the same for each keyed child."""
    found = list(saver.list({"configurable": {"thread_id": thread, "checkpoint_ns": namespace}}))
    by_id, reader = {saved.checkpoint["id"]: saved for saved in found}, RecordReader(saver, found)
    lineage, at = [], head or max(by_id, default=None)
    while at in by_id:
        lineage.append(saved := by_id[at])
        at = saved.parent_config["configurable"]["checkpoint_id"] if saved.parent_config else None
    if not lineage:
        raise StoredStateError(f"thread {thread!r} has lost a checkpoint. Restore it from a backup.")
    steps, parent, before = [], None, Plain()
    for saved in reversed(lineage):
        version, state = _stored(reader, saved)
        if (changes := dict(_changes(before, state))) or START not in saved.checkpoint["channel_values"]:
            about = {"step": saved.metadata.get("step"), "checkpoint": saved.checkpoint["id"], "version": version}
            authors = _authors(parent, saved, changes)
            steps.append({**about, "time": saved.checkpoint["ts"], "authors": authors, "changes": changes})
        parent, before = saved, state
    unfinished = _unfinished(lineage[0], before)
    pointers = dict(before.get(MEMORY.name) or {})
    for slots in (value for _, writes in unfinished for name, _, value in writes if name == MEMORY.name):
        pointers |= slots
    memories = {MEMORY.name: readable(pointers)}
    return {
        **_standing(lineage[0], before),
        "steps": steps,
        "unfinished_step": [{"author": author, "writes": _written(writes)} for author, writes in unfinished],
        "children": [
            dict(zip(("child", "key"), parts_of(slot), strict=True), **report_of(saver, thread, *pointer))
            for slot in sorted(memories[MEMORY.name])
            if parts_of(slot)[0] and (pointer := pointer_in(memories, *parts_of(slot)))
        ],
        "state": {name: readable(value) for name, value in before.items() if name[0] != "$"},
    }


def readable(plain: Any) -> Any:
    """A stored value as JSON data, without the marks that only its class needs."""
    if isinstance(plain, list):
        return [readable(item) for item in plain]
    if not isinstance(plain, dict):
        return jsonable(plain)
    if not isinstance(tag := tag_of(plain), str):
        return {key: readable(item) for key, item in plain.items() if key != TAG}
    value = plain["v"]
    if tag == "numpy":
        return _array(plain)
    if tag == "serialized":  # Decoding it could import and run whatever it names.
        return f"<{plain['class']}: {len(value):,} bytes of {plain['encoding']}>"
    if tag == "dict":
        return {str(readable(key)): readable(item) for key, item in zip(value[::2], value[1::2], strict=True)}
    return value.decode(errors="surrogatepass") if tag == "str" else int(value, 16) if tag == "int" else readable(value)


def _array(plain: Plain) -> Any:
    """A NumPy value as numbers or lists of them. Without NumPy, what kind of value it is."""
    try:
        array = load_numpy(plain, readable if isinstance(plain["v"], list) else ANY.load)
        return jsonable(array.astype(str).tolist() if array.dtype.kind in "Mmc" else array.tolist())
    except Misfit:
        return f"<NumPy {readable(plain['dtype'])} of shape {tuple(plain['shape'] or ())}>"


def _stored(reader: RecordReader, saved: CheckpointTuple) -> tuple[int, Plain]:
    """The state's version and its fields."""
    if link := drive(reader.link(SYNC, saved)):
        return link.version, link.plain
    channels = saved.checkpoint["channel_values"].items()  # Plain LangGraph wrote it, with a channel for each field.
    return 1, {name: jsonable(value) for name, value in channels if ":" not in name and not name.startswith("__")}


def _standing(head: CheckpointTuple, state: Plain) -> Report:
    writes = head.pending_writes or []
    waiting = unfinished_at(head)
    errors = [str(value) for _, channel, value in writes if channel == ERROR]
    status = status_at(head, state)
    stored = [
        state.get("usage"),
        *(value for _, batch in _unfinished(head, state) for name, _, value in batch if name == "usage"),
    ]
    usage = sum(owed_usage(waiting).values(), Usage())
    for part in map(readable, stored):
        with suppress(ValidationError):  # A hand-built graph may have no usage, or a field of its own by that name.
            usage += Usage.model_validate(part)
    about = {"status": status, "updated": head.checkpoint["ts"], "usage": usage.model_dump()}
    return {**about, "pending": [*map(_question, waiting.pauses)], "errors": errors if status == "failed" else []}


def _question(stored: Interrupt) -> Report:
    pause = as_pause(stored, "")
    packed = pause.value.get(MARK) if isinstance(pause.value, dict) else None
    value = readable(unpack(packed)) if isinstance(packed, bytes) else jsonable(pause.value)
    return {"id": pause.id, "path": [*filter(None, pause.path)], "tool": pause.tool, "value": value}


def _batches(saved: CheckpointTuple) -> Iterator[tuple[str, list[Any]]]:
    """The author and the writes of each task that started from this checkpoint and stored them."""
    for _, channel, value in saved.pending_writes or ():
        if channel == STATE and isinstance(value, bytes):
            _, author, writes, *_ = unpack(value)
            yield author, writes


def _unfinished(head: CheckpointTuple, state: Plain) -> list[tuple[str, list[Any]]]:
    """What the tasks of a step that has not ended have written so far."""
    return [
        (author, [unpatched(w, state) if w[0] in state else w for w in writes]) for author, writes in _batches(head)
    ]


def _written(writes: list[Any]) -> Report:
    return {name: readable(value) for name, _, value in writes if name[0] != "$"}


def _authors(parent: CheckpointTuple | None, saved: CheckpointTuple, changes: Report) -> dict[str, list[str]]:
    """Who wrote which of the changed fields."""
    if parent is None or saved.metadata.get("source") == "input" or START in due_at(parent):
        return {INPUT: list(changes)}
    is_edit = saved.metadata.get("source") == "update"
    authors: dict[str, list[str]] = {}
    for author, writes in _batches(parent):
        if author.startswith("update_state") == is_edit:  # A fork leaves both kinds on one checkpoint.
            fields = {*authors.get(author, ()), *(write[0] for write in writes)}
            authors[author] = [name for name in changes if name in fields]
    if authors or is_edit:
        return authors or {"update_state": list(changes)}
    # A step's only task stores no writes of its own, since the checkpoint that follows holds them.
    nodes = [f"node {name!r}" for name in dict.fromkeys(due_at(parent))]
    added = changes.get("messages", {}).get("added") if nodes == ["node 'tools'"] else None
    tools = [f"tool {m.get('name')!r}" for m in added or () if isinstance(m, dict) and m.get("type") == "tool"]
    return {" and ".join(tools or nodes): list(changes)}


def _changes(before: Plain, after: Plain) -> Iterator[tuple[str, Report]]:
    """A list or a dict that has only grown shows what it gained. Anything else shows its new value."""
    for name in (name for name in before | after if name[0] != "$"):
        if name not in after:
            yield name, {"removed": True}
        elif patch := diff(before[name], after[name]) if name in before else ["set"]:
            if patch[0] == "extend":
                yield name, {"added": readable(patch[1])}
            elif patch[0] == "keys" and not patch[2] and TAG not in after[name]:
                yield name, {"updated": readable({key: after[name][key] for key in patch[1]})}
            else:
                yield name, {"set": readable(after[name])}
