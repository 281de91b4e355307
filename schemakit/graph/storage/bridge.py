"""A saver that passes everything to another, and serves async callers from one that is only sync."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterator, Iterator
from copy import copy
from typing import Any, Self

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from schemakit.modes import ASYNC, SYNC, Mode, drive


class Bridge(BaseCheckpointSaver[Any]):
    """Each operation has one body, `on_<name>`, which a subclass may override."""

    def __init__(self, inner: BaseCheckpointSaver[Any]) -> None:
        self.inner = inner
        self._sync_only = False

    @property
    def serde(self) -> Any:  # type: ignore[override]
        return self.inner.serde

    async def forward(self, mode: Mode, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if mode.is_async and not self._sync_only:
            try:
                result = getattr(self.inner, "a" + name)(*args, **kwargs)
                return [saved async for saved in result] if name == "list" else await result
            except NotImplementedError:
                self._sync_only = True

        def call() -> Any:
            result = getattr(self.inner, name)(*args, **kwargs)
            return builtins.list(result) if name == "list" else result  # A saver may hold a lock while it yields.

        return await mode.call(call)

    async def on_get_tuple(self, mode: Mode, config: Any) -> Any:
        return await self.forward(mode, "get_tuple", config)

    async def on_list(self, mode: Mode, config: Any, **options: Any) -> Any:
        return await self.forward(mode, "list", config, **options)

    async def on_put(self, mode: Mode, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        return await self.forward(mode, "put", config, checkpoint, metadata, new_versions)

    async def on_put_writes(self, mode: Mode, config: Any, writes: Any, task_id: str, task_path: str) -> Any:
        return await self.forward(mode, "put_writes", config, writes, task_id, task_path)

    def get_tuple(self, config: Any) -> Any:
        return drive(self.on_get_tuple(SYNC, config))

    async def aget_tuple(self, config: Any) -> Any:
        return await self.on_get_tuple(ASYNC, config)

    def list(self, config: Any, **options: Any) -> Iterator[CheckpointTuple]:
        yield from drive(self.on_list(SYNC, config, **options))

    async def alist(self, config: Any, **options: Any) -> AsyncIterator[CheckpointTuple]:
        for saved in await self.on_list(ASYNC, config, **options):
            yield saved

    def put(self, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        return drive(self.on_put(SYNC, config, checkpoint, metadata, new_versions))

    async def aput(self, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        return await self.on_put(ASYNC, config, checkpoint, metadata, new_versions)

    def put_writes(self, config: Any, writes: Any, task_id: str, task_path: str = "") -> None:
        drive(self.on_put_writes(SYNC, config, writes, task_id, task_path))

    async def aput_writes(self, config: Any, writes: Any, task_id: str, task_path: str = "") -> None:
        await self.on_put_writes(ASYNC, config, writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        self.inner.delete_thread(thread_id)

    async def adelete_thread(self, thread_id: str) -> None:
        await self.forward(ASYNC, "delete_thread", thread_id)

    def get_delta_channel_history(self, **options: Any) -> Any:
        return self.inner.get_delta_channel_history(**options)

    async def aget_delta_channel_history(self, **options: Any) -> Any:
        return await self.forward(ASYNC, "get_delta_channel_history", **options)

    def get_transcript(self, **options: Any) -> Any:
        return self.inner.get_transcript(**options)

    async def aget_transcript(self, **options: Any) -> Any:
        return await self.forward(ASYNC, "get_transcript", **options)

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self.inner.get_next_version(current, channel)

    def with_allowlist(self, extra_allowlist: Any) -> Self:
        twin = copy(self)
        twin.inner = self.inner.with_allowlist(extra_allowlist)
        return twin
