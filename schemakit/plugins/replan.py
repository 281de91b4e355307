from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from inspect import isawaitable
from typing import Any, Literal

from schemakit.agent.plans import PlanPlugin, StepResult, needs_replan
from schemakit.agent.plugin import Blueprint
from schemakit.errors import SchemaError

log = logging.getLogger("schemakit")

Predicate = Callable[[StepResult], bool | Awaitable[bool]]


class ReplanTrigger(PlanPlugin):
    """Says after which steps a `PlanAgent` reviews its plan: on `"failure"`, `"always"`, or as a predicate decides.

    If the predicate raises, is cancelled or outlives `timeout` seconds, the failure rule decides.
    """

    def __init__(self, after: Literal["failure", "always"] | Predicate = "failure", timeout: float = 30) -> None:
        if after not in ("failure", "always") and not callable(after):
            raise SchemaError(f"after= takes 'failure', 'always' or a function of the step's result, not {after!r}.")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise SchemaError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self.after, self.timeout = after, timeout

    def check(self, agent: Blueprint) -> None:
        if agent.tools.get("Replan") != "parse_output":
            raise SchemaError(f"ReplanTrigger works on a PlanAgent, and {agent.name!r} is not one.")

    def should_replan(self, state: Any, result: StepResult) -> bool | Awaitable[bool]:
        if callable(self.after):
            return self._ask(self.after, result)
        return self.after == "always" or needs_replan(result)

    async def _ask(self, predicate: Predicate, result: StepResult) -> bool:
        """The predicate gets a daemon thread, so that even one that blocks for ever holds up nothing."""
        verdict: Future[Any] = Future()
        verdict.set_running_or_notify_cancel()

        def decide() -> None:
            try:
                answer = predicate(result)
                verdict.set_result(bool(asyncio.run(self._awaited(answer)) if isawaitable(answer) else answer))
            except BaseException as error:
                verdict.set_result(error)

        threading.Thread(target=copy_context().run, args=(decide,), name="schemakit-replan", daemon=True).start()
        answer: bool | BaseException = TimeoutError(f"no verdict in {self.timeout} s")
        with suppress(TimeoutError):
            answer = await asyncio.wait_for(asyncio.wrap_future(verdict), self.timeout)
        if isinstance(answer, bool):
            return answer
        log.warning("the replan predicate gave no verdict (%r), so the failure rule decides", answer, exc_info=answer)
        return needs_replan(result)

    async def _awaited(self, answer: Awaitable[bool]) -> bool:
        return await asyncio.wait_for(answer, self.timeout)
