"""Every private name of LangGraph that schemakit relies on. tests/graph/test_upstream.py pins each one."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from langchain_core.runnables import RunnableConfig
from langgraph._internal import _constants as constants
from langgraph._internal._cache import default_cache_key
from langgraph._internal._config import ensure_config, recast_checkpoint_ns
from langgraph._internal._runnable import RunnableCallable, RunnableSeq
from langgraph._internal._typing import MISSING
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.errors import _mark_invalid_resume as mark_invalid_resume
from langgraph.graph.state import CompiledStateGraph, StateGraph
from langgraph.pregel._algo import task_path_str
from langgraph.pregel._io import map_input
from langgraph.pregel._read import PregelNode
from langgraph.pregel._task_status import read_task_statuses
from langgraph.pregel._write import ChannelWrite
from langgraph.pregel.protocol import StreamProtocol
from langgraph.types import Command, StateSnapshot, _interrupt_id

from schemakit.modes import ASYNC, SYNC, Mode, drive

__all__ = [
    "MISSING",
    "ChannelWrite",
    "DeltaSnapshot",
    "PregelNode",
    "RunnableCallable",
    "RunnableSeq",
    "StreamProtocol",
    "default_cache_key",
    "ensure_config",
    "mark_invalid_resume",
    "read_task_statuses",
    "recast_checkpoint_ns",
]

TASKS = constants.TASKS
PUSH = constants.PUSH
INTERRUPT = constants.INTERRUPT
RESUME = constants.RESUME
ERROR = constants.ERROR
AS_INPUT = constants.INPUT
NO_TASK = constants.NULL_TASK_ID
TRIGGER = "branch:to:"

SEND = constants.CONFIG_KEY_SEND
READ = constants.CONFIG_KEY_READ
READ_STATE = constants.CONFIG_KEY_READ_STATE
TASK_ID = constants.CONFIG_KEY_TASK_ID
CHECKPOINTER = constants.CONFIG_KEY_CHECKPOINTER
DURABILITY = constants.CONFIG_KEY_DURABILITY
RUNTIME = constants.CONFIG_KEY_RUNTIME
RESUME_MAP = constants.CONFIG_KEY_RESUME_MAP
STREAM = constants.CONFIG_KEY_STREAM
SCRATCHPAD = constants.CONFIG_KEY_SCRATCHPAD

# LangGraph keeps config keys with this prefix out of its streams and its checkpoints' metadata.
RUN = "__pregel_schemakit_run"
TASK = "__pregel_schemakit_task"


class TaskParts:
    """What LangGraph gives a task only through the function that reads its channels."""

    __slots__ = ("channels", "path", "writes")

    def __init__(self, configurable: Mapping[str, Any]) -> None:
        _, channels, _, task = configurable[READ].args
        self.channels: Mapping[str, Any] = channels
        self.writes: deque[tuple[str, Any]] = task.writes
        self.path: tuple[Any, ...] = task.path

    @property
    def was_sent(self) -> bool:
        return bool(self.path[0] == PUSH)

    @property
    def node(self) -> str:
        """The node that an edge has started."""
        return str(self.path[1])

    @property
    def stored_path(self) -> str:
        return task_path_str(self.path)


class Writes(dict[str, Any]):
    """An input that is the `shown` fields to callbacks and all others, and the `writes` to LangGraph's loop."""

    def __init__(self, shown: Mapping[str, Any], writes: Mapping[str, Any]) -> None:
        super().__init__(shown)
        self._writes = writes

    def __iter__(self) -> Iterator[str]:
        return iter(self._writes if sys._getframe(1).f_code is map_input.__code__ else self.keys())

    def __missing__(self, channel: str) -> Any:
        return self._writes[channel]

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def was_triggered(stored_path: str) -> bool:
    """Whether an edge started the task, and not a `Send`."""
    return stored_path.startswith(f"~{constants.PULL}")


def child_keys(configurable: Mapping[str, Any], *, resuming: bool | None) -> dict[str, Any]:
    """Config keys that keep a child in the namespace that it is given, whichever child starts first.

    If it is known whether the child is `resuming`, they also stop it from guessing that from its parent.
    """
    keys = {SCRATCHPAD: replace(configurable[SCRATCHPAD], subgraph_counter=lambda: 0)}
    if resuming is None:
        return keys
    return keys | {constants.CONFIG_KEY_RESUMING: resuming, constants.CONFIG_KEY_REPLAY_STATE: None}


def has_numbered_work(configurable: Mapping[str, Any]) -> bool:
    """Whether the task has run a graph or called a `@task`. LangGraph knows those by their order."""
    scratchpad = configurable[SCRATCHPAD]
    return bool(scratchpad.subgraph_counter._counter or scratchpad.call_counter._counter)


