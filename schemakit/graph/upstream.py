"""Every private name of LangGraph that schemakit relies on, behind operations. tests/graph/test_upstream.py pins each.

Those that only save time do nothing when their names are gone.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal import _constants as keys
from langgraph._internal._config import ensure_config, recast_checkpoint_ns
from langgraph._internal._runnable import RunnableCallable, RunnableSeq
from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel, LastValue
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple, PendingWrite
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.errors import _mark_invalid_resume
from langgraph.graph.state import CompiledStateGraph, StateGraph
from langgraph.pregel import _loop, main
from langgraph.pregel._algo import task_path_str
from langgraph.pregel._messages import ensure_message_ids
from langgraph.pregel._read import PregelNode
from langgraph.pregel._task_status import read_task_statuses
from langgraph.pregel._write import ChannelWrite
from langgraph.pregel.protocol import StreamProtocol
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.types import Interrupt, PregelTask, Send, StateSnapshot, StateUpdate, _interrupt_id

from schemakit.modes import ASYNC, SYNC, Mode, drive
from schemakit.storage.clock import id_after

Configurable = Mapping[str, Any]
Write = tuple[str, Any]

# LangGraph keeps config keys with this prefix out of its streams and its checkpoints' metadata.
_RUN = "__pregel_schemakit_run"
_TASK = "__pregel_schemakit_task"
_LISTENER = "__pregel_schemakit_listener"
_AFTER = "__schemakit_after__"
STAMP = "__pregel_schemakit_stamp"


def configured(config: RunnableConfig, more: Configurable) -> RunnableConfig:
    return {**config, "configurable": {**config.get("configurable", {}), **more}}


@dataclass(frozen=True)
class _Seated:
    """Stands in for a task's count of its calls, to give one call the number that was chosen for it."""

    number: int

    def __call__(self) -> int:
        return self.number


