"""A reply's tokens, on their way through LangGraph's stream."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from schemakit.agent.runtime.run import AgentRun
from schemakit.engine.providers.chunks import Chunks
from schemakit.events import Event, Token


class Tokens(Chunks):
    """A reply's text on its way to the caller. It goes into LangGraph's stream itself, once for all that is waiting.

    A chat model streams when a handler has the two `tap_output` methods.
    """

    def __init__(self, run: AgentRun) -> None:
        super().__init__()
        self.run, self.seen = run, False
        self._waiting: deque[Event] = deque()
        self._is_queued = False

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: object) -> None:
        message = getattr(chunk, "message", None)
        if getattr(message, "tool_call_chunks", None):
            super().on_llm_new_token(token, chunk=chunk)
        content = token if message is None else message.content
        if text := content if isinstance(content, str) else str(chunk.message.text):
            self.seen = True
            self.add(Token(self.run.path, text))

    def add(self, event: Event) -> None:
        self._waiting.append(event)
        if not self._is_queued:
            self._is_queued = True
            self.run.emit(self)

    def events(self) -> Iterator[Event]:
        self._is_queued = False  # First, so that a token which comes meanwhile is not left behind.
        return (self._waiting.popleft() for _ in range(len(self._waiting)))

    def tap_output_iter(self, run_id: object, output: object) -> object:
        return output

    tap_output_aiter = tap_output_iter
