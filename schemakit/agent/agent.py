"""The agent that calls tools until it can answer."""

from collections.abc import Sequence
from typing import Any

from langgraph.store.base import BaseStore

from schemakit.agent.base import AnyAgent, BaseAgent
from schemakit.agent.build.assembly import Assembly
from schemakit.agent.loop import Loop
from schemakit.agent.result import OutputT, StateT
from schemakit.agent.tools.dispatcher import Dispatcher
from schemakit.engine.engine import Engine, by_name
from schemakit.errors import SchemaError
from schemakit.graph import GraphBuilder
from schemakit.schema.compose.composer import SchemaComposer, output_field
from schemakit.schema.layout import Values
from schemakit.storage.backends.store import Target


class Agent(BaseAgent[StateT, OutputT]):
    """Runs an engine's model and tools on a state.

    `state` is composed with the engines' inputs, the plugins' fields and the children's `Shared` fields, and the
    result is `.schema`. `checkpointer` is a SQLite path, a PostgreSQL URL or a LangGraph saver; without one, threads
    live in memory. `store` is a LangGraph store, for memory across threads.
    `max_steps` is the number of model calls that one run may make.
    """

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

    def _options(self) -> Values:
        others = [engine for engine in self.engines.values() if engine is not self.engine]
        return super()._options() | {"engine": self.engine, "engines": others, "subagents": self.children}

    def _rebuild(self, **options: Any) -> None:
        Agent.__init__(self, **options)

    def _add_fields(self, composer: SchemaComposer[Any]) -> None:
        source = f"engine {self.engine.name!r}"
        composer.add_specs([output_field("final_output", [self.engine.output_schema or str], source)])

    def _add_nodes(self, builder: GraphBuilder, assembly: Assembly) -> Dispatcher:
        return Loop(assembly, self.host, self.max_steps).add_to(builder)
