"""A saver that passes everything to another, and serves async callers from one that is only sync."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterator, Iterator, Sequence
from copy import copy
from inspect import signature
from typing import Any, Self

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from schemakit.modes import ASYNC, SYNC, Mode, drive


class Bridge(BaseCheckpointSaver[Any]):
    """A saver around another. Each operation has one body, `on_<name>`, which a subclass may override."""

    lane = ASYNC
    """How an async caller reaches a saver that is only sync."""
    _sync_only: frozenset[str] = frozenset()

    def __init__(self, inner: BaseCheckpointSaver[Any]) -> None:
        self.inner = inner

    @property
    def serde(self) -> Any:  # type: ignore[override]
        return self.inner.serde

    async def forward(self, mode: Mode, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if mode.is_async and name not in self._sync_only:
            try:
                result = getattr(self.inner, "a" + name)(*args, **kwargs)
                return [saved async for saved in result] if name == "list" else await result
            except NotImplementedError:
                self._sync_only |= {name}

        def call() -> Any:
            result = getattr(self.inner, name)(*args, **kwargs)
            return builtins.list(result) if name == "list" else result  # A saver may hold a lock while it yields.

        return await (self.lane if mode.is_async else mode).call(call)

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
        drive(self.forward(SYNC, "delete_thread", thread_id))

    async def adelete_thread(self, thread_id: str) -> None:
        await self.forward(ASYNC, "delete_thread", thread_id)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self.inner.copy_thread(source_thread_id, target_thread_id)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self.forward(ASYNC, "copy_thread", source_thread_id, target_thread_id)

    def prune(self, thread_ids: Sequence[str], **options: Any) -> None:
        self.inner.prune(thread_ids, **options)

    async def aprune(self, thread_ids: Sequence[str], **options: Any) -> None:
        await self.forward(ASYNC, "prune", thread_ids, **options)

    def get_delta_channel_history(self, **options: Any) -> Any:
        return drive(self.forward(SYNC, "get_delta_channel_history", **options))

    async def aget_delta_channel_history(self, **options: Any) -> Any:
        return await self.forward(ASYNC, "get_delta_channel_history", **options)

    def get_transcript(self, **options: Any) -> Any:
        return drive(self.forward(SYNC, "get_transcript", **options))

    async def aget_transcript(self, **options: Any) -> Any:
        return await self.forward(ASYNC, "get_transcript", **options)

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self.inner.get_next_version(current, channel)

    def with_allowlist(self, extra_allowlist: Any) -> Self:
        twin = copy(self)
        twin.inner = self.inner.with_allowlist(extra_allowlist)
        return twin


# LangGraph reads this signature for every run and every child, which is slow unless it is kept.
for _method in (Bridge.put_writes, Bridge.aput_writes):
    _method.__signature__ = signature(_method)  # type: ignore[union-attr]


class Renamed(Bridge):
    """Stores one thread under another id."""

    def __init__(self, inner: BaseCheckpointSaver[Any], thread: str, stored_as: str) -> None:
        super().__init__(inner)
        self._thread, self._stored_as = thread, stored_as

    async def forward(self, mode: Mode, name: str, /, *args: Any, **kwargs: Any) -> Any:
        args = tuple(_with_thread(arg, self._stored_as) for arg in args)
        kwargs = {key: _with_thread(arg, self._stored_as) for key, arg in kwargs.items()}
        return _with_thread(await super().forward(mode, name, *args, **kwargs), self._thread)


def _with_thread(value: Any, thread: str) -> Any:
    if isinstance(value, dict) and isinstance(value.get("configurable"), dict):
        return {**value, "configurable": {**value["configurable"], "thread_id": thread}}
    if isinstance(value, CheckpointTuple):
        config, parent = _with_thread(value.config, thread), _with_thread(value.parent_config, thread)
        return value._replace(config=config, parent_config=parent)
    return [_with_thread(item, thread) for item in value] if isinstance(value, list) else value
