"""Limits on a run's tokens, calls and cost."""

import logging
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import filterfalse
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage

from schemakit.agent.protocol.plugin import Blueprint, ModelCall, Plugin, Stop
from schemakit.engine.providers.clients import clients_of
from schemakit.engine.providers.pipelines import is_pipeline
from schemakit.engine.providers.prices import CHARACTERS_PER_TOKEN, listed_cost, model_name, names_of
from schemakit.engine.usage import Usage, is_from_cache
from schemakit.errors import SchemaError
from schemakit.plugins import options

log = logging.getLogger("schemakit")

_warning = threading.Lock()


class Price(NamedTuple):
    """A model's price for a million tokens, in US dollars."""

    input: float
    """The price of input tokens."""
    output: float
    """The price of output tokens."""
    cached: float | None = None
    """The price of input tokens that are read from the provider's cache. By default, that of other input."""


class Budget(Plugin):
    """A plugin that stops with `budget_exhausted` once a run, with its children, has reached a limit.

    Args:
        tokens: The limit on input and output tokens together.
        calls: The limit on model calls.
        cost: The limit in US dollars, by the prices in the `genai-prices` package.
        prices: Your own prices, by model name.

    Raises:
        SchemaError: If there is no limit, or one is negative. When the agent is built, if a price is needed and a model
            has none.
    """

    def __init__(
        self,
        *,
        tokens: int | None = None,
        calls: int | None = None,
        cost: float | None = None,
        prices: Mapping[str, Price | tuple[float, float]] | None = None,
    ) -> None:
        if tokens is None and calls is None and cost is None:
            raise SchemaError("Budget needs a limit: tokens=, calls= or cost=.")
        limits = {
            "total_tokens": tokens if tokens is None else options.count("tokens", tokens, 0),
            "model_calls": calls if calls is None else options.count("calls", calls, 0),
            "cost": cost if cost is None else options.amount("cost", cost),
        }
        self.limits = {name: most for name, most in limits.items() if most is not None}
        self.prices = {name: _checked_price(name, price) for name, price in (prices or {}).items()}
        self._priced = cost is not None or bool(prices)
        self._warn_once = cache(_warn_of_estimate)

    def check(self, agent: Blueprint) -> None:
        for model in agent.models if self._priced else ():
            for client in filterfalse(is_pipeline, clients_of(model)):  # Its models are priced as they answer.
                self._cost(client, AIMessage(""), Usage())

    def charge(self, call: ModelCall) -> Usage:
        usage = call.usage
        if is_from_cache(call.reply):
            return usage
        if not usage.total_tokens:
            with _warning:
                self._warn_once(model_name(call.model))
            sent, received = sum(map(_estimate, call.prompt)), _estimate(call.reply)
            estimate = {"input_tokens": sent, "output_tokens": received, "total_tokens": sent + received}
            usage = usage.model_copy(update=estimate)
        if not self._priced:
            return usage
        return usage.model_copy(update={"cost": self._cost(call.model, call.reply, usage, call.prompt)})

    def limit(self, spent: Usage) -> Stop | None:
        # Sums of floats fall a hair short: ten calls at 0.1 have reached 1.0.
        reached = any(getattr(spent, name) + 1e-12 >= most for name, most in self.limits.items())
        return Stop("budget_exhausted") if reached else None

    def _cost(self, client: object, reply: AIMessage, usage: Usage, prompt: Sequence[BaseMessage] = ()) -> float:
        if price := next(filter(None, map(self.prices.get, names_of(client, reply))), None):
            cached = usage.cached_tokens
            saved = 0 if price.cached is None else cached * (price.input - price.cached)
            return (max(usage.input_tokens, cached) * price.input - saved + usage.output_tokens * price.output) / 1e6
        if (cost := listed_cost(client, reply, usage, prompt)) is None:
            name = model_name(client)
            raise SchemaError(
                f"Budget knows no price for the model {name!r}. "
                f"Pass prices={{{name!r}: Price(input=..., output=...)}}, for a million tokens."
            )
        return cost


def _checked_price(model: str, given: Any) -> Price:
    option = f"the price of {model!r}"
    if not (isinstance(given, tuple | list) and len(given) in (2, 3)):
        raise SchemaError(f"{option} must be a Price(input=..., output=...), not {given!r}.")
    input, output, cached = Price(*given)
    return Price(
        options.amount(option, input), options.amount(option, output), cached and options.amount(option, cached)
    )


def _estimate(message: BaseMessage) -> int:
    text = message.content if isinstance(message.content, str) else message.text
    return (len(text) + len(str(message.__dict__.get("tool_calls") or ""))) // CHARACTERS_PER_TOKEN + 3


def _warn_of_estimate(model: str) -> None:
    log.warning("the model %r reports no usage, so Budget estimates its tokens from the length of the text", model)
