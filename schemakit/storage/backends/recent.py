"""The latest state of the threads that this process ran last, so that their next turn need not read a chain."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from langgraph.checkpoint.base import CheckpointTuple

from schemakit.storage.format.records import SPAN, Link

THREADS = 32
_AFTER_ANY_ID = "z"


class Gap(NamedTuple):
    """The checkpoints that a reader lacks, between the state that is cached, if any, and one that it has."""

    thread: str
    namespace: str
    before: str
    """The latest checkpoint up to this id is the one that the reader has, and is left out."""
    after: str = ""
    records: Sequence[tuple[str, bytes]] = ()
    """The ids and records that the cached state was built from."""
    reach: int = SPAN
    every: int = 1
    """Of the latest `reach` checkpoints, one in `every` is wanted."""

    @classmethod
    def since(cls, link: Link, thread: str, namespace: str) -> Gap:
        """What lies between a cached state and the latest checkpoint, whose id need not be known yet."""
        return cls(thread, namespace, _AFTER_ANY_ID, link.id, link.records)

    def saved(self, checkpoint_id: str, checkpoint: Any) -> CheckpointTuple:
        """A checkpoint in the gap, with as much as a `RecordReader` needs."""
        where = {"thread_id": self.thread, "checkpoint_ns": self.namespace, "checkpoint_id": checkpoint_id}
        return CheckpointTuple({"configurable": where}, checkpoint, {})


class Recent:
    """A cache of threads' latest states. An entry counts only if the database still has its records."""

    def __init__(self) -> None:
        self._threads: OrderedDict[str, Link] = OrderedDict()

    def keep(self, thread: str, link: Link) -> None:
        self.forget(thread)
        self._threads[thread] = link
        with suppress(KeyError):  # Other runs drop entries too.
            while len(self._threads) > THREADS:
                self._threads.popitem(last=False)

    def link_of(self, thread: str) -> Link | None:
        return self._threads.get(thread)

    def forget(self, thread: str) -> None:
        self._threads.pop(thread, None)
