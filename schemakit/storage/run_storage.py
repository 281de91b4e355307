"""The saver as one run and all of its children reach it."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from schemakit.errors import StoredStateError
from schemakit.modes import Mode
from schemakit.storage.backends.bridge import Bridge
from schemakit.storage.format.pruning import can_prune, keeps_one_checkpoint
from schemakit.storage.format.records import Lender, Link

MAX_CLOCK_LAG = 5.0
"""How many seconds a run waits for its machine's clock to reach the thread's latest checkpoint."""

_PADDING = "0" * 23
_TIME_IN_ID = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})-")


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

    def __init__(self, inner: BaseCheckpointSaver[Any]) -> None:
        super().__init__(inner)
        self.failures: list[BaseException] = []
        self.heads: dict[str, Link] = {}
        """For the namespace of each graph that is running, its latest stored state."""
        self.memories: dict[str, OpenMemory] = {}

    def lender_for(self, namespace: str) -> Lender | None:
        """The enclosing graph that a child's first state can patch. A keyed child outlives that, and so has none."""
        outer = namespace if ":" in namespace and not self.shallow else ""
        while outer:
            outer = outer.rpartition("|")[0]
            if link := self.heads.get(outer):
                return Lender(outer, link)
        return None

    @cached_property
    def prunes(self) -> bool:
        return can_prune(self.inner)

    @cached_property
    def shallow(self) -> bool:
        return keeps_one_checkpoint(self.inner)

    async def forward(self, mode: Mode, name: str, /, *args: Any, **kwargs: Any) -> Any:
        where = args[0]["configurable"] if self.memories and name in ("get_tuple", "put") else {}
        if memory := self.memories.get(where.get("checkpoint_ns", "")):
            was_current, memory.is_current = memory.is_current, False
            if was_current and name == "get_tuple" and not where.get("checkpoint_id"):
                return memory.latest
        try:
            result = await super().forward(mode, name, *args, **kwargs)
        except Exception as error:
            self.failures.append(error)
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


def storage_for(saver: BaseCheckpointSaver[Any]) -> RunStorage:
    return saver if isinstance(saver, RunStorage) else RunStorage(saver)


async def wait_for_clock(mode: Mode, latest: CheckpointTuple) -> None:
    """Checkpoints are ordered by their writers' clocks, so what a slow clock adds would not count as the latest."""
    lag = _made_at(latest.checkpoint["id"]) - time.time()
    if lag > MAX_CLOCK_LAG:
        raise StoredStateError(
            f"the thread was last written at a time that is {lag:.0f} s ahead of this machine's "
            "clock, so new steps would be lost. Set the clocks right."
        )
    if lag > 0:
        await mode.call(time.sleep, lag)


def _made_at(checkpoint_id: str) -> float:
    """The id is a UUID of version 6, which counts tenths of a microsecond since 1582."""
    found = _TIME_IN_ID.match(checkpoint_id)
    return int("".join(found.groups()), 16) / 1e7 - 12_219_292_800 if found else 0