class Surroundings:
    """What a config says about the task, if any, that a graph is called from."""

    __slots__ = ("configurable", "context", "durability", "in_task", "run", "saver", "task")

    def __init__(self, config: RunnableConfig | None) -> None:
        self.configurable = found = (config or {}).get("configurable", {})
        self.in_task = keys.CONFIG_KEY_TASK_ID in found
        self.run: Any = found.get(_RUN)
        self.task: Any = found.get(_TASK)
        """The nearest run and task of schemakit's."""
        self.saver = found.get(keys.CONFIG_KEY_CHECKPOINTER)
        self.durability: str | None = found.get(keys.CONFIG_KEY_DURABILITY)
        self.context = getattr(found.get(keys.CONFIG_KEY_RUNTIME), "context", None)

    @property
    def has_control(self) -> bool:
        """Whether a caller has brought a `RunControl`, which other runs may share."""
        return getattr(self.configurable.get(keys.CONFIG_KEY_RUNTIME), "control", None) is not None

    @property
    def resumes_strictly(self) -> bool:
        """Whether LangGraph itself refuses an answer that no pause waits for, with an error that its server knows."""
        return bool(self.configurable.get(keys.CONFIG_KEY_STRICT_RESUME))

    @property
    def in_own_task(self) -> bool:
        """Whether the innermost task is `task`, and not one of a plain LangGraph graph inside it."""
        return self.task is not None and self.task.id == self.configurable.get(keys.CONFIG_KEY_TASK_ID)

    @property
    def needs_seat(self) -> bool:
        """Whether `task` itself invokes the graph, on its own saved thread, and has not chosen a namespace for it."""
        if not self.in_own_task or self.saver is None or self.saver is not self.task.run.saver:
            return False
        found = self.configurable
        is_here = str(found.get("thread_id")) == self.task.run.thread and not found.get("checkpoint_id")
        is_here &= found.get("checkpoint_ns") == self.task.context.namespace_of_call(0, lasting=False)
        return is_here and self._is_unseated

    @property
    def needs_plain_seat(self) -> bool:
        """The same for a task of a plain LangGraph graph."""
        found = self.configurable
        if not self.in_task or self.in_own_task or not self.saver or keys.CONFIG_KEY_READ not in found:
            return False
        is_here = found.get("checkpoint_ns", "").endswith(found[keys.CONFIG_KEY_TASK_ID])
        return is_here and "thread_id" in found and not found.get("checkpoint_id") and self._is_unseated

    @property
    def _is_unseated(self) -> bool:
        counter = getattr(self.configurable.get(keys.CONFIG_KEY_SCRATCHPAD), "subgraph_counter", None)
        return counter is not None and not isinstance(counter, _Seated)

    def with_store(self, config: RunnableConfig, store: BaseStore | None) -> RunnableConfig:
        """LangGraph gives a child its parent's store in place of its own, even if the parent has none."""
        if store is None or not isinstance(runtime := self.configurable.get(keys.CONFIG_KEY_RUNTIME), Runtime):
            return config
        return configured(config, {keys.CONFIG_KEY_RUNTIME: runtime.override(store=store)})

    def foreign_keys(self) -> set[str]:
        """What a plain LangGraph graph may have given this task: its fields, or the keys of a `Send`'s argument."""
        if not self.in_task or keys.CONFIG_KEY_READ not in self.configurable or self.in_own_task:
            return set()
        _, channels, managed, task = self.configurable[keys.CONFIG_KEY_READ].args
        is_send = task.path[0] == keys.PUSH and isinstance(task.path[1], int)
        sent = channels[keys.TASKS].checkpoint()[task.path[1] :][:1] if is_send else ()  # Gone once its step is over.
        return {*channels, *managed, *(key for send in sent if isinstance(send.arg, Mapping) for key in send.arg)}

    @staticmethod
    def with_answers(config: RunnableConfig, by_id: Mapping[str, object]) -> RunnableConfig:
        """A config whose tasks find these answers, with no `Command`. They may be added once the thread is read."""
        return configured(config, {keys.CONFIG_KEY_RESUME_MAP: by_id})

    @staticmethod
    def with_listener(config: RunnableConfig, listener: object) -> RunnableConfig:
        """A config that carries a callback to all that runs under it, and does not count as observed for that."""
        return configured(config, {_LISTENER: listener})

    @property
    def listener(self) -> Any:
        return self.configurable.get(_LISTENER)

    def for_run(self, config: RunnableConfig, run: object, show: Callable[[str, Any], Any]) -> RunnableConfig:
        """The config of a run. A chunk on its way to a parent's stream passes through `show`, with its mode."""
        more: dict[str, object] = {_RUN: run}
        if parent := self.configurable.get(keys.CONFIG_KEY_STREAM):
            more[keys.CONFIG_KEY_STREAM] = StreamProtocol(lambda it: parent((*it[:2], show(*it[1:]))), parent.modes)
        return configured(config, more)


def with_message_ids(name: str, channel: object, value: object, held: object, run_id: Any) -> object:
    """A write with the ids that LangGraph gives its messages. Those in a run's input come from its `run_id`, if any."""
    writes, saved = [(name, value)], {name: LastValue[object](object).from_checkpoint(held)} if run_id else None
    ensure_message_ids({name: channel}, writes, input_run_id=run_id, saved=saved)
    return writes[0][1]


def with_saver(config: RunnableConfig, saver: object) -> RunnableConfig:
    """The config with a saver that goes before the graph's own, as a parent's does."""
    return configured(config, {keys.CONFIG_KEY_CHECKPOINTER: saver})


def without_saver(config: RunnableConfig) -> RunnableConfig:
    kept = {key: value for key, value in config["configurable"].items() if key != keys.CONFIG_KEY_CHECKPOINTER}
    return {**config, "configurable": kept}


