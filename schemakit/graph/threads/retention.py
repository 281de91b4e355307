"""Deleting and compacting one thread under its lock. Threads are named here by their stored ids."""

import asyncio
from collections.abc import Coroutine
from datetime import datetime

from schemakit.graph.threads.compaction import survivors_of
from schemakit.graph.threads.tree import CheckpointTree
from schemakit.modes import Mode
from schemakit.storage.backends.catalog import Catalog
from schemakit.storage.backends.hold import Hold
from schemakit.storage.backends.store import Store
from schemakit.storage.clock import first_id_at, is_timed
from schemakit.storage.format.damage import as_read_error


async def is_idle(mode: Mode, catalog: Catalog, thread: str, before: datetime) -> bool:
    """Whether it exists, and neither it nor a child has stored a step since then. An id with no time counts as new."""
    latest = await catalog.last_written(mode, thread)
    return latest is not None and is_timed(latest) and latest < first_id_at(before)


async def expire_thread(mode: Mode, store: Store, thread: str, before: datetime) -> bool:
    """Whether it was deleted. It may have had a turn since it was found."""
    with (hold := Hold()), hold:
        await store.take(mode, thread, hold)
        catalog = await store.catalog(mode)
        if is_old := await is_idle(mode, catalog, thread, before):
            await _to_the_end(mode, mode.method(store, "delete_thread", thread))
        return is_old


async def compact_thread(mode: Mode, store: Store, thread: str, before: datetime | None = None) -> bool:
    """Whether it exists, and is idle if `before` is given. The caller scrubs the files."""
    with (hold := Hold()), hold:
        await store.take(mode, thread, hold)
        catalog = await store.catalog(mode)
        if before and not await is_idle(mode, catalog, thread, before):
            return False
        try:
            tree = await CheckpointTree.of(mode, store, thread)
        except Exception as error:
            raise as_read_error(error, thread)  # noqa: B904
        if survivors := await survivors_of(mode, tree):
            store.recent.forget(thread)
            await _to_the_end(mode, catalog.replace(mode, thread, survivors))
        return bool(survivors)


async def _to_the_end(mode: Mode, work: Coroutine[object, object, object]) -> None:
    """Cancelling does not stop a worker's statement, which must not outlast the lock and undo the next run's step."""
    if not mode.is_async:
        await work
        return
    task = asyncio.ensure_future(work)
    cancelled: asyncio.CancelledError | None = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    task.result()
    if cancelled:
        raise cancelled
