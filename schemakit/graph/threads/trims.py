"""The messages that an agent's hooks have dropped to keep its prompt short, as a summary does.

Nobody has asked to erase those, so compacting leaves what the agent's children remember of them.
"""

from collections.abc import Iterator
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from schemakit.graph.checkpoints.reader import stored_batches
from schemakit.graph.threads.listing import due_at
from schemakit.graph.threads.stored_values import Fields, messages_in
from schemakit.graph.threads.tree import CheckpointTree, Reached
from schemakit.modes import Mode
from schemakit.storage.format.marks import owned_in
from schemakit.storage.format.metadata import unmarked
from schemakit.storage.format.records import record_in

_HOOKS_RUN_IN = (["model"], ["review"], ["route"])


async def trimmed_before(mode: Mode, tree: CheckpointTree, kept: Reached) -> list[Fields]:
    """The messages that were trimmed in the steps that led to a checkpoint, each as it last was."""
    if kept.link is None or "run_record" not in owned_in(kept.link.plain):
        return []
    trimmed: list[Fields] = []
    for parent, saved in tree.steps_to(kept.saved):
        if _is_step_of_hooks(parent, saved) and not _only_adds(record_in(saved)):
            before, after = await tree.reader.link(mode, parent), await tree.reader.link(mode, saved)
            if before and after:
                trimmed += _trimmed(before.plain.get("messages"), after.plain.get("messages"))
    return trimmed


def _is_step_of_hooks(parent: CheckpointTuple, saved: CheckpointTuple) -> bool:
    """Whether nothing but the model and the hooks wrote in a step: no input, edit or tool."""
    is_edited = any(is_input for _, is_input in stored_batches(parent))
    return unmarked(saved.metadata).get("source") == "loop" and due_at(parent) in _HOOKS_RUN_IN and not is_edited


def _only_adds(record: dict[str, Any] | None) -> bool:
    """Whether a patch on the parent's state shows that, so that neither state need be built."""
    if not record or "offset" not in record:
        return False
    match record["patch"]:
        case ["keys", {"messages": [operation, *_]}, *_]:
            return bool(operation == "extend")
    return record["patch"] is None or record["patch"][0] == "keys"


def _trimmed(before: object, after: object) -> Iterator[Fields]:
    """A hook that takes out the newest message is taking back its turn, and only the earlier turns are trimmed."""
    messages, kept = list(messages_in(before)), {fields["id"] for fields in messages_in(after)}
    if messages and messages[-1]["id"] not in kept:
        messages = messages[: max((at for at, each in enumerate(messages) if each["type"] == "human"), default=0)]
    return (fields for fields in messages if fields["id"] not in kept)
