"""A chat model that says what it is told to."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from uuid import uuid4
from zlib import crc32

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolCall
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, Field, PrivateAttr
from pydantic_core import to_jsonable_python

Reply = str | ToolCall | BaseModel | Exception | Sequence[str | ToolCall] | Callable[[list[BaseMessage]], Any]
"""Text, a call, a list of those, an `AIMessage`, an error to raise, or a function of the prompt that gives one."""


class ScriptExhausted(AssertionError):
    pass


def call(name: str, /, **args: Any) -> ToolCall:
    """A tool call for a script. It gets a new id each time that it is played."""
    return {"type": "tool_call", "name": name, "args": to_jsonable_python(args), "id": None}


class ScriptedModel(BaseChatModel):
    """Plays a list of replies in order, or asks a function of the prompt for each.

    A new model carries on where an earlier one stopped: if its first prompt holds replies of this same script, it
    starts after the last of them. For parallel children, whose order is not fixed, use a function.
    """

    script: Any = Field(repr=False, exclude=True)
    model_name: str = "scripted"
    prompts: list[list[BaseMessage]] = Field(default_factory=list, repr=False, exclude=True)
    """What each call was sent."""
    offered: list[list[str]] = Field(default_factory=list, repr=False, exclude=True)
    """The names of the tools that each call was offered."""
    _next: int | None = PrivateAttr(None)
    _lock: threading.Lock = PrivateAttr(default_factory=threading.Lock)

    def __init__(self, script: Sequence[Reply] | Callable[[list[BaseMessage]], Reply] = (), **options: Any) -> None:
        if isinstance(script, str):
            raise TypeError("ScriptedModel takes a list of replies, or a function of the prompt")
        options["script"] = script if callable(script) else list(script)
        super().__init__(**options)

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Runnable[Any, AIMessage]:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **options)

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages, options))])

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> Iterator[ChatGenerationChunk]:
        reply = self._reply(messages, options)
        words = re.findall(r"\s*\S+|\s+", reply.content) if isinstance(reply.content, str) else [reply.content]
        for word in words:
            yield ChatGenerationChunk(message=AIMessageChunk(content=word))
        calls = [{**c, "args": json.dumps(c["args"])} for c in reply.tool_calls] + list(reply.invalid_tool_calls)
        parts: Any = [{"name": c["name"], "args": c["args"], "id": c["id"], "index": at} for at, c in enumerate(calls)]
        rest = {name: getattr(reply, name) for name in ("usage_metadata", "response_metadata", "additional_kwargs")}
        yield ChatGenerationChunk(
            message=AIMessageChunk(content="", tool_call_chunks=parts, chunk_position="last", **rest)
        )

    def _reply(self, prompt: list[BaseMessage], options: dict[str, Any]) -> AIMessage:
        with self._lock:
            self.prompts.append(list(prompt))
            self.offered.append([tool.get("function", tool).get("name", "") for tool in options.get("tools", ())])
            place, reply = (None, self.script) if callable(self.script) else self._take(prompt)
        if callable(reply):
            reply = reply(prompt)
        if isinstance(reply, BaseException):
            raise reply
        message = _as_message(reply)
        if place is not None:
            message.response_metadata["script"] = [place, _fingerprint(self.script[place])]
        if not isinstance(reply, AIMessage) or reply.usage_metadata is None:
            sent, received = sum(map(_tokens, prompt)), _tokens(message)
            message.usage_metadata = {"input_tokens": sent, "output_tokens": received, "total_tokens": sent + received}
        return message

    def _take(self, prompt: list[BaseMessage]) -> tuple[int, Any]:
        if self._next is None:
            self._next = self._already_played(prompt)
        place = self._next
        if place >= len(self.script):
            raise ScriptExhausted(
                f"the script has run out: it has {len(self.script)} replies, and the model was called again. "
                f"The last message sent was {prompt[-1].type}: {str(prompt[-1].text)[:200]!r}"
            )
        self._next += 1
        return place, self.script[place]

    def _already_played(self, prompt: list[BaseMessage]) -> int:
        marks = [mark for message in prompt if (mark := message.response_metadata.get("script"))]
        ours = [mark for mark in marks if mark[0] < len(self.script) and mark[1] == _fingerprint(self.script[mark[0]])]
        # A script that was played to its end and is given again is a new turn's.
        return ours[-1][0] + 1 if ours and ours == marks and ours[-1][0] + 1 < len(self.script) else 0


def _as_message(reply: Any) -> AIMessage:
    if isinstance(reply, AIMessage):
        message = reply.model_copy(deep=True)
    else:
        parts = reply if isinstance(reply, list | tuple) else [reply]
        parts = [
            call(type(p).__name__, **p.model_dump(by_alias=True)) if isinstance(p, BaseModel) else p for p in parts
        ]
        text = "".join(part for part in parts if isinstance(part, str))
        message = AIMessage(text, tool_calls=[dict(part) for part in parts if not isinstance(part, str)])
    for each in message.tool_calls:
        each["id"] = each["id"] or f"call_{uuid4().hex[:16]}"
    return message


def _fingerprint(reply: Any) -> int:
    return crc32(ascii(None if callable(reply) else reply).encode())


def _tokens(message: BaseMessage) -> int:
    return len(str(message.content)) // 4 + 1
