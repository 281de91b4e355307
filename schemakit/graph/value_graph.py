"""The graph of a state that is one value, such as a `dict` or a list: LangGraph's own, with `threads`."""

import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, aclosing
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph.state import CompiledStateGraph

from schemakit.graph.threads.threads import Threads, threads_of
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.storage.backends.store import Release
from schemakit.storage.backends.targets import open_store


@dataclass
class _Hold:
    """A thread's lock, and how many calls share it."""

    release: Release
    calls: int = 1


_holds: dict[tuple[int, str], _Hold] = {}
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
        with drive(self._hold(SYNC, config)):
            yield from super().stream(input, config, **options)

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        with await self._hold(ASYNC, config):
            async with aclosing(super().astream(input, config, **options)) as chunks:  # type: ignore[type-var]
                async for chunk in chunks:
                    yield chunk

    def bulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        with drive(self._hold(SYNC, config)):
            return super().bulk_update_state(config, supersteps)

    async def abulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        with await self._hold(ASYNC, config):
            return await super().abulk_update_state(config, supersteps)

    async def _hold(self, mode: Mode, config: RunnableConfig | None) -> ExitStack:
        """Takes nothing if the graph runs on its parent's saver, or on none."""
        where = (self.config or {}).get("configurable", {}) | ensure_config(config)["configurable"]
        thread, stack = where.get("thread_id"), ExitStack()
        if thread is None or where.get("checkpoint_ns") or not isinstance(self.checkpointer, BaseCheckpointSaver):
            return stack
        with _guard:
            if hold := _holds.get(key := (id(self.checkpointer), str(thread))):
                hold.calls += 1
        if not hold:
            _holds[key] = _Hold(await open_store(self.checkpointer).take(mode, str(thread)))
        stack.callback(_let_go, key)
        return stack


def _let_go(key: tuple[int, str]) -> None:
    with _guard:
        _holds[key].calls -= 1
        if not _holds[key].calls:
            _holds.pop(key).release()
