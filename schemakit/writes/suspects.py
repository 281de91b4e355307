"""Narrowing many secrets down to the few that one text may spell, since looking for each of them is slow."""

import re
from base64 import b64decode
from collections.abc import Iterable

from schemakit.writes.secrets import (
    OnlyDeclared,
    Secret,
    Texts,
    credentials,
    credentials_among,
    looks_random,
    may_hold_credentials,
    search,
    wholes,
)

PLAIN_RUN = re.compile(r"[0-9A-Za-z]+")
"""No escaping changes these characters."""

_FEW = 50
_LARGE = 2000
_ESCAPED = re.compile(r"(?:%(?:25)?|\\+(?:x|u00|U000000))([0-9A-Fa-f]{2})")
_NOT_BASE64 = re.compile(r"[^0-9A-Za-z+/]+")
_NOT_HEX = re.compile(r"[^0-9a-f]+")
_PROBE = 4
_last_probe = re.compile(rf".*([0-9A-Za-z]{{{_PROBE}}})", re.DOTALL).match


class Suspects:
    """The texts of some values. One is judged as a secret only once another text seems to hold it."""

    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        held = set[str]().union(*self._texts.values())
        self._credentials = {each for text in filter(may_hold_credentials, held) for each in credentials(text)}
        self._probes = {text: found[1] if (found := _last_probe(text)) else "" for text in held}

    def for_text(self, text: str) -> set[Secret]:
        """All the secrets that the text spells, and perhaps some more."""
        likely = self._probes.keys() if len(self._probes) <= _FEW else self._spelled_in(text) | self._shortened_in(text)
        found = (wholes(each, reach) for reach, texts in self._texts.items() for each in texts.intersection(likely))
        return self._credentials.union(*found)

    def _spelled_in(self, text: str) -> set[str]:
        readings = _readings_of(text)
        windows = {readings[at : at + _PROBE] for at in range(len(readings))} | {""}
        probed = (each for each, probe in self._probes.items() if probe in windows)
        return {each for each in probed if all(map(readings.__contains__, PLAIN_RUN.findall(each)))}

    def _shortened_in(self, text: str) -> set[str]:
        """Those that start somewhere before some dots, or go on after them."""
        if not (ends := set(re.findall(r"(?<=\.\.\.)(?=(.{0,8}))", text, re.DOTALL))):
            return set()
        starts = {text[at : at + _PROBE] for at in range(len(text))}
        found = {each for each in self._probes if each.lstrip()[:_PROBE] in starts}
        return found.union(*([each for each in self._probes if end in each] for end in ends if len(end) == 8))


class Keys(Suspects):
    """Only the secrets that no ordinary text holds by chance, as it does a password such as "postgres"."""

    def for_text(self, text: str) -> set[Secret]:
        return {secret for secret in super().for_text(text) if looks_random(secret.text)}


class Credentials:
    """Finds the credentials of a run's values. A client may renew its token, so only a large value's are kept."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, bool], tuple[object, Suspects]] = {}

    def __call__(self, values: Iterable[object]) -> list[Suspects]:
        return [self._of(value) for value in values]

    def _of(self, value: object) -> Suspects:
        key = (id(value.value), True) if isinstance(value, OnlyDeclared) else (id(value), False)
        if kept := self._kept.get(key):
            return kept[1]
        texts, size = search([value])
        suspects = Keys(credentials_among(texts))
        if size > _LARGE:
            self._kept[key] = value, suspects
        return suspects


def _readings_of(text: str) -> str:
    """The text, and what it says if it is read as Base64 or hex from any place."""
    readings = [text]
    for form in {text, _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text)}:
        letters = _NOT_BASE64.sub("", form.replace("-", "+").replace("_", "/"))
        digits = _NOT_HEX.sub("", form)
        data = [b64decode(letters[at:] + "A" * (-len(letters[at:]) % 4)) for at in range(4)]
        data += [bytes.fromhex(digits[at:] + "0" * (len(digits[at:]) % 2)) for at in range(2)]
        readings += [each.decode("latin-1") for each in data]
    return "\n".join(readings)
