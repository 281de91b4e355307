"""A chat model that says what it is told to."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any
from uuid import uuid4
from zlib import crc32

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolCall
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, Field, PrivateAttr
from pydantic_core import to_jsonable_python

from schemakit.testing.scripted_outputs import as_output, is_call

Reply = object
"""Text, a call, an output, a list of those, an `AIMessage`, an error to raise, or a function of the prompt."""

_PIECE = 8
"""How many characters of an output stream at a time."""

_lock = threading.Lock()
"""One for all models, so that a model can be copied. It is never held while a script's function runs."""


class ScriptExhausted(AssertionError):
    """The error for a call of a model whose script has run out."""


def call(name: str, /, **args: Any) -> ToolCall:
    """Make a tool call for a script.

    Args:
        name: The name of the tool or child.
        **args: Its arguments.

    Returns:
        The call, which gets a new id each time that it is played.
    """
    return {"type": "tool_call", "name": name, "args": to_jsonable_python(args), "id": None}


class ScriptedModel(BaseChatModel):
    """A chat model for tests, which plays a list of replies in order, or asks a function of the prompt for each.

    A reply is text, a `call`, a list of those, a value of the output schema, an `AIMessage`, an exception to raise, or
    a function of the prompt. A call past the end of the list raises an `AssertionError`.

    A new model carries on where an earlier one stopped: if its first prompt holds replies of this same script, it
    starts after the last of them.

    Args:
        script: The replies, or the function. For parallel children, whose order is not fixed, use a function.
        **options: `model_name`, and the options of LangChain's `BaseChatModel`.

    Raises:
        TypeError: If `script` is a single reply.
    """

    script: Any = Field(repr=False, exclude=True)
    """The list of replies, or the function that gives them."""
    model_name: str = "scripted"
    """The name by which `Budget` looks up its price."""
    prompts: list[list[BaseMessage]] = Field(default_factory=list, repr=False, exclude=True)
    """What each call was sent."""
    offered: list[list[str]] = Field(default_factory=list, repr=False, exclude=True)
    """The names of the tools that each call was offered."""
    _next: int | None = PrivateAttr(None)

    def __init__(self, script: Sequence[Reply] | Callable[[list[BaseMessage]], Reply] = (), **options: Any) -> None:
        if isinstance(script, str | dict | BaseModel):
            raise TypeError("ScriptedModel takes a list of replies, or a function of the prompt")
        options["script"] = script if callable(script) else list(script)
        options.setdefault("cache", False)  # A cached reply would skip the script.
        super().__init__(**options)

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Runnable[Any, AIMessage]:
        """Offer tools to the model, which records their names in `offered`.

        Args:
            tools: Tools in any form that LangChain takes.
            **options: More options for each call.

        Returns:
            The model with the tools bound.
        """
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **options)

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages, options)[0])])

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> Iterator[ChatGenerationChunk]:
        reply, is_output = self._reply(messages, options)
        whole = {name: value for name, value in reply if name != "type"}
        # LangChain mends broken JSON when it adds chunks up, so a reply with malformed calls is sent in one piece.
        if isinstance(reply.content, str) and not reply.invalid_tool_calls:
            whole["content"] = ""
            for word in _pieces(reply.content) if is_output else re.findall(r"\s*\S+|\s+", reply.content):
                yield ChatGenerationChunk(message=AIMessageChunk(content=word, id=reply.id, name=reply.name))
        for each in whole.pop("tool_calls") if is_output else ():
            for at, piece in enumerate(_pieces(json.dumps(each["args"]))):
                part = tool_call_chunk(
                    name=None if at else each["name"], id=None if at else each["id"], args=piece, index=0
                )
                yield ChatGenerationChunk(message=AIMessageChunk(content="", tool_call_chunks=[part]))
        yield ChatGenerationChunk(message=AIMessageChunk(**whole, chunk_position="last"))

    def _reply(self, prompt: list[BaseMessage], options: dict[str, Any]) -> tuple[AIMessage, bool]:
        """The next reply, and whether the script gave it as the value of an output."""
        with _lock:
            self.prompts.append(list(prompt))
            self.offered.append([tool.get("function", tool).get("name", "") for tool in options.get("tools", ())])
            place, reply = (None, self.script) if callable(self.script) else self._take(prompt)
        if callable(reply):
            reply = reply(prompt)
        if isinstance(reply, BaseException):
            raise reply
        output = as_output(reply, options)
        message = _as_message(reply if output is None else output, options)
        if place is not None:
            message.response_metadata["script"] = [place, _fingerprint(self.script[place])]
        if not isinstance(reply, AIMessage) or reply.usage_metadata is None:
            sent, received = sum(map(_tokens, prompt)), _tokens(message)
            message.usage_metadata = {"input_tokens": sent, "output_tokens": received, "total_tokens": sent + received}
        return message, output is not None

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
        """How far the prompt's latest replies got through this script. Earlier ones may be another script's."""
        marks = [mark for message in prompt if (mark := message.response_metadata.get("script"))]
        start = max((at for at, (place, _) in enumerate(marks) if place == 0), default=0)
        if not marks or any(p >= len(self.script) or f != _fingerprint(self.script[p]) for p, f in marks[start:]):
            return 0
        played: int = marks[-1][0] + 1
        # A script that was played to its end, and is given again with a new question, is that question's.
        return 0 if played == len(self.script) and prompt[-1].type == "human" else played


def _pieces(text: str) -> list[str]:
    return [text[at : at + _PIECE] for at in range(0, len(text), _PIECE)]


def _as_message(reply: Any, options: dict[str, Any]) -> AIMessage:
    if isinstance(reply, AIMessage):
        message = reply.model_copy(deep=True)
    else:
        parts = [_as_part(part, options) for part in (reply if isinstance(reply, list | tuple) else [reply])]
        text = "".join(part for part in parts if isinstance(part, str))
        message = AIMessage(text, tool_calls=[part for part in parts if not isinstance(part, str)])
    for each in message.tool_calls:
        each["id"] = each["id"] or f"call_{uuid4().hex[:16]}"
    return message


def _as_part(part: Any, options: dict[str, Any]) -> Any:
    if isinstance(part, str):
        return part
    if is_call(part):
        return {"id": None, **deepcopy(part)}
    if (output := as_output(part, options)) is None:
        raise TypeError(
            f"a scripted reply is text, a call(), an output on offer, a list of those or an AIMessage, not {part!r}"
        )
    return output


def _fingerprint(reply: Any) -> int:
    """The same in every process, which the order of a set and the address of an object are not."""
    return crc32("".join(sorted(re.sub(r" at 0x\w+", "", ascii(None if callable(reply) else reply)))).encode())


def _tokens(message: BaseMessage) -> int:
    return len(str(message.content)) // 4 + 1
