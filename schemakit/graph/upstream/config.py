"""What a config says about the run and the task around a call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal import _constants as keys
from langgraph._internal._config import recast_checkpoint_ns
from langgraph.pregel.protocol import StreamProtocol
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore

Configurable = Mapping[str, Any]

# LangGraph keeps config keys with this prefix out of its streams and its checkpoints' metadata.
_RUN = "__pregel_schemakit_run"
TASK = "__pregel_schemakit_task"
_LISTENER = "__pregel_schemakit_listener"
STAMP = "__pregel_schemakit_stamp"


def configured(config: RunnableConfig, more: Configurable) -> RunnableConfig:
    return {**config, "configurable": {**config.get("configurable", {}), **more}}


@dataclass(frozen=True)
class Seated:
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
        self.task: Any = found.get(TASK)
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
        return counter is not None and not isinstance(counter, Seated)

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


def with_saver(config: RunnableConfig, saver: object) -> RunnableConfig:
    """The config with a saver that goes before the graph's own, as a parent's does."""
    return configured(config, {keys.CONFIG_KEY_CHECKPOINTER: saver})


def without_saver(config: RunnableConfig) -> RunnableConfig:
    kept = {key: value for key, value in config["configurable"].items() if key != keys.CONFIG_KEY_CHECKPOINTER}
    return {**config, "configurable": kept}


def without_task_ids(namespace: str) -> str:
    return recast_checkpoint_ns(namespace)
