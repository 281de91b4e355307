"""`Threads`: a database of threads, apart from any agent or graph."""

from typing import Self

from schemakit.modes import ASYNC, SYNC, drive
from schemakit.storage.backends.store import Database, Target, thread_key
from schemakit.storage.backends.targets import open_store


class Threads(Database):
    """The threads of a path, URL or saver.

    As `checkpointer=`, it promises that only schemakit deletes checkpoints there, so that each can hold just a change.
    """

    def __init__(self, db: Target) -> None:
        self.store = open_store(db, exclusive=True)

    def delete(self, thread: str) -> None:
        """Remove a thread, with its children's memories. Raises `ThreadBusy` while it runs."""
        drive(self.store.remove(SYNC, thread_key(thread)))

    async def adelete(self, thread: str) -> None:
        await self.store.remove(ASYNC, thread_key(thread))

    def close(self) -> None:
        """Release the connections to a path or URL. A saver that was passed in stays open."""
        self.store.close()

    async def aclose(self) -> None:
        await ASYNC.call(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
