"""A reply's tokens and its partial output, on their way through LangGraph's stream."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from uuid import UUID

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import LLMResult
from langgraph.constants import TAG_NOSTREAM

from schemakit.agent.runtime.run import AgentRun
from schemakit.engine.outputs import Output
from schemakit.engine.providers.chunks import Chunks, StreamedCalls
from schemakit.engine.providers.replies import answer_in, blocks_of, is_commentary
from schemakit.events import Discard, Event, Partial, Token
from schemakit.json_data import json_text
from schemakit.schema.reducers import new_id

_GROWTH = 100
"""An output is parsed again once it has grown by one part in this many, so that a long one costs linear time."""


class Tokens(Chunks):
    """A reply on its way to the caller. It goes into LangGraph's stream itself, once for all that is waiting.

    It shows one model at a time, and none that starts meanwhile: the one inside a router would say everything twice.
    A chat model streams when a handler has the two `tap_output` methods.
    """

    def __init__(self, run: AgentRun, output: Output | None, is_taken: Callable[[str], bool]) -> None:
        super().__init__()
        self.run, self._output, self._is_taken = run, output, is_taken
        self._waiting: deque[Event] = deque()
        self._is_queued = self._is_hidden = False
        self._speaker: UUID | None = None
        """LangChain's run of the model that is being shown."""
        self._start_again()

    def _start_again(self) -> None:
        self.message_id: str | None = None
        """The id that the reply's events have, if it has had any. It is stored under the same."""
        self._said: list[str] = []
        self._text: list[str] = []
        self._commentary: set[object] = set()
        self._parsed = 0
        self._partial: object = None

    def on_chat_model_start(self, *args: Any, run_id: UUID, tags: Sequence[str] | None = None, **kwargs: Any) -> None:
        super().on_chat_model_start()
        if self._speaker is None:
            self._is_hidden = TAG_NOSTREAM in (tags or ())
            if not self._is_hidden:
                self.discard()
                self._speaker = run_id

    on_llm_start = on_chat_model_start

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **kwargs: object) -> None:
        super().on_llm_new_token(token, run_id=run_id, chunk=chunk)
        if run_id != self._speaker:
            return
        message = getattr(chunk, "message", None) or AIMessageChunk(content=token)
        if text := message.content if isinstance(message.content, str) else str(message.text):
            self._said.append(text)
            self.add(Token(self.run.path, text, self.message_id or self._named(message)))
        if self._output:
            self._follow(self._output, message, text, self.calls[run_id])

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        super().on_llm_end(response, run_id=run_id)
        if run_id == self._speaker:
            self._speaker = None

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if run_id == self._speaker:
            self.discard()

    def discard(self) -> None:
        """Take back what has been shown, and show no more of that reply."""
        if self.message_id:
            self.add(Discard(self.run.path, self.message_id))
        self._speaker = None
        self._start_again()

    def finish(self, reply: AIMessage) -> None:
        """Show what is left of the reply. That is all of it if it did not stream, or if a pipeline has changed it."""
        self._speaker, text = None, str(reply.text)
        if not text.startswith("".join(self._said)):
            self.discard()
        if self._is_hidden:
            return
        if rest := text[sum(map(len, self._said)) :]:
            self.add(Token(self.run.path, rest, self.message_id or self._named(reply)))
        if (output := self._output) and output.native:
            self._show(output.so_far(output.native.name, answer_in(reply)), reply)
        elif output and (call := next((call for call in reply.tool_calls if call["name"] in output.tools), None)):
            self._show(output.so_far(call["name"], json_text(call["args"])), reply)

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

    def _named(self, message: AIMessage) -> str:
        """Some servers give every reply the same id, and one that was discarded must not come back."""
        is_free = message.id and message.id not in self.run.shown_replies and not self._is_taken(message.id)
        self.message_id = name = message.id if is_free and message.id else new_id()
        self.run.shown_replies.add(name)
        return name

    def _follow(self, output: Output, chunk: AIMessageChunk, text: str, calls: StreamedCalls) -> None:
        if output.native:
            blocks = blocks_of(chunk)  # Only the first chunk of a block says that it is commentary.
            self._commentary.update(block.get("index") for block in blocks if is_commentary(block))
            if not any(block.get("index") in self._commentary for block in blocks):
                self._text.append(text)
            name, pieces = output.native.name, self._text
        elif call := next((call for call in calls if call.name in output.tools), None):
            name, pieces = call.name, call.pieces
        else:
            return
        if len(pieces) > self._parsed + self._parsed // _GROWTH:
            self._parsed = len(pieces)
            self._show(output.so_far(name, "".join(pieces)), chunk)

    def _show(self, partial: object, message: AIMessage) -> None:
        if partial is not None and partial != self._partial:
            self._partial = partial
            self.add(Partial(self.run.path, partial, self.message_id or self._named(message)))
