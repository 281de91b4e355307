"""Reading a graph's threads, and the memories of its keyed children, whose namespaces LangGraph does not know of."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.cache.base import BaseCache
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.constants import START
from langgraph.types import Interrupt, PregelTask, StateSnapshot

from schemakit.errors import StoredStateError, UpdateError, suggest
from schemakit.graph.calls.names import filed_name
from schemakit.graph.checkpoints.answers import answers_at
from schemakit.graph.checkpoints.cache import Writes, WritesCache
from schemakit.graph.checkpoints.codec import Codec
from schemakit.graph.checkpoints.history import Unopened, history_page
from schemakit.graph.checkpoints.memory import Visit, parts_of, pointer_in, unstamped, without_labels
from schemakit.graph.checkpoints.reader import due_nodes, opened
from schemakit.graph.checkpoints.saver import Saver, ThreadSaver
from schemakit.graph.checkpoints.stranger import StrangerSaver
from schemakit.graph.definition import Graph, GraphDefinition, Opened
from schemakit.graph.past_snapshot import PastSnapshot
from schemakit.graph.sends import Envelope
from schemakit.graph.streams import owned, shown_result
from schemakit.graph.threads.threads import Threads, threads_of
from schemakit.graph.upstream import Compiled, Surroundings, finished_in, send_of, with_saver, without_saver
from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.schema.layout import MEMORY, Values
from schemakit.schema.lending.loan import LazyValues
from schemakit.storage.backends.store import Store
from schemakit.storage.backends.targets import open_store
from schemakit.storage.format.records import STATE
from schemakit.writes.step import combine


class StoredStep(NamedTuple):
    """A thread after one step."""

    saved: CheckpointTuple
    values: Callable[[], Values]
    next: list[str]
    pauses: list[Interrupt]
    parent: str | None


class StoredGraph(Compiled):
    """The half of a compiled graph that reads threads."""

    def __init__(self, *, definition: GraphDefinition, **options: Any) -> None:
        super().__init__(**options)
        self.definition = definition
        self._store: Store | None = None
        self._readers: dict[str, Graph] = {}
        """The child that each name was last found to stand for."""

    @property
    def threads(self) -> Threads:
        """The threads of the graph's checkpointer.

        Raises:
            StoredStateError: If it has no checkpointer.
        """
        return threads_of(self.given_saver({"configurable": {}}))

    def given_saver(self, config: RunnableConfig) -> Saver | None:
        """The graph's own saver is used through a store, which gives each thread one writer at a time."""
        saver: Saver | None = super().given_saver(config)
        if saver is not self.checkpointer or not isinstance(saver, BaseCheckpointSaver) or isinstance(saver, Store):
            return saver
        if self._store is None or self._store.given is not saver:
            self._store = open_store(saver)
        return self._store

    def saver_for(self, saver: object, config: RunnableConfig) -> ThreadSaver | None:
        around = Surroundings(config)
        if around.run and around.run.definition is self.definition:
            return around.run.saver  # type: ignore[no-any-return]
        namespace = around.configurable.get("checkpoint_ns")
        kind = StrangerSaver if namespace and not around.saver and self.reads_as_own(namespace) else ThreadSaver
        return kind(saver, Codec(self.definition), around) if isinstance(saver, BaseCheckpointSaver) else None

    def cache_for(self, cache: BaseCache[Writes], config: RunnableConfig) -> WritesCache:
        return WritesCache(cache, Codec(self.definition), Surroundings(config).run.live_in_reach())

    def get_subgraphs(self, *, namespace: str | None = None, recurse: bool = False) -> Iterator[tuple[str, Any]]:
        """List the graphs that this one's nodes run.

        Args:
            namespace: The one subgraph to look for. By default, all.
            recurse: Whether to list their subgraphs too.

        Returns:
            Each one's namespace and graph.
        """
        return super().get_subgraphs(namespace=namespace and without_labels(namespace), recurse=recurse)

    def get_state(
        self, config: RunnableConfig, *, subgraphs: bool = False, child: object = None, key: object = None
    ) -> StateSnapshot:
        """Read a thread's state, or a keyed child's memory.

        Args:
            config: Names the thread, and perhaps a checkpoint.
            subgraphs: Whether each task comes with its subgraph's state.
            child: A node's name, or what was passed to `keyed`. For a child of a child, a sequence.
            key: The key of that child's memory, or a sequence with one for each child.

        Returns:
            LangGraph's `StateSnapshot`.

        Raises:
            StoredStateError: If the thread does not fit the state class, or there is no such memory.
        """
        if child is None and key is None:
            return super().get_state(config, subgraphs=subgraphs)
        return drive(self._memory(SYNC, config, child, key))

    async def aget_state(
        self, config: RunnableConfig, *, subgraphs: bool = False, child: object = None, key: object = None
    ) -> StateSnapshot:
        """The async form of `get_state`."""
        if child is None and key is None:
            return await super().aget_state(config, subgraphs=subgraphs)
        return await self._memory(ASYNC, config, child, key)

    def on_thread(self, store: Store, thread: str, config: RunnableConfig | None = None) -> RunnableConfig:
        """The config for a thread of a store. A task's config that is passed on lends only its callbacks."""
        around = Surroundings(config)
        configurable = {**({} if around.in_task else around.configurable), "thread_id": thread}
        return with_saver({**(config or {}), "configurable": configurable}, store)

    async def values_at(
        self, mode: Mode, config: RunnableConfig, *, unfinished: bool = True, reader: ThreadSaver | None = None
    ) -> Values | None:
        """The values at a checkpoint, with the writes of its `unfinished` step. None if there is no such thread."""
        saver = reader or self.reader(config)
        if (saved := await saver.on_get_tuple(mode, config)) is None or saver.opened is None:
            return None
        values, definition = saver.opened.values, self.definition
        waiting = saver.opened.finished or list(filter(None, [saved.checkpoint["channel_values"].get(START)]))
        return combine(definition.layout, values, waiting, definition.salvage) if waiting and unfinished else values

    async def steps(
        self, mode: Mode, config: RunnableConfig, limit: int | None = None, before: str | None = None
    ) -> list[StoredStep]:
        """Newest first. A checkpoint that holds a run's input repeats the state before it, and is left out."""
        saver = self.reader(config)
        page = await history_page(mode, saver.storage, saver.codec, without_saver(config), limit, before)
        return [self._step(*step) for step in page]

    def _step(self, saved: CheckpointTuple, parent: str | None, is_latest: bool) -> StoredStep:
        due = due_nodes((saved.stored if isinstance(saved, Unopened) else saved).checkpoint["channel_values"].items())
        if isinstance(saved, Unopened):
            return StoredStep(saved, lambda: saved.open().checkpoint["channel_values"][STATE], due, [], parent)
        now = opened(self.definition, saved)[1] if is_latest else Opened(saved.checkpoint["channel_values"][STATE])
        return StoredStep(saved, lambda: now.values, due, now.unanswered, parent)

    async def locate(
        self, mode: Mode, config: RunnableConfig, children: object, keys: object
    ) -> tuple[Graph, RunnableConfig]:
        """Follow the pointers down from the checkpoint that `config` names. Gives the child, and where it is stored."""
        graph: Graph = self
        thread, saver = str(config["configurable"]["thread_id"]), self.reader(config)
        where = {"checkpoint_ns": ""} | config["configurable"] | {"thread_id": thread}
        config = with_saver({"configurable": where}, saver)
        for child, key in levels(children, keys):
            if child is None or not isinstance(graph, StoredGraph):
                raise UpdateError("key= reads a child's memory, so it needs child= too, of a schemakit graph.")
            is_past = graph is self and bool(config["configurable"].get("checkpoint_id"))
            values = await graph.values_at(mode, config, unfinished=not is_past)
            name, graph = self.child_of(graph, values, child, key)
            namespace, checkpoint = pointer_to(values, thread, name, key)
            where = {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": checkpoint}
            config = with_saver({"configurable": where}, saver)
        return graph, config

    def child_of(self, parent: "StoredGraph", values: Values | None, child: object, key: object) -> tuple[str, Graph]:
        """The name under which a parent has filed a child's memory for a key, and the graph that reads it."""
        definition = parent.definition
        name, graph = definition.find_child(child)
        if graph.name in definition.default_names and name == definition.name_of(graph):
            name, _ = filed_name(definition, values or {}, graph, str(key))
        self._readers[name] = graph
        return name, graph

    def reader_of(self, parent: "StoredGraph", name: str) -> Graph:
        """The child whose memories a parent has filed under a name."""
        definition = parent.definition
        called = {definition.name_of(graph): graph for graph in definition.called}
        try:
            return definition.find_child(name)[1]
        except StoredStateError:
            if graph := called.get(name) or self._readers.get(name):
                return graph
        raise UpdateError(f"the graph does not know the child {name!r}, so editing its memory needs child= and key=.")

    async def amended(
        self, mode: Mode, snapshot: StateSnapshot, saved: CheckpointTuple, saver: ThreadSaver, recurse: bool, live: bool
    ) -> StateSnapshot:
        """Each task's result as a dict of fields, and its `state` where a keyed child keeps it.

        A `live` snapshot, unlike one of the history, lists only the pauses that still wait for an answer.
        """
        if isinstance(saved, Unopened):
            outline = snapshot._replace(metadata=unstamped(saved.metadata))
            return PastSnapshot.of(outline, lambda: self.past_snapshot(saved.open(), saver))
        tasks, finished = [], finished_in(saved.pending_writes or []) if snapshot.tasks else ()
        for task in snapshot.tasks:
            if task.id in finished:
                task = task._replace(result=shown_result(self.definition, task.name, task.result, owned) or {})
            if task.state and (visit := self._visit(task, saved)):
                task = task._replace(state={"configurable": visit.where})
                if recurse:
                    at = visit.goes_on_from(await visit.progress(mode, saver.storage))
                    config = with_saver({"configurable": visit.where | ({"checkpoint_id": at} if at else {})}, saver)
                    task = task._replace(state=await _snapshot(mode, self.nodes[task.name].subgraphs[0], config))
            tasks.append(task)
        values = snapshot.values.resolved(owned) if isinstance(snapshot.values, LazyValues) else snapshot.values
        snapshot = snapshot._replace(
            values=values, tasks=tuple(tasks), metadata=snapshot.metadata and unstamped(snapshot.metadata)
        )
        answers = answers_at(saved.pending_writes or ()) if live and snapshot.interrupts else {}
        return _unanswered(snapshot, answers) if answers else snapshot

    def reader(self, config: RunnableConfig) -> ThreadSaver:
        if (saver := self.given_saver(config)) is None:
            raise StoredStateError("the graph has no checkpointer, so its children have no lasting memory.")
        return ThreadSaver(saver, Codec(self.definition), Surroundings(config))

    async def _memory(self, mode: Mode, config: RunnableConfig, child: object, key: object) -> StateSnapshot:
        return await _snapshot(mode, *await self.locate(mode, self.merged(config), child, key))

    def _visit(self, task: PregelTask, saved: CheckpointTuple) -> Visit | None:
        where, node = saved.config["configurable"], self.definition.subgraphs.get(task.name)
        sent = getattr(send_of(task, saved), "arg", None)
        if not (key := (node and node.key) or (isinstance(sent, Envelope) and sent.key)):
            return None
        values, graph = saved.checkpoint["channel_values"][STATE], self.nodes[task.name].subgraphs[0]
        if not node and graph.checkpointer is False:  # type: ignore[attr-defined]
            return None
        child = task.name if node else self.child_of(self, values, graph, key)[0]
        namespace = "|".join(filter(None, [where.get("checkpoint_ns"), f"{task.name}:{task.id}"]))
        return Visit.of(values, where["thread_id"], namespace, child, key)


def pointer_to(values: Values | None, thread: str, child: str, key: object) -> tuple[str, str]:
    if values is None:
        raise StoredStateError(f"there is no thread {thread!r}, and so no memory of {child!r}.")
    if pointer := pointer_in(values, child, "" if key is None else str(key)):
        return pointer
    keys = [found for owner, found in map(parts_of, values.get(MEMORY.name) or ()) if owner == child and found]
    if keys and key is None:
        raise UpdateError(f"{child!r} has a memory for each key, so reading one needs key=.")
    advice = suggest(str(key), keys) if keys else "A child has one once a call of it has ended, if the call had a key."
    raise StoredStateError(f"thread {thread!r} has no memory of {child!r} for the key {key!r}. {advice}")


def _unanswered(snapshot: StateSnapshot, answers: Values) -> StateSnapshot:
    """The thread holds the answers to its children's pauses too."""

    def waiting(pauses: Sequence[Interrupt]) -> tuple[Interrupt, ...]:
        return tuple(pause for pause in pauses if pause.id not in answers)

    tasks = []
    for task in snapshot.tasks:
        child = _unanswered(task.state, answers) if isinstance(task.state, StateSnapshot) else task.state
        tasks.append(task._replace(interrupts=waiting(task.interrupts), state=child))
    return snapshot._replace(tasks=tuple(tasks), interrupts=waiting(snapshot.interrupts))


async def _snapshot(mode: Mode, child: object, config: RunnableConfig) -> StateSnapshot:
    snapshot: StateSnapshot = await mode.method(child, "get_state", config, subgraphs=True)
    return snapshot._replace(config=without_saver(snapshot.config))  # A saver may give back the config it was given.


def levels(children: object, keys: object) -> Iterator[tuple[object, object]]:
    """Each child with its key, outermost first."""
    return zip_longest(_several(children), _several(keys))


def _several(given: object) -> Sequence[object]:
    return () if given is None else given if isinstance(given, list | tuple) else (given,)
