"""The compiled graph: LangGraph's own, with a gate at each way in."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from time import monotonic
from types import SimpleNamespace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import ParentCommand
from langgraph.runtime import RunControl
from langgraph.types import StateUpdate
from pydantic import TypeAdapter

from schemakit.errors import UpdateError
from schemakit.graph.calls.seat import Seat
from schemakit.graph.checkpoints.memory import without_labels
from schemakit.graph.child_edit import at_latest, continues_thread
from schemakit.graph.delivery import Delivery
from schemakit.graph.edits import MemoryEdit, Supersteps
from schemakit.graph.execution.run import GraphRun
from schemakit.graph.execution.task import Task
from schemakit.graph.pacing import WIDE, paced
from schemakit.graph.snapshots import StoredGraph, levels
from schemakit.graph.step_edit import edit_within_step
from schemakit.graph.streams import ScreenedEvents, StreamView, owned, reshaper
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.schema.layout import Layout, Values
from schemakit.schema.state import StateSchema
from schemakit.storage.format.records import STATE

_COORDINATES = ("thread_id", "checkpoint_ns", "checkpoint_id")
NewRun = Callable[[Task | None], GraphRun]
"""Makes a run, given the task that calls the graph."""


class Channels(dict[str, object]):
    """A graph's channels. LangGraph's server asks for a field's channel to learn its type."""

    def __init__(self, channels: Mapping[str, object], layout: Layout) -> None:
        super().__init__(channels)
        self.layout = layout

    def __missing__(self, name: str) -> object:
        spec = self.layout.held[name]
        return spec.channel or SimpleNamespace(UpdateType=spec.annotation, ValueType=spec.annotation)


