"""Stand-ins for whatever reaches outside the process: models and tools."""

import json
from collections.abc import Callable, Collection, Mapping
from copy import copy
from functools import partial
from typing import Any

from hypothesis import strategies as st
from langchain_core.tools import StructuredTool

from schemakit.engine.engine import Engine
from schemakit.engine.tools.tool import Tool
from schemakit.testing.arguments import arguments_of
from schemakit.testing.scalars import Strategy
from schemakit.testing.scripted_model import ScriptedModel, call

ANSWER = "Done."


class Stubs:
    """Stand-ins for the tools that are not `real`. Each has its tool's name and arguments, and does nothing."""

    def __init__(self, real: Collection[str] = ()) -> None:
        self.real = real
        self._made: dict[int, tuple[Tool, Tool]] = {}

    def tool(self, tool: Tool) -> Tool:
        if tool.name in self.real or tool.route in ("agent", "parse_output"):
            return tool
        if id(tool.target) not in self._made:  # A tool that two engines share is still one tool.
            stub = _stub(tool)
            self._made[id(tool.target)] = self._made[id(stub.target)] = tool, stub
        return self._made[id(tool.target)][1]

    def engine(self, engine: Engine[Any], model: Any) -> Engine[Any]:
        twin = copy(engine)
        twin.model, twin.tools = model, [self.tool(tool) for tool in engine.tools]
        return twin


def _stub(tool: Tool) -> Tool:
    def nothing(**args: Any) -> str:
        return ANSWER

    about = partial(Tool, tool.name, tool.description, tool.route, return_direct=tool.return_direct)
    if tool.route != "langchain_tool":
        return about(nothing, tool.arguments)
    shown: dict[str, Any] = {"description": tool.description, "return_direct": tool.return_direct}
    return about(StructuredTool(name=tool.name, args_schema=tool.json_schema, func=nothing, **shown), tool.arguments)


def answers_of(engine: Engine[Any]) -> Strategy:
    """A reply that ends the engine's work: its output schema's call, or text."""
    if engine.output.native:
        return arguments_of(engine.output.native).map(json.dumps)
    calls = [arguments_of(tool).map(partial(_call_of, name)) for name, tool in engine.output.tools.items()]
    return st.one_of(*calls, *([st.just(ANSWER)] if engine.output.takes_text else ()))


def _call_of(name: str, args: Mapping[str, Any]) -> object:
    return call(name, **args)


def fake_engines(engines: Mapping[str, Engine[Any]]) -> Strategy:
    """The same engines, or one called `main`, with stubs for tools and a model that answers at once."""
    stubs, engines = Stubs(), engines or {"main": Engine()}

    def fakes(answers: Mapping[str, Any]) -> dict[str, Engine[Any]]:
        return {name: stubs.engine(engines[name], ScriptedModel(_always(answers[name]))) for name in engines}

    return st.fixed_dictionaries({name: answers_of(engine) for name, engine in engines.items()}).map(fakes)


def _always(reply: Any) -> Callable[[Any], Any]:
    return lambda prompt: reply
