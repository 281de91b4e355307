"""A field's validators, and running pydantic on one field alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, get_args

from langchain_core.messages import convert_to_messages
from pydantic import AfterValidator, BeforeValidator, PlainValidator, WrapValidator, create_model
from pydantic_core.core_schema import no_info_before_validator_function

from schemakit.errors import SchemaError
from schemakit.schema.hints import VALIDATORS, annotated, names_near, resolved
from schemakit.schema.internals import new_model, rebuild

Check = Callable[[Any, Mapping[str, Any]], Any]
"""Takes a value and the state's values, and returns the validated value."""

_KINDS: Any = {"before": BeforeValidator, "after": AfterValidator, "plain": PlainValidator, "wrap": WrapValidator}


class _ReadsMessages:
    """An `Annotated` item that lets pydantic take the short spellings of a message that the reducer takes."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Callable[[Any], Any]) -> Any:
        return no_info_before_validator_function(self._read, handler(source))

    def _read(self, value: Any) -> Any:
        def read(item: Any) -> Any:
            short = isinstance(item, str | tuple) or (isinstance(item, dict) and "type" not in item)
            return convert_to_messages([item])[0] if short else item

        return list(map(read, value)) if isinstance(value, list) else value


READS_MESSAGES = _ReadsMessages()


def checker(name: str, annotation: Any, metadata: Sequence[Any], config: Any, classes: Iterable[type]) -> Check:
    """Validates by assignment to a model of this one field, so that a validator's `info.data` is the state.

    `classes` are those that the annotation leads to, which may have forward references of their own.
    """
    declared: dict[str, Any] = {name: annotated(annotation, *metadata)}
    config = {**config, "frozen": False, "defer_build": False, "alias_generator": None, "protected_namespaces": ()}
    if config.get("extra") == "allow":
        config["extra"] = "forbid"
    model = create_model("State", __config__=config, **declared)
    if not model.__pydantic_complete__:
        rebuild(model, {key: each for cls in classes for key, each in names_near(cls).items()})
    assign = model.__pydantic_validator__.validate_assignment
    sees_state = bool(rules_in(declared[name])) and "'with-info'" in repr(model.__pydantic_core_schema__)

    def check(value: Any, state: Mapping[str, Any]) -> Any:
        holder = new_model(model, dict(state) if sees_state else {}, set())
        assign(holder, name, value)
        return holder.__dict__[name]

    return check


def decorators_of(model: Any, name: str) -> tuple[Any, ...]:
    """A model's `@field_validator`s for one field, as `Annotated` items."""
    found = model.__pydantic_decorators__
    if not (found.field_validators or found.validators or found.root_validators):
        return ()
    for outdated in (*found.validators, *found.root_validators):
        advice = "Use @field_validator or @model_validator."
        raise SchemaError(f"{model.__name__}.{outdated} is a pydantic 1 validator, which no write would meet. {advice}")
    mine = (each for each in found.field_validators.values() if {name, "*"} & set(each.info.fields))
    return tuple(_KINDS[each.info.mode](each.func) for each in mine)


def rule_of(validator: Any) -> Any:
    """A validator's function, the same whichever subclass it is bound to."""
    return getattr(validator.func, "__func__", validator.func)


def rules_in(annotation: Any, within: tuple[Any, ...] = ()) -> list[Any]:
    """The functions of the validators at any depth of an annotation."""
    if isinstance(annotation, VALIDATORS):
        return [rule_of(annotation)]
    alias = getattr(annotation, "__origin__", annotation)
    behind = [resolved(alias)] if hasattr(alias, "__value__") and alias not in within else []
    return [rule for part in (*get_args(annotation), *behind) for rule in rules_in(part, (*within, alias))]
