"""Model calls inside model calls, as in a pipeline or a router. Only the innermost reach a provider, and count."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from langchain_core.language_models import BaseChatModel

from schemakit.engine.usage import Usage

_NOTHING = Usage()

latest: ContextVar[OuterCall | None] = ContextVar("schemakit_outer_call", default=None)
"""The last call that began in this context. It may have ended."""


class OuterCall:
    """A model call that is under way. It gives its place in the count to the first call that begins inside it."""

    def __init__(self, above: OuterCall | None, release: Callable[[], None], client: object = None) -> None:
        self.above, self.client, self._release = above, client, [release]
        self.has_ended = self.has_streamed = False
        self.inner = _NOTHING
        """What the calls inside it have reported."""
        self._totals: list[int] = []
        """The numbers of tokens that a reply repeats if it passes on what was counted inside."""

    @property
    def has_given_way(self) -> bool:
        return not self._release

    def give_way(self) -> None:
        for call in self._lineage():
            try:
                release = call._release.pop()  # In one step, since inner calls may begin on several threads.
            except IndexError:
                continue
            release()

    def add(self, reported: Usage) -> None:
        """Note a call inside that has been counted."""
        for call in self._lineage():
            call.inner += reported
        self.expect(reported.total_tokens)

    def expect(self, *totals: int) -> None:
        """Note tokens that are counted already, and that its reply may repeat."""
        for call in self._lineage():
            call._totals += totals

    def covers(self, reported: Usage) -> bool:
        """Whether its reply reports nothing but what the calls inside have been charged for."""
        return bool(self._totals) and reported.total_tokens in (0, *self._totals, self.inner.total_tokens)

    def _lineage(self) -> Iterator[OuterCall]:
        call: OuterCall | None = self
        while call:
            yield call
            call = call.above

    def _is_running(self) -> bool:
        """Between a stream's chunks, the code that runs is its reader's."""
        return not self.has_ended and (not self.has_streamed or any(each is self.client for each in calling_models()))


def outer_call() -> OuterCall | None:
    """The innermost model call that the running code is a part of."""
    call = latest.get()
    while call and not call._is_running():
        call = call.above
    return call


def calling_models() -> Iterator[BaseChatModel]:
    """The chat models among the callers, innermost first. LangChain tells a callback neither its own nor its outer."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_asked = frame.f_code.co_name.endswith(("generate", "stream"))
        if is_asked and isinstance(model := frame.f_locals.get("self"), BaseChatModel):
            yield model
