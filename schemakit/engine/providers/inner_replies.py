"""The replies that a pipeline or a router gets from providers, and what they mean for the one that it gives."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from schemakit.context import setting
from schemakit.engine.providers.chunks import Chunks, reply_in, with_broken_calls_of
from schemakit.engine.providers.replies import ending_as, marked_if_unfinished


class InnerReplies(Chunks):
    """A callback that hears each chat model inside one call, whatever config that model is given.

    Code that builds a new reply drops the signs that the provider's was cut, or that a call's JSON was broken.
    """

    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, *, needs_reason: bool) -> None:
        super().__init__()
        self._needs_reason = needs_reason
        self._replies: list[AIMessage] = []
        self._started: dict[UUID, tuple[str, int]] = {}
        """The provider of each call that is under way, and how many replies had come before it."""

    def listening(self) -> AbstractContextManager[None]:
        return setting(_listener, self)

    def on_chat_model_start(
        self, serialized: Mapping[str, Any], *args: Any, run_id: UUID, metadata: Any = None, **kwargs: Any
    ) -> None:
        if serialized.get("kwargs", {}).get("require_finish_signal") is False:
            self._needs_reason = False
        self._started[run_id] = (metadata or {}).get("ls_provider", ""), len(self._replies)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        super().on_llm_end(response, run_id=run_id)
        if run_id in self._started and (reply := reply_in(response)):
            self._replies.append(self.marked(reply, *self._started.pop(run_id)))

    def marked(self, reply: AIMessage, api: str, since: int = 0) -> AIMessage:
        """The reply with the faults of the one that it was made from, which is among those that came meanwhile."""
        if inner := self._replies[since:]:
            source = _source_of(reply, inner)
            reply = ending_as(source, with_broken_calls_of(source, reply))
        return marked_if_unfinished(reply, api) if self._needs_reason else reply


def _source_of(reply: AIMessage, inner: Sequence[AIMessage]) -> AIMessage:
    """The last one whose text or calls the reply repeats, or else the very last."""
    ids = {call["id"] for call in reply.tool_calls}
    for each in reversed(inner):
        if (reply.text and each.text == reply.text) or any(call["id"] in ids for call in each.tool_calls):
            return each
    return inner[-1]


_listener: ContextVar[InnerReplies | None] = ContextVar("schemakit_inner_replies", default=None)
register_configure_hook(_listener, inheritable=False)
