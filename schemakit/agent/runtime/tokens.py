"""What passes through LangGraph's stream between a run and its reader, beside plain events."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from schemakit.agent.events import Event, Token
from schemakit.engine.providers.chunks import Chunks
from schemakit.modes import Mode

if TYPE_CHECKING:
    from schemakit.agent.runtime.run import Frame

_PATIENCE = 0.005


class Tokens(Chunks):
    """A reply's text on its way to the caller. It goes into LangGraph's stream itself, once for all that is waiting.

    A chat model streams when a handler has the two `tap_output` methods.
    """

    def __init__(self, frame: Frame) -> None:
        super().__init__()
        self.frame, self.seen = frame, False
        self._waiting: deque[Event] = deque()
        self._is_queued = False

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        message = getattr(chunk, "message", None)
        if getattr(message, "tool_call_chunks", None):
            super().on_llm_new_token(token, chunk=chunk)
        content = token if message is None else message.content
        if text := content if isinstance(content, str) else str(chunk.message.text):
            self.seen = True
            self.add(Token(self.frame.path, text))

    def add(self, event: Event) -> None:
        self._waiting.append(event)
        if not self._is_queued:
            self._is_queued = True
            self.frame.emit(self)

    def events(self) -> Iterator[Event]:
        self._is_queued = False  # First, so that a token which comes meanwhile is not left behind.
        return (self._waiting.popleft() for _ in range(len(self._waiting)))

    def tap_output_iter(self, run_id: Any, output: Any) -> Any:
        return output

    tap_output_aiter = tap_output_iter


class Mark:
    """A place in the stream. A reader that gets to it has taken all before it, and has asked for more."""

    def __init__(self, reached: asyncio.Event | threading.Event) -> None:
        self._reached = reached

    def events(self) -> Iterator[Event]:
        self._reached.set()
        return iter(())


async def reader_keeps_up(frame: Frame, mode: Mode) -> bool:
    """A run goes on only when its reader asks. Nothing could cancel a thread that waited, so that soon gives up."""
    reached = asyncio.Event() if mode.is_async else threading.Event()
    frame.emit(Mark(reached))
    return await reached.wait() if isinstance(reached, asyncio.Event) else reached.wait(_PATIENCE)
