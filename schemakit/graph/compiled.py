"""The compiled graph: LangGraph's own, with a gate at each way in."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, closing
from types import SimpleNamespace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.errors import ParentCommand
from langgraph.types import StateSnapshot, StateUpdate
from pydantic import TypeAdapter

from schemakit.graph.caller import Caller
from schemakit.graph.checkpoints.cache import WritesCache
from schemakit.graph.checkpoints.codec import Codec
from schemakit.graph.checkpoints.run_saver import UpdateSaver
from schemakit.graph.children.call import without_labels
from schemakit.graph.definition import Program
from schemakit.graph.execution.run import Run
from schemakit.graph.session import Session
from schemakit.graph.snapshots import memory_of, refuse_edit_of_memory, with_tasks_shown
from schemakit.graph.streams import without_live_input
from schemakit.graph.upstream import AS_INPUT, CHECKPOINTER, RUN, Compiled
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.storage.backends.store import Store
from schemakit.storage.backends.targets import open_store
from schemakit.writes.commands import with_all_commands


class Channels(dict[str, Any]):
    """LangGraph's server asks for a field's channel to learn its type."""

    program: Program

    def __missing__(self, name: str) -> Any:
        annotation = self.program.layout.held[name].annotation
        return SimpleNamespace(UpdateType=annotation, ValueType=annotation)


class CompiledGraph(Compiled):
    def __init__(self, *, program: Program, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.program = program
        self._store: Store | None = None

    @property
    def stream_channels_list(self) -> Sequence[str]:
        return list(self.program.layout.held)

    @property
    def InputType(self) -> Any:
        given = self.builder.input_schema
        return self.program.layout.input_model if given is self.program.state else given

    @property
    def OutputType(self) -> Any:
        given = self.builder.output_schema
        return given.output_model() if given is self.program.state else given

    def get_input_jsonschema(self, config: RunnableConfig | None = None) -> dict[str, Any]:
        return TypeAdapter(self.InputType).json_schema()

    def get_output_jsonschema(self, config: RunnableConfig | None = None) -> dict[str, Any]:
        return TypeAdapter(self.OutputType).json_schema()

    def given_saver(self, config: RunnableConfig) -> Any:
        """The graph's own saver is used through a store, which gives each thread one writer at a time."""
        saver = super().given_saver(config)
        if saver is not self.checkpointer or not isinstance(saver, BaseCheckpointSaver) or isinstance(saver, Store):
            return saver
        if self._store is None or self._store.given is not saver:
            self._store = open_store(saver)
        return self._store

    def saver_for(self, saver: Any, config: RunnableConfig) -> Any:
        configurable = config.get("configurable", {})
        run: Run | None = configurable.get(RUN)
        if run is None or run.program is not self.program:
            run = Run(self.program, configurable)
            run.use(saver)
        return run.saver

    def cache_for(self, cache: Any) -> Any:
        return WritesCache(cache, Codec(self.program))

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        return super().invoke(input, config, **_invoking(options))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        return await super().ainvoke(input, config, **_invoking(options))

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        session = Session(self, config, options.pop("caller", None))
        try:
            input, reshape = drive(session.start(SYNC, input, options))
            with closing(Compiled.stream(session.runner, input, session.config, **options)) as chunks:  # type: ignore[type-var]
                for chunk in chunks:
                    yield reshape(chunk) if reshape else chunk
        except ParentCommand as raised:
            raise with_all_commands(raised, session.run.latest_step.to_parent) from None
        finally:
            drive(session.end(SYNC))
        session.run.close()

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        session = Session(self, config, options.pop("caller", None))
        try:
            input, reshape = await session.start(ASYNC, input, options)
            async with aclosing(Compiled.astream(session.runner, input, session.config, **options)) as chunks:  # type: ignore[type-var]
                async for chunk in chunks:
                    yield reshape(chunk) if reshape else chunk
        except ParentCommand as raised:
            raise with_all_commands(raised, session.run.latest_step.to_parent) from None
        finally:
            await session.end(ASYNC)
        session.run.close()

    def astream_events(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        events = super().astream_events(input, config, **options)
        return events if options.get("version") == "v3" else without_live_input(events, self.program)

    def get_state(
        self, config: RunnableConfig, *, subgraphs: bool = False, child: Any = None, key: Any = None
    ) -> StateSnapshot:
        """With `child` and `key`, a keyed child's memory. For a child of a child, give a sequence of each.

        `child` is a node's name, or the graph or agent that was passed to `keyed`.
        """
        if child is None and key is None:
            return super().get_state(config, subgraphs=subgraphs)
        return drive(memory_of(SYNC, self, config, child, key))

    async def aget_state(
        self, config: RunnableConfig, *, subgraphs: bool = False, child: Any = None, key: Any = None
    ) -> StateSnapshot:
        if child is None and key is None:
            return await super().aget_state(config, subgraphs=subgraphs)
        return await memory_of(ASYNC, self, config, child, key)

    async def amended(
        self, mode: Mode, snapshot: StateSnapshot, saved: CheckpointTuple, saver: Any, recurse: bool
    ) -> StateSnapshot:
        return await with_tasks_shown(mode, self, snapshot, saved, saver, recurse) if snapshot.tasks else snapshot

    def get_subgraphs(self, *, namespace: str | None = None, recurse: bool = False) -> Iterator[tuple[str, Any]]:
        return super().get_subgraphs(namespace=namespace and without_labels(namespace), recurse=recurse)

    def bulk_update_state(self, config: RunnableConfig, supersteps: Sequence[Sequence[StateUpdate]]) -> RunnableConfig:
        return drive(self._update(SYNC, config, supersteps))

    async def abulk_update_state(
        self, config: RunnableConfig, supersteps: Sequence[Sequence[StateUpdate]]
    ) -> RunnableConfig:
        return await self._update(ASYNC, config, supersteps)

    async def _update(self, mode: Mode, config: RunnableConfig, supersteps: Sequence[Sequence[Any]]) -> RunnableConfig:
        if not supersteps:
            raise ValueError("No supersteps provided")
        inherited = {key: value for key, value in config.get("configurable", {}).items() if key == CHECKPOINTER}
        if not inherited:
            await refuse_edit_of_memory(mode, self, config)
        for updates in _copies_apart(supersteps):
            session = Session(self, config, None)
            try:
                await session.reserve(mode, UpdateSaver)
                if inherited or not session.configurable.get("checkpoint_ns"):  # Otherwise it is a subgraph's update.
                    entry = session.run.entry
                    updates = [u._replace(values=entry(u.values)) if u.as_node == AS_INPUT else u for u in updates]
                result: RunnableConfig = await mode.method(super(), "bulk_update_state", session.config, [updates])
            finally:
                await session.end(mode)
            config = {**config, "configurable": {**result["configurable"], **inherited}}
        return result


def _invoking(options: dict[str, Any]) -> dict[str, Any]:
    return {"caller": Caller(may_hop=options.get("stream_mode", "values") == "values"), **options}


def _copies_apart(supersteps: Sequence[Sequence[Any]]) -> Iterator[list[StateUpdate]]:
    """LangGraph drops the config between copying a checkpoint and writing to the copy, so each is a step of its own."""
    for step in supersteps:
        updates = [StateUpdate(*update) for update in step]
        values: Any = updates[0].values if len(updates) == 1 and updates[0].as_node == "__copy__" else None
        if values and isinstance(values, list):
            yield [updates[0]._replace(values=None)]
            updates = [StateUpdate(*update) for update in values]
        yield updates
