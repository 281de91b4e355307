"""The agent workload: ten tools with 1 kB results, and a model that follows a script in constant time."""

import asyncio
import random
import sqlite3
import string
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from langchain.agents import AgentState, create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, AnyMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph.message import _messages_delta_reducer

_TEXT = "".join(random.Random(0).choices(string.ascii_letters + " ", k=100_000))
_numbers = count()
_folder = tempfile.TemporaryDirectory(prefix="schemakit-bench-")
LOOP = asyncio.new_event_loop()
LIMIT = {"recursion_limit": 1_000_000}


def unique() -> str:
    return f"n{next(_numbers)}"


def new_path() -> str:
    return str(Path(_folder.name, unique() + ".db"))


def result_of(item: int, size: int = 1000) -> str:
    start = item * 997 % (len(_TEXT) - size)
    return _TEXT[start : start + size]


def make_tools(number: int = 10, size: int = 1000) -> list[Callable[..., str]]:
    def make(name: str) -> Callable[..., str]:
        def tool(item: int, query: str = "") -> str:
            """Look an item up."""
            return result_of(item, size)

        tool.__name__ = name
        return tool

    return [make(f"tool_{at}") for at in range(number)]


def calls_for(turn: int, calls: int) -> list[tuple[str, dict[str, Any]]]:
    """Nine of the tools are called. The tenth is there to need approval."""
    return [(f"tool_{(turn + at) % 9}", {"item": turn * calls + at, "query": "q"}) for at in range(calls)]


class Model(BaseChatModel):
    """A user's message says how many turns of calls to make. Each call's id carries how many are left."""

    calls: int = 1
    delay: float = 0
    answer: str = "done"
    converts_tools: bool = True

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Any:
        """Every provider's client converts the tools like this."""
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools]) if self.converts_tools else self

    def reply(self, messages: list[BaseMessage]) -> AIMessage:
        last: Any = messages[-1]
        left = int(last.content) if last.type == "human" else int(last.tool_call_id.partition("-")[0])
        usage: Any = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
        if not left:
            return AIMessage(self.answer, usage_metadata=usage)
        calls = [{"name": n, "args": a, "id": f"{left - 1}-{unique()}"} for n, a in calls_for(left, self.calls)]
        return AIMessage("", tool_calls=calls, usage_metadata=usage)

    def _generate(self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any) -> Any:
        if self.delay:
            time.sleep(self.delay)
        return self._result(messages)

    async def _agenerate(self, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any) -> Any:
        if self.delay:
            await asyncio.sleep(self.delay)
        return self._result(messages)

    def _result(self, messages: list[BaseMessage]) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self.reply(messages))])


class StreamingModel(Model):
    chunks: int = 1000

    def _stream(self, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any) -> Iterator[Any]:
        for _ in range(self.chunks):
            yield ChatGenerationChunk(message=AIMessageChunk(content="word "))

    async def _astream(self, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any) -> Any:
        for chunk in self._stream(messages):
            yield chunk


class DeltaState(AgentState[Any]):
    messages: Annotated[list[AnyMessage], DeltaChannel(_messages_delta_reducer)]  # type: ignore[misc]


def peers(
    model: Model, tools: Sequence[Any], saver: Callable[[], Any] = lambda: None, **options: Any
) -> dict[str, Any]:
    return {
        "create_agent": create_agent(model, tools, checkpointer=saver(), **options),
        "create_agent, DeltaChannel": create_agent(
            model, tools, checkpointer=saver(), state_schema=DeltaState, **options
        ),
    }


def sqlite_saver(path: str | None = None) -> SqliteSaver:
    return SqliteSaver(sqlite3.connect(path or new_path(), check_same_thread=False))


@contextmanager
def async_sqlite_savers() -> Iterator[Callable[[], Any]]:
    import aiosqlite
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    opened: list[Any] = []

    async def connect() -> Any:
        opened.append(await aiosqlite.connect(new_path()))
        return AsyncSqliteSaver(opened[-1])

    try:
        yield lambda: LOOP.run_until_complete(connect())
    finally:
        for connection in opened:
            LOOP.run_until_complete(connection.close())


def said(messages: Sequence[BaseMessage]) -> list[Any]:
    return [message.content for message in messages]
