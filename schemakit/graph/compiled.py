"""The compiled graph: LangGraph's own, with a gate at each way in."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.errors import ParentCommand
from langgraph.types import Command, Send, StateUpdate

from schemakit.graph.channels import Entry
from schemakit.graph.program import Program
from schemakit.graph.run import Caller, Run
from schemakit.graph.storage.cache import WritesCache
from schemakit.graph.storage.checkpoints import Codec
from schemakit.graph.storage.log import STATE
from schemakit.graph.storage.saver import ThreadSaver
from schemakit.graph.storage.stores import Release, Store
from schemakit.graph.streams import reshaper, toward
from schemakit.graph.upstream import (
    AS_INPUT,
    CHECKPOINTER,
    DURABILITY,
    RUN,
    STREAM,
    TASK_ID,
    TRIGGER,
    Compiled,
    ensure_config,
    writes_of,
)
from schemakit.modes import ASYNC, SYNC, Mode, drive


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

    @cached_property
    def direct(self) -> CompiledGraph:
        """The same graph, taking its input as a write to the state and a trigger for the entry node."""
        return self.copy({"input_channels": [STATE, f"{TRIGGER}{self.program.entry}"], "auto_validate": False})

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
        return self.get_input_schema(config).model_json_schema()

    def get_output_jsonschema(self, config: RunnableConfig | None = None) -> dict[str, Any]:
        return self.get_output_schema(config).model_json_schema()

    def saver_for(self, saver: Any, config: RunnableConfig) -> Any:
        configurable = config.get("configurable", {})
        run: Run | None = configurable.get(RUN)
        if run is None or run.program is not self.program:
            run = Run(self.program, configurable)
            run.use(_unwrapped(saver, configurable))
        return run.saver

    def cache_for(self, cache: Any) -> Any:
        return WritesCache(cache, Codec(self.program))

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        session = _Session(self, config, options.pop("caller", None))
        try:
            input, reshape = drive(session.start(SYNC, input, options))
            with closing(Compiled.stream(session.runner, input, session.config, **options)) as chunks:  # type: ignore[type-var]
                for chunk in chunks:
                    yield reshape(chunk) if reshape else chunk
        except ParentCommand as raised:
            raise session.all_parent_commands(raised) from None
        finally:
            drive(session.end(SYNC))

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        session = _Session(self, config, options.pop("caller", None))
        try:
            input, reshape = await session.start(ASYNC, input, options)
            async with aclosing(Compiled.astream(session.runner, input, session.config, **options)) as chunks:  # type: ignore[type-var]
                async for chunk in chunks:
                    yield reshape(chunk) if reshape else chunk
        except ParentCommand as raised:
            raise session.all_parent_commands(raised) from None
        finally:
            await session.end(ASYNC)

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
        for updates in supersteps:
            session = _Session(self, config, None)
            try:
                await session.reserve(mode)
                own = inherited or not session.configurable.get("checkpoint_ns")
                given = [StateUpdate(*update) for update in updates]
                given = [
                    u._replace(values=session.run.entry(u.values)) if own and u.as_node == AS_INPUT else u
                    for u in given
                ]
                result: RunnableConfig = await mode.method(super(), "bulk_update_state", session.config, [given])
            finally:
                await session.end(mode)
            config = {**config, "configurable": {**result["configurable"], **inherited}}
        return result


class _Session:
    """What happens around one call of the graph: the thread is reserved, and the run is set up and wound down."""

    def __init__(self, graph: CompiledGraph, config: RunnableConfig | None, caller: Caller | None) -> None:
        self.graph = self.runner = graph
        self.given = config or {}
        self.merged = ensure_config(graph.config, config)
        self.configurable = self.merged["configurable"]
        self.run = Run(graph.program, self.configurable, caller)
        own: dict[str, Any] = {RUN: self.run}
        if STREAM in self.configurable:
            own[STREAM] = toward(self.configurable[STREAM])
        self.config: RunnableConfig = {**self.given, "configurable": {**self.given.get("configurable", {}), **own}}
        self._release: Release | None = None

    async def reserve(self, mode: Mode) -> None:
        saver = self.graph.given_saver(self.merged)
        if isinstance(saver, Store) and (thread := self.configurable.get("thread_id")) is not None:
            self._release = await saver.take(mode, str(thread))
        self.run.use(_unwrapped(saver, self.configurable))

    async def start(self, mode: Mode, input: Any, options: dict[str, Any]) -> tuple[Any, Callable[[Any], Any] | None]:
        run, program = self.run, self.graph.program
        input = run.enter(input, options.get("context"))
        await self.reserve(mode)
        if run.saver is None:
            run.on_open(run.opened)
        else:
            run.saver.on_open = run.on_open
            run.durability = options.get("durability") or self.configurable.get(DURABILITY) or program.durability
            run.saver.hold_lone_writes = program.runs_alone and run.durability == "sync"
            if run.caller.scratch:
                run.saver.worth_storing = lambda: bool(run.pauses)
            options["durability"] = run.durability
        if run.caller.direct and program.entry and isinstance(input, Entry):
            self.runner, input = self.graph.direct, {STATE: input, TRIGGER + program.entry: None}
            run.entering = run.durability == "sync"
        if options.get("stream_mode") is None:
            options["stream_mode"] = (
                "values" if TASK_ID in self.given.get("configurable", {}) else self.graph.stream_mode
            )
        keys = options.pop("output_keys", None)
        if keys == STATE:  # `invoke` asks for the output.
            keys = program.outputs if len(program.outputs) < len(program.layout.held) else None
        return input, reshaper(program, options, keys, self.configurable.get("checkpoint_ns", "") if run.nested else "")

    async def end(self, mode: Mode) -> None:
        try:
            if self.run.saver:
                await self.run.saver.flush(mode)
        finally:
            if self._release:
                self._release()

    def all_parent_commands(self, raised: ParentCommand) -> ParentCommand:
        """LangGraph passes on one of a step's commands to the parent, and drops the others."""
        found = self.run.latest_step.to_parent
        commands = [command for path in sorted(found) for command in found[path]]
        if len(commands) < 2:
            return raised
        update = [pair for command in commands for pair in writes_of(command)]
        goto = [to for c in commands for to in ([c.goto] if isinstance(c.goto, str | Send) else c.goto)]
        merged: Command[Any] = replace(raised.args[0], update=update, goto=goto)
        return ParentCommand(merged)


def _unwrapped(saver: Any, configurable: dict[str, Any]) -> BaseCheckpointSaver[Any] | None:
    if isinstance(saver, ThreadSaver):
        return saver.inner
    if isinstance(saver, Store):
        return saver.for_thread(str(configurable.get("thread_id")))
    return saver if isinstance(saver, BaseCheckpointSaver) else None
