from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from schemakit.agent.plugin import Blueprint, ModelCall, Plugin, Stop
from schemakit.engine.usage import Usage
from schemakit.errors import SchemaError
from schemakit.plugins import options

log = logging.getLogger("schemakit")

_CHARACTERS_PER_TOKEN = 4


class Price(NamedTuple):
    """For a million tokens. Cached input costs as much as other input, unless it is given."""

    input: float
    output: float
    cached: float | None = None


class Budget(Plugin):
    """Stops with `budget_exhausted` once a run, with its children, has reached a limit.

    `calls` counts model calls. `cost` is in US dollars, by the prices in the `genai-prices` package; `prices` gives
    your own, by model name.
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
        if cost is not None and not (isinstance(cost, int | float) and cost >= 0):
            raise SchemaError(f"cost must be a number from 0, not {cost!r}.")
        limits = {
            "total_tokens": tokens if tokens is None else options.count("tokens", tokens, 0),
            "model_calls": calls if calls is None else options.count("calls", calls, 0),
            "cost": cost,
        }
        self.limits = {name: most for name, most in limits.items() if most is not None}
        self.prices = {name: Price(*price) for name, price in (prices or {}).items()}
        self._warn_once = cache(_warn_of_estimate)

    def check(self, agent: Blueprint) -> None:
        for model in agent.models if "cost" in self.limits else ():
            self._cost(model, Usage())

    def charge(self, call: ModelCall) -> Usage:
        usage = call.usage
        if not usage.total_tokens:
            self._warn_once(_name_of(call.model))
            sent, received = sum(map(_estimate, call.prompt)), _estimate(call.reply)
            estimate = {"input_tokens": sent, "output_tokens": received, "total_tokens": sent + received}
            usage = usage.model_copy(update=estimate)
        return usage.model_copy(update={"cost": self._cost(call.model, usage)}) if "cost" in self.limits else usage

    def limit(self, spent: Usage) -> Stop | None:
        return Stop("budget_exhausted") if any(getattr(spent, n) >= most for n, most in self.limits.items()) else None

    def _cost(self, model: Any, usage: Usage) -> float:
        name = _name_of(model)
        if price := self.prices.get(name):
            cached = usage.cached_tokens * (price.input if price.cached is None else price.cached)
            return (
                (usage.input_tokens - usage.cached_tokens) * price.input + cached + usage.output_tokens * price.output
            ) / 1e6
        import genai_prices

        used = genai_prices.Usage(
            input_tokens=usage.input_tokens, cache_read_tokens=usage.cached_tokens, output_tokens=usage.output_tokens
        )
        try:
            return float(genai_prices.calc_price(used, name).total_price)
        except LookupError:
            raise SchemaError(
                f"Budget(cost=...) knows no price for the model {name!r}. "
                f"Pass prices={{{name!r}: Price(input=..., output=...)}}, for a million tokens."
            ) from None


def _name_of(model: Any) -> str:
    names = (getattr(model, attribute, None) for attribute in ("model_name", "model", "model_id"))
    return next((name.removeprefix("models/") for name in names if isinstance(name, str)), type(model).__name__)


def _estimate(message: BaseMessage) -> int:
    text = message.content if isinstance(message.content, str) else message.text
    return (len(text) + len(str(message.__dict__.get("tool_calls") or ""))) // _CHARACTERS_PER_TOKEN + 3


def _warn_of_estimate(model: str) -> None:
    log.warning("the model %r reports no usage, so Budget estimates its tokens from the length of the text", model)
