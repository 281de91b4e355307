"""Model validators, run on values that have passed their fields' own validation."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from schemakit.schema.readonly import writable

Build = Callable[[dict[str, Any]], Any]
Rule = Callable[[dict[str, Any], Build], None]

_INFO = SimpleNamespace(context=None, config=None, mode="python", data=None, field_name=None)


def rules_of(model: type[BaseModel]) -> list[Rule]:
    """Each rule takes the values, and a way to make an instance of them. It raises if they break it."""
    found = model.__pydantic_decorators__.model_validators
    return [_rule(each.func, each.info.mode) for name, each in found.items() if name != "_seal_fields"]


def _rule(validator: Any, mode: str) -> Rule:
    positional = [p for p in inspect.signature(validator).parameters.values() if p.default is p.empty]
    info = (_INFO,) if len(positional) > (2 if mode == "wrap" else 1) else ()

    def unchanged(values: dict[str, Any], build: Build, result: Any) -> Any:
        if result != values:
            raise ValueError(
                f"the model validator {validator.__name__!r} changed the state. It may only refuse; "
                "transform a value with a field validator"
            )
        return build(values)

    def rule(values: dict[str, Any], build: Build) -> None:
        if mode == "after":
            validator(build(values), *info)
            return
        mine = {name: writable(value) for name, value in values.items()}
        if mode == "before":
            unchanged(values, build, validator(mine, *info))
        else:
            validator(mine, partial(unchanged, values, build), *info)

    return rule
