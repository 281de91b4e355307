"""Masking secrets in a text, however the text spells them."""

import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from schemakit.writes.secrets import Secret, texts_in
from schemakit.writes.suspects import PLAIN_RUN, Suspects

STARS = "**********"
Span = tuple[int, int]

_LETTER = r"[0-9A-Za-z\u00c0-\u052f]"
"""Of the scripts that put spaces between words."""
_WORD_START = rf"(?:(?<!{_LETTER})|(?<=\\[nrtfb])|(?<=%[0-9A-Fa-f]{{2}})|(?<=\\x\w\w)|(?<=\\u\w{{4}}))"
_ESCAPE = r"\\{1,8}"
"""A text that is escaped again has its backslashes doubled."""
_SHORT_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\f": "f", "\b": "b"}
_URL_SAFE = str.maketrans("+/", "-_")
_BASE64_END = re.compile(r"[\w+/-]?(?:=|%3[Dd]){0,2}", re.ASCII)
_SHORTEST_PIECE = 8
_LONG = 256
_ENCODED_RUN = re.compile(r"[\w+/%\\-]+", re.ASCII)


class Mask:
    """A function from a text to the same text without the secrets of some values. It finds those on first use."""

    def __init__(self, values: Iterable[object], find: Callable[[list[object]], list[Suspects]] | None = None) -> None:
        """With `find`, only what that gives of the values is a secret."""
        self._values, self._find = list(values), find

    def __bool__(self) -> bool:
        return bool(self._values)

    def __call__(self, text: str) -> str:
        if not (self._values and text):
            return text
        kept, end = [], 0
        secrets = set[Secret]().union(*(each.for_text(text) for each in self._suspects))
        has_long = any(len(secret.text) > _LONG for secret in secrets)
        room = max(map(len, _ENCODED_RUN.findall(text)), default=0) if has_long else len(text)
        for start, stop in sorted(span for secret in secrets for span in _spans(secret, text, room)):
            if start >= end:  # Secrets that overlap become one mark, so that no part of either is left.
                kept += [text[end:start], STARS]
            end = max(end, stop)
        return "".join([*kept, text[end:]])

    def within(self, value: object) -> object:
        """The value with its text and bytes masked, through lists, tuples and dicts. Itself if it has no secret."""
        masked: object = value
        if isinstance(value, str):
            masked = self(value)
        elif isinstance(value, bytes | bytearray):
            masked = self(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        elif type(value) is list or type(value) is tuple:
            masked = type(value)(map(self.within, value))
        elif type(value) is dict:
            masked = {self.within(key): self.within(item) for key, item in value.items()}
        return value if masked is value or masked == value else masked

    @cached_property
    def _suspects(self) -> list[Suspects]:
        return self._find(self._values) if self._find else [Suspects(texts_in(self._values))]


def _spans(secret: Secret, text: str, room: int) -> Iterator[Span]:
    """No stretch of the text that could be Base64 or hex is longer than `room`."""
    if not secret.is_word and "..." in text:
        yield from _shortened(secret.text, text)
    if len(secret.text) > len(text):
        return
    yield from _spelled(secret.text, text, as_word=secret.is_word)
    if len(data := _bytes_of(secret.text)) > room:
        return
    if len(data) >= _SHORTEST_PIECE:
        yield from _spelled(data.hex(), text)
    for shift in range(3):  # In a longer text, such as "user:password", it may start at any byte of a group.
        encoded = b64encode(bytes(shift) + data).decode()
        own = encoded[(0, 2, 3)[shift] : (shift + len(data)) * 4 // 3]
        for spelling in {own, own.translate(_URL_SAFE)} if len(own) >= 4 else ():
            for start, stop in _spelled(spelling, text):
                rest = _BASE64_END.match(text, stop) if (shift + len(data)) % 3 else None
                yield max(start - bool(shift), 0), rest.end() if rest else stop


def _spelled(secret: str, text: str, *, as_word: bool = False) -> Iterator[Span]:
    """Where the text has the secret, with any of its characters URL-encoded or escaped as in JSON or Python."""
    if not all(map(text.__contains__, PLAIN_RUN.findall(secret))):
        return
    pattern = re.sub(r"\\+|[^0-9A-Za-z]", lambda found: _any_spelling(found[0][0]), secret)
    if as_word and re.match(_LETTER, secret):
        pattern = _WORD_START + pattern
    if as_word and re.match(_LETTER, secret[-1]):
        pattern += f"(?!{_LETTER})"
    yield from (found.span() for found in re.finditer(pattern, text))


def _any_spelling(char: str) -> str:
    if char == "\\":
        return r"(?:\\|%(?:25)?5[Cc])+"
    data, units = _bytes_of(char), char.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    coded = [
        "".join(f"%(?:25)?{byte:02x}" for byte in data),
        "".join(f"{_ESCAPE}x{byte:02x}" for byte in data),
        "".join(f"{_ESCAPE}u{unit}" for unit in units),
        f"{_ESCAPE}(?:x{ord(char):02x}|U{ord(char):08x})",
    ]
    others = [rf"\\{{0,8}}{re.escape(char)}"]
    if char in _SHORT_ESCAPES:
        others.append(_ESCAPE + _SHORT_ESCAPES[char])
    elif char == " ":
        others.append(r"\+")
    elif "\udc80" <= char <= "\udcff":  # A byte that is no text, as lenient decoders show it.
        others += ["\ufffd", chr(data[0])]
    return f"(?:(?i:{'|'.join(coded)})|{'|'.join(others)})"


def _shortened(secret: str, text: str) -> Iterator[Span]:
    """The two ends of a secret whose middle was replaced by dots, as pydantic does with a long input."""
    for dots in re.finditer(r"\.\.\.", text):
        start = text.rfind(secret[:_SHORTEST_PIECE], max(dots.start() - len(secret), 0), dots.start())
        if start >= 0 and secret.startswith(text[start : dots.start()]):
            yield start, dots.start()
        after = text[dots.end() : dots.end() + len(secret)]
        start = secret.find(after[:_SHORTEST_PIECE]) if len(after) >= _SHORTEST_PIECE else -1
        if start >= 0 and after.startswith(secret[start:]):
            yield dots.end(), dots.end() + len(secret) - start


def _bytes_of(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")
