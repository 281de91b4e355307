"""LangGraph's side of a running task."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal import _constants as keys
from langgraph.pregel._algo import task_path_str
from langgraph.runtime import Runtime
from langgraph.types import _interrupt_id

from schemakit.graph.upstream.config import TASK, Configurable, Seated, Surroundings, configured, without_task_ids
from schemakit.graph.upstream.loop import PregelLoop, loop_of
from schemakit.graph.upstream.writes import Write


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
        return configured(config, {TASK: task, **doors})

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
        scratchpad = replace(config["configurable"][keys.CONFIG_KEY_SCRATCHPAD], subgraph_counter=Seated(number))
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
            config = getattr(loop_of(found), "config", None)
        parts = inner.configurable.get("checkpoint_ns", "").split("|")
        return [places.get(part.partition(":")[2], part) for part in parts]

    def loop(self) -> PregelLoop:
        return PregelLoop(loop_of(self._found))
