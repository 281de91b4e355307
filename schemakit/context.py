"""The context that a user's code runs in. LangChain and LangGraph find the current config there."""

from collections.abc import Coroutine
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from typing import Any, Generic, TypeVar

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


class setting(Generic[T]):
    """A context in which a variable has this value."""

    __slots__ = ("_token", "_value", "_variable")

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *error: object) -> None:
        self._variable.reset(self._token)


def using(config: RunnableConfig) -> AbstractContextManager[None]:
    """Make this the current config for a part of a node."""
    return setting(var_child_runnable_config, config)


def is_observed(config: RunnableConfig) -> bool:
    """Whether any callback, tracer or stream of messages is listening."""
    return bool(getattr(callbacks := config.get("callbacks"), "handlers", callbacks))