class TaskContext:
    """LangGraph's side of a task: its channels, its writes, and its place in the step."""

    __slots__ = ("_found", "channels", "id", "path", "writes")

    def __init__(self, configurable: Configurable) -> None:
        _, channels, _, task = configurable[keys.CONFIG_KEY_READ].args
        self._found = configurable
        self.id: str = configurable[keys.CONFIG_KEY_TASK_ID]
        self.channels: Mapping[str, Any] = channels
        self.writes: deque[Write] = task.writes
        self.path: tuple[Any, ...] = task.path

    @property
    def identity(self) -> object:
        """An object that each of the task's configs holds, and that lives no longer than they do."""
        return self._found[keys.CONFIG_KEY_READ]

    @property
    def was_sent(self) -> bool:
        return bool(self.path[0] == keys.PUSH)

    @property
    def stored_path(self) -> str:
        return task_path_str(self.path)

    @property
    def runtime(self) -> Runtime[Any]:
        return self._found[keys.CONFIG_KEY_RUNTIME]  # type: ignore[no-any-return]

    @property
    def node(self) -> str:
        return without_task_ids(self._found["checkpoint_ns"]).rpartition("|")[2]

    @property
    def is_resuming(self) -> bool:
        """Whether LangGraph would have a child continue. So it would in a retry, and in every step of a resumed run."""
        return bool(self._found.get(keys.CONFIG_KEY_RESUMING))

    @property
    def is_retry(self) -> bool:
        return (info := self.runtime.execution_info) is not None and info.node_attempt > 1

    def replays(self, namespace: str) -> bool:
        """Whether time travel decides which checkpoint a child opens."""
        addressed = self._found.get(keys.CONFIG_KEY_CHECKPOINT_MAP, ())
        return bool(self._found.get(keys.CONFIG_KEY_REPLAY_STATE)) or namespace in addressed

    def next_call(self) -> int:
        """Count a call of a child, as each of LangGraph's own graphs does when it starts."""
        return int(self._found[keys.CONFIG_KEY_SCRATCHPAD].subgraph_counter())

    def namespace_of_call(self, number: int, *, lasting: bool) -> str:
        """Where LangGraph stores a child. A `lasting` one has `checkpointer=True`."""
        parts = [part.partition(":")[0] if lasting else part for part in self._found["checkpoint_ns"].split("|")]
        return "|".join([*parts, str(number)] if number else parts)

    def write(self, writes: Sequence[Write]) -> bool:
        """Hand writes to LangGraph. False if it dropped them, as it does once the attempt has timed out."""
        self._found[keys.CONFIG_KEY_SEND](writes)
        return bool(writes and self.writes) and self.writes[-1] is writes[-1]

    def read_fresh(self, channel: str) -> Any:
        """A channel's value with the task's own writes applied."""
        return self._found[keys.CONFIG_KEY_READ](channel, True)

    def managed(self, kind: Any) -> object:
        return kind.get(self._found[keys.CONFIG_KEY_SCRATCHPAD])

    @staticmethod
    def for_node(config: RunnableConfig, task: object, write: object, read: object, state: object) -> RunnableConfig:
        """The config of a node whose reads and writes go through these functions."""
        doors = {keys.CONFIG_KEY_SEND: write, keys.CONFIG_KEY_READ: read, keys.CONFIG_KEY_READ_STATE: state}
        return configured(config, {_TASK: task, **doors})

    @staticmethod
    def with_stream_writer(config: RunnableConfig, writer: Callable[[object], None]) -> RunnableConfig:
        runtime = config["configurable"][keys.CONFIG_KEY_RUNTIME]
        return configured(config, {keys.CONFIG_KEY_RUNTIME: runtime.override(stream_writer=writer)})

    @staticmethod
    def for_child(
        config: RunnableConfig, where: Configurable, *, resuming: bool | None, number: int = 0
    ) -> RunnableConfig:
        """A config that keeps a child in the namespace and `number` that it is given, whichever child starts first.

        If it is known whether the child is `resuming`, it also stops the child from guessing that from its parent.
        """
        scratchpad = replace(config["configurable"][keys.CONFIG_KEY_SCRATCHPAD], subgraph_counter=_Seated(number))
        told = {} if resuming is None else {keys.CONFIG_KEY_RESUMING: resuming, keys.CONFIG_KEY_REPLAY_STATE: None}
        return configured(config, {**where, keys.CONFIG_KEY_SCRATCHPAD: scratchpad, **told})

    @staticmethod
    def storing_each_step(config: RunnableConfig) -> RunnableConfig:
        """With `durability="exit"` a child that ends stores nothing, and would ask again what it has been told."""
        return configured(config, {keys.CONFIG_KEY_DURABILITY: "sync"})

    @property
    def answers(self) -> Mapping[str, object]:
        """Those that the run was given by the ids of their pauses."""
        return self._found.get(keys.CONFIG_KEY_RESUME_MAP) or {}

    def take_bare_answer(self) -> object:
        """The answer that the run was given with no id, if no pause has taken it yet."""
        return self._found[keys.CONFIG_KEY_SCRATCHPAD].get_null_resume(True)

    def drop_replayed_answer(self) -> None:
        """LangGraph gives the answer to a task's first question to a later one, if that has no answer of its own."""
        if given := self._found.get(keys.CONFIG_KEY_RESUME_MAP):
            answers = self._found[keys.CONFIG_KEY_SCRATCHPAD].resume
            asked = [_interrupt_id(self._found["checkpoint_ns"], at) for at in range(len(answers))]
            if len(asked) > 1 and asked[0] in given and asked[-1] not in given:
                answers.pop()

    @property
    def last_answered(self) -> str | None:
        """The id of the last pause that the task has an answer to."""
        count = len(self._found[keys.CONFIG_KEY_SCRATCHPAD].resume)
        return _interrupt_id(self._found["checkpoint_ns"], count - 1) if count else None

    def take_back_answer(self) -> None:
        """LangGraph stores a task's answers with its error, and would give it the last one again."""
        self.write([(keys.RESUME, self._found[keys.CONFIG_KEY_SCRATCHPAD].resume[:-1])])

    def place_of(self, config: RunnableConfig | None) -> list[object] | None:
        """Where code runs within this task, by steps and paths, since the ids of inner tasks may be new in each run.

        None in a graph that is saved on a thread of its own.
        """
        inner, places = Surroundings(config), {}
        if inner.saver and str(inner.configurable.get("thread_id")) != str(self._found.get("thread_id")):
            return None
        while config and config.get("configurable", {}).get(keys.CONFIG_KEY_TASK_ID, self.id) != self.id:
            about, found = config["metadata"], config["configurable"]
            places[found[keys.CONFIG_KEY_TASK_ID]] = about["langgraph_step"], repr(about["langgraph_path"])
            config = getattr(_loop_of(found), "config", None)
        parts = inner.configurable.get("checkpoint_ns", "").split("|")
        return [places.get(part.partition(":")[2], part) for part in parts]

    def loop(self) -> PregelLoop:
        return PregelLoop(_loop_of(self._found))


