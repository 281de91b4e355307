"""Giving a model its tools, without losing what it was configured with."""

from asyncio import CancelledError
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from operator import is_
from typing import Any, Literal, Protocol

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase

from schemakit.engine.providers.calls import signed
from schemakit.engine.providers.chunks import as_sent
from schemakit.engine.providers.clients import api_of, configured, is_configurable, layers_of, name_of_model
from schemakit.engine.providers.dialects import in_dialect
from schemakit.engine.providers.inner_replies import InnerReplies
from schemakit.engine.providers.pipelines import may_call_models, reporting_usage
from schemakit.engine.providers.replies import marked_if_unfinished
from schemakit.engine.replaced import is_replaced
from schemakit.modes import ASYNC, SYNC, Mode, drive

Options = Mapping[str, Any]

_ABOUT_TOOLS = ("tool_choice", "parallel_tool_calls", "strict")
_OFFERING = ("tools", "tool_choice", "tool_config")
_FUNCTION_KEYS = {"function", "parameters", "input_schema", "properties", "toolSpec", "function_declarations"}


class Attempts(Protocol):
    """What is told of each attempt to get a reply. Retries and fallbacks make several for one call."""

    async def before_attempt(self, mode: Mode) -> None: ...

    async def after_error(self, mode: Mode, client: object, error: BaseException) -> None: ...


class Request(list[BaseMessage]):
    """A prompt that notes the last client that it reached, which among fallbacks is the one that answered."""

    def __init__(self, prompt: list[BaseMessage], attempts: Attempts) -> None:
        super().__init__(prompt)
        self.attempts = attempts
        self.client: object = None

    def __reduce__(self) -> tuple[object, ...]:
        """A callback or a pipeline that copies it gets only the messages."""
        return list, (list(self),)


@dataclass(frozen=True)
class Offer:
    """The definitions of the tools for one call, and the other arguments of `bind_tools`."""

    tools: Sequence[object]
    settings: Options
    keeps: Literal["all", "providers", "none"] = "all"
    """Which of the tools that were bound before stay on offer. Any tool in `tools` replaces the functions."""


def with_offer(model: Any, offer: Offer, options: Options | None = None) -> Runnable[Any, AIMessage]:
    """The model, with an `Endpoint` for each client inside it. `options` are those that `bind` gave it from outside.

    LangChain's own `bind_tools` reaches through `bind` and `with_config` and drops them, and fails on `with_retry`.
    """
    options = options or {}
    if isinstance(model, RunnableWithFallbacks):
        first, *others = (with_offer(each, offer, options) for each in model.runnables)
        return model.model_copy(update={"runnable": first, "fallbacks": others})
    if isinstance(model, RunnableBindingBase) and not hasattr(type(model), "bind_tools"):
        inner = with_offer(model.bound, offer, {**model.kwargs, **options})
        return inner if _only_holds_options(model) else model.model_copy(update={"bound": inner, "kwargs": {}})
    return (ConfigurableEndpoint if is_configurable(model) else Endpoint)(model, offer, options)


class LastBinding:
    """The model as a run last bound it. That serves again until the offer or any attribute of the model changes."""

    _made: tuple[list[object], Runnable[Any, AIMessage]] | None = None

    def with_offer(self, model: Any, offer: Offer) -> Runnable[Any, AIMessage]:
        made, now = self._made, [offer, *_attributes_of(model)]
        if made is None or len(made[0]) != len(now) or not all(map(is_, made[0], now)):
            made = self._made = now, with_offer(model, offer)
        return made[1]


def _attributes_of(model: Any) -> list[object]:
    found: list[object] = []
    for layer in layers_of(model):
        held = vars(layer)
        found += (layer, *held.values(), *(getattr(layer, "__pydantic_private__", None) or {}).values())
        found += options.values() if isinstance(options := held.get("kwargs"), dict) else ()
    return found


def is_function(tool: object) -> bool:
    """Whether a definition is that of a function, and not of a tool that the provider runs itself."""
    if not isinstance(tool, dict):
        return True
    return tool.get("type") in (None, "function", "object") and not _FUNCTION_KEYS.isdisjoint(tool)


