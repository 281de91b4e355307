"""The result of a call that must not be made twice, for a task that may run again."""

from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import empty_checkpoint

from schemakit.graph.checkpoints.memory import label
from schemakit.graph.execution.task import Task
from schemakit.modes import Mode

_RESULT = "result"


@dataclass(frozen=True)
class StoredResult:
    """It is stored as a plain LangGraph child of the task would be, and so is masked, kept and erased like one."""

    task: Task
    call: str

    async def read(self, mode: Mode) -> list[Any]:
        """The result in a list, which is empty if there is none."""
        saved = (saver := self.task.run.saver) and await mode.method(saver, "get_tuple", self._config)
        return saved.checkpoint["channel_values"][_RESULT] if saved else []

    async def write(self, mode: Mode, *forms: object) -> None:
        """Store the first of the result's forms that the saver can hold."""
        if saver := self.task.run.saver:
            versions = {_RESULT: saver.get_next_version(None, None)}
            result = next(form for form in forms if _is_storable(saver.serde, form))
            checkpoint = empty_checkpoint() | {"channel_values": {_RESULT: [result]}, "channel_versions": versions}
            metadata = {"source": "loop", "step": 0, "parents": {self.task.namespace: self.task.step.checkpoint}}
            await mode.method(saver, "put", self._config, checkpoint, metadata, versions)

    @property
    def _config(self) -> RunnableConfig:
        namespace = f"{self.task.context.namespace_of_call(0, lasting=False)}|{label(_RESULT, self.call)}"
        return {"configurable": {"thread_id": self.task.run.thread, "checkpoint_ns": namespace}}


def _is_storable(serde: Any, value: object) -> bool:
    try:
        serde.dumps_typed(value)
    except Exception:
        return False
    return True
