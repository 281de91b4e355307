"""A saver that gives each thread one writer at a time, and the ids under which threads are stored."""

from __future__ import annotations

import asyncio
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakSet

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver

from schemakit.errors import ThreadBusy
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.storage.backends.bridge import Bridge, Renamed
from schemakit.storage.backends.catalog import Catalog
from schemakit.storage.backends.hold import Hold
from schemakit.storage.backends.memory_catalog import SaverCatalog
from schemakit.storage.backends.pruning import detach_latest
from schemakit.storage.backends.recent import Gap, Recent
from schemakit.storage.format.records import RecordReader, packed_in

Lock = Callable[[str, Hold], None]

SAVES = ("put", "put_writes", "delete_thread")
"""The operations that a thread's lock covers."""

_DIGEST = "$id:"
_is_text = re.compile(r"[^\x00\ud800-\udfff]+").fullmatch

# Two agents on one saver must see each other's runs.
_busy_on: WeakKeyDictionary[Any, dict[str, _Reservation]] = WeakKeyDictionary()
_stores: WeakSet[Store] = WeakSet()

_TURNS_TO_CLOSE = 32
"""The turns of an event loop in which it gets round to closing a stream that was dropped, through several wrappers."""
_SECONDS_TO_CLOSE = 5


class _Reservation:
    """A run's reservation of a thread."""

    is_ending = False


