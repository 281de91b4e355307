"""The latest state of the threads that this process ran last, so that their next turn need not read a chain."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import suppress

from langgraph.checkpoint.base import CheckpointTuple

from schemakit.storage.format.records import Link, packed_in

THREADS = 32


class Recent:
    """A cache of threads' latest states. An entry counts only if the database has just given the same checkpoint."""

    def __init__(self) -> None:
        self._threads: OrderedDict[str, tuple[bytes, Link]] = OrderedDict()

    def keep(self, thread: str, record: bytes, link: Link) -> None:
        self.forget(thread)
        self._threads[thread] = record, link
        with suppress(KeyError):  # Other runs drop entries too.
            while len(self._threads) > THREADS:
                self._threads.popitem(last=False)

    def link_of(self, thread: str, saved: CheckpointTuple) -> Link | None:
        record, link = self._threads.get(thread, (None, None))
        is_same = link and (link.id, record) == (saved.checkpoint["id"], packed_in(saved))
        return link if is_same else None

    def forget(self, thread: str) -> None:
        self._threads.pop(thread, None)
