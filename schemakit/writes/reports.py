"""Masking credentials in text that reports a failure, as code makes of an error that it has caught."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from langchain_core.messages import BaseMessage

from schemakit.schema.lending.copies import ATOMS
from schemakit.schema.lending.replica import Replica
from schemakit.writes.live_marks import parts_in, with_parts
from schemakit.writes.mask import Mask
from schemakit.writes.masked_errors import masked_error

_WORDS = (
    *("error", "exception", "traceback", "fail", "invalid", "incorrect", "expired", "timed out", "not found"),
    *("denied", "declined", "refused", "rejected", "forbidden", "unauthori", "unable", "cannot", "could not"),
    *("can't", "couldn't", "wrong", "illegal", "missing", "non-zero", "problem"),
    *('"success":false', '"success": false', '"ok":false', '"ok": false'),
)
_NO_ERROR = re.compile(r'errors?": ?(?:null|false|0|""|\[\]|\{\})(?=[,}\s])')
_LONGEST_WORD = 4096
_MESSAGE_PARTS = ("content", "artifact", "status", "additional_kwargs")


class Reports:
    """The failure reports of one run. Its secrets are searched only once some text reports a failure."""

    def __init__(self, new_mask: Callable[[], Mask]) -> None:
        self._new_mask = new_mask
        self._clean: list[str] = []
        """The latest texts that had nothing to mask, since a tool's result passes here more than once."""

    def masked(self, value: Any, *, is_report: bool = False, lent: Replica | None = None) -> Any:
        """The value with the credentials in its reports masked, or itself. What is as it was `lent` is left alone."""
        skipped = set(_unchanged_in(lent)) if lent else set()
        if not (texts := _texts_in(value, skipped.copy())):
            return value
        if is_report or texts != self._clean:
            text = "\n".join(texts)
            if (is_report or _says_failure(text)) and (mask := self._new_mask())(text) != text:
                return _masked(value, mask, is_report, skipped)
        self._clean = texts
        return value

    def in_field(self, name: str, value: object, update: Mapping[str, object], lent: Replica | None = None) -> Any:
        """The same for one field of an update, whose name or `status` may make all of it a report."""
        return self.masked(value, is_report=_names_failure(name) or _has_failed(update), lent=lent)


def _says_failure(text: str) -> bool:
    """JSON that has `"error": null` reports none."""
    text = text.lower()
    return any(word in text and (word != "error" or word in _NO_ERROR.sub("", text)) for word in _WORDS)


@lru_cache(maxsize=1024)
def _names_failure(name: object) -> bool:
    return isinstance(name, str) and _says_failure(name)


def _has_failed(record: Mapping[Any, object]) -> bool:
    """Whether a record's `status`, its `success` or the name in a pair such as `("error", text)` tells of a failure."""
    if len(record) == 2 and type(name := record.get(0)) is str:
        return name.isidentifier() and _says_failure(name)
    status = record.get("status")
    return record.get("success", record.get("ok")) is False or (type(status) is str and _says_failure(status))


def _texts_in(value: object, skipped: set[int]) -> list[str]:
    """All texts and names, so that one search of them settles the usual case, in which there is nothing to mask."""
    texts: list[str] = []
    level: list[Any] = [value]
    while level:
        level = [each for each in level if id(each) not in skipped] if skipped else level
        texts += [each for each in level if type(each) is str and (len(each) < _LONGEST_WORD or _is_prose(each))]
        holders, level = {id(each): each for each in level if type(each) not in ATOMS}, []
        skipped.update(holders)
        for holder in holders.values():
            if type(holder) is list:
                level += holder
            elif isinstance(holder, BaseException):
                texts += ["error", str(holder), repr(holder)]
            else:
                parts = holder if type(holder) is dict else dict(_parts_of(holder))
                level += ["failed"] if _has_failed(parts) else ()
                level += parts
                level += parts.values()
    return texts


def _masked(value: Any, mask: Mask, is_report: bool, skipped: set[int]) -> object:
    if id(value) in skipped:
        return value
    if type(value) is str:
        return _masked_text(value, mask, is_report) if _is_prose(value) else value
    if isinstance(value, BaseException):
        return masked_error(value, mask)
    if not (parts := dict(_parts_of(value))):
        return value
    skipped.add(id(value))  # It may contain itself.
    is_report = is_report or _has_failed(parts)
    masked = {at: _masked(part, mask, is_report or _names_failure(at), skipped) for at, part in parts.items()}
    skipped.remove(id(value))
    if not (new := {at: part for at, part in masked.items() if part is not parts[at]}):
        return value
    return type(value)(masked.values()) if isinstance(value, set | frozenset) else with_parts(value, new)


def _masked_text(text: str, mask: Mask, is_report: bool) -> str:
    """A file that a tool has read may speak of errors in one line, and hold a key in another."""
    lines = text.split("\n")
    if is_report or _says_failure(lines[0]):
        masked = mask(text)
    else:
        masked = "\n".join(mask(line) if _says_failure(line) else line for line in lines)
    return text if masked == text else masked


def _parts_of(value: object) -> Iterable[tuple[Any, object]]:
    if isinstance(value, BaseMessage):
        return [(name, part) for name in _MESSAGE_PARTS if (part := vars(value).get(name))]
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, set | frozenset | deque) else parts_in(value)


def _is_prose(text: str) -> bool:
    """A picture in Base64 spells any short word by chance."""
    return len(text) < _LONGEST_WORD or " " in text or '"' in text


def _unchanged_in(lent: Replica) -> Iterator[int]:
    if lent.is_original:
        return
    dirty = set(lent.dirty)
    yield from (id(item) for at, item in enumerate(lent.items) if at not in dirty)
    for at in dirty & lent.branches.keys():
        yield from _unchanged_in(lent.branches[at])
