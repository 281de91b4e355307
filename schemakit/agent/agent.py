"""The agent that calls tools until it can answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from langgraph.store.base import BaseStore

from schemakit.agent.base import AnyAgent, BaseAgent
from schemakit.agent.build.assembly import Assembly
from schemakit.agent.build.schema import composer_for
from schemakit.agent.build.state import AgentState
from schemakit.agent.loop import Loop, add_nodes
from schemakit.agent.result import OutputT, StateT
from schemakit.agent.runtime.definition import AgentDefinition
from schemakit.engine.engine import Engine, by_name
from schemakit.errors import SchemaError
from schemakit.graph import GraphBuilder
from schemakit.schema.compose.composer import SchemaComposer, output_field
from schemakit.schema.layout import Values
from schemakit.storage.backends.store import Target

if TYPE_CHECKING:
    from schemakit.agent.middleware.host import MiddlewareHost


class Agent(BaseAgent[StateT, OutputT]):
    """Runs an engine's model and tools on a state.

    `state` is composed with the engines' inputs, the plugins' fields and the children's `Shared` fields, and the
    result is `.schema`. `checkpointer` is a SQLite path, a PostgreSQL URL or a LangGraph saver; without one, threads
    live in memory. `store` is a LangGraph store, for memory across threads.
    `max_steps` is the number of model calls that one run may make.
    """

    loop_state: type[AgentState] = AgentState
    """The fields that its loop keeps."""

    def __init__(
        self,
        engine: Engine[OutputT],
        *,
        name: str = "agent",
        description: str = "",
        state: type[StateT] | None = None,
        plugins: Sequence[object] = (),
        subagents: Sequence[AnyAgent] = (),
        engines: Sequence[Engine[Any]] = (),
        checkpointer: Target | None = None,
        store: BaseStore | None = None,
        max_steps: int = 50,
    ) -> None:
        if not isinstance(engine, Engine):
            raise SchemaError(
                f"an agent takes an Engine, not a {type(engine).__name__}: Agent(Engine(model, tools=...))."
            )
        self.engine, self.main_engine = engine, engine.name
        super().__init__(
            name=name,
            description=description,
            state=state,
            plugins=plugins,
            children=subagents,
            engines=[engine, *by_name(engines).values()],
            checkpointer=checkpointer,
            store=store,
            max_steps=max_steps,
        )

    def new_loop(self, assembly: Assembly, host: MiddlewareHost | None) -> Loop:
        return Loop(assembly, host)

    def _options(self) -> Values:
        others = [engine for engine in self.engines.values() if engine is not self.engine]
        return super()._options() | {"engine": self.engine, "engines": others, "subagents": self.children}

    def _rebuild(self, **options: Any) -> None:
        Agent.__init__(self, **options)

    def _composer(self) -> SchemaComposer[Any]:
        output = output_field("final_output", [self.engine.output_schema or str], f"engine {self.engine.name!r}")
        return composer_for(self, self.children).add_base(self.loop_state).add_specs([output])

    def _define(self, builder: GraphBuilder, assembly: Assembly) -> AgentDefinition:
        loop = self.new_loop(assembly, self.host)
        add_nodes(builder, loop.nodes, reviews=loop.reviews)
        definition = AgentDefinition(builder)
        definition.equip(assembly, loop.dispatcher.from_code)
        return definition