def _loop_of(configurable: Configurable) -> Any:
    with suppress(AttributeError, KeyError):  # A task with a timeout has no way to it.
        return configurable[keys.CONFIG_KEY_CALL].keywords["schedule_task"].__self__
    return None


class _NoSave:
    """What a loop has to wait for before its first save."""

    def result(self) -> None:
        pass

    def __await__(self) -> Iterator[None]:
        return iter(())


# A child inherits the durability "sync". With `checkpointer=False` it would then fail to find a save to wait for.
_loop.PregelLoop._put_checkpoint_fut = _NoSave()  # type: ignore[assignment]


class PregelLoop:
    """LangGraph's loop, with two ways to make it cheaper, and one to hear that it is being left."""

    def __init__(self, loop: object = None) -> None:
        self._held = getattr(loop, "__dict__", {})

    def save_in_line(self) -> None:
        """Unless its durability is "async", the sync loop hands each save to a thread, only to wait for it."""
        if (in_background := self._held.get("submit")) is None:
            return

        def submit(save: Callable[..., object], *args: object) -> Any:
            done: Future[object] = Future()
            try:
                done.set_result(save(*args))
            except Exception as error:
                done.set_exception(error)
                return in_background(done.result)  # The executor raises it when the run ends, if nobody has before.
            return done

        self._held["submit"] = submit

    def before_exit(self, notify: Callable[[BaseException | None], None]) -> None:
        """Have the loop tell why it ends, before it waits for the tasks that are running."""
        if stack := self._held.get("stack"):
            stack.push(lambda kind, error, traceback: notify(error))

    def let_go(self) -> None:
        """A loop with a saver refers to itself, so all that its run held would wait for the garbage collector."""
        for name in self._held.keys() & {"_checkpointer_put_after_previous", "_put_checkpoint_fut"}:
            self._held[name] = None


