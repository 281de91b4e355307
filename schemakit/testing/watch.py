"""A callback handler that watches each tool of a run, and stops any real model before it is called."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage

from schemakit.agent.runtime.task import AgentTask
from schemakit.agent.tools.permissions import judges_of
from schemakit.errors import SchemaError
from schemakit.modes import SYNC, drive
from schemakit.plugins import Approval, Guard
from schemakit.testing.twins import FAKE


class Watch(BaseCallbackHandler):
    """It notes what is wrong and raises nothing, since an error inside a tool is only a result for the model.

    Guards are judged by what they declare and not by their hooks, so a fault in a hook is seen too.
    """

    raise_error = run_inline = True

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.approved: list[tuple[str, Any]] = []
        self.trespass: SchemaError | None = None
        self._callers: set[AgentTask] = set()
        self._writers: dict[AgentTask, tuple[list[str], list[Guard]]] = {}

    def on_llm_start(self, serialized: Any, prompts: Any, *, metadata: Any = None, **kwargs: Any) -> None:
        if not (metadata or {}).get(FAKE):
            self.trespass = SchemaError(
                f"check_agent stopped a call of the real model {(serialized or {}).get('name')!r}, which it could not "
                "replace. Reach the model through state.engines, or hold it in an attribute of the plugin."
            )
            raise self.trespass

    on_chat_model_start = on_llm_start  # type: ignore[assignment]

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, inputs: Any = None, **kw: Any) -> None:
        name, task = serialized["name"], AgentTask.current()
        if task is None or name not in task.run.assembly.entries:
            return
        self.judge(task, name, inputs)
        self._callers.add(task)

    def judge(self, task: AgentTask, name: str, args: Mapping[str, Any] | None) -> None:
        """Note a guard that should have kept this tool or child from running. `args` is None if they are unknown."""
        judges = judges_of(task, task.run.assembly.entries[name].tool)
        for plugin, at, known in ((plugin, *judge) for judge in judges for plugin in judge[0].run.hooks.plugins):
            if isinstance(plugin, Guard) and known in plugin.deny and _holds(plugin, at):
                self.problems.append(f"{name!r} ran, though a Guard denies it")
            elif isinstance(plugin, Approval) and known in plugin.tools and not self._is_approved(name, args):
                self.problems.append(f"{name!r} ran without the approval that it needs")
            elif isinstance(plugin, Guard) and plugin.writers and at is task:
                names, guards = self._writers.setdefault(task, ([], []))
                names.append(name)
                guards += [plugin] if _holds(plugin, task) else []
            elif not isinstance(plugin, Guard) and not drive(SYNC.resolve(plugin.allows(at.peek(), known))):
                self.problems.append(f"{name!r} ran, though {type(plugin).__name__} does not allow it")

    def judge_writes(self) -> None:
        """A call's writes land after it has ended, so they are read from its task once the run is over."""
        for task, (names, guards) in self._writers.items():
            written = {change.spec.name for change in task.draft.changes if not change.spec.owner} - {"messages"}
            for field, writers in (pair for guard in guards for pair in guard.writers.items()):
                if field in written and not set(writers).intersection(names):
                    self.problems.append(f"{names[0]!r} wrote {field!r}, though a Guard does not list it as a writer")
        for result in (each for task in self._callers for each in _results_of(task)):
            if result.status == "error" and " in place" in result.text:
                self.problems.append(f"tool {result.name!r} tried to change the state in place: {result.text}")
        self._writers.clear()
        self._callers.clear()

    def _is_approved(self, name: str, args: Mapping[str, Any] | None) -> bool:
        return any(name == tool and args in (None, allowed) for tool, allowed in self.approved)


def _results_of(task: AgentTask) -> list[ToolMessage]:
    written = (change.value for change in task.draft.changes if change.spec.name == "messages" and change.reducer)
    return [message for messages in written for message in messages if isinstance(message, ToolMessage)]


def _holds(guard: Guard, task: AgentTask) -> bool:
    with suppress(Exception):
        return guard.when is None or bool(guard.when(task.peek()))
    return True
