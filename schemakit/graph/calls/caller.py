"""The task that calls a child, whether it is schemakit's or a plain LangGraph graph's."""

from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

from langchain_core.runnables import RunnableConfig

from schemakit.graph.checkpoints.saver import ThreadSaver
from schemakit.graph.execution.open_calls import OpenCalls
from schemakit.graph.execution.task import Task
from schemakit.graph.upstream import Surroundings, TaskContext
from schemakit.storage.run_storage import RunStorage, storage_for

_calls_of_plain: WeakKeyDictionary[object, OpenCalls] = WeakKeyDictionary()


class Caller(NamedTuple):
    """What a child needs to know of its caller to find its place on their thread."""

    context: TaskContext
    open_calls: OpenCalls
    storage: RunStorage
    thread: str
    namespace: str
    checkpoint: str
    author: str
    is_resumed: bool | None
    """Whether an earlier run may have begun its step. A plain graph does not tell."""

    @classmethod
    def of(cls, task: Task) -> Self:
        assert task.run.saver
        where = task.run.saver.storage, task.run.thread, task.namespace, task.step.checkpoint
        return cls(task.context, task.open_calls, *where, task.draft.author, task.step.is_resumed)

    @classmethod
    def plain(cls, config: RunnableConfig) -> Self:
        found, saver = config["configurable"], Surroundings(config).saver
        context, thread = TaskContext(found), str(found["thread_id"])
        storage = saver.storage if isinstance(saver, ThreadSaver) else storage_for(saver, thread)
        namespace = found["checkpoint_ns"].rpartition("|")[0]
        where = storage, thread, namespace, found.get("checkpoint_map", {}).get(namespace, "")
        calls = _calls_of_plain.setdefault(context.identity, OpenCalls())
        return cls(context, calls, *where, f"node {context.node!r}", None)
