"""One call of a compiled graph, from reserving its thread to releasing it."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig

from schemakit.graph.caller import Caller
from schemakit.graph.channels import Entry
from schemakit.graph.checkpoints.run_saver import ExitSaver
from schemakit.graph.checkpoints.saver import ThreadSaver
from schemakit.graph.execution.run import Run
from schemakit.graph.hops import hides_steps
from schemakit.graph.streams import reshaper, toward
from schemakit.graph.upstream import DURABILITY, RUN, STREAM, TASK_ID, TRIGGER, Writes, ensure_config
from schemakit.modes import Mode
from schemakit.storage.backends.store import Release, Store
from schemakit.storage.format.records import STATE

if TYPE_CHECKING:
    from schemakit.graph.compiled import CompiledGraph


class Session:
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

    async def reserve(self, mode: Mode, kind: type[ThreadSaver]) -> None:
        saver = self.graph.given_saver(self.merged)
        if isinstance(saver, Store) and (thread := self.configurable.get("thread_id")) is not None:
            self._release = await saver.take(mode, str(thread))
        self.run.use(saver, kind)

    async def start(self, mode: Mode, input: Any, options: dict[str, Any]) -> tuple[Any, Callable[[Any], Any] | None]:
        run, program = self.run, self.graph.program
        input = run.enter(input, options.get("context"))
        durability = options.get("durability") or self.configurable.get(DURABILITY) or program.durability
        await self.reserve(mode, ExitSaver if durability == "exit" and not program.salvage else ThreadSaver)
        if isinstance(run.saver, ExitSaver):
            run.saver.channels = lambda: run.channels
        if run.saver is None:
            run.on_open(run.opened)
        else:
            run.saver.on_open = run.on_open
            run.durability = options["durability"] = durability
            run.saver.hold_lone_writes = program.runs_alone and run.durability == "sync"
            run.entering = True
            if run.caller.direct and durability == "sync":
                run.saver.first_save = Future()
            if run.caller.scratch:
                run.saver.worth_storing = lambda: bool(run.pauses)
        if program.entry and isinstance(input, Entry):
            is_unkept = run.caller.may_hop and (run.saver is None or run.caller.scratch)
            if is_unkept and hides_steps(self.graph, self.merged, options, self.configurable.get(STREAM)):
                run.hops_left = program.step_limit
            if run.caller.direct or run.hops_left:
                input = self._straight_to(program.entry, input)
        if options.get("stream_mode") is None:
            in_task = TASK_ID in self.given.get("configurable", {})
            options["stream_mode"] = "values" if in_task else self.graph.stream_mode
        keys = options.pop("output_keys", None)
        if keys == STATE:  # `invoke` asks for the output.
            keys = program.outputs if len(program.outputs) < len(program.layout.held) else None
        return input, reshaper(program, options, keys, self.configurable.get("checkpoint_ns", "") if run.nested else "")

    def _straight_to(self, node: str, entry: Entry) -> Writes:
        """Give the input as a write to the state and a trigger for the node, which saves LangGraph's step for it."""
        writes = {STATE: entry, TRIGGER + node: None}
        self.runner = copy(self.graph)
        self.runner.input_channels = list(writes)
        return Writes(entry, writes)

    async def end(self, mode: Mode) -> None:
        try:
            if self.run.saver:
                await self.run.saver.flush(mode)
        finally:
            if self._release:
                self._release()