def add_answer(configurable: Mapping[str, Any]) -> None:
    """Find the answer to a task's next question, if it was asked in a namespace that LangGraph did not give it."""
    answers, given = configurable[SCRATCHPAD].resume, configurable.get(RESUME_MAP) or {}
    if (question := _interrupt_id(configurable["checkpoint_ns"], len(answers))) in given:
        answers.append(given[question])


def drop_replayed_answer(configurable: Mapping[str, Any]) -> None:
    """LangGraph gives the answer to a task's first question to a later one, if that has no answer of its own."""
    answers, given = configurable[SCRATCHPAD].resume, configurable[RESUME_MAP]
    asked = [_interrupt_id(configurable["checkpoint_ns"], at) for at in range(len(answers))]
    if len(asked) > 1 and asked[0] in given and asked[-1] not in given:
        answers.pop()


def loop_of(configurable: Mapping[str, Any]) -> Any:
    """The loop that runs a task. None for a task with a timeout, which only an async loop runs."""
    call = configurable[constants.CONFIG_KEY_CALL]
    return call.keywords["schedule_task"].__self__ if isinstance(call, partial) else None


def let_go(loop: Any) -> None:
    """A loop with a saver refers to itself, so all that its run held would wait for the garbage collector."""
    loop._checkpointer_put_after_previous = loop._put_checkpoint_fut = None


def save_in_line(loop: Any) -> None:
    """Unless its durability is "async", LangGraph's sync loop hands each save to a thread, only to wait for it."""
    in_background = loop.submit

    def submit(save: Callable[..., Any], *args: Any) -> Any:
        done: Future[Any] = Future()
        try:
            done.set_result(save(*args))
        except Exception as error:
            done.set_exception(error)
            return in_background(done.result)  # The executor raises it when the run ends, if nobody has before.
        return done

    loop.submit = submit


def writes_of(command: Command[Any]) -> list[tuple[str, Any]]:
    return list(command._update_as_tuples())


def control_writer(writer: ChannelWrite) -> ChannelWrite:
    """A node's first writer without the part that writes the state, which leaves its `goto` and its edges."""
    return ChannelWrite(writer.writes[1:])


def write_routes(writer: ChannelWrite, output: Any, configurable: Mapping[str, Any]) -> None:
    """What invoking the writer does: follow the output's `goto`, and then the node's edges."""
    entries: Any = writer.writes
    for entry in entries:
        configurable[SEND](entry.mapper(output) if entry.mapper else [(entry.channel, entry.value)])


def with_reader(router: Any, reader: Callable[[RunnableConfig], Any], path: Any) -> Any:
    """Change how a conditional edge reads the state, and what it asks for the way."""
    branch = router.func.__self__._replace(path=path)
    router.func, router.afunc, router.kwargs["reader"] = branch._route, branch._aroute, reader
    return router


class Builder(StateGraph[Any, Any, Any, Any]):
    """Asks `channels_for` what channels a schema has."""

    def channels_for(self, schema: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _add_schema(self, schema: Any, /, allow_managed: bool = True) -> None:
        self.schemas[schema] = self.channels_for(schema)
        self.channels.update(self.schemas[schema])  # type: ignore[arg-type]


class Compiled(CompiledStateGraph[Any, Any, Any, Any]):
    """Lets a subclass amend snapshots, and wrap whichever saver and cache a run would use, a parent's included."""

    NOT_COPIED: ClassVar = ("__orig_class__", "_output_mapper", "_state_mapper", "_serde_allowlist")

    def saver_for(self, saver: Any, config: RunnableConfig) -> Any:
        raise NotImplementedError

    def cache_for(self, cache: Any) -> Any:
        raise NotImplementedError

    async def amended(
        self, mode: Mode, snapshot: StateSnapshot, saved: CheckpointTuple, saver: Any, recurse: bool
    ) -> StateSnapshot:
        raise NotImplementedError

    def given_saver(self, config: RunnableConfig) -> Any:
        return super()._resolve_checkpointer(config)

    def _resolve_checkpointer(self, config: RunnableConfig) -> Any:
        return self.saver_for(self.given_saver(config), config)

    def _defaults(self, config: RunnableConfig, **options: Any) -> Any:
        *before, cache, durability = super()._defaults(config, **options)
        return (*before, cache and self.cache_for(cache), durability)

    def _prepare_state_snapshot(self, config: RunnableConfig, saved: Any, **options: Any) -> StateSnapshot:
        snapshot = super()._prepare_state_snapshot(config, saved, **options)
        return drive(self.amended(SYNC, snapshot, saved, options["saver"], options.get("recurse", False)))

    async def _aprepare_state_snapshot(self, config: RunnableConfig, saved: Any, **options: Any) -> StateSnapshot:
        snapshot = await super()._aprepare_state_snapshot(config, saved, **options)
        return await self.amended(ASYNC, snapshot, saved, options["saver"], options.get("recurse", False))
