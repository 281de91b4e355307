"""A node's cached writes, in the same plain form as a checkpoint's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from langgraph.cache.base import BaseCache

from schemakit.errors import StoredStateError
from schemakit.graph.checkpoints.codec import Codec


class WritesCache(BaseCache[Any]):
    def __init__(self, inner: BaseCache[Any], codec: Codec) -> None:
        self.inner: BaseCache[Any] = inner.inner if isinstance(inner, WritesCache) else inner
        self.codec = codec

    def get(self, keys: Sequence[Any]) -> dict[Any, Any]:
        return self._loaded(self.inner.get(keys))

    async def aget(self, keys: Sequence[Any]) -> dict[Any, Any]:
        return self._loaded(await self.inner.aget(keys))

    def set(self, pairs: Mapping[Any, Any]) -> None:
        self.inner.set(self._dumped(pairs))

    async def aset(self, pairs: Mapping[Any, Any]) -> None:
        await self.inner.aset(self._dumped(pairs))

    def clear(self, namespaces: Sequence[Any] | None = None) -> None:
        self.inner.clear(namespaces)

    async def aclear(self, namespaces: Sequence[Any] | None = None) -> None:
        await self.inner.aclear(namespaces)

    def _dumped(self, pairs: Mapping[Any, Any]) -> dict[Any, Any]:
        dump = self.codec.dump
        return {key: ([(c, dump(c, v, None)) for c, v in writes], ttl) for key, (writes, ttl) in pairs.items()}

    def _loaded(self, found: dict[Any, Any]) -> dict[Any, Any]:
        hits = {}
        for key, writes in found.items():
            with suppress(StoredStateError):  # An entry from before the schema changed is a miss.
                hits[key] = [(channel, self.codec.load(channel, value, None)) for channel, value in writes]
        return hits
