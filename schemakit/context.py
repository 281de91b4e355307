"""The context that a user's code runs in. LangChain and LangGraph find the current config there."""

from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

from schemakit.modes import Mode

T = TypeVar("T")

current_config = var_child_runnable_config.get


async def isolated(mode: Mode, config: RunnableConfig, body: Coroutine[Any, Any, T]) -> T:
    """Run a node or tool under its config, in a copy of the context, so that no variable that it sets outlives it."""
    context = copy_context()
    context.run(var_child_runnable_config.set, config)
    return await mode.run_in(context, body)


@contextmanager
def using(config: RunnableConfig) -> Iterator[None]:
    """Make this the current config for a part of a node."""
    token = var_child_runnable_config.set(config)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def is_observed(config: RunnableConfig) -> bool:
    """Whether any callback, tracer or stream of messages is listening."""
    return bool(getattr(callbacks := config.get("callbacks"), "handlers", callbacks))
