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
    """An agent that calls a model and its tools in a loop, until the model answers.

    Its `schema` is `state` composed with the engines' inputs, the plugins' fields and the children's `Shared` fields.

    Args:
        engine: The model, with its tools, system prompt and output schema.
        name: What events and parents call the agent.
        description: What a parent's model is told of it.
        state: A `StateSchema`, pydantic model, TypedDict or dataclass with your own fields.
        plugins: Plugins and LangChain middleware.
        subagents: Agents that the model may call as tools.
        engines: More engines, for `state.engines` and for children to inherit. Their tools are not offered to the
            model.
        checkpointer: A SQLite path, a PostgreSQL URL or a LangGraph saver. Without one, threads live in memory.
        store: A LangGraph store, for memory across threads.
        max_steps: The most model calls that one run may make.

    Raises:
        SchemaError: If an option is invalid, two fields or tools conflict, or a plugin does not fit the agent.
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
        """The loop that runs one assembly of the agent."""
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