def keep_the_pause(refusal: Exception) -> None:
    """Mark an error as the refusal of an answer, which LangGraph then does not store."""
    _mark_invalid_resume(refusal)


def followed_after(checkpoint: Checkpoint, latest: str) -> Checkpoint:
    """The same checkpoint, marked so that those which LangGraph makes from it get ids after `latest`."""
    _heed_marks()
    return {**checkpoint, "versions_seen": {**checkpoint["versions_seen"], _AFTER: {"id": latest}}}


def without_mark(checkpoint: Checkpoint) -> Checkpoint:
    seen = checkpoint["versions_seen"]
    return {**checkpoint, "versions_seen": {n: seen[n] for n in seen if n != _AFTER}} if _AFTER in seen else checkpoint


@cache
def _heed_marks() -> None:
    """LangGraph derives its tasks' ids from a checkpoint's before a saver sees it, so its maker has to be wrapped."""
    create = vars(_loop)["create_checkpoint"]

    def _create_in_order(parent: Checkpoint, *args: object, **options: object) -> Checkpoint:
        made: Checkpoint = create(parent, *args, **options)
        if (mark := parent["versions_seen"].get(_AFTER)) and not options.get("id"):
            made["id"] = max(made["id"], id_after(max(parent["id"], str(mark["id"]))))
        return made

    for module in (_loop, main):
        vars(module)["create_checkpoint"] = _create_in_order


def without_task_ids(namespace: str) -> str:
    return recast_checkpoint_ns(namespace)


def node_started_by(channel: str, value: object = None) -> str | None:
    """The node that a channel with this value starts, if it is an edge's or a complete join's."""
    if channel.startswith("join:") and isinstance(value, set):
        _, sources, node = channel.split(":")
        return node if value == set(sources.split("+")) else None
    return channel.removeprefix("branch:to:") if channel.startswith("branch:to:") else None


def was_triggered(stored_path: str) -> bool:
    """Whether an edge started the task, and not a `Send`."""
    return stored_path.startswith(f"~{keys.PULL}")


def is_from_input(write: PendingWrite) -> bool:
    """Whether a `Command` that was given as input made the write, and not a task."""
    return write[0] == keys.NULL_TASK_ID


def pauses_in(writes: Iterable[PendingWrite]) -> list[Interrupt]:
    return [pause for status in read_task_statuses(writes).values() for pause in status.pending_interrupts]


def finished_in(writes: Iterable[PendingWrite]) -> set[str]:
    return {task for task, status in read_task_statuses(writes).items() if status.finished}


def send_of(task: PregelTask, saved: CheckpointTuple) -> Send | None:
    return saved.checkpoint["channel_values"][keys.TASKS][task.path[1]] if task.path[0] == keys.PUSH else None


