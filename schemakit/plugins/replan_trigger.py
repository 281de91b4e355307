"""Deciding when a plan is reviewed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from inspect import isawaitable
from typing import Any, Literal

from schemakit.agent.protocol.plans import PlanPlugin, StepResult, needs_replan
from schemakit.errors import SchemaError
from schemakit.modes import Daemons

log = logging.getLogger("schemakit")

Predicate = Callable[[StepResult], bool | Awaitable[bool]]


class ReplanTrigger(PlanPlugin):
    """A plugin that says after which steps a `PlanAgent` reviews its plan.

    Args:
        after: `"failure"` for the rule of `needs_replan`, `"always"`, or a sync or async predicate of the step's
            result.
        timeout: The seconds that a predicate may take. If it takes longer, raises or is cancelled, the failure rule
            decides.

    Raises:
        SchemaError: If an option is invalid, or the agent is not a `PlanAgent`.
    """

    def __init__(self, after: Literal["failure", "always"] | Predicate = "failure", timeout: float = 30) -> None:
        if after not in ("failure", "always") and not callable(after):
            raise SchemaError(f"after= takes 'failure', 'always' or a function of the step's result, not {after!r}.")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise SchemaError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self.after, self.timeout = after, timeout

    def should_replan(self, state: Any, result: StepResult) -> bool | Awaitable[bool]:
        if callable(self.after):
            return self._ask(self.after, result)
        return self.after == "always" or needs_replan(result)

    async def _ask(self, predicate: Predicate, result: StepResult) -> bool:
        verdict = Daemons().submit(copy_context().run, self._decide, predicate, result)
        answer: bool | BaseException = TimeoutError(f"no verdict in {self.timeout} s")
        with suppress(TimeoutError):
            answer = await asyncio.wait_for(asyncio.wrap_future(verdict), self.timeout)
        if isinstance(answer, bool):
            return answer
        log.warning("the replan predicate gave no verdict (%r), so the failure rule decides", answer, exc_info=answer)
        return needs_replan(result)

    def _decide(self, predicate: Predicate, result: StepResult) -> bool | BaseException:
        """An async predicate gets a loop of its own, since it too may block."""
        try:
            answer = predicate(result)
            return bool(asyncio.run(self._awaited(answer)) if isawaitable(answer) else answer)
        except BaseException as error:
            return error

    async def _awaited(self, answer: Awaitable[bool]) -> bool:
        asyncio.get_running_loop().set_default_executor(Daemons())
        return await asyncio.wait_for(answer, self.timeout)