class CompiledGraph(StoredGraph, ScreenedEvents):
    """A graph that is ready to run, as `StateGraph.compile` and `agent.graph` give it.

    It is a LangGraph `CompiledStateGraph`, and the methods that are not described here are LangGraph's own.
    """

    def __init__(self, *, new_run: NewRun, **options: Any) -> None:
        super().__init__(**options)
        self.new_run = new_run

    @property
    def stream_channels_list(self) -> Sequence[str]:
        return list(self.definition.layout.held)

    @property
    def InputType(self) -> type:
        """The class of a run's input."""
        given = self.builder.input_schema
        return (
            self.definition.input_model if given is self.definition.state and issubclass(given, StateSchema) else given
        )

    @property
    def OutputType(self) -> type:
        """The class of a run's output."""
        given = self.builder.output_schema
        return given.output_model() if given is self.definition.state and issubclass(given, StateSchema) else given

    def get_input_jsonschema(self, config: RunnableConfig | None = None) -> Values:
        """Describe a run's input.

        Args:
            config: A LangChain config.

        Returns:
            A JSON schema.
        """
        is_plain = self.definition.layout.is_plain
        return super().get_input_jsonschema(config) if is_plain else TypeAdapter(self.InputType).json_schema()

    def get_output_jsonschema(self, config: RunnableConfig | None = None) -> Values:
        """Describe a run's output.

        Args:
            config: A LangChain config.

        Returns:
            A JSON schema.
        """
        is_plain = self.definition.layout.is_plain
        return super().get_output_jsonschema(config) if is_plain else TypeAdapter(self.OutputType).json_schema()

    def invoke(self, input: object, config: RunnableConfig | None = None, **options: Any) -> Any:
        """Run the graph until it ends or pauses.

        Args:
            input: The fields to write, a `Command`, or None to continue the thread.
            config: A LangChain config. With a checkpointer it needs `{"configurable": {"thread_id": ...}}`.
            **options: LangGraph's options, such as `durability`. `context` has the values of `Live` fields.

        Returns:
            The output fields, with `__interrupt__` if the run paused.

        Raises:
            UpdateError: If the input or a node's write is invalid.
            ThreadBusy: If another run has the thread.
            StoredStateError: If the stored thread does not fit the state class.
        """
        return super().invoke(input, config, **_for_result(options))

    async def ainvoke(self, input: object, config: RunnableConfig | None = None, **options: Any) -> Any:
        """The async form of `invoke`."""
        return await super().ainvoke(input, config, **_for_result(options))

    def stream(self, input: object, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        """Run the graph, and yield its progress. It raises what `invoke` does.

        Args:
            input: As for `invoke`.
            config: As for `invoke`.
            **options: LangGraph's options, such as `stream_mode`, `subgraphs` and `context`.

        Yields:
            LangGraph's chunks for the stream mode.
        """
        with Seat(SYNC) as seat:
            run, own, merged = drive(self._seated(seat, input, config, options.pop("run", None)))
            with run.hold:
                try:
                    input, reshape = drive(self._start(SYNC, run, input, config, merged, options))
                    with closing(super().stream(input, own, **options)) as chunks:  # type: ignore[type-var]
                        asked = monotonic()
                        for chunk in chunks:
                            seat.call.unread_since = given = monotonic()
                            yield reshape(chunk) if reshape else chunk
                            seat.call.unread_since = None
                            if run.latest_step.sends_left >= WIDE:
                                asked = drive(paced(SYNC, run.latest_step, asked, given))
                except ParentCommand as raised:
                    raise run.for_parent(raised) from None
                finally:
                    drive(run.end(SYNC))
        run.close()

    async def astream(self, input: object, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        """The async form of `stream`."""
        async with Seat(ASYNC) as seat:
            run, own, merged = await self._seated(seat, input, config, options.pop("run", None))
            try:
                input, reshape = await self._start(ASYNC, run, input, config, merged, options)
                async with aclosing(super().astream(input, own, **options)) as chunks:  # type: ignore[type-var]
                    asked = monotonic()
                    async for chunk in chunks:
                        seat.call.unread_since = given = monotonic()
                        try:
                            yield reshape(chunk) if reshape else chunk
                        except GeneratorExit as closed:  # No task may have started yet, to hear it from the loop.
                            run.note_exit(closed)
                            raise
                        seat.call.unread_since = None
                        if run.latest_step.sends_left >= WIDE:
                            asked = await paced(ASYNC, run.latest_step, asked, given)
            except ParentCommand as raised:
                raise run.for_parent(raised) from None
            finally:
                await run.end(ASYNC)
        run.close()

    def update_state(
        self,
        config: RunnableConfig,
        values: object,
        as_node: str | None = None,
        task_id: str | None = None,
        *,
        child: object = None,
        key: object = None,
    ) -> RunnableConfig:
        """Write fields of a thread or of a keyed child's memory, validated and through their reducers.

        Args:
            config: Names the thread, and perhaps a checkpoint to fork from.
            values: The writes, by field.
            as_node: The node that the writes count as coming from, which decides what runs next.
            task_id: The task that they count as coming from.
            child: With `key`, the child whose memory to edit, as `get_state` takes it.
            key: The key of that memory.

        Returns:
            The config of the checkpoint that has the edit.

        Raises:
            UpdateError: If a write is invalid.
            ThreadBusy: If the thread is running.
        """
        return drive(self._update(SYNC, config, [[StateUpdate(values, as_node, task_id)]], child, key))  # type: ignore[arg-type]

    async def aupdate_state(
        self,
        config: RunnableConfig,
        values: object,
        as_node: str | None = None,
        task_id: str | None = None,
        *,
        child: object = None,
        key: object = None,
    ) -> RunnableConfig:
        """The async form of `update_state`."""
        return await self._update(ASYNC, config, [[StateUpdate(values, as_node, task_id)]], child, key)  # type: ignore[arg-type]

    def bulk_update_state(self, config: RunnableConfig, supersteps: Supersteps) -> RunnableConfig:
        """Apply several steps of updates to a thread. It raises what `update_state` does.

        Args:
            config: Names the thread.
            supersteps: For each step, its `StateUpdate`s.

        Returns:
            The config of the last checkpoint.
        """
        return drive(self._update(SYNC, config, supersteps))

    async def abulk_update_state(self, config: RunnableConfig, supersteps: Supersteps) -> RunnableConfig:
        """The async form of `bulk_update_state`."""
        return await self._update(ASYNC, config, supersteps)

    async def _seated(
        self, seat: Seat, input: object, config: RunnableConfig | None, run: GraphRun | None
    ) -> tuple[GraphRun, RunnableConfig, RunnableConfig]:
        """As `_attached`, after a graph that a task's own code invokes has been given its place in that task."""
        around = self.surroundings(merged := self.merged(config))
        if (around.needs_seat or around.needs_plain_seat) and self.checkpointer is not False:
            whole: RunnableConfig = {**(config or {}), "configurable": around.configurable}
            if around.in_own_task:
                key = None if run else around.task.key  # An agent's `run` has a memory only through `keyed`.
                config = await seat.take_unasked(around.task, whole, self, self.definition, input, key)
            else:
                config = await seat.take_in_plain(whole, self, self.definition, input)
            merged = {**merged, "configurable": config["configurable"]}
        elif not around.in_task and await continues_thread(seat.mode, self, input, merged):
            config, merged = at_latest(config or {}), at_latest(merged)
        return self._attached(config, merged, run)

    def _attached(
        self, config: RunnableConfig | None, merged: RunnableConfig, run: GraphRun | None = None
    ) -> tuple[GraphRun, RunnableConfig, RunnableConfig]:
        """The run of a call, the config that LangGraph is given for it, and all that is configured."""
        if merged["configurable"].keys().isdisjoint(_COORDINATES) and self.given_saver(merged):
            raise ValueError(
                f"Checkpointer requires one or more of the following 'configurable' keys: {', '.join(_COORDINATES)}. "
                "Pass config={'configurable': {'thread_id': ...}}."
            )
        run = run or self.new_run(around.task if (around := self.surroundings(merged)).in_task else None)
        return run, run.attach(config, merged), merged

    async def _start(
        self,
        mode: Mode,
        run: GraphRun,
        input: object,
        given: RunnableConfig | None,
        merged: RunnableConfig,
        options: Values,
    ) -> tuple[object, Callable[[object], object] | None]:
        """The input for LangGraph, and what to do to each chunk. It settles the `options`."""
        definition, input = self.definition, run.enter(input, options.get("context"))
        await run.reserve(mode, self.given_saver(merged), options.get("durability"))
        if run.saver:
            options["durability"] = run.durability
        if input is not None and (delivery := Delivery.of(mode, run)):
            input = run.narrow(await delivery.remainder(input))
        if not (run.around.in_task or run.around.has_control or options.get("control")):
            run.control = options["control"] = RunControl()
        if options.get("stream_mode") is None:
            options["stream_mode"] = "values" if self.surroundings(given).in_task else self.stream_mode
        keys = options.pop("output_keys", None)
        if keys == STATE:  # `invoke` asks for the output.
            keys = definition.outputs if len(definition.outputs) < len(definition.layout.held) else None
        namespace = merged["configurable"].get("checkpoint_ns", "") if run.around.in_task else ""
        return input, reshaper(StreamView(definition, options.pop("lend", None)), options, keys, namespace, run.marks)

    async def _update(
        self, mode: Mode, config: RunnableConfig, supersteps: Supersteps, child: object = None, key: object = None
    ) -> RunnableConfig:
        if not supersteps:
            raise ValueError("No supersteps provided")
        inherited, namespace = (
            self.surroundings(config).saver,
            config.get("configurable", {}).get("checkpoint_ns") or "",
        )
        if child is not None or key is not None or (not inherited and namespace != without_labels(namespace)):
            if edited := await self._edit_memory(mode, config, supersteps, list(levels(child, key))):
                return edited
            if not (await mode.method(self, "get_state", config)).tasks:  # A first call that is paused has no pointer.
                raise UpdateError("the thread no longer leads to this memory, so no call would see an edit of it.")
        for updates in _copies_apart(supersteps):
            run, own, merged = self._attached(config, self.merged(config))
            with run.hold:
                try:
                    await run.reserve(mode, self.given_saver(merged), edits=True)
                    within = None
                    if inherited or not namespace:  # Otherwise it is a subgraph's update.
                        within = (
                            await edit_within_step(mode, self, run, merged, *updates) if len(updates) == 1 else None
                        )
                        updates = [
                            u._replace(values=run.as_input(u.values)) if self.is_input(u) else u for u in updates
                        ]
                    result: RunnableConfig = within or await mode.method(super(), "bulk_update_state", own, [updates])
                finally:
                    await run.end(mode)
            config = {**config, "configurable": result["configurable"]}
            config = self.with_saver(config, inherited) if inherited else config
        return result

    async def _edit_memory(
        self, mode: Mode, config: RunnableConfig, supersteps: Supersteps, path: list[tuple[object, object]]
    ) -> RunnableConfig | None:
        """Edit the memory at the end of a `path` of children and keys, or else the one that the config names."""
        run, _, merged = self._attached(config, self.merged(config))
        where, saver = merged["configurable"], self.reader(merged)
        thread = {name: value for name, value in where.items() if not name.startswith("checkpoint_")}
        edit = MemoryEdit(mode, self, {"configurable": where if path else thread}, saver)
        with run.hold:
            try:
                await run.reserve(mode, self.given_saver(merged), edits=True)
                for child, key in path:
                    await edit.descend(child, key)
                if not path and not await edit.descend_to(where["checkpoint_ns"], where.get("checkpoint_id")):
                    return None
                memory, checkpoint = await edit.apply(supersteps)
            finally:
                await run.end(mode)
        own = {"thread_id": where["thread_id"], "checkpoint_ns": where.get("checkpoint_ns", "")}
        return {"configurable": own | ({"checkpoint_id": checkpoint} if checkpoint else {})} if path else memory


def _for_result(options: Values) -> Values:
    """Only the last values are returned, once the run is over, so no chunk needs a deep copy."""
    return {"lend": owned, **options} if options.get("stream_mode", "values") == "values" else options


def _copies_apart(supersteps: Supersteps) -> Iterator[list[StateUpdate]]:
    """LangGraph drops the config between copying a checkpoint and writing to the copy, so each is a step of its own."""
    for step in supersteps:
        updates = [StateUpdate(*update) for update in step]
        values: object = updates[0].values if len(updates) == 1 and updates[0].as_node == "__copy__" else None
        if values and isinstance(values, list):
            yield [updates[0]._replace(values=None)]
            updates = [StateUpdate(*update) for update in values]
        yield updates