def stored_values(channels: Mapping[str, BaseChannel[object, object, object]]) -> dict[str, object]:
    return {name: value for name, channel in channels.items() if (value := channel.checkpoint()) is not MISSING}


def delta_value(stored: object) -> Any:
    """What a channel holds, whether or not it is a `DeltaChannel`'s snapshot."""
    return stored.value if isinstance(stored, _DeltaSnapshot) else stored


def traced(*steps: Runnable[Any, Any], policy: Any) -> Runnable[Any, Any]:
    """Steps that callbacks see as one node. The first runs in a copy of the context."""
    return RunnableSeq(*steps, trace_policy=policy)


def is_edge(writer: object) -> bool:
    """Whether one of a node's writers runs no code of the user's, as a router does."""
    return isinstance(writer, ChannelWrite)


def routes_of(node: PregelNode) -> list[Runnable[Any, Any]]:
    """A node's writers without the part that writes the state, which leaves its `goto`, its edges and its routers."""
    first: Any = node.writers[0]
    return node.copy({"writers": [ChannelWrite(first.writes[1:]), *node.writers[1:]]}).flat_writers


def follow_edges(writer: Any, output: object, config: RunnableConfig) -> None:
    """Run a writer that `is_edge`. It never blocks."""
    writer.func(output, config)


class ConditionalEdge:
    """The parts of a router's writer, which from now on runs `body` in their place."""

    def __init__(self, writer: Any, body: Runnable[Any, Any]) -> None:
        self._branch, self._write = writer.func.__self__, writer.kwargs["writer"]
        self.path: Runnable[Any, Any] = self._branch.path
        self.is_open = self._branch.input_schema is None
        """Whether the router has no schema of its own, and so sees every key that its node wrote."""
        writer.func, writer.afunc, writer.kwargs = body.invoke, body.ainvoke, {}

    def follow(self, targets: object, config: RunnableConfig) -> None:
        self._branch._finish(self._write, None, targets, config)


def functions_of(path: object) -> tuple[Any, Any] | None:
    """The sync and async functions behind a router. None for a runnable, which calls the callbacks itself."""
    return (path.func, path.afunc) if isinstance(path, RunnableCallable) else None


def with_functions(path: Any, func: object, afunc: object, *, trace: bool) -> Runnable[Any, Any]:
    twin = copy(path)
    twin.func, twin.afunc, twin.trace = func, afunc, trace
    return twin  # type: ignore[no-any-return]


class Node(PregelNode):
    """A compiled node whose first writer brings the runnable for its tasks, in place of the node's function."""

    @classmethod
    def like(cls, node: PregelNode, **changes: object) -> Self:
        return cls(**vars(node.copy(changes)))

    @cached_property
    def node(self) -> Runnable[Any, Any]:
        return self.writers[0].runner  # type: ignore[attr-defined, no-any-return]


NO_TASK = Send(":no task", None)
"""Holds a place among a step's `Send`s. LangGraph makes no task for a node that has nothing to run."""


class Nodes(dict[str, PregelNode]):
    """A graph's nodes, which also answer for that of `NO_TASK`, though no list or drawing shows it."""

    _nothing = PregelNode(channels=[], triggers=[])

    def __contains__(self, name: object) -> bool:
        return name == NO_TASK.node or super().__contains__(name)

    def __missing__(self, name: str) -> PregelNode:
        if name != NO_TASK.node:
            raise KeyError(name)
        return self._nothing


class Builder(StateGraph[Any, Any, Any, Any]):
    """LangGraph's builder, which asks `channels_for` what channels a schema has."""

    def channels_for(self, schema: type) -> dict[str, Any] | None:
        raise NotImplementedError

    def _add_schema(self, schema: type, /, allow_managed: bool = True) -> None:
        if (channels := self.channels_for(schema)) is None:
            return super()._add_schema(schema, allow_managed=allow_managed)
        self.schemas[schema] = channels
        return self.channels.update(channels)


