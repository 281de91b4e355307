"""What a check has reached, and scenarios that head for a tool which it has not."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import CodeType
from typing import Any

from hypothesis import strategies as st
from langchain_core.callbacks import BaseCallbackHandler

from schemakit.agent.build.assembly import Assembly
from schemakit.testing.scalars import Strategy
from schemakit.testing.scenarios import Move, Path, Scenario, arguments_for

_MAX_ROUTES = 20


class Reach(BaseCallbackHandler):
    """The tools that one trial has run, and the agents whose models it has asked."""

    run_inline = True

    def __init__(self) -> None:
        self.tools: set[str] = set()
        self.agents: set[Path] = set()

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **kwargs: Any) -> None:
        self.tools.add(serialized["name"])

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        """For a handler without this, LangChain renders the whole prompt as text on every call."""


class Coverage:
    """How many trials have run each tool, and some scenarios that got as far as each agent."""

    def __init__(self, family: Mapping[Path, Assembly], *, picks_input: bool) -> None:
        self.family, self.picks_input = family, picks_input
        self.runs: Counter[str] = Counter()
        self._routes: dict[Path, list[Scenario]] = defaultdict(list)

    def add(self, scenario: Scenario, reach: Reach) -> None:
        self.runs.update(reach.tools.union(*(path[1:] for path in reach.agents)))  # A team's member is no tool.
        for path in reach.agents:
            if len(self._routes[path]) < _MAX_ROUTES:
                self._routes[path].append(scenario)

    def towards(self, tool: str, scenarios: Strategy) -> Strategy:
        """Scenarios in which an agent that has the tool calls it. They start as one that reached that agent did."""
        owners = [path for path, assembly in self.family.items() if tool in assembly.entries]
        return st.one_of([self._calling(owner, tool, scenarios) for owner in owners])

    def _calling(self, owner: Path, tool: str, scenarios: Strategy) -> Strategy:
        known = list(self._routes[owner])
        steps = [(owner[:depth], name) for depth, name in enumerate((*owner[1:], tool), 1)]
        wanted = {path: self._calls(path, name) for path, name in steps if self.family[path].main}
        words = sorted({word for assembly in self.family.values() for word in _words_of_route(assembly)})

        @st.composite
        def steered(draw: st.DrawFn) -> Scenario:
            scenario = draw(st.sampled_from(known) if known else scenarios)
            scripts = dict(scenario.scripts)
            if words and not known:
                word = draw(st.sampled_from(words))
                scripts = {path: [Move(text=word)] if draw(st.booleans()) else moves for path, moves in scripts.items()}
                if self.picks_input:
                    inputs = [
                        {**each, "messages": word} if isinstance(each, dict) else word for each in scenario.inputs
                    ]
                    scenario = replace(scenario, inputs=inputs)
            for path in (path for path in wanted if path == owner or not known):
                # Some calls may have to come first, as where a guard holds until a phase is over.
                before = [move for move in scripts[path] if move.calls][: draw(st.integers(0, 4))]
                scripts[path] = [*before, *draw(wanted[path])]
            return replace(scenario, scripts=scripts)

        return steered()

    def _calls(self, path: Path, name: str) -> Strategy:
        arguments = arguments_for(self.family[path].entries[name].tool)
        return st.lists(arguments.map(lambda args: Move([(name, args)])), min_size=1, max_size=3)


def _words_of_route(assembly: Assembly) -> Iterator[str]:
    """What a team's route may look for in a message: its members' names, and the strings in its own code."""
    if route := getattr(assembly.agent, "route", None):
        yield from assembly.children
        yield from _strings_in(getattr(route, "__code__", None))


def _strings_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str) and constant.strip():
        yield constant
    elif isinstance(constant, CodeType | tuple | frozenset):
        for each in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings_in(each)
