"""The saver as one run and all of its children reach it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from schemakit.modes import Mode
from schemakit.storage.backends.bridge import Bridge
from schemakit.storage.backends.store import Store
from schemakit.storage.format.damage import as_read_error
from schemakit.storage.format.records import Lender, Link

_PADDING = "0" * 23


@dataclass
class OpenMemory:
    """What is known of a keyed child's namespace while it runs, and so need not be read again."""

    latest: CheckpointTuple | None
    """As it was just before the child started."""
    reached: str | None
    """The id of the last checkpoint that this call of the child has stored."""
    is_current: bool = True
    """Whether `latest` can still stand in for a read."""


class RunStorage(Bridge):
    """A run's saver. Every failure raises the first one, which ends the run and is never taken for a tool's error."""

    def __init__(self, inner: BaseCheckpointSaver[Any], store: Store | None = None) -> None:
        """With no `store`, the saver is a server's or a plain LangGraph parent's."""
        super().__init__(inner)
        self.lane = store.lane if store else self.lane
        self.chains = bool(store and store.exclusive)
        """Whether a checkpoint may depend on others."""
        self.shares_values = store is None or store.shares_values
        self.failures: list[BaseException] = []
        self.heads: dict[str, Link] = {}
        """For the namespace of each graph that is running, its latest stored state."""
        self.memories: dict[str, OpenMemory] = {}

    def lender_for(self, namespace: str, *, is_input: bool) -> Lender | None:
        """The enclosing graph whose state a child's can patch."""
        outer = namespace if self.chains else ""
        while outer:
            outer = outer.rpartition("|")[0]
            if link := self.heads.get(outer):
                return Lender(outer, link, ":" not in namespace, is_input)
        return None

    async def forward(self, mode: Mode, name: str, /, *args: Any, **kwargs: Any) -> Any:
        where = args[0]["configurable"] if self.memories and name in ("get_tuple", "put") else {}
        if memory := self.memories.get(where.get("checkpoint_ns", "")):
            was_current, memory.is_current = memory.is_current, False
            if was_current and name == "get_tuple" and not where.get("checkpoint_id"):
                return memory.latest
        try:
            result = await super().forward(mode, name, *args, **kwargs)
        except Exception as error:
            is_read = name == "get_tuple" or (name == "list" and not kwargs.get("filter"))
            thread = (args[0] or {}).get("configurable", {}).get("thread_id") if is_read else None
            self.failures.append(error if thread is None else as_read_error(error, thread))
        else:
            if memory and name == "put":
                memory.reached = args[1]["id"]
            return result
        raise self.failures[0]

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(error)
        else:
            return
        raise self.failures[0]

    def get_next_version(self, current: Any, channel: None) -> Any:
        """LangGraph's savers make versions of 51 characters, and a checkpoint holds many. These sort the same way."""
        version = self.inner.get_next_version(current, channel)
        if isinstance(version, str) and version.startswith(_PADDING):
            return f"{version[len(_PADDING) : 32]}.{os.urandom(5).hex()}"
        return version


def storage_for(saver: BaseCheckpointSaver[Any], thread: object) -> RunStorage:
    if isinstance(saver, Store):
        return RunStorage(saver.for_thread(str(thread)), saver)
    return saver if isinstance(saver, RunStorage) else RunStorage(saver)
