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
        self._threads: OrderedDict[str, Link] = OrderedDict()

    def keep(self, thread: str, link: Link) -> None:
        self.forget(thread)
        self._threads[thread] = link
        with suppress(KeyError):  # Other runs drop entries too.
            while len(self._threads) > THREADS:
                self._threads.popitem(last=False)

    def link_of(self, thread: str, saved: CheckpointTuple) -> Link | None:
        link = self._threads.get(thread)
        return link if link and link.records[-1][::-1] == (packed_in(saved), saved.checkpoint.get("id")) else None

    def forget(self, thread: str) -> None:
        self._threads.pop(thread, None)
