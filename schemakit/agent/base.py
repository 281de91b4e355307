"""What every kind of agent shares: how it is put together, and how it is run."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Self

from langchain_core.runnables import RunnableConfig

from schemakit.agent.build.assembly import MAX_PARALLEL, Assembly
from schemakit.agent.build.schema import blueprint_of, compose, depth_of, needs_parent
from schemakit.agent.build.toolbox import own_entries
from schemakit.agent.events import Event
from schemakit.agent.protocol.hooks import Hooks
from schemakit.agent.result import OutputT, Result, Snapshot, StateT
from schemakit.agent.runtime.definition import AgentProgram
from schemakit.agent.threads import Invocation, history_of, state_of
from schemakit.agent.tools.subagent import as_tool
from schemakit.engine.engine import Engine, by_name, refuse_duplicates
from schemakit.engine.tool_schema.portable import check_tool_name
from schemakit.engine.tools.tool import Tool
from schemakit.errors import SchemaError, suggest
from schemakit.graph.builder import GraphBuilder
from schemakit.graph.compiled import CompiledGraph
from schemakit.modes import ASYNC, SYNC, drive
from schemakit.schema.compose.composer import SchemaComposer, engines_of
from schemakit.schema.state import layout_of
from schemakit.storage.backends.memory import MemoryStore
from schemakit.storage.backends.store import Store, Target, thread_key
from schemakit.storage.backends.targets import open_store

if TYPE_CHECKING:
    from schemakit.agent.middleware.host import Host

MAX_DEPTH = 8
Names = str | Sequence[str] | None


class BaseAgent(Generic[StateT, OutputT]):
    name: str
    children: list[BaseAgent[Any, Any]]
    hooks: Hooks
    _store: Store
    _has_checkpointer: bool
    main_engine: str | None = None
    program_class = AgentProgram

    def __init__(
        self,
        *,
        name: str,
        description: str,
        state: Any,
        plugins: Sequence[Any],
        children: Sequence[BaseAgent[Any, Any]],
        engines: Sequence[Engine[Any]],
        checkpointer: Target | None,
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
        refuse_duplicates([child.name for child in children], f"children of {name!r}")
        self.name, self.description, self.max_steps = name, description, max_steps
        self.children, self.plugins, self._state = list(children), list(plugins), state
        if depth_of(self) > MAX_DEPTH:
            raise SchemaError(f"{name!r} nests agents more than {MAX_DEPTH} deep. Flatten the team.")
        self.engines = engines_of(state) | by_name(engines)
        self.hooks = Hooks(plugins)
        self.host: Host | None = None
        if self.hooks.middleware:
            from schemakit.agent.middleware.host import Host

            self.host = Host(self.hooks.middleware)
        self.extra_tools: list[Tool] = [
            *(self.host.tools if self.host else ()),
            *map(as_tool, children),
            *self._tools(),
        ]
        self.schema: type[StateT] = compose(self, state)
        self._store = MemoryStore() if checkpointer is None else open_store(checkpointer)
        self._has_checkpointer = checkpointer is not None
        if needs_parent(self):  # What it inherits is resolved when a parent is built, or when it is run alone.
            own_entries(name, layout_of(self.schema), self.engines, self.main_engine, self.extra_tools)
            self._check(None)
        else:
            _ = self._root

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"

    @property
    def graph(self) -> CompiledGraph:
        """A compiled LangGraph graph. It has a saver only if `checkpointer=` was given."""
        return self._root.graph

    def with_options(self, **changes: Any) -> Self:
        """A new agent like this one, with some of the options of `Agent` or `MultiAgent` replaced."""
        options = self._options()
        if unknown := sorted(changes.keys() - options.keys()):
            raise SchemaError(f"with_options cannot change {unknown[0]!r}. {suggest(unknown[0], options)}")
        twin = copy(self)
        vars(twin).pop("_root", None)
        twin._rebuild(**options | changes)
        return twin

    def run(
        self,
        input: Any,
        *,
        thread: str | None = None,
        context: Any = None,
        checkpoint: str | None = None,
        config: RunnableConfig | None = None,
    ) -> Result[StateT, OutputT]:
        """Run until the agent answers, pauses or is stopped. `checkpoint` forks the thread from that point."""
        return drive(Invocation(self, thread, context, config).starting(input, checkpoint).result(SYNC))

    async def arun(
        self,
        input: Any,
        *,
        thread: str | None = None,
        context: Any = None,
        checkpoint: str | None = None,
        config: RunnableConfig | None = None,
    ) -> Result[StateT, OutputT]:
        return await Invocation(self, thread, context, config).starting(input, checkpoint).result(ASYNC)

    def resume(
        self,
        thread: str,
        answers: Mapping[str, Any] | None = None,
        *,
        context: Any = None,
        config: RunnableConfig | None = None,
    ) -> Result[StateT, OutputT]:
        """Continue a thread after a pause, an error or a crash. `answers` go to pauses by their ids."""
        return drive(Invocation(self, thread, context, config).resuming(answers).result(SYNC))

    async def aresume(
        self,
        thread: str,
        answers: Mapping[str, Any] | None = None,
        *,
        context: Any = None,
        config: RunnableConfig | None = None,
    ) -> Result[StateT, OutputT]:
        return await Invocation(self, thread, context, config).resuming(answers).result(ASYNC)

    def stream(
        self,
        input: Any = None,
        *,
        thread: str | None = None,
        answers: Mapping[str, Any] | None = None,
        context: Any = None,
        checkpoint: str | None = None,
        config: RunnableConfig | None = None,
    ) -> Iterator[Event | Result[StateT, OutputT]]:
        """Yield events, and last the `Result`. With no input it resumes the thread."""
        call = Invocation(self, thread, context, config, streams=True).either(input, checkpoint, answers)
        with call:
            with closing(call.chunks(self.graph.stream)) as chunks:
                for chunk in chunks:
                    yield from call.events(chunk)
            yield from call.ending()

    async def astream(
        self,
        input: Any = None,
        *,
        thread: str | None = None,
        answers: Mapping[str, Any] | None = None,
        context: Any = None,
        checkpoint: str | None = None,
        config: RunnableConfig | None = None,
    ) -> AsyncIterator[Event | Result[StateT, OutputT]]:
        call = Invocation(self, thread, context, config, streams=True).either(input, checkpoint, answers)
        with call:
            async with aclosing(call.chunks(self.graph.astream)) as chunks:
                async for chunk in chunks:
                    for event in call.events(chunk):
                        yield event
            for last in call.ending():
                yield last

    def get_state(self, thread: str, *, child: Names = None, key: Names = None) -> StateT:
        """The thread's state, or a keyed child's memory. For a child of a child, give a sequence of each."""
        return drive(state_of(SYNC, self, thread, child, key))  # type: ignore[no-any-return]

    async def aget_state(self, thread: str, *, child: Names = None, key: Names = None) -> StateT:
        return await state_of(ASYNC, self, thread, child, key)  # type: ignore[no-any-return]

    def history(self, thread: str) -> list[Snapshot[StateT]]:
        """The state after each step, newest first."""
        return drive(history_of(SYNC, self, thread))

    async def ahistory(self, thread: str) -> list[Snapshot[StateT]]:
        return await history_of(ASYNC, self, thread)

    def delete_thread(self, thread: str) -> None:
        """Remove a thread, with its children's memories."""
        drive(self._store.remove(SYNC, thread_key(thread)))

    async def adelete_thread(self, thread: str) -> None:
        await self._store.remove(ASYNC, thread_key(thread))

    def close(self) -> None:
        """Release the connections that the agent opened. A saver that was passed in stays open."""
        self._store.close()

    async def aclose(self) -> None:
        await ASYNC.call(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    # The rest is for schemakit's own use.

    def assembled(self, parent: Assembly | None) -> Assembly:
        assembly = Assembly(self.name, layout_of(self.schema), self.engines, parent, self)
        self._check(assembly)
        return assembly

    def new_graph(self, assembly: Assembly) -> CompiledGraph:
        builder: GraphBuilder[Any] = GraphBuilder(self.schema)
        self._add_nodes(builder, assembly)
        program = builder.new_program(self.program_class)
        program.equip(assembly)
        store = self._store if self._has_checkpointer and assembly.parent is None else None
        graph = builder.compile_program(program, store, {}, name=self.name)
        graph.config = {**assembly.limits, "max_concurrency": MAX_PARALLEL}
        return graph

    def _options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("name", "description", "plugins", "max_steps")}
        return options | {"state": self._state, "checkpointer": self._store if self._has_checkpointer else None}

    def _rebuild(self, **options: Any) -> None:
        """Call schemakit's own constructor, since a subclass's may take anything."""
        raise NotImplementedError

    def _tools(self) -> list[Tool]:
        return []

    def _add_fields(self, composer: SchemaComposer[Any]) -> None:
        raise NotImplementedError

    def _add_nodes(self, builder: GraphBuilder[Any], assembly: Assembly) -> None:
        raise NotImplementedError

    def _check(self, assembly: Assembly | None) -> None:
        for plugin in self.hooks.plugins:
            plugin.check(blueprint_of(self, assembly))

    @cached_property
    def _root(self) -> Assembly:
        return self.assembled(None)
