"""A checkpoint's metadata. That of a chain in format 1 may have marks that kept `prune` from breaking the chain."""

from typing import Any, Final

DELTA_COUNTERS: Final = "counters_since_delta_snapshot"


def unmarked(metadata: Any) -> Any:
    kept = {key: value for key, value in metadata.items() if key != DELTA_COUNTERS}
    return kept | {"source": "loop"} if kept.get("source") == "patch" else kept
