"""Everything that Hypothesis decides about one thread. It is drawn ahead, since a run spans several OS threads."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hypothesis import strategies as st
from langchain_core.messages import AIMessage

from schemakit.agent.protocol.plans import Plan, Replan
from schemakit.engine.tools.tool import Tool
from schemakit.testing.arguments import arguments_of, spoiled
from schemakit.testing.conversations import SPEECH
from schemakit.testing.scalars import Strategy

Path = tuple[str, ...]
"""The names of the agents from the root down."""


@dataclass(frozen=True)
class Move:
    """One reply of a model. Arguments that are text are malformed JSON."""

    calls: Sequence[tuple[str, Any]] = ()
    text: str = ""
    truncated: bool = False
    crashes: bool = False

    def message(self) -> AIMessage:
        calls = [{"name": name, "args": args, "id": None} for name, args in json.loads(json.dumps(self.calls))]
        return AIMessage(
            self.text,
            tool_calls=[call for call in calls if isinstance(call["args"], dict)],
            invalid_tool_calls=[call for call in calls if isinstance(call["args"], str)],
            response_metadata={"finish_reason": "length"} if self.truncated else {},
        )

    def __str__(self) -> str:
        if self.crashes:
            return "is asked, and the process dies"
        if not self.calls:
            return f"says {self.text!r}" + (", cut short" if self.truncated else "")
        return "calls " + " and ".join(f"{name}({_spelled(args)})" for name, args in self.calls)


def _spelled(args: Any) -> str:
    return args if isinstance(args, str) else ", ".join(f"{key}={value!r}" for key, value in args.items())


@dataclass(frozen=True)
class Break:
    """What happens at a pause."""

    verdict: str = "approve"
    """`edit` and `reject` are answers too. `abandon` goes on to the next input."""
    restart: bool = False
    only_first: bool = False
    """Whether the other pauses are left waiting."""


@dataclass(frozen=True)
class Scenario:
    """The inputs, replies and answers of one thread."""

    inputs: list[Any]
    context: Any
    scripts: Mapping[Path, list[Move]]
    breaks: list[Break]
    spare: Mapping[tuple[Path, str], Any]
    """Valid arguments for a tool: those of the answer when a script has run out, and of an edit."""
    asides: Mapping[int, Any]
    """The reply of each engine that is not an agent's own, by its id."""
    answer: Any
    """For a pause that is not an approval."""


_VERDICTS = st.sampled_from(["approve", "approve", "reject", "edit", "abandon"])
BREAKS = st.lists(st.builds(Break, _VERDICTS, st.booleans(), st.booleans()), min_size=1, max_size=4)

_KINDS = st.sampled_from([*["valid"] * 7, *["parallel"] * 3, "repeated", "doubled", "invalid", "invalid", "odd", "odd"])
_ODD_MOVES = st.one_of(
    st.builds(Move, text=SPEECH),
    st.sampled_from([Move(), Move([("no_such_tool", {})]), Move(text="Well", truncated=True)]),
    st.just(Move(crashes=True)),
)


def arguments_for(tool: Tool) -> Strategy:
    arguments = arguments_of(tool)
    if tool.target not in (Plan, Replan):
        return arguments
    # A step that names a tool at random would nearly always be refused, and no plan would ever run.
    return arguments.map(lambda args: {**args, "steps": [{**s, "tools": []} for s in args.get("steps", ())[:3]]})


def scripts(arguments: Mapping[str, Strategy], real: Collection[str]) -> Strategy:
    """One agent's moves. They shrink to lone, valid calls, and favour the tools that really run."""
    if not arguments:
        return st.lists(_ODD_MOVES, max_size=2)
    names = st.sampled_from([*arguments, *(name for name in 2 * [*arguments] if name in real)])
    mistakes = {name: spoiled(valid) | st.just('{"broken": ') for name, valid in arguments.items()}

    @st.composite
    def moves(draw: st.DrawFn) -> list[Move]:
        def a_call(source: Mapping[str, Strategy] = arguments) -> tuple[str, Any]:
            return (name := draw(names)), draw(source[name])

        match draw(_KINDS):
            case "valid":
                return [Move([a_call()])]
            case "parallel":
                return [Move([a_call() for _ in range(draw(st.integers(2, 3)))])]
            case "repeated":
                return [Move([a_call()])] * draw(st.integers(2, 5))
            case "doubled":
                return [Move([a_call()] * 2)]
            case "invalid":
                return [Move([a_call(mistakes), *(a_call() for _ in range(draw(st.integers(0, 1))))])]
        return [draw(_ODD_MOVES)]

    return st.lists(moves(), max_size=10).map(lambda groups: [move for group in groups for move in group])
