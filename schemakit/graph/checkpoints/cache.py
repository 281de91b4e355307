"""A node's cached writes, in the same plain form as a checkpoint's."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from langgraph.cache.base import BaseCache, FullKey, Namespace

from schemakit.errors import StoredStateError
from schemakit.graph.checkpoints.codec import Codec
from schemakit.graph.checkpoints.live_digest import live_digest
from schemakit.storage.backends.store import digest

Writes = Sequence[tuple[str, object]]
Hits = dict[FullKey, Writes]
Entries = Mapping[FullKey, tuple[Writes, int | None]]


class WritesCache(BaseCache[Writes]):
    """One run's cache around the graph's own. It converts what goes in and out, and files it by the `live` values."""

    def __init__(self, inner: BaseCache[Writes], codec: Codec, live: Sequence[object]) -> None:
        self.inner: BaseCache[Writes] = inner.inner if isinstance(inner, WritesCache) else inner
        self.codec, self.live = codec, live
        self._filed: dict[FullKey, FullKey] = {}
        """Where each key was looked up. Its node ran under those values, whatever it has done to them since."""

    def get(self, keys: Sequence[FullKey]) -> Hits:
        filed = self._file(keys)
        return self._loaded(self.inner.get(list(filed)), filed)

    async def aget(self, keys: Sequence[FullKey]) -> Hits:
        filed = self._file(keys)
        return self._loaded(await self.inner.aget(list(filed)), filed)

    def set(self, pairs: Entries) -> None:
        self.inner.set(self._dumped(pairs))

    async def aset(self, pairs: Entries) -> None:
        await self.inner.aset(self._dumped(pairs))

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        self.inner.clear(namespaces)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        await self.inner.aclear(namespaces)

    def _file(self, keys: Sequence[FullKey]) -> dict[FullKey, FullKey]:
        """LangGraph's key for each of the inner cache's."""
        live = live_digest(self.live) if self.live else None
        filed = {(space, digest(key, live) if live else key): (space, key) for space, key in keys}
        self._filed.update({key: inner for inner, key in filed.items()})
        return filed

    def _dumped(self, pairs: Entries) -> Entries:
        dump = self.codec.dump
        if unasked := [key for key in pairs if key not in self._filed]:
            self._file(unasked)
        return {
            self._filed[key]: ([(c, dump(c, v, None)) for c, v in writes], ttl) for key, (writes, ttl) in pairs.items()
        }

    def _loaded(self, found: Hits, filed: Mapping[FullKey, FullKey]) -> Hits:
        hits: Hits = {}
        for key, writes in found.items():
            with suppress(StoredStateError):  # An entry from before the schema changed is a miss.
                hits[filed[key]] = [(channel, self.codec.load(channel, value, None)) for channel, value in writes]
        return hits