class Store(Bridge):
    """A saver that can also reserve a thread. This base class does so within the process."""

    blocks = False
    """Whether reserving a thread waits for a disk or a network."""
    exclusive = True
    """Whether only schemakit deletes checkpoints here."""
    shares_values = True
    """Whether the saver may keep one value for all the checkpoints that have the same version of a channel."""

    def __init__(self, given: BaseCheckpointSaver[Any] | None) -> None:
        """If no saver is `given`, the store connects on first use."""
        self.given = given
        self._saver: Any = given
        self._busy = {} if given is None else _busy_on.setdefault(given, {})
        self._opening = threading.Lock()
        self._allowed: set[tuple[str, ...]] | None = None
        self._inherited: list[object] = []
        self.recent = Recent()
        _stores.add(self)

    @property
    def inner(self) -> Any:  # type: ignore[override]
        with self._opening:
            if self._saver is None:
                self._saver = self._connect()
            return self._saver

    def for_thread(self, thread: str) -> BaseCheckpointSaver[Any]:
        """The saver that one run uses."""
        saver = self._saver_for(stored_as := storable_id(thread))
        if self._allowed is not None:
            saver = saver.with_allowlist(self._allowed)
        return saver if stored_as == thread else Renamed(saver, thread, stored_as)

    def _reserve(self, thread: str, lock: Lock, hold: Hold) -> None:
        own, taken, thread = _Reservation(), self._busy, storable_id(thread)
        hold.on_release(lambda: taken.get(thread) is own and taken.pop(thread))
        if taken.setdefault(thread, own) is not own:
            raise busy(thread)
        lock(thread, hold)

    async def take(self, mode: Mode, thread: str, hold: Hold, *, opens: bool = False) -> None:
        """Reserve the thread, or raise `ThreadBusy`. Either way the caller releases the `hold`.

        It waits for no live run, and does not block an event loop. A caller that `opens` the thread reads its latest
        checkpoint next, and changes it only through this saver.
        """
        if mode.is_async and (other := self._busy.get(stored_as := storable_id(thread))):
            await self._let_end(stored_as, other)
        lock = await self._locker(mode, opens=opens)
        if not (mode.is_async and self.blocks):
            self._reserve(thread, lock, hold)
            return
        reserving = asyncio.ensure_future(mode.call(self._reserve, thread, lock, workers := Hold()))
        try:
            await asyncio.wait([reserving])
        except asyncio.CancelledError:  # The worker goes on, and nobody would release what it takes.
            reserving.add_done_callback(partial(_give_up, workers))
            await asyncio.wait([reserving], timeout=1)  # So that the caller can run the thread again at once.
            raise
        hold.on_release(workers.release)
        reserving.result()

    def expect_release(self, thread: str) -> None:
        """Note that the run which holds the thread has lost its caller, and is ending."""
        if reservation := self._busy.get(storable_id(thread)):
            reservation.is_ending = True

    def unlock_after(self, thread: str, checkpoint_id: str) -> None:
        """Note that the run saves nothing after this checkpoint, so that other processes may then have the thread."""

    async def _let_end(self, thread: str, other: _Reservation) -> None:
        """After a `break`, Python closes an async stream in a task of its own, which has yet to start."""
        for _ in range(_TURNS_TO_CLOSE):
            await asyncio.sleep(0)
        until = time.monotonic() + _SECONDS_TO_CLOSE
        while other.is_ending and self._busy.get(thread) is other and time.monotonic() < until:
            await asyncio.sleep(0.002)

    async def remove(self, mode: Mode, thread: str) -> None:
        with (hold := Hold()), hold:
            await self.take(mode, thread, hold)
            await mode.method(self, "delete_thread", thread)

    async def catalog(self, mode: Mode) -> Catalog:
        return SaverCatalog(self, self.given) if isinstance(self.given, InMemorySaver) else Catalog(self)

    def reader(self, saver: BaseCheckpointSaver[Any]) -> RecordReader:
        """A reader of the states in `saver`, which leads to this store."""
        return RecordReader(saver, earlier=self._earlier)

    async def recall(self, mode: Mode, saver: BaseCheckpointSaver[Any], saved: CheckpointTuple) -> RecordReader:
        """A reader that starts from what this process stored last, if anyone could still read that."""
        reader, gap = self.reader(saver), _gap_before(saved)
        link = self.recent.link_of(str(saved.config["configurable"]["thread_id"]))
        if link and (link.id < gap.before or link.records[-1] == (gap.before, packed_in(saved))):
            is_seen = link.id == gap.before and len(link.records) == 1
            between = [] if is_seen else await self._fill(mode, Gap.since(link, gap.thread, gap.namespace))
            if between is not None:
                reader.start_from(link, between)
        return reader

    async def _earlier(
        self, mode: Mode, saved: CheckpointTuple, count: int, every: int
    ) -> list[CheckpointTuple] | None:
        return await self._fill(mode, _gap_before(saved)._replace(reach=count * every, every=every))

    def prune(self, thread_ids: Sequence[str], **options: Any) -> None:
        drive(self._prune(SYNC, thread_ids, options))

    async def aprune(self, thread_ids: Sequence[str], **options: Any) -> None:
        await self._prune(ASYNC, thread_ids, options)

    async def _prune(self, mode: Mode, threads: Sequence[str], options: dict[str, Any]) -> None:
        for thread in map(str, threads):
            with (hold := Hold()), hold:
                await self.take(mode, thread, hold)
                if options.get("strategy") != "delete":
                    await detach_latest(mode, self, thread)
                stored_as = storable_id(thread)
                await Bridge(self._saver_for(stored_as)).forward(mode, "prune", [stored_as], **options)

    async def forward(self, mode: Mode, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "delete_thread":
            self.recent.forget(str(args[0]))
            thread = storable_id(str(args[0]))
            return await Bridge(self._saver_for(thread)).forward(mode, name, thread)
        config = args[0] if args and isinstance(args[0], dict) else {}
        thread = config.get("configurable", {}).get("thread_id")
        saver = self.inner if thread is None else self.for_thread(str(thread))
        return await Bridge(saver).forward(mode, name, *args, **kwargs)

    def with_allowlist(self, extra_allowlist: Any) -> Self:
        """For children that are plain LangGraph graphs. A copy of the store would not share its connections."""
        self._allowed = {*(self._allowed or ()), *extra_allowlist}
        return self

    def close(self) -> None:
        """Release the connections that this store opened. A later use opens new ones."""
        with self._opening:
            saver, self._saver = self._saver, self.given
        if saver is not self.given:
            self._disconnect(saver)

    def after_fork(self) -> None:
        """A forked process must neither use its parent's connections nor close them."""
        self._inherited.append(self._saver)
        self._saver, self._opening = self.given, threading.Lock()
        self._busy.clear()

    def _connect(self) -> BaseCheckpointSaver[Any]:
        raise NotImplementedError

    def _disconnect(self, saver: Any) -> None:
        raise NotImplementedError

    def _saver_for(self, thread: str) -> BaseCheckpointSaver[Any]:
        return self.inner  # type: ignore[no-any-return]

    async def _fill(self, mode: Mode, gap: Gap) -> list[CheckpointTuple] | None:
        """The gap's checkpoints, if its records are still stored. None if this would cost as much as a read."""
        return None

    async def _locker(self, mode: Mode, *, opens: bool) -> Lock:
        """The function that locks a thread."""
        return self._lock

    def _lock(self, thread: str, hold: Hold) -> None:
        """Keep other processes off the thread."""


class Database:
    """What stands for a store in the public API."""

    store: Store


Target = str | os.PathLike[str] | BaseCheckpointSaver[Any] | Database


def _give_up(hold: Hold, reserving: asyncio.Future[object]) -> None:
    if not reserving.cancelled():
        reserving.exception()  # Otherwise asyncio logs that nobody has seen it.
        hold.release()


def _gap_before(saved: CheckpointTuple) -> Gap:
    where = saved.config["configurable"]
    return Gap(storable_id(str(where["thread_id"])), where["checkpoint_ns"], where["checkpoint_id"])


def _after_fork() -> None:
    for store in _stores:
        store.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Digest(str):
    """A digest that came from the database, and so names the thread that is stored under it."""

    def __str__(self) -> str:
        return self


def listed_id(stored: str) -> str:
    """What to call a stored thread, so that `thread_key` leads back to it."""
    return _Digest(stored) if stored.startswith(_DIGEST) else stored


def thread_key(thread: object) -> str:
    """The id under which an agent stores a thread. No two threads have the same."""
    if isinstance(text := str(thread), _Digest):
        return _DIGEST + text.removeprefix(_DIGEST)
    return _DIGEST + digest(text) if text.startswith(_DIGEST) else storable_id(text)


def storable_id(thread: str) -> str:
    """The id itself, unless some database could not hold it or index it."""
    return thread if _is_text(thread) and len(thread.encode()) <= 1024 else _DIGEST + digest(thread)


def digest(*parts: object) -> str:
    return blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


def busy(thread: str) -> ThreadBusy:
    error = ThreadBusy(f"thread {thread!r} is in use by another run. Try again when that run has ended.")
    error.thread = thread
    return error
