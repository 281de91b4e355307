"""What a node of an agent has at hand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import TAG_NOSTREAM

from schemakit.agent.protocol.hooks import owner_of
from schemakit.agent.protocol.plugin import Stop
from schemakit.agent.runtime.run import Frame
from schemakit.errors import UpdateError
from schemakit.graph.execution.task import Task
from schemakit.modes import Mode
from schemakit.schema.layout import Values


class Turn:
    __slots__ = ("config", "draft", "frame", "mode", "task")

    def __init__(self, mode: Mode, task: Task, config: RunnableConfig) -> None:
        self.mode, self.task, self.config = mode, task, config
        self.draft = task.draft
        self.frame = Frame.of(task)

    @property
    def values(self) -> Values:
        return self.draft.values

    def note(self, **changes: Any) -> None:
        """Change the record of this run."""
        self.draft.record(run_record=self.values["run_record"].model_copy(update=changes))

    async def run_hooks(self, hook: str, plugins: Sequence[Any]) -> Stop | None:
        """Each plugin sees the updates of those before it. A `Stop` keeps those, and skips the plugins after it."""
        for plugin in plugins:
            outcome = await self.mode.resolve(getattr(plugin, hook)(self.task.peek()))
            if isinstance(outcome, Stop):
                return outcome
            if isinstance(outcome, Mapping):
                with self.draft.all_or_nothing(owner := owner_of(plugin)):
                    self.draft.write(outcome, author=owner, owner=owner)
            elif outcome is not None:
                raise UpdateError(f"{hook} of {owner_of(plugin)} must return a dict of fields, a Stop or None.")
        return None

    async def stop_before_model(self) -> Stop | None:
        frame = self.frame
        if frame.metered:
            frame.catch_up(self.values)
            if stop := await frame.over_limit(self.mode):
                return stop
        return await self.run_hooks("before_model", frame.hooks.before_model)

    @contextmanager
    def off_the_stream(self) -> Iterator[None]:
        """Keep a plugin's own model calls out of the user's tokens. The agent's call is given `config` itself."""
        token = var_child_runnable_config.set({**self.config, "tags": [*self.config.get("tags", ()), TAG_NOSTREAM]})
        try:
            yield
        finally:
            var_child_runnable_config.reset(token)