class Compiled(CompiledStateGraph[Any, Any, Any, Any]):
    """LangGraph's compiled graph. A subclass amends its snapshots, and wraps whichever saver and cache a run uses."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.nodes = Nodes(self.nodes)

    @classmethod
    def like(cls, graph: CompiledStateGraph[Any, Any, Any, Any], **changes: Any) -> Self:
        derived = ("__orig_class__", "_output_mapper", "_state_mapper", "_serde_allowlist")
        kept = {key: value for key, value in vars(graph).items() if key not in derived}
        return cls(auto_validate=False, **kept | changes)

    def saver_for(self, saver: Any, config: RunnableConfig) -> Any:
        raise NotImplementedError

    def cache_for(self, cache: Any, config: RunnableConfig) -> Any:
        raise NotImplementedError

    async def amended(
        self, mode: Mode, snapshot: StateSnapshot, saved: CheckpointTuple, saver: Any, recurse: bool, live: bool
    ) -> StateSnapshot:
        raise NotImplementedError

    surroundings, with_saver = Surroundings, staticmethod(with_saver)

    def merged(self, config: RunnableConfig | None) -> RunnableConfig:
        """A call's config, with the graph's own and that of the task which makes the call."""
        return ensure_config(self.config, config)

    def given_saver(self, config: RunnableConfig) -> Any:
        return super()._resolve_checkpointer(config)

    @staticmethod
    def is_input(update: StateUpdate) -> bool:
        return update.as_node == keys.INPUT

    @staticmethod
    def with_input(saved: CheckpointTuple, write: Write) -> tuple[list[Write], str]:
        """The writes and task id that add a write to a checkpoint's waiting input. Savers know each by its position."""
        return [*(each[1:] for each in saved.pending_writes or () if is_from_input(each)), write], keys.NULL_TASK_ID

    def reads_as_own(self, namespace: str) -> bool:
        """Whether LangGraph reads a namespace with this graph's channels, since it names no subgraph that it knows."""
        return not any(self.get_subgraphs(namespace=without_task_ids(namespace), recurse=True))

    def _own_checkpoint_config(self, config: RunnableConfig) -> RunnableConfig:
        """Savers give back the config that named a checkpoint, and the way to its ancestors needs the namespace."""
        where = config.get("configurable", {})
        is_partial = where.get("checkpoint_id") and "checkpoint_ns" not in where
        return super()._own_checkpoint_config(configured(config, {"checkpoint_ns": ""}) if is_partial else config)

    def _resolve_checkpointer(self, config: RunnableConfig) -> Any:
        return self.saver_for(self.given_saver(config), config)

    def _defaults(self, config: RunnableConfig, **options: Any) -> Any:
        *before, cache, durability = super()._defaults(config, **options)
        return (*before, cache and self.cache_for(cache, config), durability)

    def past_snapshot(self, saved: CheckpointTuple, saver: object) -> StateSnapshot:
        """One snapshot as `get_state_history` makes it, which takes no I/O."""
        return self._prepare_state_snapshot(saved.config, saved, saver=saver)

    def _prepare_state_snapshot(self, config: RunnableConfig, saved: Any, **options: Any) -> StateSnapshot:
        snapshot = super()._prepare_state_snapshot(config, saved, **options)
        return drive(self.amended(SYNC, snapshot, saved, *_asked(**options)))

    async def _aprepare_state_snapshot(self, config: RunnableConfig, saved: Any, **options: Any) -> StateSnapshot:
        snapshot = await super()._aprepare_state_snapshot(config, saved, **options)
        return await self.amended(ASYNC, snapshot, saved, *_asked(**options))


def _asked(saver: Any, recurse: bool = False, live: bool = False, **_: object) -> tuple[Any, bool, bool]:
    return saver, recurse, live
