"""Playing one scenario on an agent's twins, and judging each result."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import cycle
from typing import Any

from langchain_core.messages import BaseMessage

from schemakit.agent.base import BaseAgent
from schemakit.agent.protocol.plans import Blocked
from schemakit.agent.result import Result
from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.team import MultiAgent
from schemakit.errors import SchemakitError
from schemakit.events import Pause
from schemakit.schema.state import layout_of
from schemakit.testing.conversations import stray_result, unsendable
from schemakit.testing.coverage import Reach
from schemakit.testing.fakes import ANSWER
from schemakit.testing.scenarios import Move, Path, Scenario
from schemakit.testing.search import Finding, same
from schemakit.testing.watch import Watch

Invariant = Callable[[Any], object]

_THREAD = "check"
_MAX_RESUMES = 25


class Crash(BaseException):
    """Stands for the death of the process: nothing in a run catches it."""


class Trial:
    """`twins` share one store, and take turns, so that after a restart no object of the last run is in use."""

    def __init__(
        self, scenario: Scenario, twins: Sequence[BaseAgent[Any, Any]], paths: Mapping[Any, Path], invariant: Any
    ) -> None:
        self.scenario, self.twins, self.paths, self.invariant = scenario, list(twins), paths, invariant
        self.scripts = {path: list(moves) for path, moves in scenario.scripts.items()}
        self.breaks = cycle(scenario.breaks)
        self.watch, self.reach = Watch(), Reach()
        self.story: list[str] = []

    def run(self) -> None:
        self.twins[0].delete_thread(_THREAD)
        for input in self.scenario.inputs:
            self.story.append(f"run({input!r})")
            result = self._call("run", deepcopy(input), thread=_THREAD)
            for _ in range(_MAX_RESUMES):
                if not result.pending or not (answers := self._answers(result.pending)):
                    break
                result = self._call("resume", _THREAD, answers)

    def reply(self, prompt: list[BaseMessage], offered: list[str]) -> Any:
        """What the model of the agent that is asking says next."""
        run = task.run if (task := AgentTask.current()) else None
        if run is None or (path := self.paths.get(run.assembly)) is None:
            return ANSWER  # An agent that a real tool runs has inherited this model, and its tools are not stubs.
        self.reach.agents.add(path)
        if problem := unsendable(prompt):
            self.watch.problems.append(f"the history sent to the model of {path[-1]!r} is not sendable: {problem}")
        if isinstance(run.called_by, AgentTask) and isinstance(run.called_by.run.assembly.agent, MultiAgent):
            self.watch.judge(run.called_by, path[-1], None)  # A team's member is not run as a tool.
        move = self._next_move(path, run.assembly.entries, offered)
        self.story.append(f"{'.'.join(path)} {move}")
        return Crash() if move.crashes else move.message()

    def _next_move(self, path: Path, entries: Mapping[str, Any], offered: list[str]) -> Move:
        script, blocked = self.scripts[path], Blocked.__name__
        # Outside its steps a PlanAgent takes only a plan or an answer, so the other moves wait.
        is_planning = blocked in entries and blocked not in offered
        for at, move in enumerate(script):
            if not is_planning or any(name in offered for name, _ in move.calls):
                return script.pop(at)
        outputs = [n for n in offered if n != blocked and n in entries and entries[n].tool.route == "parse_output"]
        if outputs:
            return Move([(outputs[0], self.scenario.spare[path, outputs[0]])])
        native = next((name for name, entry in entries.items() if entry.tool.response_format), None)
        return Move(text=json.dumps(self.scenario.spare[path, native]) if native else ANSWER)

    def _answers(self, pending: list[Pause]) -> dict[str, Any]:
        plan = next(self.breaks)
        if plan.restart:
            self._restart()
        if plan.verdict == "abandon":
            return {}
        answers = {pause.id: self._answer(pause, plan.verdict) for pause in pending[: 1 if plan.only_first else None]}
        self.story.append(f"resume with {', '.join(map(repr, answers.values()))}")
        return answers

    def _answer(self, pause: Pause, verdict: str) -> Any:
        asked = pause.value if isinstance(pause.value, dict) else {}
        if "review_configs" in asked:  # LangChain's HumanInTheLoopMiddleware.
            wanted = "reject" if verdict == "reject" else "approve"
            allowed = [each["allowed_decisions"] for each in asked["review_configs"]]
            return {"decisions": [{"type": wanted if wanted in each else min(each)} for each in allowed]}
        if asked.keys() != {"tool", "args"}:
            return self.scenario.answer
        if verdict == "reject":
            return {"type": "reject"}
        path = tuple(label.partition(":")[0] for label in pause.path)
        edited = self.scenario.spare.get((path, asked["tool"])) if verdict == "edit" else None
        self.watch.approved.append((asked["tool"], asked["args"] if edited is None else edited))
        return {"type": "approve"} if edited is None else {"type": "edit", "args": deepcopy(edited)}

    def _restart(self) -> None:
        self.twins.reverse()
        self.story.append("restart")

    def _call(self, method: str, *args: Any, **options: Any) -> Result[Any, Any]:
        # One call at a time makes the order of parallel calls, and so the example, repeatable.
        config = {"callbacks": [self.watch, self.reach], "max_concurrency": 1}
        result, error = None, None
        try:
            with suppress(Crash):
                result = getattr(self.twins[0], method)(*args, context=self.scenario.context, config=config, **options)
        except Exception as raised:
            error = raised
        if self.watch.trespass:
            raise self.watch.trespass
        self.watch.judge_writes()
        if self.watch.problems:
            raise self._finding(self.watch.problems[0])
        if error:
            raise self._finding(f"the run raised {error!r}, and so has no stop reason") from error
        if result is None:
            self._restart()
            return self._call("resume", _THREAD)
        self._judge(result)
        return result  # type: ignore[no-any-return]

    def _judge(self, result: Result[Any, Any]) -> None:
        state = result.state
        if not result.pending and not (isinstance(state.stop_reason, str) and state.stop_reason):
            raise self._finding(f"the run ended with no stop reason: state.stop_reason is {state.stop_reason!r}")
        self._judge_stored(state)
        if problem := stray_result(state.messages):
            raise self._finding(f"state.messages is not sendable as it is stored: {problem}")
        if self.invariant is None:
            return
        try:
            verdict = self.invariant(state)
        except Exception as error:
            raise self._finding(f"the invariant raised {error!r}", state) from error
        if verdict is not None and not verdict:
            raise self._finding("the invariant is false", state)

    def _judge_stored(self, state: Any) -> None:
        """The state is valid if it loads, which checks its types and constraints, and loads unchanged."""
        kept = [name for name, spec in layout_of(type(state)).held.items() if spec.lifetime == "thread"]
        try:
            stored = self.twins[1].get_state(_THREAD)
        except SchemakitError as error:
            raise self._finding(f"the state is not valid: {error}") from error
        for name in (name for name in kept if not same(state[name], stored[name])):
            raise self._finding(
                f"state.{name} is not what was stored: it is {state[name]!r}, and loads as {stored[name]!r}"
            )

    def _finding(self, problem: str, state: Any = None) -> Finding:
        sentence = problem if problem.endswith("?") else problem.rstrip(".") + "."
        lines = [f"agent {self.twins[0].name!r}: {sentence}", "Smallest example:"]
        lines += [f"  {number}. {event}" for number, event in enumerate(self.story, 1)]
        if state is not None:
            shown = [n for n, spec in layout_of(type(state)).held.items() if not spec.owner and n != "messages"]
            lines.append(f"State: {', '.join(f'{name}={state[name]!r}' for name in [*shown, 'stop_reason'])}")
        return Finding("\n".join(lines))
