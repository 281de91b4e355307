"""Model validators, run on values that have passed their fields' own validation."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from schemakit.schema.lending.loan import LazyValues, Lend
from schemakit.schema.lending.parts import is_same
from schemakit.schema.readonly import kind_of, writable
from schemakit.signatures import signature_of

Build = Callable[[dict[str, Any]], Any]
Rule = Callable[[dict[str, Any], Build], Mapping[str, Any]]
"""Takes the values, and a way to make an instance of them. It returns them as it leaves them, or raises."""

_INFO = SimpleNamespace(context=None, config=None, mode="python", data=None, field_name=None)


def rules_of(model: Any, modes: tuple[str, ...] = ("before", "wrap", "after")) -> list[Rule]:
    """In the order that pydantic runs them. `model_post_init` may refuse a state too, so it counts as one."""
    declared = model.__pydantic_decorators__.model_validators
    found = [each for name, each in declared.items() if name != "_seal_fields" and each.info.mode in modes]
    early = [each for mode in ("wrap", "before") for each in reversed(found) if each.info.mode == mode]
    has_post_init = "after" in modes and getattr(model, "__pydantic_post_init__", None)
    return [
        *(as_rule(each.func, each.info.mode) for each in early),
        *([as_rule(lambda instance: instance.model_post_init(None), "after")] if has_post_init else ()),
        *(as_rule(each.func, "after") for each in found if each.info.mode == "after"),
    ]


def _as_is(name: str, value: Any) -> Any:
    return value


def unlent(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values with no more of them lent than have been read."""
    return values.resolved(_as_is) if type(values) is LazyValues else dict(values)


def changed_by(rules: list[Rule], values: dict[str, Any], build: Build, lend: Lend = _as_is) -> dict[str, Any]:
    """Run the rules on what `lend` makes of the values that they read, and return those that they replace."""
    result = LazyValues(values, lend)
    for rule in rules:
        result.update(rule(result, build))
    others = {name: new for name, new in unlent(result).items() if new is not values.get(name, result)}
    return {name: new for name, new in others.items() if name not in values or not _same(lend(name, values[name]), new)}


def as_rule(validator: Any, mode: str) -> Rule:
    positional = [p for p in signature_of(validator).parameters.values() if p.default is p.empty]
    info = (_INFO,) if len(positional) > (2 if mode == "wrap" else 1) else ()

    def rule(values: dict[str, Any], build: Build) -> Mapping[str, Any]:
        if mode == "after":
            instance = build(values)
            result = validator(instance, *info)
            return _fields_of(instance if result is None else result, values)
        mine = LazyValues(unlent(values), lambda name, value: writable(values[name]))
        if mode == "wrap":
            return _fields_of(validator(mine, build, *info), values)
        if not isinstance(result := validator(mine, *info), Mapping):
            raise TypeError(f"{validator.__name__} returned a {type(result).__name__}, not the fields")
        return unlent(result)

    return rule


def _fields_of(instance: Any, names: Mapping[str, Any]) -> dict[str, Any]:
    held = instance.__peek__() if hasattr(type(instance), "__peek__") else getattr(instance, "__dict__", {})
    return {name: held[name] if name in held else getattr(instance, name) for name in names}


def _same(old: Any, new: Any) -> bool:
    return old is new or (kind_of(old) is kind_of(new) and is_same(old, new))
