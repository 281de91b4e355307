"""Whether a call comes from a node's own flow of control, or from a thread or an asyncio task that it started."""

import traceback
from itertools import pairwise, takewhile

_SCHEDULERS = {"asyncio", "concurrent", "threading"}
_RUNNERS = {"schemakit", "langgraph", "langchain_core", "contextlib"}


def is_spawned() -> bool:
    """A node or tool is called by the library that runs it. What it spawns is called by a scheduler."""
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in traceback.walk_stack(None))
    outwards = takewhile(lambda package: package not in _SCHEDULERS, packages)
    return not any(callee not in _RUNNERS and caller in _RUNNERS for callee, caller in pairwise(outwards))
