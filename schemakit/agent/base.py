"""What every kind of agent shares: how it is put together, and how it is run."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Self

from langchain_core.runnables import RunnableConfig
from langgraph.store.base import BaseStore
from typing_extensions import is_typeddict

from schemakit.agent.build.assembly import Assembly
from schemakit.agent.build.children import child_tool
from schemakit.agent.build.schema import blueprint_of, check_template, depth_of, needs_parent
from schemakit.agent.build.toolbox import own_entries
from schemakit.agent.protocol.hooks import Hooks
from schemakit.agent.protocol.plugin import Blueprint, UnknownTransfer
from schemakit.agent.result import OutputT, Result, Snapshot, StateT
from schemakit.agent.runtime.definition import AgentDefinition
from schemakit.agent.runtime.task import compiled
from schemakit.agent.threads import RESUME, edit, events_in, history_of, pending_of, started, state_of
from schemakit.engine.engine import Engine, by_name, refuse_duplicates
from schemakit.engine.tool_schema.portable import check_tool_name
from schemakit.engine.tools.tool import Tool
from schemakit.errors import SchemaError, suggest
from schemakit.events import Event, Pause
from schemakit.graph import CompiledGraph, GraphBuilder, Threads
from schemakit.modes import ASYNC, SYNC, Closing, Mode, drive
from schemakit.schema.compose.composer import SchemaComposer, engines_of
from schemakit.schema.layout import Values
from schemakit.schema.state import StateSchema, layout_of
from schemakit.storage.backends.memory import MemoryStore
from schemakit.storage.backends.store import Store, Target, thread_key
from schemakit.storage.backends.targets import open_store
from schemakit.writes.redacted import Redact, in_turn

if TYPE_CHECKING:
    from schemakit.agent.middleware.host import MiddlewareHost

MAX_DEPTH = 8
MAX_PARALLEL = 16
"""How many calls of one turn run at once, unless `config={"max_concurrency": n}` says otherwise."""

_EVENTS: Values = {"stream_mode": "custom", "subgraphs": True}
Point = str | Snapshot[Any] | None
Names = str | Sequence[str] | None


class BaseAgent(Closing, Generic[StateT, OutputT]):
    """An agent or a team: its parts, its schema and its threads."""

    name: str
    """What events and parents call the agent."""
    children: list[AnyAgent]
    hooks: Hooks
    _store: Store
    _has_checkpointer: bool
    main_engine: str | None = None
    _stops_before: Sequence[str] = ()
    """The nodes that only a resume runs."""

    def __init__(
        self,
        *,
        name: str,
        description: str,
        state: type | None,
        plugins: Sequence[object],
        children: Sequence[AnyAgent],
        engines: Sequence[Engine[Any]],
        checkpointer: Target | None,
        store: BaseStore | None,
        max_steps: int,
    ) -> None:
        check_tool_name(name)
        for option, given in (("plugins", plugins), ("agents", children)):
            if not isinstance(given, list | tuple):
                raise SchemaError(f"{name!r} takes a list of {option}, not a {type(given).__name__}.")
        if type(max_steps) is not int or max_steps < 1:
            raise SchemaError(f"max_steps of {name!r} must be a whole number from 1, not {max_steps!r}.")
        if strangers := [child for child in children if not isinstance(child, BaseAgent)]:
            raise SchemaError(f"{strangers[0]!r} is not an agent. Call a graph from a tool, through keyed().")
        if not isinstance(store, BaseStore | None):
            raise SchemaError(f"store= takes a LangGraph store, such as InMemoryStore(), not a {type(store).__name__}.")
        if not isinstance(state, type | None):
            raise SchemaError(f"state= takes a class, not a {type(state).__name__}. Values go in the input of run().")
        self.store = store
        refuse_duplicates([child.name for child in children], f"children of {name!r}")
        self.name, self.description, self.max_steps = name, description, max_steps
        self.children, self.plugins, self.given_state = list(children), list(plugins), state
        if depth_of(self) > MAX_DEPTH:
            raise SchemaError(f"{name!r} nests agents more than {MAX_DEPTH} deep. Flatten the team.")
        self.engines = engines_of(state) | by_name(engines)
        self.hooks = Hooks(plugins)
        self.host = host_of(self.hooks)
        self.extra_tools: list[Tool] = [
            *(self.host.tools if self.host else ()),
            *(child_tool(child.name, child.description, layout_of(child.schema), child) for child in children),
            *self._tools(),
        ]
        self.schema: type[StateT] = self._composer().add_specs(self.host.fields if self.host else ()).build()
        """The composed state class."""
        self._memories = _store_of(self._sharers())
        for engine in self.engines.values():
            check_template(engine, layout_of(self.schema))
        self._store = MemoryStore() if checkpointer is None else open_store(checkpointer)
        self._has_checkpointer = checkpointer is not None
        try:  # What a parent may yet give it is resolved when that is built, or when the agent is run alone.
            if needs_parent(self):
                own_entries(name, layout_of(self.schema), self.engines, self.main_engine, self.extra_tools)
                self.check(None)
            else:
                _ = self._root
        except UnknownTransfer:
            if not self.main_engine:
                raise

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"

    @property
    def graph(self) -> CompiledGraph:
        """A compiled LangGraph graph. It has a saver only if `checkpointer=` was given."""
        return self._root.graph

    @property
    def threads(self) -> Threads:
        """The threads of the agent's checkpointer, or those in its memory."""
        return Threads(self._store)

    def with_options(self, **changes: object) -> Self:
        """Build a copy of the agent with some options replaced.

        Args:
            **changes: Options of `Agent` or `MultiAgent`.

        Returns:
            The new agent. It shares this one's checkpointer, unless that is replaced.

        Raises:
            SchemaError: If an option is unknown or invalid.
        """
        options = self._options()
        if unknown := sorted(changes.keys() - options.keys()):
            raise SchemaError(f"with_options cannot change {unknown[0]!r}. {suggest(unknown[0], options)}")
        twin = copy(self)
        vars(twin).pop("_root", None)
        twin._rebuild(**options | changes)
        return twin

    def run(
        self,
        input: object,
        *,
        thread: str | None = None,
        context: object = None,
        checkpoint: str | None = None,
        config: RunnableConfig | None = None,
    ) -> Result[StateT, OutputT]:
        """Run the agent until it answers, pauses or is stopped.

        Args:
            input: The user's text, one or more messages, or fields as a dict or a model. With `checkpoint` it may be
                None.
            thread: The id of the thread to start or continue. By default, a new one.
            context: The values of `Live` fields.
            checkpoint: A point in the thread's `history` to fork from.
            config: A LangChain config, for callbacks, tags, metadata and `max_concurrency`.

        Returns:
            The output, the state, and why the run ended.

        Raises:
            UpdateError: If the input is invalid. Nothing of it is stored.
            ThreadBusy: If another run has the thread.
            StoredStateError: If the stored thread does not fit the schema.
        """
        return drive(self._result(SYNC, input, thread, context, config, checkpoint=checkpoint))

    async def arun(
        self,
        input: object,
        *,
        thread: str | None = None,
        context: object = None,
        checkpoint: str | None = None,
        config: RunnableConfig | None = None,
    ) -> Result[StateT, OutputT]:
        """The async form of `run`."""
        return await self._result(ASYNC, input, thread, context, config, checkpoint=checkpoint)

    def resume(
        self,
        thread: str,
        answers: Mapping[str, object] | None = None,
        *,
        context: object = None,
        config: RunnableConfig | None = None,
    ) -> Result[StateT, OutputT]:
        """Continue a run after a pause, an error or a crash. If it has ended, return its result again.

        Args:
            thread: The thread's id.
            answers: Answers by the ids of their pauses. A pause with none goes on waiting.
            context: The values of `Live` fields, which no thread stores.
            config: A LangChain config.

        Returns:
            The result, as from `run`.

        Raises:
            UpdateError: If an answer is invalid, or is for no pause that waits.
            ThreadBusy: If another run has the thread.
            StoredStateError: If there is no such thread, or it does not fit the schema.
        """
        return drive(self._result(SYNC, RESUME, thread, context, config, answers=answers))

    async def aresume(
        self,
        thread: str,
        answers: Mapping[str, object] | None = None,
        *,
        context: object = None,
        config: RunnableConfig | None = None,
    ) -> Result[StateT, OutputT]:
        """The async form of `resume`."""
        return await self._result(ASYNC, RESUME, thread, context, config, answers=answers)

    def stream(
        self,
        input: object = None,
        *,
        thread: str | None = None,
        answers: Mapping[str, object] | None = None,
        context: object = None,
        checkpoint: str | None = None,
        config: RunnableConfig | None = None,
    ) -> Iterator[Event | Result[StateT, OutputT]]:
        """Run or resume the agent, and yield events as they happen. It raises what `run` and `resume` do.

        Args:
            input: As for `run`. With none, the thread is resumed.
            thread: The id of the thread to start or continue. By default, a new one.
            answers: For a resume, answers by the ids of their pauses.
            context: The values of `Live` fields.
            checkpoint: A point in the thread's `history` to fork from.
            config: A LangChain config.

        Yields:
            The events of `schemakit.events`, and last the `Result`.
        """
        how: Values = {"streams": True, "checkpoint": checkpoint, "answers": answers}
        with (
            started(self._root, self._store, input, thread, config, **how) as (run, name, call),
            closing(self.graph.stream(**call, context=context, **_EVENTS)) as chunks,  # type: ignore[type-var]
        ):
            for chunk in chunks:
                yield from events_in(chunk, run)
        result = run.result(name)
        yield from result.pending
        yield result

    async def astream(
        self,
        input: object = None,
        *,
        thread: str | None = None,
        answers: Mapping[str, object] | None = None,
        context: object = None,
        checkpoint: str | None = None,
        config: RunnableConfig | None = None,
    ) -> AsyncIterator[Event | Result[StateT, OutputT]]:
        """The async form of `stream`."""
        how: Values = {"streams": True, "checkpoint": checkpoint, "answers": answers}
        with started(self._root, self._store, input, thread, config, **how) as (run, name, call):
            async with aclosing(self.graph.astream(**call, context=context, **_EVENTS)) as chunks:  # type: ignore[type-var]
                async for chunk in chunks:
                    for event in events_in(chunk, run):
                        yield event
        result = run.result(name)
        for pause in result.pending:
            yield pause
        yield result

    def pending(self, thread: str) -> list[Pause]:
        """List a thread's pauses, without running anything.

        Args:
            thread: The thread's id.

        Returns:
            The pauses that wait for an answer.

        Raises:
            StoredStateError: If there is no such thread.
        """
        return drive(pending_of(SYNC, self._root, self._store, thread))

    async def apending(self, thread: str) -> list[Pause]:
        """The async form of `pending`."""
        return await pending_of(ASYNC, self._root, self._store, thread)

    def update_state(self, thread: str, values: Mapping[str, object]) -> None:
        """Write fields of a thread, validated and through their reducers. Its pauses and finished calls stay.

        Args:
            thread: The thread's id.
            values: The writes, by field.

        Raises:
            UpdateError: If a write is invalid, or clashes with the step that is under way.
            ThreadBusy: If the thread is running.
            StoredStateError: If there is no such thread.
        """
        drive(edit(SYNC, self._root, self._store, thread, values))

    async def aupdate_state(self, thread: str, values: Mapping[str, object]) -> None:
        """The async form of `update_state`."""
        await edit(ASYNC, self._root, self._store, thread, values)

    def get_state(self, thread: str, *, child: Names = None, key: Names = None) -> StateT:
        """Read a thread's current state, or a keyed child's memory.

        Args:
            thread: The thread's id.
            child: The name of a child whose memory to read. For a child of a child, a sequence of names.
            key: The key of that memory, or a sequence with one for each child.

        Returns:
            An instance of `schema`, or of the child's.

        Raises:
            StoredStateError: If there is no such thread or memory, or it does not fit the schema.
            UpdateError: If `key` comes without `child`, or a child with keyed memories without `key`.
        """
        return drive(state_of(SYNC, self._root, self._store, thread, child, key))  # type: ignore[no-any-return]

    async def aget_state(self, thread: str, *, child: Names = None, key: Names = None) -> StateT:
        """The async form of `get_state`."""
        return await state_of(ASYNC, self._root, self._store, thread, child, key)  # type: ignore[no-any-return]

    def history(self, thread: str, *, limit: int | None = None, before: Point = None) -> list[Snapshot[StateT]]:
        """List a thread's state after each step.

        Args:
            thread: The thread's id.
            limit: The most snapshots to return. By default, all.
            before: A snapshot or its checkpoint, to list only older ones. For the next page, the last of this one.

        Returns:
            Snapshots, newest first. The list is empty if there is no such thread.

        Raises:
            UpdateError: If `limit` or `before` is invalid.
        """
        return drive(history_of(SYNC, self._root, self._store, thread, limit, before))

    async def ahistory(self, thread: str, *, limit: int | None = None, before: Point = None) -> list[Snapshot[StateT]]:
        """The async form of `history`."""
        return await history_of(ASYNC, self._root, self._store, thread, limit, before)

    def delete_thread(self, thread: str) -> None:
        """Delete a thread, with its children's memories.

        Args:
            thread: The thread's id.

        Raises:
            ThreadBusy: If the thread is running.
        """
        drive(self._store.remove(SYNC, thread_key(thread)))

    async def adelete_thread(self, thread: str) -> None:
        """The async form of `delete_thread`."""
        await self._store.remove(ASYNC, thread_key(thread))

    def close(self) -> None:
        """Release the connections that the agent opened, as leaving `with` does. A given saver stays open."""
        self._store.close()

    # The rest is for schemakit's own use.

    def assembled(self, parent: Assembly | None) -> Assembly:
        """The agent with the engines and tools that it inherits from `parent`, checked by its plugins."""
        assembly = Assembly(self.name, layout_of(self.schema), self.engines, parent, self)
        self.check(assembly)
        return assembly

    def assembled_children(self, assembly: Assembly) -> dict[str, Assembly]:
        """Each child's assembly under this one, by name."""
        return {child.name: child.assembled(assembly) for child in self.children}

    def check(self, assembly: Assembly | None) -> None:
        """Let each plugin refuse the agent."""
        blueprint = self._blueprint(assembly)
        for plugin in self.hooks.plugins:
            plugin.check(blueprint)

    @property
    def keeps_edits(self) -> bool:
        """Whether a change in place is a write, as it is in a plain state class."""
        return self.given_state is not None and not issubclass(self.given_state, StateSchema)

    def new_graph(self, assembly: Assembly) -> CompiledGraph:
        """Compile the graph of one assembly."""
        builder = GraphBuilder(self.schema)
        definition = self._define(builder, assembly)
        definition.store, definition.keeps_edits = self._memories, self.keeps_edits
        definition.redact = in_turn(self._redactions())
        definition.redact_below = self.host.redact.in_child if self.host and self.host.redact else None
        for agent in self._sharers():
            if is_typeddict(state := agent.given_state):  # As in `create_agent`, a key is absent until it is written.
                definition.demanded = [name for name in definition.demanded if name not in state.__annotations__]
            if agent.host:
                definition.inputs = definition.inputs | {n: definition.layout.held[n] for n in agent.host.inputs}
        store = self._store if self._has_checkpointer and assembly.parent is None else None
        options: Values = {"name": self.name, "store": self._memories, "interrupt_before": [*self._stops_before]}
        graph = compiled(builder, definition, store, **options)
        graph.config = {**assembly.limits, "max_concurrency": MAX_PARALLEL}
        if self.name not in definition.default_names:  # As in `create_agent`, whose tracers read it.
            graph.config["metadata"] = {"lc_agent_name": self.name}
        return graph

    def _redactions(self) -> list[Redact]:
        """A team stores the conversation that its members are sent, and so follows their rules."""
        own = [self.host.redact] if self.host and self.host.redact else []
        return own + [redact for child in self.children if not self.main_engine for redact in child._redactions()]

    async def _result(
        self, mode: Mode, input: object, thread: str | None, context: object, config: RunnableConfig | None, **how: Any
    ) -> Result[StateT, OutputT]:
        with started(self._root, self._store, input, thread, config, **how) as (run, name, call):
            await mode.method(self.graph, "invoke", **call, context=context, stream_mode=[])
        return run.result(name)

    def _options(self) -> Values:
        options = {name: getattr(self, name) for name in ("name", "description", "plugins", "store", "max_steps")}
        return options | {"state": self.given_state, "checkpointer": self._store if self._has_checkpointer else None}

    def _rebuild(self, **options: Any) -> None:
        """Call schemakit's own constructor, since a subclass's may take anything."""
        raise NotImplementedError

    def _tools(self) -> list[Tool]:
        return []

    def _composer(self) -> SchemaComposer[Any]:
        raise NotImplementedError

    def _define(self, builder: GraphBuilder, assembly: Assembly) -> AgentDefinition:
        """Add the graph's nodes, and give its definition."""
        raise NotImplementedError

    def _blueprint(self, assembly: Assembly | None) -> Blueprint:
        return blueprint_of(self, assembly)

    def _sharers(self) -> Sequence[AnyAgent]:
        """The agents that work on this one's state."""
        return [self]

    @cached_property
    def _root(self) -> Assembly:
        return self.assembled(None)


AnyAgent = BaseAgent[Any, Any]


def host_of(hooks: Hooks, shared: Sequence[object] = (), member: str | None = None) -> MiddlewareHost | None:
    """LangChain is imported only if there is middleware. `shared` is that of the team which `member` is in."""
    if not hooks.middleware:
        return None
    from schemakit.agent.middleware.host import MiddlewareHost

    return MiddlewareHost(hooks.middleware, shared, member)


def _store_of(agents: Sequence[AnyAgent]) -> BaseStore | None:
    stores = {id(agent.store): agent.store for agent in agents if agent.store is not None}
    if len(stores) > 1:
        raise SchemaError(f"the agents of {agents[0].name!r} share one store. Give store= to the team alone.")
    return next(iter(stores.values()), None)
