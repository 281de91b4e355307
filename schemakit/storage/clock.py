"""Checkpoint ids. Savers order checkpoints by them, and LangGraph takes them from the clock of whoever writes."""

import re
import time
from datetime import UTC, datetime, timedelta
from uuid import uuid4

_TIME_IN_ID = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})-")
_START = datetime(1582, 10, 15, tzinfo=UTC)
_UNIX_EPOCH = 0x01B21DD213814000


def is_ahead(checkpoint_id: str) -> bool:
    """Whether an id that this machine makes now could sort before this one."""
    return _ticks(checkpoint_id) >= time.time_ns() // 100 + _UNIX_EPOCH


def id_after(checkpoint_id: str) -> str:
    """A new id that is a microsecond later."""
    return _id(_ticks(checkpoint_id) + 10, str(uuid4())[19:])


def is_timed(checkpoint_id: str) -> bool:
    return _ticks(checkpoint_id) > 0


def time_of(checkpoint_id: str) -> datetime:
    return _START + timedelta(microseconds=_ticks(checkpoint_id) // 10)


def first_id_at(moment: datetime) -> str:
    """The ids of earlier times sort before this one. A naive time is local, as everywhere in Python."""
    if moment.utcoffset() is None:  # The local zone is not known for the first and last years.
        moment = moment.astimezone() if 1970 < moment.year < 9999 else moment.replace(tzinfo=UTC)
    ticks = (moment - _START) // timedelta(microseconds=1) * 10
    return _id(min(max(ticks, 0), 16**15 - 1), "0000-000000000000")


def _id(ticks: int, tail: str) -> str:
    digits = f"{ticks:015x}"
    return f"{digits[:8]}-{digits[8:12]}-6{digits[12:]}-{tail}"


def _ticks(checkpoint_id: str) -> int:
    """The id is a UUID of version 6, which counts tenths of a microsecond since 1582."""
    found = _TIME_IN_ID.match(checkpoint_id)
    return int("".join(found.groups()), 16) if found else 0
