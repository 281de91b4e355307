"""A team: agents that work on one conversation, in rounds or by handing it to each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

from langgraph.store.base import BaseStore
from typing_extensions import TypedDict, TypeVar

from schemakit.agent.base import AnyAgent, BaseAgent
from schemakit.agent.build.assembly import Assembly
from schemakit.agent.build.schema import composer_for
from schemakit.agent.build.state import TeamState
from schemakit.agent.handoff.state import HandoffState
from schemakit.agent.handoff.team import Handoff
from schemakit.agent.handoff.transfers import Handoffs
from schemakit.agent.protocol.plugin import Blueprint
from schemakit.agent.rounds import Rounds, Route
from schemakit.agent.runtime.definition import AgentDefinition
from schemakit.engine.engine import Engine
from schemakit.errors import SchemaError, suggest
from schemakit.graph import GraphBuilder
from schemakit.schema.compose.composer import SchemaComposer
from schemakit.schema.layout import Values
from schemakit.storage.backends.store import Target

StateT = TypeVar("StateT", default=TeamState, covariant=True)
OutputT = TypeVar("OutputT", default=Any, covariant=True)
AnswerT = TypeVar("AnswerT")
RoundsT = TypeVar("RoundsT", default=TeamState)
HandoffT = TypeVar("HandoffT", default=HandoffState)
MODES = ("sequential", "parallel", "conditional", "handoff")


class Options(TypedDict, total=False):
    """The options that have no bearing on a team's type."""

    name: str
    description: str
    plugins: Sequence[object]
    engines: Sequence[Engine[Any]]
    checkpointer: Target | None
    store: BaseStore | None
    max_steps: int


class MultiAgent(BaseAgent[StateT, OutputT]):
    """Runs several agents on one conversation.

    Args:
        agents: The members.
        mode: `sequential` has a round for each agent, `parallel` one for all, and `conditional` those that `route`
            asks for. The output is the last round's: one agent's answer, or a dict of answers by name. In `handoff`
            the first agent starts, and the one that has the conversation keeps it until it transfers it.
        route: For `conditional`, a function of the state that names the agents of the next round, or gives None.
        handoffs: For `handoff`, the agents that each may transfer to. By default, all the others.
        name: What events and parents call the team.
        description: What a parent's model is told of it.
        state: A class with more fields for the team's state.
        plugins: In `handoff` they serve every member, and may include LangChain's middleware.
        engines: For the members to inherit.
        checkpointer: A SQLite path, a PostgreSQL URL or a LangGraph saver. Without one, threads live in memory.
        store: A LangGraph store, for memory across threads.
        max_steps: The most rounds of a `conditional` run, or the most model calls of a `handoff` run.

    Raises:
        SchemaError: If the options do not fit the mode, or the members' fields conflict.
    """

    _way: Rounds | Handoff

    @overload
    def __init__(
        self: MultiAgent[RoundsT, AnswerT],
        agents: tuple[*tuple[AnyAgent, ...], BaseAgent[Any, AnswerT]],
        *,
        mode: Literal["sequential"] = ...,
        state: type[RoundsT] | None = ...,
        **options: Unpack[Options],
    ) -> None: ...

    @overload
    def __init__(
        self: MultiAgent[RoundsT, AnswerT],
        agents: Sequence[BaseAgent[Any, AnswerT]],
        *,
        mode: Literal["sequential"] = ...,
        state: type[RoundsT] | None = ...,
        **options: Unpack[Options],
    ) -> None: ...

    @overload
    def __init__(
        self: MultiAgent[RoundsT, dict[str, AnswerT]],
        agents: Sequence[BaseAgent[Any, AnswerT]],
        *,
        mode: Literal["parallel"],
        state: type[RoundsT] | None = ...,
        **options: Unpack[Options],
    ) -> None: ...

    @overload
    def __init__(
        self: MultiAgent[RoundsT, AnswerT | dict[str, AnswerT] | None],
        agents: Sequence[BaseAgent[Any, AnswerT]],
        *,
        mode: Literal["conditional"],
        route: Route,
        state: type[RoundsT] | None = ...,
        **options: Unpack[Options],
    ) -> None: ...

    @overload
    def __init__(
        self: MultiAgent[HandoffT, AnswerT],
        agents: Sequence[BaseAgent[Any, AnswerT]],
        *,
        mode: Literal["handoff"],
        handoffs: Handoffs | None = ...,
        state: type[HandoffT] | None = ...,
        **options: Unpack[Options],
    ) -> None: ...

    def __init__(
        self,
        agents: Sequence[AnyAgent],
        *,
        mode: str = "sequential",
        route: Route | None = None,
        handoffs: Handoffs | None = None,
        name: str = "team",
        description: str = "",
        state: type | None = None,
        plugins: Sequence[object] = (),
        engines: Sequence[Engine[Any]] = (),
        checkpointer: Target | None = None,
        store: BaseStore | None = None,
        max_steps: int = 50,
    ) -> None:
        if mode not in MODES:
            raise SchemaError(f"a team has no mode {mode!r}. {suggest(mode, MODES)}")
        if (route is None) == (mode == "conditional"):
            raise SchemaError("route= and mode='conditional' go together: give both, or neither.")
        if not (route is None or callable(route)):
            raise SchemaError(f"route= takes a function of the state, not a {type(route).__name__}.")
        if handoffs is not None and mode != "handoff":
            raise SchemaError(f"handoffs= has no effect in mode={mode!r}. Did you mean mode='handoff'?")
        if not agents:
            raise SchemaError(f"team {name!r} needs at least one agent.")
        self.mode, self.route, self.handoffs = mode, route, handoffs
        super().__init__(
            name=name,
            description=description,
            state=state,
            plugins=plugins,
            children=agents,
            engines=engines,
            checkpointer=checkpointer,
            store=store,
            max_steps=max_steps,
        )

    def assembled_children(self, assembly: Assembly) -> dict[str, Assembly]:
        return self._way.assembled_children(assembly)

    def _options(self) -> Values:
        own = {"agents": self.children, "engines": [*self.engines.values()]}
        return super()._options() | own | {"mode": self.mode, "route": self.route, "handoffs": self.handoffs}

    def _rebuild(self, **options: Any) -> None:
        MultiAgent.__init__(self, **options)

    def _composer(self) -> SchemaComposer[Any]:
        self._way = Handoff(self, self.handoffs) if self.mode == "handoff" else Rounds(self, self.mode, self.route)
        self._stops_before = self._way.stops_before
        composer = composer_for(self, [child for child in self.children if child not in self._way.sharers])
        self._way.add_fields(composer)
        return composer

    def _blueprint(self, assembly: Assembly | None) -> Blueprint:
        return self._way.blueprint(assembly)

    def _sharers(self) -> Sequence[AnyAgent]:
        return [self, *self._way.sharers]

    def _define(self, builder: GraphBuilder, assembly: Assembly) -> AgentDefinition:
        return self._way.define(builder, assembly)
