"""What a node of an agent has at hand."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from langchain_core.runnables import RunnableConfig
from langgraph.constants import TAG_NOSTREAM

from schemakit.agent.protocol.hooks import owner_of
from schemakit.agent.protocol.plugin import Plugin, Stop
from schemakit.agent.runtime.task import AgentTask
from schemakit.context import using
from schemakit.errors import UpdateError
from schemakit.modes import Mode
from schemakit.schema.layout import Values


class OffTheStream(str):
    """LangGraph's `nostream` tag, in a form that can be told from the same tag set by middleware.

    LangChain merges tags in a set. With a hash of its own, this one stays beside the other, and can be removed alone.
    """

    __hash__ = object.__hash__


class Turn:
    """A task with the mode and the config that its node was called with."""

    __slots__ = ("config", "draft", "mode", "run", "task")

    def __init__(self, mode: Mode, task: AgentTask, config: RunnableConfig) -> None:
        self.mode, self.task, self.config = mode, task, config
        self.draft, self.run = task.draft, task.run

    @property
    def values(self) -> Values:
        return self.draft.values

    def note(self, **changes: object) -> None:
        """Change the record of this run."""
        self.draft.record(run_record=self.values["run_record"].model_copy(update=changes))

    async def run_hooks(self, hook: str, plugins: Sequence[Plugin]) -> Stop | None:
        """Each plugin sees the updates of those before it. A `Stop` keeps those, and skips the plugins after it."""
        for plugin in plugins:
            outcome = await self.mode.resolve(getattr(plugin, hook)(self.task.peek()))
            if not (outcome is None or isinstance(outcome, Stop | Mapping)):
                raise UpdateError(f"{hook} of {owner_of(plugin)} must return a dict of fields, a Stop or None.")
            if isinstance(outcome, Mapping) or self.task.loan.is_lent:
                self.task.write([outcome] if isinstance(outcome, Mapping) else [], owner_of(plugin), owner_of(plugin))
            if isinstance(outcome, Stop):
                is_name = outcome.reason.isidentifier()  # Any other reason may quote an error, with its secrets.
                return outcome if is_name else replace(outcome, reason=self.run.mask(outcome.reason))
        return None

    async def stop_before_model(self) -> Stop | None:
        run = self.run
        if run.metered:
            run.catch_up(self.values)
            if stop := await run.over_limit(self.mode):
                return stop
        return await self.run_hooks("before_model", run.hooks.before_model)

    def off_the_stream(self) -> AbstractContextManager[None]:
        """Keep a plugin's own model calls out of the user's tokens. The agent's call is given `config` itself."""
        return using({**self.config, "tags": [*self.config.get("tags", ()), OffTheStream(TAG_NOSTREAM)]})
