"""`check_agent`: Hypothesis plays the model."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from inspect import iscoroutinefunction
from itertools import product
from typing import Any

from hypothesis import strategies as st
from langgraph.checkpoint.memory import InMemorySaver
from langsmith import tracing_context

from schemakit.agent.base import BaseAgent
from schemakit.agent.build.assembly import Assembly
from schemakit.engine.engine import Engine
from schemakit.engine.tools.sources import as_tool
from schemakit.errors import SchemaError, quoted, suggest
from schemakit.plugins import Approval
from schemakit.schema.state import layout_of
from schemakit.testing.arguments import if_valid
from schemakit.testing.conversations import SPEECH
from schemakit.testing.coverage import Coverage
from schemakit.testing.fakes import Stubs, answers_of
from schemakit.testing.records import records, unshared
from schemakit.testing.scalars import Strategy
from schemakit.testing.scenarios import BREAKS, Path, Scenario, arguments_for, scripts
from schemakit.testing.search import search
from schemakit.testing.strategies import as_strategy, field_values
from schemakit.testing.trials import Invariant, Trial
from schemakit.testing.twins import Twins, Voice
from schemakit.writes.draft import INPUT, Draft

_STEERED_SEARCHES = 3


def check_agent(
    agent: BaseAgent[Any, Any],
    invariant: Invariant | None = None,
    *,
    real_tools: Iterable[Any] = (),
    input: Any = None,
    context: Mapping[str, Any] | None = None,
    answers: Any = SPEECH,
    max_examples: int = 50,
    seed: int = 0,
) -> None:
    """Property-test an agent: run a twin of it against a model that may do anything.

    The agent's own models and checkpointer are never used. What it requires and is not given is drawn.

    Args:
        agent: An `Agent`, `MultiAgent` or `PlanAgent`.
        invariant: A function of the state that returns False or raises to fail. It is asked whenever a run ends or
            pauses.
        real_tools: The tools that really run, as names or objects. The others are stubs. One that few examples reach
            gets examples of its own.
        input: A run's input, as a value or a strategy.
        context: The values of `Live` fields, each a value or a strategy.
        answers: A value or a strategy, for the answers to a tool's own `interrupt`. By default, text.
        max_examples: How many examples each search tries.
        seed: The seed of the search.

    Raises:
        AssertionError: With the smallest example that fails, or if no example reaches one of `real_tools`.
        SchemaError: If an argument is invalid, or a required value cannot be generated.
    """
    if not isinstance(agent, BaseAgent):
        raise SchemaError(f"check_agent takes an Agent, MultiAgent or PlanAgent, not a {type(agent).__name__}.")
    if invariant is not None and (not callable(invariant) or iscoroutinefunction(invariant)):
        raise SchemaError("invariant= takes a plain function of the state.")
    if isinstance(real_tools, str):
        raise SchemaError(f"real_tools takes a list, such as [{real_tools!r}].")
    stage = _Stage(
        agent, {tool if isinstance(tool, str) else as_tool(tool).name for tool in real_tools}, invariant, input is None
    )
    inputs = st.lists(stage.inputs() if input is None else as_strategy(input), min_size=1, max_size=2)
    scenarios = stage.scenarios(inputs, stage.contexts(context or {}), as_strategy(answers))
    with tracing_context(enabled=False), _quiet():
        search(scenarios, stage.play, max_examples, seed)
        coverage = stage.coverage
        for attempt, name in product(range(_STEERED_SEARCHES), sorted(stage.real)):
            if coverage.runs[name] < max_examples / 4:
                search(coverage.towards(name, scenarios), stage.play, max_examples, seed + attempt)
    if unreached := sorted(name for name in stage.real if not coverage.runs[name]):
        raise AssertionError(
            f"agent {agent.name!r}: {quoted(unreached)} of real_tools never ran, so the check says nothing about that. "
            "Pass an input= that leads there, or add to real_tools the tools whose writes open the way."
        )


class _Stage:
    """The twins, which are built once, and the trial that is speaking through their models."""

    trial: Trial

    def __init__(
        self, agent: BaseAgent[Any, Any], real: set[str], invariant: Invariant | None, picks_input: bool
    ) -> None:
        self.real, self.invariant = real, invariant
        self.asides: dict[int, Strategy] = {}
        twins, saver = (
            Twins(Stubs(real), lambda *asked: self.trial.reply(*asked), self._aside, self._report),
            InMemorySaver(),
        )
        self.twins = [twins.of(agent, saver) for _ in range(2)]
        self.paths = {each: path for twin in self.twins for path, each in _family(twin._root)}
        self.family = dict(_family(self.twins[0]._root))
        self.coverage = Coverage(self.family, picks_input=picks_input)
        known = sorted({name for each in self.family.values() for name in each.entries})
        for name in sorted(real.difference(known)):
            raise SchemaError(f"real_tools names {name!r}, which {agent.name!r} does not have. {suggest(name, known)}")

    def play(self, scenario: Scenario) -> None:
        self.trial = Trial(scenario, self.twins, self.paths, self.invariant)
        self.trial.run()
        self.coverage.add(scenario, self.trial.reach)

    def scenarios(self, inputs: Strategy, contexts: Strategy, answers: Strategy) -> Strategy:
        plugins = [plugin for assembly in self.family.values() for plugin in assembly.hooks.plugins]
        needing_approval = {name for plugin in plugins if isinstance(plugin, Approval) for name in plugin.tools}
        moves, spare = {}, {}
        for path, assembly in self.family.items():
            arguments = {name: arguments_for(entry.tool) for name, entry in assembly.entries.items()}
            for name, entry in assembly.entries.items():
                if entry.tool.route == "parse_output":
                    spare[path, name] = arguments[name]
                elif name in needing_approval:
                    spare[path, name] = arguments[name].map(partial(if_valid, entry.tool))
            if assembly.main:
                moves[path] = scripts(arguments, self.real | assembly.children.keys())
        each = st.fixed_dictionaries
        return st.builds(Scenario, inputs, contexts, each(moves), BREAKS, each(spare), each(self.asides), answers)

    def inputs(self) -> Strategy:
        """A message and the required fields. The others keep their defaults, which an invariant may count on."""
        layout = layout_of(self.twins[0].schema)
        fields = {name: field_values(layout, spec) for name, spec in layout.inputs.items() if spec.required}

        def accepted(drawn: dict[str, Any]) -> dict[str, Any]:
            draft = Draft(layout, {}, INPUT)
            draft.write(unshared(drawn))
            draft.check()
            return drawn

        return records(layout.name, fields | {"messages": SPEECH}, (), accepted) if fields else SPEECH

    def contexts(self, given: Mapping[str, Any]) -> Strategy:
        drawn = {name: as_strategy(value) for name, value in given.items()}
        for layout in (assembly.layout for assembly in self.family.values()):
            for name, spec in layout.live.items():
                if spec.required and name not in drawn:
                    try:
                        drawn[name] = field_values(layout, spec)
                    except SchemaError:
                        raise SchemaError(
                            f"{layout.name}.{name} is Live, and cannot be generated. Pass context={{{name!r}: ...}}."
                        ) from None
        return st.fixed_dictionaries(drawn)

    def _report(self, problem: str) -> None:
        self.trial.watch.problems.append(problem)

    def _aside(self, engine: Engine[Any]) -> Voice:
        self.asides[id(engine)] = answers_of(engine)
        return lambda prompt, offered: self.trial.scenario.asides[id(engine)]


def _family(assembly: Assembly, above: Path = ()) -> Iterator[tuple[Path, Assembly]]:
    yield (path := (*above, assembly.name)), assembly
    for child in assembly.children.values():
        yield from _family(child, path)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hundreds of tools fail on purpose, and each would log its traceback."""
    log = logging.getLogger("schemakit")
    was, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was
