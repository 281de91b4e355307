"""Models that are code around other models, and reaching the clients inside them."""

from functools import lru_cache
from operator import is_
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableConfig, RunnableSerializable, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.configurable import DynamicRunnable

from schemakit.engine.providers.audio import with_audio_counted
from schemakit.engine.providers.clients import configured, is_configurable, layers_of, ready_to_stream

_PLAIN = (BaseChatModel, RunnableBindingBase, RunnableWithFallbacks)


def may_call_models(model: Any) -> bool:
    """Whether anything but a provider's own client may answer for the model."""
    return not all(map(_is_plain, map(type, layers_of(model))))


@lru_cache
def _is_plain(kind: type) -> bool:
    return kind.__module__.startswith(("langchain_", "schemakit.")) and issubclass(kind, _PLAIN)


def is_pipeline(client: Any) -> bool:
    """Whether one of a model's `clients_of` is seen to be code around others: no chat model, or one that holds some."""
    if isinstance(client, DynamicRunnable):
        return is_pipeline(layers_of(client.default)[0])
    if isinstance(client, BaseChatModel):
        return may_call_models(client) and _holds_runnable([vars(client), client.__pydantic_private__])
    return not is_configurable(client)


def _holds_runnable(value: object, depth: int = 4) -> bool:
    if depth and isinstance(value, list | tuple | dict):
        return any(_holds_runnable(each, depth - 1) for each in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, Runnable)


def reporting_usage(part: Any) -> Any:
    """A model, or a copy in which each client reports all that it uses.

    Of the code around clients only LangChain's own is copied, since a user's may keep state in its attributes.
    """
    if isinstance(part, BaseChatModel):
        return with_audio_counted(ready_to_stream(part))
    if is_configurable(part):
        return _Configured(part)
    if isinstance(part, RunnableSerializable) and type(part).__module__.startswith("langchain_core."):
        fields = {name: getattr(part, name) for name in type(part).model_fields}
        return part if (changed := reporting_usage(fields)) is fields else part.model_copy(update=changed)
    if type(part) in (list, tuple, dict):
        old = list(part.values() if isinstance(part, dict) else part)
        if not all(map(is_, old, new := list(map(reporting_usage, old)))):
            return dict(zip(part, new, strict=True)) if isinstance(part, dict) else type(part)(new)
    return part


class _Configured(Runnable[Any, Any]):
    """A step of a pipeline whose client each call's config picks."""

    def __init__(self, step: object) -> None:
        self._step = step

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        step, config = configured(self._step, config)
        return reporting_usage(step).invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        step, config = configured(self._step, config)
        return await reporting_usage(step).ainvoke(input, config, **kwargs)
