"""The graph of a state that is one value, such as a `dict` or a list: LangGraph's own, with `threads`."""

import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph.state import CompiledStateGraph

from schemakit.graph.threads.threads import Threads, threads_of
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.storage.backends.hold import Hold
from schemakit.storage.backends.targets import open_store


@dataclass
class _Shared:
    """A thread's lock, and the calls that share it."""

    hold: Hold
    calls: set[object]


_holds: dict[tuple[int, str], _Shared] = {}
"""By the identity of a checkpointer, and the thread."""
_guard = threading.RLock()


class ValueGraph(CompiledStateGraph[Any, Any, Any, Any]):
    """A graph that locks its thread while it runs, so that nothing compacts or deletes that meanwhile.

    A run may start while an earlier one of the same checkpointer is still open, as on LangGraph.
    """

    @property
    def threads(self) -> Threads:
        """The threads of the graph's checkpointer."""
        return threads_of(self.checkpointer)

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        with (hold := Hold()), hold:
            drive(self._take(SYNC, config, hold))
            yield from super().stream(input, config, **options)

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        with (hold := Hold()), hold:
            await self._take(ASYNC, config, hold)
            async with aclosing(super().astream(input, config, **options)) as chunks:  # type: ignore[type-var]
                async for chunk in chunks:
                    yield chunk

    def bulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        with (hold := Hold()), hold:
            drive(self._take(SYNC, config, hold))
            return super().bulk_update_state(config, supersteps)

    async def abulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        with (hold := Hold()), hold:
            await self._take(ASYNC, config, hold)
            return await super().abulk_update_state(config, supersteps)

    async def _take(self, mode: Mode, config: RunnableConfig | None, hold: Hold) -> None:
        """Takes nothing if the graph runs on its parent's saver, or on none."""
        where = (self.config or {}).get("configurable", {}) | ensure_config(config)["configurable"]
        thread = where.get("thread_id")
        if thread is None or where.get("checkpoint_ns") or not isinstance(self.checkpointer, BaseCheckpointSaver):
            return
        key, own = (id(self.checkpointer), str(thread)), _Shared(Hold(), {call := object()})
        with _guard:
            hold.on_release(partial(_let_go, key, shared := _holds.get(key, own), call))
            shared.calls.add(call)
        if shared is own:
            await open_store(self.checkpointer).take(mode, str(thread), own.hold)
            _holds[key] = own


def _let_go(key: tuple[int, str], shared: _Shared, call: object) -> None:
    with _guard:
        shared.calls.discard(call)
        if not shared.calls:
            if _holds.get(key) is shared:
                del _holds[key]
            shared.hold.release()