class Endpoint(Runnable[Any, AIMessage]):
    """One client with its tools. It is sent each prompt in the form that its API takes."""

    def __init__(self, client: Any, offer: Offer, options: Options) -> None:
        self.client, self._is_chat_model = client, isinstance(client, BaseChatModel)
        self.bound, self.kwargs = _bound(reporting_usage(client) if self._is_chat_model else client, offer, options)
        self.api, self.model_name = api_of(client, self.kwargs), self.kwargs.get("model") or name_of_model(client, "")
        self._has_tools = bool(offer.tools or self.kwargs.get("tools"))
        self._may_call_models = may_call_models(client)
        self._needs_reason = getattr(client, "require_finish_signal", None) is not False
        if self.api == "chat" and "response_format" in offer.settings:
            # As an argument, it makes OpenAI's SDK refuse tools that are not strict, and raise on a cut reply.
            body = self.kwargs.get("extra_body") or client.extra_body or {}
            self.kwargs["extra_body"] = {**body, "response_format": self.kwargs.pop("response_format")}

    def invoke(self, input: list[BaseMessage], config: RunnableConfig | None = None, **kwargs: Any) -> AIMessage:
        return drive(self.ask(SYNC, input, config))

    async def ainvoke(self, input: list[BaseMessage], config: RunnableConfig | None = None, **kwargs: Any) -> AIMessage:
        return await self.ask(ASYNC, input, config)

    async def ask(self, mode: Mode, prompt: list[BaseMessage], config: RunnableConfig | None) -> AIMessage:
        if not isinstance(prompt, Request):
            return await self._send(mode, prompt, config)
        prompt.client = self.client
        await prompt.attempts.before_attempt(mode)
        try:
            return await self._send(mode, prompt, config)
        except (Exception, CancelledError) as error:
            await prompt.attempts.after_error(mode, self.client, error)
            raise

    async def _send(self, mode: Mode, prompt: list[BaseMessage], config: RunnableConfig | None) -> AIMessage:
        sent = in_dialect(prompt, self.api, self.model_name, has_tools=self._has_tools)
        # A pipeline is copied for each call, since `LastBinding` does not see a change to a client inside it.
        bound = self.bound if self._is_chat_model else reporting_usage(self.bound)
        inner = InnerReplies(needs_reason=self._needs_reason) if self._may_call_models else None
        with inner.listening() if inner else nullcontext():
            reply: AIMessage = await mode.method(bound, "invoke", sent, config, **self.kwargs)
        if not isinstance(reply, AIMessage):
            return reply
        if inner:
            reply = inner.marked(reply, self.api)
        elif self._needs_reason:
            reply = marked_if_unfinished(reply, self.api)
        return signed(as_sent(reply), self.model_name)


class ConfigurableEndpoint(Endpoint):
    """An endpoint whose client each call's config picks."""

    def __init__(self, client: Any, offer: Offer, options: Options) -> None:
        self.client, self._offer, self._options = client, offer, options

    async def ask(self, mode: Mode, prompt: list[BaseMessage], config: RunnableConfig | None) -> AIMessage:
        model, config = configured(self.client, config)
        reply: AIMessage = await mode.method(with_offer(model, self._offer, self._options), "invoke", prompt, config)
        return reply


def _bound(client: Any, offer: Offer, options: Options) -> tuple[Runnable[Any, Any], dict[str, Any]]:
    """What to invoke, and its keywords. The offer replaces functions that were bound before, but no provider's tool."""
    kept = dict(options)
    if offer.keeps == "none" or (offer.keeps == "providers" and not offer.tools):
        kept = {name: value for name, value in options.items() if name not in _OFFERING}
        if offer.keeps == "providers" and (own := [tool for tool in options.get("tools", ()) if not is_function(tool)]):
            kept["tools"] = own
    # `bind_tools` puts these in the provider's own form, and they are refused in a request with no tools.
    about_tools = {} if "tools" in kept else {name: kept.pop(name) for name in _ABOUT_TOOLS if name in kept}
    settings = {name: value for name, value in offer.settings.items() if value is not None}
    if offer.tools:
        bound = client.bind_tools(list(offer.tools), **about_tools | settings)
    else:
        settings.pop("tool_choice", None)
        if "response_format" not in settings:
            return client, kept | settings
        bound = client.bind_tools([], **settings)
    if not _only_holds_options(bound):
        return bound, kept
    added = {name: value for name, value in bound.kwargs.items() if value is not None and value != []}
    if own := [tool for tool in kept.get("tools", ()) if not is_function(tool) and tool not in added.get("tools", ())]:
        added["tools"] = [*added.get("tools", ()), *own]
    return bound.bound, kept | added


def _only_holds_options(model: object) -> bool:
    """Such a binding spends a fifth of a call on merging configs that it does not have."""
    if not isinstance(model, RunnableBinding) or model.config or model.config_factories:
        return False
    return not is_replaced(model, "invoke", "ainvoke")
