"""A structured answer that arrives in pieces, beside the parser that LangChain offers for showing it."""

import json
from collections.abc import AsyncIterator, Iterator
from functools import partial
from itertools import product
from typing import Any

from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessageChunk
from langchain_core.output_parsers import JsonOutputKeyToolsParser
from langchain_core.outputs import ChatGenerationChunk
from pydantic import BaseModel

from benchmarks.measure import OURS, Row, compare
from benchmarks.workload import LOOP, StreamingModel, result_of
from schemakit import Agent, Engine
from schemakit.events import Partial

PIECE = 4
"""The characters of one token."""


class Finding(BaseModel):
    title: str
    score: int


class Report(BaseModel):
    findings: list[Finding]


class Reporter(StreamingModel):
    """Streams its `answer` as the arguments of a call."""

    def _stream(self, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any) -> Iterator[Any]:
        for at in range(0, len(self.answer), PIECE):
            piece: Any = {"index": 0, "args": self.answer[at : at + PIECE]}
            piece |= {"name": None, "id": None} if at else {"name": "Report", "id": "answer"}
            yield ChatGenerationChunk(message=AIMessageChunk(content="", tool_call_chunks=[piece]))


def _collect(stream: Iterator[Any] | AsyncIterator[Any]) -> list[Any]:
    async def drain(stream: AsyncIterator[Any]) -> list[Any]:
        return [item async for item in stream]

    return LOOP.run_until_complete(drain(stream)) if isinstance(stream, AsyncIterator) else list(stream)


def _ours(agent: Any, method: str) -> Any:
    return [event.output for event in _collect(getattr(agent, method)("0")) if isinstance(event, Partial)][-1]


def _last(runnable: Any, method: str) -> Any:
    return _collect(getattr(runnable, method)("0"))[-1]


def partial_outputs() -> Iterator[Row]:
    for size, method in product((10, 100), ("stream", "astream")):
        answer = json.dumps({"findings": [{"title": result_of(at, 40), "score": at} for at in range(size)]})
        model, chunks = Reporter(answer=answer), -(-len(answer) // PIECE)
        parser = JsonOutputKeyToolsParser(key_name="Report", first_tool_only=True)
        contenders = {
            OURS: partial(_ours, Agent(Engine(model, output_schema=ToolStrategy(Report))), method),
            "LangChain's parser": partial(_last, model | parser, method),
        }
        yield compare(f"{chunks:,} chunks, `{method}`", contenders, per=chunks, rounds=9 if size < 100 else 1, goal=1)
