"""Checkpoint ids. Savers order checkpoints by them, and LangGraph takes them from the clock of whoever writes."""

import re
import time
from uuid import uuid4

_TIME_IN_ID = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})-")
_UNIX_EPOCH = 0x01B21DD213814000


def is_ahead(checkpoint_id: str) -> bool:
    """Whether an id that this machine makes now could sort before this one."""
    return _ticks(checkpoint_id) >= time.time_ns() // 100 + _UNIX_EPOCH


def id_after(checkpoint_id: str) -> str:
    """A new id that is a microsecond later."""
    digits = f"{_ticks(checkpoint_id) + 10:015x}"
    return f"{digits[:8]}-{digits[8:12]}-6{digits[12:]}-{str(uuid4())[19:]}"


def _ticks(checkpoint_id: str) -> int:
    """The id is a UUID of version 6, which counts tenths of a microsecond since 1582."""
    found = _TIME_IN_ID.match(checkpoint_id)
    return int("".join(found.groups()), 16) if found else 0
