"""Savers for the cases in which LangGraph would store part of a refused step, or drop a write that was accepted."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from schemakit.graph.checkpoints.saver import ThreadSaver
from schemakit.graph.upstream import INTERRUPT, MISSING, NO_TASK
from schemakit.modes import Mode
from schemakit.storage.format.records import STATE


class UpdateSaver(ThreadSaver):
    """`update_state` stores its writes before it combines them. These wait for the checkpoint that they lead to."""

    _waiting: tuple[tuple[Any, ...], ...] = ()

    async def on_get_tuple(self, mode: Mode, config: Any) -> Any:
        """A `Command`'s update waits beside the checkpoint until a step ends, and an edit would leave it behind."""
        saved = await super().on_get_tuple(mode, config)
        if saved is None or self.opened is None or not self.opened.exists:
            return saved
        channels = saved.checkpoint["channel_values"] | {STATE: self.opened.values}
        writes = [write for write in saved.pending_writes if write[:2] != (NO_TASK, STATE)]
        return saved._replace(checkpoint=saved.checkpoint | {"channel_values": channels}, pending_writes=writes)

    async def on_put_writes(self, mode: Mode, config: Any, writes: Any, task_id: str, task_path: str) -> None:
        self._waiting += ((config, writes, task_id, task_path),)

    async def on_put(self, mode: Mode, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        waiting, self._waiting = self._waiting, ()
        for writes in waiting:
            await super().on_put_writes(mode, *writes)
        return await super().on_put(mode, config, checkpoint, metadata, new_versions)


class ExitSaver(ThreadSaver):
    """With `durability="exit"` LangGraph stores the checkpoint as a refusal left it, with the step's tasks done.

    This stores it as it was before the step, so that a resume runs them again.
    """

    channels: Callable[[], Mapping[str, Any]]
    _before: Mapping[str, Any] = {}

    def get_next_version(self, current: Any, channel: None) -> Any:
        """LangGraph asks for this just before it applies a step's writes."""
        if not self._was_refused():
            self._before = {name: each.copy() for name, each in self.channels().items()}
        return super().get_next_version(current, channel)

    async def on_put(self, mode: Mode, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        if self._was_refused():
            values = {name: each.checkpoint() for name, each in self._before.items()}
            due = {name for name, each in self._before.items() if each.is_available()}
            checkpoint = checkpoint | {
                "channel_values": {name: value for name, value in values.items() if value is not MISSING},
                "versions_seen": {
                    node: seen if node == INTERRUPT else {name: at for name, at in seen.items() if name not in due}
                    for node, seen in checkpoint["versions_seen"].items()
                },
            }
        return await super().on_put(mode, config, checkpoint, metadata, new_versions)

    def _was_refused(self) -> bool:
        return bool((channels := self.channels()) and channels[STATE].refused)
