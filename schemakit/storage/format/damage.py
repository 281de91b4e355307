"""The errors for rows that are damaged or gone."""

import zlib

from schemakit.errors import StoredStateError

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, zlib.error)
_INVALID_PARAMETER = "22023"
"""PostgreSQL's error for stored JSON of a kind that the saver's query cannot work on."""


class refusing_damage:
    """A context in which malformed data is the damage of this checkpoint."""

    __slots__ = ("_id",)

    def __init__(self, checkpoint_id: str) -> None:
        self._id = checkpoint_id

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, _MALFORMED) and not isinstance(error, StoredStateError):
            raise StoredStateError(f"checkpoint {self._id} is damaged. Restore it from a backup.") from error


def as_read_error(error: Exception, thread: object) -> Exception:
    """What to raise for a saver's failed read. One that could not decode a row has met damage, and no outage."""
    is_undecodable = (
        isinstance(error, _MALFORMED)
        or getattr(error, "sqlite_errorname", "") == "SQLITE_CORRUPT"
        or getattr(error, "sqlstate", None) == _INVALID_PARAMETER
        or str(error).startswith(("Unknown serialization type", "Could not decode to UTF-8"))
    )
    if not is_undecodable or isinstance(error, StoredStateError):
        return error
    refusal = StoredStateError(
        f"a row of thread {thread!r} is damaged, or was written with another serializer: reading it raised "
        f"{type(error).__name__}. Restore it from a backup."
    )
    refusal.__cause__ = error
    return refusal


def gone(checkpoint_id: str, thread: str) -> StoredStateError:
    return StoredStateError(
        f"checkpoint {checkpoint_id} of thread {thread!r} is gone, and later ones depend on it. Restore it from a "
        "backup. If something other than schemakit deletes old checkpoints, give checkpointer= a bare saver."
    )


def overwritten(checkpoint_id: str, parent_id: str) -> StoredStateError:
    return StoredStateError(
        f"a plain LangGraph graph, which cannot read this thread, has stored its input as checkpoint {checkpoint_id}. "
        f"Stop that worker. Nothing before it is lost: give the next run checkpoint {parent_id} to go on from."
    )
