"""A node's cached writes, in the same plain form as a checkpoint's."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from langgraph.cache.base import BaseCache, FullKey, Namespace

from schemakit.errors import StoredStateError
from schemakit.graph.checkpoints.codec import Codec

Writes = Sequence[tuple[str, object]]
Hits = dict[FullKey, Writes]
Entries = Mapping[FullKey, tuple[Writes, int | None]]


class WritesCache(BaseCache[Writes]):
    """A cache around the graph's own, which converts what goes in and out."""

    def __init__(self, inner: BaseCache[Writes], codec: Codec) -> None:
        self.inner: BaseCache[Writes] = inner.inner if isinstance(inner, WritesCache) else inner
        self.codec = codec

    def get(self, keys: Sequence[FullKey]) -> Hits:
        return self._loaded(self.inner.get(keys))

    async def aget(self, keys: Sequence[FullKey]) -> Hits:
        return self._loaded(await self.inner.aget(keys))

    def set(self, pairs: Entries) -> None:
        self.inner.set(self._dumped(pairs))

    async def aset(self, pairs: Entries) -> None:
        await self.inner.aset(self._dumped(pairs))

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        self.inner.clear(namespaces)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        await self.inner.aclear(namespaces)

    def _dumped(self, pairs: Entries) -> Entries:
        dump = self.codec.dump
        return {key: ([(c, dump(c, v, None)) for c, v in writes], ttl) for key, (writes, ttl) in pairs.items()}

    def _loaded(self, found: Hits) -> Hits:
        hits: Hits = {}
        for key, writes in found.items():
            with suppress(StoredStateError):  # An entry from before the schema changed is a miss.
                hits[key] = [(channel, self.codec.load(channel, value, None)) for channel, value in writes]
        return hits
