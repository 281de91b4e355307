"""Keeping a chain of patches whole on savers that delete old checkpoints.

`prune(strategy="keep_latest")` walks back from the latest checkpoint if any in the namespace has a `DeltaChannel`'s
counters. It keeps each checkpoint that it passes, and stops at the first that has counters or whose source is "loop".
So on a saver that can prune, a whole record is given counters, and a patch is given another source.
"""

from typing import Any, Final

from langgraph.checkpoint.base import BaseCheckpointSaver

from schemakit.storage.format.records import STATE, Link

DELTA_COUNTERS: Final = "counters_since_delta_snapshot"


def can_prune(saver: BaseCheckpointSaver[Any]) -> bool:
    return any(getattr(type(saver), name) is not getattr(BaseCheckpointSaver, name) for name in ("prune", "aprune"))


def keeps_one_checkpoint(saver: BaseCheckpointSaver[Any]) -> bool:
    """Such savers say so only in their names, as `ShallowPostgresSaver` and `ShallowRedisSaver` do."""
    while saver is not None and not any("Shallow" in cls.__name__ for cls in type(saver).__mro__):
        saver = vars(saver).get("inner")  # type: ignore[assignment]
    return saver is not None


def marked(metadata: Any, link: Link) -> Any:
    metadata = unmarked(metadata)
    if link.whole:
        return metadata | {DELTA_COUNTERS: {STATE: [0, 0]}}
    return metadata | {"source": "patch"} if metadata.get("source") == "loop" else metadata


def unmarked(metadata: Any) -> Any:
    kept = {key: value for key, value in metadata.items() if key != DELTA_COUNTERS}
    return kept | {"source": "loop"} if kept.get("source") == "patch" else kept
